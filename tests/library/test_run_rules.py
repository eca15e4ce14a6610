"""Termination conditions, runs that broke off, and objects that are used again."""

import asyncio
import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
from autogen_agentchat.agents import SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.conditions import (
    ExternalTermination,
    MaxMessageTermination,
    TextMentionTermination,
)
from autogen_agentchat.messages import BaseChatMessage
from autogen_agentchat.teams import (
    DiGraphBuilder,
    GraphFlow,
    MagenticOneGroupChat,
    SelectorGroupChat,
)
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import CancellationToken, FunctionCall
from blocks import every_store
from stateful import Counter, fact, notes, panel
from stuck import Stuck
from support import FakeModel, Notebook, agent, scripted, talked, team, user_texts, weather

from recipes import approvals
from state_persistence import StateError, load, session, snapshot


async def speakers(target, task="Go."):
    return [
        m.source for m in (await target.run(task=task)).messages if isinstance(m, BaseChatMessage)
    ]


# ---- Conditions ----


async def test_one_users_word_does_not_end_anothers_run():
    both = TextMentionTermination("APPLE") & TextMentionTermination("BERRY")
    stuck = Stuck()
    async with (
        session(lambda: team([agent("a", stuck)], termination_condition=both), "ann") as ann,
        session(lambda: team(termination_condition=both), "bob") as bob,
    ):
        running = asyncio.create_task(ann.run(task="APPLE"))
        await stuck.entered.wait()
        assert len(await speakers(bob, "BERRY")) == 4
        stuck.released.set()
        await running


async def test_concurrent_runs_may_share_a_condition_that_counts():
    stop = MaxMessageTermination(3) | TextMentionTermination("END")

    async def turn(number):
        async with session(lambda: team(termination_condition=stop), f"{number}") as target:
            return len(await speakers(target))

    assert await asyncio.wait_for(asyncio.gather(*map(turn, range(30))), 60) == [3] * 30


class OwnCounter(MaxMessageTermination):
    pass


@pytest.mark.parametrize("kind", [MaxMessageTermination, OwnCounter])
async def test_a_counter_starts_afresh_after_another_chats_error(kind):
    stop = kind(3)
    with pytest.raises(RuntimeError):
        async with session(lambda: failing_round_robin(termination_condition=stop), "ann") as ann:
            await talked(ann)
    async with session(lambda: team(termination_condition=stop), "bob") as bob:
        assert len(await speakers(bob)) == 3


async def test_a_condition_of_ones_own_is_not_reset_under_another_open_block():
    stop = OwnCounter(1)
    async with session(lambda: team(termination_condition=stop), "ann"):
        stop._message_count = 1
        async with session(lambda: team(termination_condition=stop), "bob"):
            assert stop.terminated


async def test_a_stop_button_works_also_if_it_was_pressed_between_two_blocks():
    button = ExternalTermination()
    shared = team(termination_condition=MaxMessageTermination(9) | button)
    async with session(lambda: shared, "chat"):
        assert len(await speakers(shared)) == 4
    button.set()
    async with session(lambda: shared, "chat"):
        assert await speakers(shared) == ["user"]


# ---- A run that broke off ----


def failing_round_robin(**options):
    return team([agent("draft"), agent("review", scripted()), agent("publish")], **options)


def failing_graph():
    builder = DiGraphBuilder()
    nodes = [agent("draft"), agent("review", scripted()), agent("publish")]
    for node in nodes:
        builder.add_node(node)
    builder.add_edge(*nodes[:2]).add_edge(*nodes[1:])
    return GraphFlow(nodes, builder.build())


FAILING = {
    "round robin": failing_round_robin,
    "graph": failing_graph,
    "selector": lambda: SelectorGroupChat([agent(n) for n in "abc"], scripted("a"), max_turns=3),
    "magentic": lambda: MagenticOneGroupChat([agent("a")], scripted()),
    "society": lambda: SocietyOfMindAgent("s", failing_round_robin(), FakeModel()),
}


@pytest.mark.parametrize("run", [talked, approvals.run])
@pytest.mark.parametrize("kind", FAILING)
async def test_a_caught_error_keeps_the_stored_chat_and_names_both_cures(kind, run):
    async with session(FAILING[kind], "chat"):
        pass
    before = Path("chat").read_bytes()
    with pytest.raises(StateError, match="last run broke off.* leave the block.*checkpoints"):
        async with session(FAILING[kind], "chat") as target:
            with pytest.raises((RuntimeError, ValueError)):
                await run(target, "Go.")
    assert Path("chat").read_bytes() == before


