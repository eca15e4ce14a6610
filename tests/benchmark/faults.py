"""The script beside the plain recipe, when processes are killed and when they race."""

import asyncio
import json
import multiprocessing
import random
import time
from contextlib import asynccontextmanager

from stores import Ours, Plain

from state_persistence import StandIn, StateError, build_agent, session

SPAWN = multiprocessing.get_context("spawn")


def keep_saving(kind, path, saved):
    async def loop():
        store = kind(path)
        await store.fill(["word " * 40] * 10_000)
        saved.set()
        for _ in range(1000):
            await store.persist(None)

    asyncio.run(loop())


async def unreadable_after_kills(kind, path, kills):
    """Kill a process that saves in a loop at a random moment, and count the broken files."""
    dice, broken = random.Random(0), 0
    for _ in range(kills):
        writer = SPAWN.Process(target=keep_saving, args=(kind, path, saved := SPAWN.Event()))
        writer.start()
        assert saved.wait(60)
        time.sleep(dice.uniform(0, 0.3))
        writer.kill()
        writer.join()
        try:
            assert len(await kind(path).resume()) == 10_000
        except (ValueError, StateError):
            broken += 1
    return broken


@asynccontextmanager
async def plain_session(build, path):
    agent = build()
    with open(path) as file:
        await agent.load_state(json.load(file))
    yield agent
    with open(path, "w") as file:
        json.dump(await agent.save_state(), file)


def take_turns(kind, path, turns, start, answered):
    async def turn():
        opened = {Ours: session, Plain: plain_session}[kind]
        async with opened(lambda: build_agent(StandIn([])), path) as agent:
            await asyncio.sleep(0.01)  # The model call.
            await agent.run(task="Hello.")

    start.wait()
    for _ in range(turns):
        try:
            asyncio.run(turn())
        except ValueError:
            continue  # It read a half-written file. That is loud, so it is no lost turn.
        with answered.get_lock():
            answered.value += 1


async def lost_in_races(kind, path, racers, turns):
    """Return how many of the turns that ended without an error are missing, and of how many."""
    await kind(path).fill([])
    start, answered = SPAWN.Barrier(racers), SPAWN.Value("i", 0)
    arguments = (kind, path, turns, start, answered)
    processes = [SPAWN.Process(target=take_turns, args=arguments) for _ in range(racers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert all(process.exitcode == 0 for process in processes)
    try:
        kept = len(await kind(path).resume()) // 2
    except ValueError:
        kept = 0  # Two writers tore the file.
    return answered.value - kept, answered.value
