"""Two workers under load, an expiry beside running turns, and the migration of a large database.

python tests/benchmark/load.py [busy] [expiry] [migration]
"""

import asyncio
import os
import random
import secrets
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from functools import cache
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[2]))  # Recipes are used from the clone.
sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

import httpx
import sqlalchemy as sql
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from loopback import ModelServer, completion
from released import contents, install, plain_engine
from run import sentences, table
from service import workers
from tool_server import note
from workers import POSTGRES, execute, new_postgres, until

from recipes._database.chat import hash_of
from recipes._database.tables import SAVES, SESSIONS
from recipes.database import db_expire, db_list, db_read, db_session, open_database
from state_persistence import StandIn, build_agent, choose_model, snapshot

model = cache(choose_model)
LONG_CHAT = secrets.token_urlsafe(32)


async def wait(name: str) -> str:
    note("runs", name)
    while os.path.exists("closed"):
        await asyncio.sleep(0.1)
    return "Done."


def block(name: str) -> str:
    note("runs", name)
    time.sleep(20)
    return "Done."


def build(model=model):
    return RoundRobinGroupChat([AssistantAgent("a", model(), tools=[wait, block])], max_turns=1)


def call_the_named_tool(request):
    tool, name = request["messages"][-1]["content"].split()
    return completion(None, tool, name=name)


async def long_chat(url):
    """With no record of its public messages, so each GET reads the state."""
    engine = await open_database(url)
    async with db_session(lambda: build(lambda: StandIn([])), engine, LONG_CHAT) as team:
        texts = sentences(10_000, random.Random(0))
        await team.run(task=[TextMessage(source="user", content=text) for text in texts])
    await engine.dispose()


def at_once(worker, requests):
    def send(request):
        return client.request(*request[:2], json=request[2]).status_code

    limits = httpx.Limits(max_connections=None)
    options = {"base_url": worker.base_url, "timeout": 600, "limits": limits, "trust_env": False}
    with httpx.Client(**options) as client, ThreadPoolExecutor(len(requests)) as pool:
        return Counter(pool.map(send, requests))


def turns(worker, tool, count):
    chats = [worker.new() for _ in range(count)]
    return [("POST", f"{chat}/messages", {"content": f"{tool} other"}) for chat in chats]


LOADS = {
    "100 `GET`s of an old chat of 10,000 messages": lambda _: (
        [("GET", f"/sessions/{LONG_CHAT}", None)] * 100
    ),
    "300 small turns": lambda worker: turns(worker, "nothing", 300),
    "18 synchronous tools of 20 s": lambda worker: turns(worker, "block", 18),
}


def under_load(url, server, load, watched=5):
    """Some turns stay in their tool on a busy worker, while their repeats wait on another."""
    with workers(2, "load:build", url, server) as (busy, rival), ThreadPoolExecutor(99) as pool:
        requests, chats = load(busy), [busy.new() for _ in range(watched)]
        busy.timeout = rival.timeout = 600
        Path("runs").write_text("")
        Path("closed").touch()
        tries = [pool.submit(busy.say, chat, "wait watched", "k") for chat in chats]
        until(lambda: Path("runs").read_text().count("watched") == watched)
        tries += [pool.submit(rival.say, chat, "wait watched", "k") for chat in chats]
        start = time.perf_counter()
        codes = at_once(busy, requests)
        spent = time.perf_counter() - start
        os.unlink("closed")
        codes += Counter(each.result().status_code for each in tries)
    runs = Path("runs").read_text().count("watched")
    return [f"{spent:.0f}", f"{runs} for {watched}", f"{codes[200]} of {codes.total()}"]