async def test_a_run_that_was_cancelled_is_not_saved():
    stuck = Stuck()
    with pytest.raises(StateError, match="last run broke off"):
        async with session(lambda: team([agent("a", stuck)]), "chat") as target:
            running = asyncio.create_task(approvals.run(target, "Go."))
            await stuck.entered.wait()
            running.cancel()
            await asyncio.wait([running])


async def test_a_team_that_was_reset_after_the_error_is_saved():
    async with session(failing_round_robin, "chat") as target:
        with suppress(RuntimeError):
            await talked(target)
        await target.reset()
    assert os.path.isfile("chat")


async def test_ctrl_d_is_saved_and_its_count_does_not_shorten_the_next_run():
    def hang_up(prompt):
        raise EOFError

    def build(ask):
        return lambda: team([agent("a"), UserProxyAgent("person", input_func=ask)], max_turns=2)

    async with session(build(hang_up), "chat") as target:
        with pytest.raises(RuntimeError, match="user input"):
            await talked(target)
    assert '"current_turn":1' in Path("chat").read_text()
    async with session(build(lambda prompt: "Thanks."), "chat") as target:
        assert await speakers(target) == ["user", "a", "person"]


def calls(name, *tasks):
    return [FunctionCall(task, json.dumps({"task": task}), name) for task in tasks]


async def test_a_team_in_a_tool_goes_back_to_before_its_failed_call():
    inner = team([agent("draft"), agent("review", scripted("Good."))], max_turns=2)
    model = scripted(calls("ask", "First."), calls("ask", "Second."))
    async with session(
        lambda: agent(model=model, tools=[TeamTool(inner, "ask", ".")]), "c"
    ) as boss:
        await talked(boss)
        before = await snapshot(inner)
        assert "No more mock" in (await boss.run(task="Again.")).messages[-1].to_text()
        assert await snapshot(inner) == before


async def test_two_calls_of_one_sub_agent_run_one_after_the_other():
    async def slow(city: str) -> str:
        await asyncio.sleep(0.01)
        return await weather(city)

    own_calls = [[FunctionCall(id, '{"city": "Oslo"}', "slow")] for id in "xy"]
    helper = agent("helper", scripted(*own_calls), tools=[slow])
    model = scripted(calls("helper", "One.", "Two."))
    async with session(lambda: agent(model=model, tools=[AgentTool(helper)]), "chat") as boss:
        await talked(boss)
    kinds = [message.type[:4] for message in await helper.model_context.get_messages()]
    assert kinds == ["User", "Assi", "Func"] * 2 and await user_texts(helper) == ["One.", "Two."]


# ---- One object, one conversation ----


@every_store
@pytest.mark.parametrize("make", [lambda model: team(model=model), panel])
async def test_one_team_for_one_chat_sends_the_requests_of_one_that_never_stopped(store, make):
    shared, oracle = make(reused := FakeModel()), make(never_stopped := FakeModel())
    for text in ("One.", "Two.", "Three."):
        async with store(lambda: shared, "chat"):
            await talked(shared, text)
        await talked(oracle, text)
    assert reused.requests == never_stopped.requests


async def test_a_team_that_is_used_again_after_a_failed_block_gives_the_speaker_its_turn():
    shared = team([agent("a"), agent("b", model := scripted("One."))], max_turns=2)
    async with session(lambda: shared, "chat"):
        await talked(shared)
    with pytest.raises(RuntimeError):
        async with session(lambda: shared, "chat"):
            await talked(shared)
    model.chat_completions.append("Two.")
    async with session(lambda: shared, "chat"):
        assert await speakers(shared) == ["user", "a", "b"]


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (agent, lambda shared: shared),
        (team, lambda shared: shared),
        (notes, lambda shared: agent(memory=[shared])),
        (Counter, lambda shared: agent(tools=[shared])),
        (lambda: Notebook(notes="Secret."), lambda shared: shared),
    ],
)
async def test_the_words_of_a_deleted_file_are_not_written_again(make, use):
    shared = make()
    async with session(lambda: use(shared), "chat") as target:
        await talked(target, "Secret.")
        if make is notes:
            await shared.add(fact("Secret."))
    os.remove("chat")
    with pytest.raises(StateError, match="still holds a conversation that is no longer stored"):
        async with session(lambda: use(shared), "chat"):
            pytest.fail("the block must not run")


async def test_an_emptied_or_plainly_loaded_agent_may_start_a_file():
    async with session(agent, "chat") as used:
        await talked(used)
    await load(loaded := agent(), "chat")
    os.remove("chat")
    await used.on_reset(CancellationToken())
    async with session(lambda: used, "chat"), session(lambda: loaded, "copy"):
        pass
    assert "Hello." in Path("copy").read_text() and "Hello." not in Path("chat").read_text()
