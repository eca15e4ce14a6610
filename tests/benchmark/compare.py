"""Compare this checkout's speed with that of another, such as the last release.

python tests/benchmark/compare.py OTHER_CHECKOUT

Each checkout has a process of its own, with a model that answers at once. The two take turns in a
shuffled order, and each time is the median of 21 rounds. For the rows with PostgreSQL, set
TEST_DATABASE_URL to a server on which this may create databases.
"""

import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from statistics import median

from autogen_agentchat.messages import TextMessage

ROOT = Path(__file__).parents[2]


async def serve(url):
    """Do each job that the standard input names, and print its seconds."""
    from recipes.chats import Chats
    from recipes.replay import replay
    from state_persistence import StandIn, build_agent, load, save, session

    def build():
        return build_agent(StandIn([]))

    async def turn(id):
        *_, done = [event async for event in chats.send(id, "My favorite color is teal.")]
        assert done.data == {"reply": "Your favorite color is teal."}

    async def blocks():
        for number in range(100):
            async with session(build, f"{start} {number // 5}.json") as agent:
                await agent.run(task="Hello.")

    rows = [{"role": role, "content": "word " * 40} for role in ["user", "assistant"] * 5_000]
    await replay(long := build(), rows)
    await save(long, "long.json")
    dumps = [TextMessage(source=row["role"], content=row["content"]).dump() for row in rows]
    jobs = {
        "blocks": blocks,
        "save": lambda: save(long, "long.json"),
        "load": lambda: load(build(), "long.json"),
        "replay": lambda: replay(build(), rows),
        "dumps": lambda: replay(build(), dumps),
        "first": lambda: asyncio.gather(*[turn(f"{start} {n}") for n in range(100)]),
        "later": lambda: asyncio.gather(*[turn(f"old {n}") for n in range(100)]),
    }
    async with Chats(build, url) as chats:
        for name in sys.stdin:
            start = time.perf_counter()
            await jobs[name.strip()]()
            print(time.perf_counter() - start, flush=True)


def ratios(other, urls, jobs, rounds):
    def seconds(worker, job):
        print(job, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    with ExitStack() as stack:
        workers, dice = [], random.Random(0)
        for checkout, url in zip([ROOT, Path(other).resolve()], urls, strict=True):
            worker = subprocess.Popen(
                [sys.executable, Path(__file__).resolve(), "--serve", url],
                cwd=stack.enter_context(tempfile.TemporaryDirectory(dir=os.getcwd())),
                env={**os.environ, "PYTHONPATH": str(checkout)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            workers.append(stack.enter_context(worker))
        for job, title in jobs.items():
            samples = [{w: seconds(w, job) for w in dice.sample(workers, 2)} for _ in range(rounds)]
            ours, theirs = (median(each[worker] for each in samples) for worker in workers)
            yield [title, f"{ours * 1000:,.0f}", f"{theirs * 1000:,.0f}", f"{ours / theirs:.2f}"]


def main(other, rounds=21):
    sys.path[:0] = [str(ROOT), str(ROOT / "tests" / "helpers")]
    from run import table
    from workers import POSTGRES, new_postgres

    def served(database):
        return {
            "first": f"100 new chats at once, {database}",
            "later": f"100 stored chats at once, {database}",
        }

    jobs = {"blocks": "100 `session` blocks"}
    jobs |= {name: f"`{name}` of 10,000 messages" for name in ("save", "load", "replay")}
    jobs["dumps"] = "`replay` of 10,000 dumps, as a message log has them"
    rows = list(ratios(other, ["sqlite:///sessions.db"] * 2, jobs | served("SQLite"), rounds))
    database = new_postgres if POSTGRES else nullcontext
    with database() as one, database() as two:
        rows += ratios(other, [one, two], served("PostgreSQL"), rounds) if one else []
    table(["Job", "This checkout, ms", "The other, ms", "Ratio"], rows)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[2])) if sys.argv[1] == "--serve" else main(sys.argv[1])
