"""Print what the history for edits costs. docs/benchmarks.md has the table and its method."""

import asyncio
import random
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2]))  # Recipes are used from the clone.
sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

import sqlalchemy as sql
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from run import sentences, table
from workers import POSTGRES, new_postgres

from recipes._database import writer
from recipes._database.chat import hash_of
from recipes._database.tables import SAVES
from recipes.chats import Chats
from recipes.database import open_database
from state_persistence import StandIn


class Talker(StandIn):
    """Answers with a sentence that depends on the last message."""

    async def create(self, messages, **options):
        reply = await super().create([])
        [reply.content] = sentences(1, random.Random(messages[-1].content))
        return reply


def agent(name="assistant"):
    return AssistantAgent(name, Talker([]))


def team():
    return RoundRobinGroupChat([agent(name) for name in "abc"], max_turns=3)


async def seconds(events):
    start = time.perf_counter()
    async for _ in events:
        pass
    return time.perf_counter() - start


async def measure(build, url, turns):
    """Two chats get the same messages in a shuffled order. Only one keeps its history."""
    engine, dice = await open_database(url), random.Random(0)
    kept, plain = f"{build.__name__}, kept", f"{build.__name__}, plain"
    spent = {kept: 0, plain: 0}
    async with Chats(build, engine) as chats:
        for text in sentences(turns, dice):
            for id in dice.sample([kept, plain], 2):
                no_history = mock.patch.object(writer, "difference", lambda earlier, newer: None)
                with no_history if id == plain else nullcontext():
                    spent[id] += await seconds(chats.send(id, text))
        size = sql.select(sql.func.sum(sql.func.length(SAVES.c.earlier_state)))
        async with engine.connect() as connection:
            size = await connection.scalar(size.where(SAVES.c.id_hash == hash_of(kept)))
        version = (await chats.view(kept)).version
        edit = await seconds(chats.send(kept, "Again.", replaces=0, version=version))
        assert (await chats.view(kept)).messages[0]["content"] == "Again."
    await engine.dispose()
    turn, ratio = spent[kept] / turns * 1000, spent[kept] / spent[plain]
    return [f"{size / turns:.0f}", f"{turn:.0f}", f"{ratio:.2f}", f"{edit:.2f}"]


async def main(turns=500):
    rows = []
    databases = new_postgres() if POSTGRES else nullcontext()
    with tempfile.TemporaryDirectory(dir=".") as folder, databases as postgres:
        urls = {"SQLite": f"sqlite:///{folder}/sessions.db", "PostgreSQL": postgres}
        for database, url in urls.items():
            for who, build in [("An agent", agent), ("A team of three", team)] if url else []:
                rows.append([f"{who}, {database}", *await measure(build, url, turns)])
    head = ["History, bytes a turn", "A turn, ms", "With history / without", "Edit the first, s"]
    table([f"{turns} turns", *head], rows)


if __name__ == "__main__":
    asyncio.run(main())
