"""Print what a served chat with many photos costs. docs/benchmarks.md has the table."""

import asyncio
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[2]))  # Recipes are used from the clone.
sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

from autogen_agentchat.teams import RoundRobinGroupChat
from history import agent, seconds
from run import photo, table

from recipes.chats import Chats
from recipes.database import db_read, open_database


def build(user):
    if user == "small":
        return agent()
    return RoundRobinGroupChat([agent("a"), agent("b")], max_turns=2)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


async def small_turns(chats, goes_on):
    times = []
    while goes_on(len(times)):
        due = time.perf_counter() + 0.1  # From then, so that a blocked event loop counts.
        await asyncio.sleep(0.1)
        await seconds(chats.send(f"chat {due}", "Hello.", user="small"))
        times.append(time.perf_counter() - due)
    return times


async def measure(url, jpeg, count):
    engine = await open_database(url)

    async def send_photos():
        for number in range(count):
            await seconds(chats.send("album", f"Photo {number}.", images=[jpeg], user="large"))

    async with Chats(build, engine) as chats:
        alone, before = await small_turns(chats, lambda done: done < count), peak_bytes()
        sending = asyncio.create_task(send_photos())
        beside = await small_turns(chats, lambda _: not sending.done())
        await sending
        growth = peak_bytes() - before
        messages = (await chats.view("album", user="large")).messages
        assert sum(len(each.get("images", [])) for each in messages) == count
    size = len(await db_read(engine, "album", user="large"))
    await engine.dispose()
    return [
        ["The stored state, MB", f"{size / 1e6:.0f}"],
        ["The growth of the peak memory, MB", f"{growth / 1e6:.0f}"],
        ["Growth / state", f"{growth / size:.1f}"],
        ["A small chat's turn alone, s", f"{median(alone):.2f}"],
        ["Beside the photos, s", f"{median(beside):.2f}"],
        ["The slowest of those, s", f"{max(beside):.2f}"],
    ]


async def main(size=(4000, 3000), count=30):
    jpeg = photo(size)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        rows = await measure(f"sqlite:///{folder}/sessions.db", jpeg, count)
    table([f"A team of two, and {count} photos of {len(jpeg) / 1e6:.1f} MB", "Result"], rows)


if __name__ == "__main__":
    asyncio.run(main())