async def expiry(url, database, chats=100_000, runners=4):
    """All chats are idle. Meanwhile, turns start on chats that are picked at random."""

    def demo():
        return build_agent(StandIn([]))

    engine, other = await open_database(url), await open_database(url)
    await (first := demo()).run(task="Hi.")
    state, keys = await snapshot(first), [{"id_hash": hash_of(str(n))} for n in range(chats)]
    async with engine.begin() as connection:
        await connection.execute(SESSIONS.insert().values(revision=0, used=0, state=state), keys)
        record = {"revision": 0, "state_size": len(state), "messages": b"[]"}
        await connection.execute(SAVES.insert().values(record), keys)

    async def take_turns(dice):
        while not expiring.done():
            id, start = str(dice.randrange(chats)), time.perf_counter()
            async with db_session(demo, other, id) as agent:  # A lost chat would raise.
                await agent.run(task="Again.")
            used.append((id, time.perf_counter() - start))
            await asyncio.sleep(0.05)

    used, start = [], time.perf_counter()
    expiring = asyncio.create_task(db_expire(engine, timedelta(days=1)))
    await asyncio.gather(*[take_turns(random.Random(n)) for n in range(runners)])
    spent, times = time.perf_counter() - start, [seconds for _, seconds in used]
    lost = sum([await db_read(other, id) is None for id, _ in used])
    assert execute(database, "SELECT count(*) FROM agent_sessions") == [(len(dict(used)),)]
    await engine.dispose(), await other.dispose()
    figures = [f"{median(times):.2f}", f"{max(times):.2f}", f"{lost} of {len(used)}"]
    return [f"{expiring.result():,}", f"{spent:.0f}", *figures]


async def migration(database, chats=100_000):
    """Each chat is a copy of the released fixture's. Its user has 100, and in one a call waits."""
    url, ids = install("chats", database), [str(n) for n in range(chats)]
    users = {id: f"user {int(id) // 100}" for id in ids}
    fixture, tables = contents(database), sql.MetaData()
    with plain_engine(database).begin() as connection:
        tables.reflect(connection)
        for name, rows in fixture.items():
            if name not in ("agent_holds", "agent_stops"):
                some = ids[::100] if name == "agent_unfinished_turns" else ids
                names = [
                    {"id_hash": hash_of([users[id], id]), "owner": users[id], "id": id}
                    for id in some
                ]
                connection.execute(
                    tables.tables[name].insert(), [r | n for n in names for r in rows]
                )

    start = time.perf_counter()
    execute(database, "CREATE TABLE plain_copy AS SELECT * FROM agent_sessions")
    copying = time.perf_counter() - start
    execute(database, "DROP TABLE plain_copy")
    start = time.perf_counter()
    engine = await open_database(url)
    spent = time.perf_counter() - start

    counts = "SELECT count(*), count(owner), count(pending) FROM agent_sessions"
    assert execute(database, counts) == [(chats + 1, chats + 1, len(ids[::100]) + 1)]
    assert execute(database, "SELECT count(*) FROM agent_public_messages") == [(2 * chats + 2,)]
    assert sorted(await db_list(engine, "user 0")) == sorted(ids[:100])
    assert await db_read(engine, "0", user="user 0") == fixture["agent_sessions"][0]["state"]
    await engine.dispose()
    return [f"{chats:,}", f"{spent:.1f}", f"{spent / copying:.0f}"]


def databases():
    """A name and the URL of an empty database, which is "" for SQLite."""
    for name in ["PostgreSQL", "SQLite"] if POSTGRES else ["SQLite"]:
        with new_postgres() if name == "PostgreSQL" else nullcontext("") as url:
            Path("sessions.db").unlink(missing_ok=True)
            yield name, url.replace("127.0.0.1", "localhost")  # A name has to be looked up.


def load_rows():
    with ModelServer() as server:
        server.answer = call_the_named_tool
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, url in databases():
            asyncio.run(long_chat(url or "sqlite:///sessions.db"))
            for title, load in LOADS.items():
                yield [f"{title}, {name}", *under_load(url, server, load)]
        server.shutdown()


def expiry_rows(**options):
    for name, url in databases():
        yield [name, *asyncio.run(expiry(url or "sqlite:///sessions.db", url, **options))]


def migration_rows(**options):
    for name, url in databases():
        yield [name, *asyncio.run(migration(url, **options))]


TABLES = {
    "busy": (["Load", "Seconds", "Tool runs for keys", "Answered with 200"], load_rows),
    "expiry": (
        ["`db_expire`", "Deleted", "Seconds", "A turn, s", "The slowest, s", "Turns lost"],
        expiry_rows,
    ),
    "migration": (["Migration", "Chats", "Seconds", "Times a copy of the states"], migration_rows),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=os.getcwd()) as folder:
        os.chdir(folder)
        for head, rows in [TABLES[name] for name in sys.argv[1:] or TABLES]:
            table(head, list(rows()))
