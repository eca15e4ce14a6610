"""A guarded tool waits for a decision, and what is in doubt is refused."""

import json
from dataclasses import replace

import pytest
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, SelectorGroupChat
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall, SingleThreadedAgentRuntime
from blocks import every_store
from desk import both, reply, results
from stateful import full_agent, only_tasks
from support import FIXTURES, agent, scripted, talked, team, user_texts

from recipes.approvals import (
    WAITING,
    AssistantAgent,
    Pending,
    abandon,
    approve,
    deny,
    is_unfinished,
    pending,
    run,
)
from recipes.change_team import carry_over
from recipes.checkpoints import run_turns
from recipes.full_state import SocietyOfMindAgent
from recipes.transcript import transcript
from state_persistence import StateError, load, restore, session, snapshot


@every_store
@both
async def test_a_call_waits_across_blocks_and_runs_once_it_is_approved(desk, store, make):
    async with store(lambda: make(desk), "chat") as target:
        assert (await run(target, "refund:A1")).stop_reason == WAITING
    async with store(lambda: make(desk), "chat") as target:
        [call] = pending(target)
        assert replace(call, id="") == Pending("", "clerk", "refund", '{"order": "A1"}', False)
        assert (await run(target)).stop_reason == WAITING and pending(target) == [call]
        approve(target, call.id)
    assert desk.ran == [] and len(desk.requests) == 1
    async with store(lambda: make(desk), "chat") as target:
        assert is_unfinished(target) and pending(target) == []
        assert reply(await run(target)) == "Did A1." and not is_unfinished(target)
    assert desk.ran == ["A1"]


@both
async def test_calls_are_decided_one_by_one_and_a_free_one_does_not_wait(desk, make):
    await run(target := make(desk), "refund:A refund:B look:C mail:D")
    first, second = pending(target)
    assert desk.ran == ["C", "D"]
    approve(target, second.id)
    assert (await run(target)).stop_reason == WAITING and desk.ran == ["C", "D", "B"]
    deny(target, first.id, reason="Too late.")
    await run(target)
    denial = ("The person denied this call. Too late.", True)
    assert results(desk) == [denial, ("Did B.", False), ("Did C.", False), ("Did D.", False)]


async def test_a_team_with_a_runtime_of_its_own_pauses_too(desk):
    (runtime := SingleThreadedAgentRuntime()).start()
    target = team([desk.clerk()], max_turns=1, runtime=runtime)
    result = await run(target, "refund:A1")
    assert (result.stop_reason, result.messages[-1].type) == (WAITING, "ToolCallRequestEvent")
    approve(target, pending(target)[0].id)
    assert reply(await run(target)) == "Did A1."
    await runtime.stop()


@pytest.mark.parametrize("kind", ["alone", "round robin", "selector"])
async def test_abandon_calls_no_model_and_the_same_agent_takes_the_next_task(desk, kind):
    def build():
        if kind == "selector":
            members, only = [desk.clerk(), agent("critic")], scripted("clerk", "clerk")
            return SelectorGroupChat(members, only, max_turns=1)
        return desk.clerk() if kind == "alone" else desk.team()

    async with session(build, "chat") as target:
        await run(target, "refund:A look:B")
    async with session(build, "chat") as target:
        await abandon(target)
        assert len(desk.requests) == 1 and not is_unfinished(target) and pending(target) == []
    async with session(build, "chat") as target:
        assert reply(await run(target, "Hi.")) == "Hello."
    not_run = ("This call was not run, because the turn was abandoned.", True)
    assert results(desk) == [not_run, ("Did B.", False)] and desk.ran == ["B"]
    asked = [m["content"] for m in desk.requests[1] if m["type"] == "UserMessage"]
    assert asked == ["refund:A look:B", "Hi."]


