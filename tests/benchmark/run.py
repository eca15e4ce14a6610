"""Print the tables of docs/benchmarks.md, which says how to run this."""

import argparse
import asyncio
import gc
import io
import json
import os
import platform
import random
import sqlite3
import sys
import tempfile
import time
import tracemalloc
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[2]))  # Recipes are used from the clone.
sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

import PIL.Image
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import MultiModalMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import Image
from faults import lost_in_races, unreadable_after_kills
from stores import LOCAL, PEERS, Log, OpenAIAgents, Ours, Plain

from state_persistence import StandIn, build_agent, image_from_bytes, session

ROUNDS = {100: 21, 1_000: 21, 10_000: 21, 100_000: 7}
PACKAGES = [
    "autogen-agentchat",
    "pydantic",
    "openai-agents",
    "langgraph",
    "langgraph-checkpoint-sqlite",
    "pydantic-ai-slim",
    "agent-framework-core",
]


def sentences(count, dice):
    words = ["state", "agent", "color", "saved", "reply", "model", "turns", "files", "exact"]
    return [" ".join(dice.choices(words, k=33)) for _ in range(count)]


async def timed(work):
    gc.collect()
    os.sync()  # Else a store that flushes pays for what another left unflushed.
    start = time.perf_counter()
    result = await work
    return (time.perf_counter() - start) * 1000, result


async def peak(work):
    tracemalloc.start()
    await work
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most / 2**20


async def measure(kinds, size, rounds, folder):
    """Median milliseconds and peak MiB. The stores take turns, so that noise hits all alike."""
    dice, samples = random.Random(size), defaultdict(list)
    texts = sentences(size, dice)
    stores = [kind(Path(folder, f"{kind.__name__}-{size}")) for kind in kinds]
    for store in stores:
        await store.fill(texts)
    for _ in range(rounds):
        texts += (turn := sentences(2, dice))
        for store in dice.sample(stores, len(stores)):
            spent, _ = await timed(store.persist(await store.prepare(turn)))
            samples["persist", type(store), size].append(spent)
    # In rounds of their own: tidying the heap after a resume would slow the next store's turn.
    for _ in range(rounds):
        for store in dice.sample(stores, len(stores)):
            spent, messages = await timed(store.resume())
            samples["resume", type(store), size].append(spent)
            assert [store.text(message) for message in messages] == texts, store.name
            del messages
    ours, log = (stores[kinds.index(kind)] for kind in (Ours, Log))
    work = {"`save`": ours.persist(None), "`load`": ours.resume(), "`replay`": log.resume()}
    memory = {("memory", name, size): await peak(each) for name, each in work.items()}
    return {key: median(times) for key, times in samples.items()} | memory


def photo(size, seed=0):
    """A JPEG of enlarged noise, which compresses about as a photo does."""
    coarse = (size[0] // 8, size[1] // 8)
    dice = random.Random(seed)
    noise = PIL.Image.frombytes("RGB", coarse, dice.randbytes(coarse[0] * coarse[1] * 3))
    noise.resize(size).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


async def photo_row(build, image, path, rounds):
    """The file's size, and the times of a text turn and of parsing and writing the file's JSON."""

    async def turn(task="And now?"):
        async with session(build, path) as target:
            await target.run(task=task)

    async def parse_and_write():
        path.with_suffix(".copy").write_text(json.dumps(json.loads(path.read_bytes())))

    await turn(MultiModalMessage(source="user", content=["Look.", image]))
    dice, samples = random.Random(0), defaultdict(list)
    for _ in range(rounds):
        for work in dice.sample([turn, parse_and_write], 2):
            spent, _ = await timed(work())
            samples[work].append(spent)
    assert image.to_base64().encode() in path.read_bytes()
    ours, floor = median(samples[turn]), median(samples[parse_and_write])
    return [*map(number, (path.stat().st_size / 1e6, ours, floor)), f"{ours / floor:.2f}"]


async def photo_table(folder, size=(1632, 1224), rounds=11):
    def agent():
        return build_agent(StandIn([]))

    def team():
        return RoundRobinGroupChat([AssistantAgent(n, StandIn([])) for n in "abc"], max_turns=3)

    jpeg, rows = photo(size), []
    images = {
        "AutoGen's `Image`": Image(PIL.Image.open(io.BytesIO(jpeg))),
        "`image_from_bytes`": image_from_bytes(jpeg),
    }
    for made_by, image in images.items():
        for who, build in [("An agent", agent), ("A team of three", team)]:
            path = Path(folder, f"photo-{len(rows)}.json")
            rows.append([f"{who}, {made_by}", *await photo_row(build, image, path, rounds)])
    head = f"A chat with a JPEG of {len(jpeg) / 1e6:.2f} MB"
    table([head, "File, MB", "A text turn, ms", "Parse and write, ms", "Ratio"], rows)


def table(head, rows):
    print()
    for row in [head, ["---", *["--:"] * (len(head) - 1)], *rows]:
        print("|", " | ".join(row), "|", flush=True)


def number(value):
    return f"{value:,.{2 if value < 10 else 0}f}"


def report(got):
    sizes = [f"{size:,}" for size in ROUNDS]
    names = {kind: kind.name for kind in LOCAL + PEERS}
    for what, title, keys in [
        ("persist", "One more turn, ms", names),
        ("resume", "Resume, ms", names),
        ("memory", "Peak memory, MiB", {name: name for name in ("`save`", "`load`", "`replay`")}),
    ]:
        rows = [[keys[key], *(number(got[what, key, n]) for n in ROUNDS)] for key in keys]
        table([title, *sizes], rows)

    def against(what, kind, other):
        return got[what, kind, 10_000] / got[what, other, 10_000]

    ratios = [
        ("`save` / plain recipe", against("persist", Ours, Plain)),
        ("`load` / plain recipe", against("resume", Ours, Plain)),
        ("`read_log` and `replay` / plain recipe", against("resume", Log, Plain)),
        ("`record` / `SQLiteSession`", against("persist", Log, OpenAIAgents)),
    ]
    table(
        ["At 10,000 messages", "Ratio of times"],
        [[name, f"{ratio:.2f}"] for name, ratio in ratios],
    )


async def main():
    print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version},", end=" ")
    print(", ".join(f"{name} {version(name)}" for name in PACKAGES), flush=True)
    # Not the system's temporary folder: that can be in memory, where a flush costs nothing.
    with tempfile.TemporaryDirectory(dir=".") as folder:
        import service  # Only this part needs the web extra.

        # First, while this process is small: it also holds the clients and the model.
        head = ["Web service", "1 session, s", "100 sessions, s", "Ratio", "Between two turns, s"]
        table(head, list(service.rows(Path(folder).resolve())))

        got = {}
        for size, rounds in ROUNDS.items():
            got |= await measure(LOCAL + PEERS, size, rounds, folder)
        report(got)
        await photo_table(folder)

        rows = []
        for kind, name in [(Ours, "This project"), (Plain, Plain.name)]:
            broken = await unreadable_after_kills(kind, Path(folder, "killed"), kills=40)
            lost, answered = await lost_in_races(kind, Path(folder, "raced"), racers=4, turns=25)
            rows.append([name, f"{broken} of 40", f"{lost} of {answered}"])
        table(["Under faults", "Files unreadable after a kill", "Turns lost in a race"], rows)


async def only_photos():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        await photo_table(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", action="store_true", help="print only the table of photos")
    asyncio.run(only_photos() if parser.parse_args().photos else main())
