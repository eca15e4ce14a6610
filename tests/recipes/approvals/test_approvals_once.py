"""A guarded tool never runs twice by itself, and a stop stops. tests/web has the kills."""

import asyncio
import os
import shutil
from contextlib import aclosing, suppress
from pathlib import Path

import pytest
import tool_server
from autogen_agentchat.tools import AgentTool
from autogen_core import CancellationToken, FunctionCall
from blocks import every_store
from desk import Desk, both, reply, results
from stuck import PLACES, Stuck
from support import agent, scripted, team

from recipes.approvals import abandon, approve, deny, is_unfinished, pending, run, run_stream
from recipes.checkpoints import checkpointed, history, run_turns
from state_persistence import StateError, load, session

# ruff: noqa: F811
INTERRUPTED = ("This call was interrupted, and may have taken effect.", True)


async def decide_and_run(target, decide=approve):
    for call in pending(target):
        decide(target, call.id)
    return await run(target)


@every_store
@both
@pytest.mark.parametrize(
    ("order", "decide", "outcome", "runs"),
    [
        ("A1", approve, "Did A1.", 1),
        ("bad", approve, "No bad.", 1),
        ("A1", deny, "The person denied this call.", 0),
    ],
)
async def test_after_a_model_error_the_turn_goes_on_from_the_stored_result(
    desk, store, make, order, decide, outcome, runs
):
    async with store(lambda: make(desk), "chat") as target:
        await run(target, f"refund:{order}")
    desk.fails = True
    with pytest.raises(Exception, match="The model is down"):
        async with store(lambda: make(desk), "chat") as target:
            await decide_and_run(target, decide)
    desk.fails, failed = False, desk.requests[-1]
    async with store(lambda: make(desk), "chat") as target:
        assert pending(target) == [] and reply(await run(target)) == outcome
    assert len(desk.ran) == runs and desk.requests[2] == failed


@both
async def test_an_error_that_is_caught_within_the_block_loses_nothing(desk, make):
    async with session(lambda: make(desk), "chat") as target:
        desk.fails = True
        with pytest.raises(Exception, match="The model is down"):
            await run(target, "mail:A1")
        desk.fails = False
        assert is_unfinished(target) and reply(await run(target)) == "Did A1."
    oracle = Desk()
    await run(make(oracle), "mail:A1")
    assert desk.ran == ["A1"] and desk.requests[2:] == oracle.requests[1:]


@both
@pytest.mark.parametrize(("writes", "runs"), [(0, 0), (1, 1)], ids=["before", "after"])
async def test_a_save_that_fails_raises_the_stores_own_error(desk, make, monkeypatch, writes, runs):
    def replace(*paths):
        if not next(allowed, False):
            raise OSError("No space left on device")
        os.rename(*paths)

    allowed = iter([True] * writes)
    async with session(lambda: make(desk), "chat") as target:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "replace", replace)
            await run(target, "mail:A1")
        assert len(desk.ran) == runs and len(desk.requests) == 1 and pending(target) == []
        assert reply(await run(target)) == "Did A1." and desk.ran == ["A1"]


@both
@pytest.mark.parametrize("ending", ["approve", "deny", "abandon"])
async def test_the_file_as_a_kill_would_leave_it_asks_a_person(desk, make, ending):
    async with session(lambda: make(desk), "chat") as target:
        await run(target, "refund:slow")
        [first] = pending(target)
        running = asyncio.create_task(decide_and_run(target))
        await desk.entered.wait()
        shutil.copy("chat", "killed")
        desk.gate.set()
        await running

    async with session(lambda: make(desk), "killed") as target:
        [call] = pending(target)
        assert call.may_have_run and call.id != first.id
        if ending == "abandon":
            await abandon(target)
            await run(target, "Hi.")
        else:
            await decide_and_run(target, approve if ending == "approve" else deny)
    assert results(desk) == [("Did slow.", False) if ending == "approve" else INTERRUPTED]
    assert len(desk.ran) == (2 if ending == "approve" else 1)


async def test_a_tool_that_has_ended_is_saved_while_its_sibling_runs(desk):
    async def is_saved():
        await load(stored := desk.clerk(), "chat")
        return pending(stored) == []

    async with session(desk.clerk, "chat") as clerk:
        running = asyncio.create_task(run(clerk, "mail:A1 look:slow"))
        await desk.entered.wait()
        for _ in range(3000):
            if saved := await is_saved():
                break
            await asyncio.sleep(0.01)
        desk.gate.set()
        await running
    assert saved


async def test_a_sub_agent_that_is_at_work_is_not_saved(desk):
    calls = [
        FunctionCall("a", '{"order": "A1"}', "mail"),
        FunctionCall("b", '{"task": "."}', "spy"),
    ]
    spy = agent(
        "spy", scripted([FunctionCall("c", '{"order": "slow"}', "look")]), tools=[desk.look]
    )
    clerk = desk.clerk(tools=[desk.mail, AgentTool(spy)], needs_approval={})
    clerk._model_client = scripted(calls, "Done.")
    running = asyncio.create_task(run(clerk, "Go."))
    await desk.entered.wait()
    await asyncio.sleep(0.05)  # A save would now refuse the sub-agent's call that has no result.
    desk.gate.set()
    assert reply(await running) == "Done."


