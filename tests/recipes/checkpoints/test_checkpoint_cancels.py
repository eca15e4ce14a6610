"""A cancel stops the turn wherever it is, and nothing of the turn is stored."""

import asyncio

import pytest
from autogen_core import CancellationToken
from filelock import FileLock
from stuck import PLACES, Stuck, calling
from support import team

from recipes.checkpoints import history, run_turns


async def run(build, **options):
    return [result async for result in run_turns(build, "run", "Begin.", limit=1, **options)]


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("place", PLACES)
async def test_a_cancel_reaches_whatever_is_running(place, by_token, caplog):
    stuck, token, before = Stuck(), CancellationToken(), asyncio.all_tasks()
    options = {"cancellation_token": token} if by_token else {}
    running = asyncio.create_task(run(lambda: team([PLACES[place](stuck)], max_turns=1), **options))
    await asyncio.wait_for(stuck.entered.wait(), 3)
    (token if by_token else running).cancel()
    with pytest.raises(asyncio.CancelledError):
        await running

    assert stuck.cancelled and history("run") == []
    assert asyncio.all_tasks() == before and caplog.text == ""
    assert len(await run(lambda: team(max_turns=1))) == 1  # The lock is free.


async def test_a_cancel_at_any_step_of_the_event_loop_starts_no_tool_afterwards():
    for steps in range(1000):
        stuck = Stuck()
        member = calling("wait", tools=[stuck.wait])
        running = asyncio.create_task(run(lambda member=member: team([member], max_turns=1)))
        for _ in range(steps):
            await asyncio.sleep(0)
        was_in_the_tool = stuck.entered.is_set()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert stuck.cancelled == stuck.entered.is_set() and history("run") == []
        if was_in_the_tool:
            return
    pytest.fail("the tool was never reached")


async def test_a_token_also_ends_the_wait_for_the_lock():
    await run(lambda: team(max_turns=1))
    with FileLock("run/checkpoints.lock"), pytest.raises(asyncio.CancelledError):
        token = CancellationToken()
        asyncio.get_running_loop().call_later(0.05, token.cancel)
        await run(pytest.fail, cancellation_token=token)