@pytest.mark.parametrize(
    ("arguments", "rule", "asks"),
    [
        ('{"order": 1}', lambda arguments: arguments["order"] > 5, False),
        ('{"order": 9}', lambda arguments: arguments["order"] > 5, True),
        ('{"order": NaN}', lambda arguments: arguments["order"] > 5, True),
        ('{"order": "9"}', lambda arguments: arguments["order"] > 5, True),
        ("{}", lambda arguments: arguments["order"] > 5, True),
        ("{", lambda arguments: False, True),
        ("{}", lambda arguments: None, True),
        ("{}", lambda arguments: 0, True),
        ("{}", None, True),
        ("{}", False, False),
    ],
)
async def test_only_a_rule_that_says_false_lets_a_call_pass(desk, arguments, rule, asks):
    model = scripted([FunctionCall("c", arguments, "refund")])
    clerk = AssistantAgent("clerk", model, tools=[desk.refund], needs_approval={"refund": rule})
    assert ((await run(clerk, "Go.")).stop_reason == WAITING) == asks


async def test_a_call_still_waits_after_its_rule_is_removed(desk):
    await run(old := desk.clerk(), "refund:A1")
    await restore(new := desk.clerk(needs_approval={}, runs_once=()), await snapshot(old))
    assert (await run(new)).stop_reason == WAITING and desk.ran == []


@both
@pytest.mark.parametrize("guards", [{"runs_once": ["refnud"]}, {"runs_once": ["transfer_to_user"]}])
async def test_a_guarded_name_that_is_no_tool_is_refused(desk, make, guards):
    with pytest.raises(StateError, match="clerk guards '"):
        await run(make(desk, handoffs=["user"], **guards), "mail:A1")
    assert desk.requests == []


@pytest.mark.parametrize("guards", [{"needs_approval": ["refund"]}, {"runs_once": "mail"}])
async def test_guards_of_the_wrong_type_are_named(desk, guards):
    with pytest.raises(TypeError, match="such as"):
        desk.clerk(**guards)


@both
async def test_an_approved_tool_that_has_changed_does_not_run_but_can_be_denied(desk, make):
    async def refund(order: str, twice: bool = True) -> str:
        pytest.fail("the tool must not run")

    def changed():
        return make(desk, tools=[refund], runs_once=())

    async with session(lambda: make(desk), "chat") as target:
        await run(target, "refund:A1")
    with pytest.raises(StateError, match="tool refund has changed"):
        async with session(changed, "chat", allow_changes=True) as target:
            approve(target, pending(target)[0].id)
            await run(target)
    async with session(changed, "chat", allow_changes=True) as target:
        deny(target, pending(target)[0].id)
        assert reply(await run(target)) == "The person denied this call."


async def test_autogens_own_run_is_refused(desk):
    with pytest.raises(StateError, match="Use run or run_stream"):
        await desk.clerk().run(task="mail:A1")
    with pytest.raises(RuntimeError, match="Use run or run_stream"):
        await desk.team().run(task="mail:A1")
    assert desk.ran == []


async def test_a_run_that_the_block_would_not_save_is_refused(desk):
    async with session(desk.team, "chat") as target:
        with pytest.raises(StateError, match="the block saves RoundRobinGroupChat"):
            await run(target._participants[0], "mail:A1")
    with pytest.raises(StateError, match="block has ended"):
        await run(target, "mail:A1")
    assert desk.ran == []


def graph(member):
    builder = DiGraphBuilder().add_node(member)
    return GraphFlow(builder.get_participants(), builder.build())


@pytest.mark.parametrize(
    "around",
    [
        graph,
        lambda clerk: team([team([clerk], name="inner")]),
        lambda clerk: agent(tools=[AgentTool(clerk)]),
        lambda clerk: team([clerk, full_agent(tools=[AgentTool(clerk)])]),
        lambda clerk: only_tasks("filter", clerk),
        lambda clerk: SocietyOfMindAgent("s", team([clerk]), scripted()),
    ],
)
async def test_a_place_where_it_could_not_go_on_is_refused(desk, around):
    with pytest.raises(StateError, match="clerk cannot pause within"):
        await run(around(desk.clerk()), "mail:A1")