@every_store
async def test_several_approvals_at_once_run_the_tool_once(desk, store):
    async def try_to_approve():
        async with store(desk.clerk, "chat") as clerk:
            approve(clerk, call.id)
            await run(clerk)

    async with store(desk.clerk, "chat") as clerk:
        await run(clerk, "refund:A1")
        [call] = pending(clerk)
    tries = await asyncio.gather(*[try_to_approve() for _ in range(3)], return_exceptions=True)
    assert desk.ran == ["A1"] and sum(isinstance(each, StateError) for each in tries) == 2


async def test_a_target_that_is_running_takes_no_second_run_and_no_decision(desk):
    running = asyncio.create_task(run(clerk := desk.clerk(), "mail:slow"))
    await desk.entered.wait()
    for attempt in (run, abandon, decide_and_run):
        with pytest.raises(StateError, match="is running"):
            await attempt(clerk)
    desk.gate.set()
    assert reply(await running) == "Did slow." and desk.ran == ["slow"]


@pytest.mark.parametrize(("task", "writes"), [("look:A", 1), ("refund:A", 1), ("mail:A", 3)])
async def test_only_a_guarded_tool_that_runs_makes_extra_saves(desk, monkeypatch, task, writes):
    written = []
    monkeypatch.setattr(os, "replace", lambda *paths: written.append(os.rename(*paths)))
    async with session(desk.clerk, "chat") as clerk:
        await run(clerk, task)
    assert len(written) == writes


async def test_a_turn_is_one_checkpoint_and_no_undo_revives_an_approval(desk):
    async def turn(task, folder="chat", **options):
        async with checkpointed(desk.clerk, folder, **options) as clerk:
            await (run(clerk, task) if task else decide_and_run(clerk))

    await turn("Hi.")
    await turn("mail:A refund:B")
    first, waiting = history("chat")
    with pytest.raises(StateError, match="not the newest"):
        await turn(None, "fork", at=waiting)
    await turn(None, at=os.path.relpath(waiting))
    assert history("chat") == [first, waiting] and desk.ran == ["A", "B"]

    await turn("refund:C")
    await turn("Hi.", at=first)
    with pytest.raises(StateError, match="not the newest"):
        await turn(None, at=history("chat")[2])
    assert desk.ran == ["A", "B"]


# ---- Stops ----


async def by_stream(target, task, **options):
    return [item async for item in run_stream(target, task, **options)]


@pytest.mark.parametrize(("how", "by_token"), [(run, True), (run, False), (by_stream, True)])
@pytest.mark.parametrize("in_a_team", [False, True])
@pytest.mark.parametrize("place", PLACES)
async def test_a_stop_reaches_whatever_a_plain_target_runs(place, in_a_team, how, by_token, caplog):
    stuck, token, before = Stuck(), CancellationToken(), asyncio.all_tasks()
    target = team([PLACES[place](stuck)]) if in_a_team else PLACES[place](stuck)
    running = asyncio.create_task(how(target, "Go.", cancellation_token=token))
    await asyncio.wait_for(stuck.entered.wait(), 3)
    (token if by_token else running).cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert stuck.cancelled and asyncio.all_tasks() == before and caplog.text == ""


@both
async def test_a_stop_at_any_moment_never_leads_to_a_second_run(make):
    for steps in range(1000):
        desk = Desk()
        running = asyncio.create_task(run(target := make(desk), "mail:A1"))
        for _ in range(steps):
            await asyncio.sleep(0)
        has_ended = not running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        ran = list(desk.ran)
        for _ in range(20):
            await asyncio.sleep(0)
        assert desk.ran == ran
        if is_unfinished(target):
            await decide_and_run(target, deny)
        else:
            assert has_ended or not ran or len(desk.requests) > 1
        assert desk.ran in ([], ["A1"]) and not is_unfinished(target)
        if has_ended:
            return
    pytest.fail("the run never ended")


@both
async def test_a_stream_that_is_closed_stops_its_tool(desk, make):
    async with aclosing(run_stream(target := make(desk), "mail:slow")) as stream:
        await anext(stream), await anext(stream)
        reading = asyncio.create_task(anext(stream))
        await desk.entered.wait()
        reading.cancel()
        await asyncio.wait([reading])
    assert [call.may_have_run for call in pending(target)] == [True]


@pytest.mark.parametrize("how", ["run", "run_turns"])
async def test_a_stop_works_after_a_call_to_a_real_mcp_server(how):
    pytest.importorskip("autogen_ext.tools.mcp", exc_type=ImportError)
    stuck, token = Stuck(), CancellationToken()
    async with tool_server.workbench() as tools:
        clerk = agent("clerk", scripted([FunctionCall("c", "{}", "refund")]), workbench=tools)
        target = team([team([clerk, agent("b", stuck)], name="inner")], max_turns=1)
        if how == "run":
            work = run(target, "Go.", cancellation_token=token)
        else:
            work = anext(run_turns(lambda: target, "run", "Go.", cancellation_token=token))
        running = asyncio.ensure_future(work)
        await asyncio.wait_for(stuck.entered.wait(), 60)
        token.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
    assert stuck.cancelled and Path("refunds").read_text() == "A1\n"
