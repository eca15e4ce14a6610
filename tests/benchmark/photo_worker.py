"""Measure one chat for photo_chat.py, with the checkout that PYTHONPATH names.

python photo_worker.py DATABASE_URL team|agent PHOTO...
"""

import asyncio
import json
import re
import sys
import time
from pathlib import Path
from statistics import median

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import Image

from recipes.chats import Chats
from recipes.database import open_database
from state_persistence import StandIn

TEXT_TURNS = 7


def description_of(urls):
    """Return a text that tells these photos from others, at almost no cost."""
    return "I see " + " ".join(f"{len(url)}:{url[-12:]}" for url in urls)


class Viewer(StandIn):
    """Makes the URL of each photo that it is sent, as a real client does, and describes them."""

    def __init__(self):
        super().__init__([])
        self.model_info["vision"] = True

    async def create(self, messages, **options):
        lists = [message.content for message in messages if isinstance(message.content, list)]
        urls = [part.data_uri for parts in lists for part in parts if isinstance(part, Image)]
        reply = await super().create([])
        reply.content = description_of(urls)
        return reply


def build(user):
    if user == "team":
        return RoundRobinGroupChat([AssistantAgent(name, Viewer()) for name in "ab"], max_turns=2)
    return AssistantAgent("assistant", Viewer())


def from_proc(file, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


async def bytes_written(engine):
    """Return a count of what this process has written, or of PostgreSQL's write-ahead log."""
    if engine.name == "sqlite":
        return from_proc("io", "wchar")
    async with engine.connect() as connection:
        found = await connection.exec_driver_sql("SELECT pg_current_wal_insert_lsn() - '0/0'")
        return int(found.scalar())


async def reply_of(events):
    *_, done = [event async for event in events]
    return done.data["reply"]


async def slowest_small_turn(chats, is_over):
    """Start a small chat ten times a second."""
    slowest = 0
    while not is_over():
        due = time.perf_counter() + 0.1  # From then, so that a blocked event loop counts.
        await asyncio.sleep(0.1)
        await reply_of(chats.send(f"chat {due}", "Hello.", user="small"))
        slowest = max(slowest, time.perf_counter() - due)
    return slowest


async def fill(chats, who, paths):
    async def send_photos():
        for path in paths:
            await reply_of(chats.send("album", "Look.", images=[path.read_bytes()], user=who))

    await reply_of(chats.send("warm up", "Hello.", user=who))
    peak_before = from_proc("status", "VmHWM")
    sending = asyncio.create_task(send_photos())
    beside = await slowest_small_turn(chats, sending.done)
    await sending
    return {"beside": beside, "memory": (from_proc("status", "VmHWM") - peak_before) * 1024 / 1e6}


async def text_turns(chats, engine, who, urls):
    seconds = []
    sizes = []
    for _ in range(TEXT_TURNS):
        written_before = await bytes_written(engine)
        start = time.process_time()
        reply = await reply_of(chats.send("album", "And now?", user=who))
        seconds.append(time.process_time() - start)
        sizes.append(await bytes_written(engine) - written_before)
        assert reply == description_of(urls)
    return {"cpu": median(seconds), "written": median(sizes) / 1e6}


async def edit_of_the_first(chats, who, urls):
    version = (await chats.view("album", start=10**6, user=who)).version
    start = time.perf_counter()
    reply = await reply_of(chats.send("album", "Again.", replaces=0, version=version, user=who))
    assert reply == description_of(urls[:1])
    return {"edit": time.perf_counter() - start}


async def main(url, who, *paths):
    engine = await open_database(url)
    async with Chats(build, engine) as chats:
        figures = await fill(chats, who, list(map(Path, paths)))
        messages = (await chats.view("album", user=who)).messages
        urls = [url for message in messages for url in message.get("images", [])]
        assert len(set(urls)) == len(paths)
        figures |= await text_turns(chats, engine, who, urls)
        figures |= await edit_of_the_first(chats, who, urls)
    await engine.dispose()
    print(json.dumps(figures))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