async def test_run_turns_and_dump_component_refuse_the_class(desk):
    with pytest.raises(StateError, match="run_turns cannot"):
        await anext(run_turns(lambda: team([desk.clerk()], max_turns=1), "run", "mail:A1"))
    with pytest.raises(StateError, match="unguarded"):
        desk.clerk().dump_component()


@both
async def test_a_new_task_and_an_unknown_or_used_id_are_refused(desk, make):
    await run(target := make(desk), "refund:A1")
    with pytest.raises(StateError, match="takes no new task"):
        await run(target, "Hi.")
    [call] = pending(target)
    approve(target, call.id)
    for decide in (approve, deny):
        for id in (call.id, "c", None):
            with pytest.raises(StateError, match="no call waits"):
                decide(target, id)
    assert desk.ran == []


@pytest.mark.parametrize("kind", [agent, full_agent])
@pytest.mark.parametrize("around", [lambda clerk: clerk, lambda clerk: team([clerk], max_turns=1)])
async def test_only_a_finished_chat_changes_its_class(desk, kind, around):
    async def moved(source, clerk):
        await restore(target := around(clerk), await snapshot(source), allow_changes=True)
        return target

    ours = await moved(await talked(around(kind("clerk")), "One."), desk.clerk())
    await run(ours, "refund:A1")
    with pytest.raises(StateError, match="clerk's turn is unfinished"):
        await moved(ours, kind("clerk"))
    with pytest.raises(ValueError):  # AutoGen's own call fails too.
        await around(kind("clerk")).load_state(await ours.save_state())
    await abandon(ours)
    await moved(ours, back := kind("clerk"))
    assert await user_texts(back) == ["One.", "refund:A1"]


@both
async def test_transcript_reads_an_unfinished_turn(desk, make):
    await run(target := make(desk), "refund:A1")
    asked, called = transcript(await snapshot(target), "clerk")
    assert asked["content"] == "refund:A1"
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"order": "A1"}


async def test_a_waiting_call_is_carried_into_a_changed_team_or_dropped_with_its_agent(desk):
    await run(old := desk.team(), "refund:A1")
    new = team(["editor", desk.clerk()], desk, max_turns=1, name="desk")
    await carry_over(new, await snapshot(old), renamed={"critic": "editor"})
    approve(new, pending(old)[0].id)
    assert reply(await run(new)) == "Did A1."
    changes = await carry_over(team(["critic"]), await snapshot(old))
    assert "clerk's unfinished turn was dropped" in changes


async def test_a_stored_unfinished_turn_keeps_opening(desk):
    await load(target := desk.team(), FIXTURES / "format-1-unfinished.json")
    [call] = pending(target)
    approve(target, call.id)
    result = await run(target)
    assert reply(result) == "Did A1. Did B2." and desk.ran == ["A1"]
    assert result.stop_reason == "Maximum number of turns 2 reached."


async def test_a_turn_that_the_teams_own_run_has_passed_can_only_be_abandoned(desk):
    await run(target := team([desk.clerk(), "critic"], desk, max_turns=1), "refund:A1")
    await target.run(task="Meanwhile.")  # Only the critic speaks.
    approve(target, pending(target)[0].id)
    with pytest.raises(StateError, match=r"own run\(\) took it further"):
        await run(target)
    await abandon(target)
    await run(target, "Hi.")
    heard = ["refund:A1", "Meanwhile.", "Hello.", "Hi."]
    assert await user_texts(target._participants[0]) == heard and desk.ran == []


async def test_a_handoff_beside_an_abandoned_call_does_not_claim_to_have_happened(desk):
    await run(clerk := desk.clerk(handoffs=["user"]), "refund:A1 transfer_to_user:now")
    await abandon(clerk)
    await run(clerk, "Hi.")
    assert results(desk) == [("This call was not run, because the turn was abandoned.", True)] * 2
