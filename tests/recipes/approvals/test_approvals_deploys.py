"""A turn that goes on after a failure, in a new process, or with changed code."""

import json

import pytest
from autogen_agentchat.base import Handoff
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.teams import SelectorGroupChat
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall
from blocks import every_store
from loopback import claude_says
from support import ABILITIES, FakeModel, agent, result, scripted, weather

from recipes.approvals import AssistantAgent, abandon, approve, pending, run
from state_persistence import StateError, restore, session, snapshot


class Selector(FakeModel):
    """Picks the clerk first, and then the critic. It can fail once, after the clerk's answer."""

    def __init__(self, fails):
        super().__init__()
        self.fails = fails

    async def create(self, messages, **options):
        text = str(messages[0].content)
        if self.fails and "Did A1." in text:
            self.fails = False
            raise ConnectionError("The selector is down.")
        return result("critic" if "Did A1." in text else "clerk")


async def test_a_selectors_failure_after_a_guarded_tool_does_not_count_messages_twice(desk):
    def build(fails):
        return SelectorGroupChat(
            [desk.clerk(), agent("critic")],
            Selector(fails),
            allow_repeated_speaker=True,
            termination_condition=MaxMessageTermination(6),
        )

    async with session(lambda: build(False), "whole.json") as team:
        whole = await run(team, "mail:A1")
    async with session(lambda: build(True), "failed.json") as team:
        with pytest.raises(RuntimeError, match="selector is down"):
            await run(team, "mail:A1")
        rest = await run(team)
    answers = [[m.content for m in r.messages if m.type == "TextMessage"] for r in (whole, rest)]
    assert answers[0][1:] == answers[1] and len(answers[1]) == 5


@every_store
async def test_a_guarded_agent_within_a_tool_is_refused_when_the_block_opens(desk, store):
    with pytest.raises(StateError, match="clerk cannot pause within boss"):
        async with store(lambda: agent("boss", tools=[AgentTool(desk.clerk())]), "chat"):
            pytest.fail("the block was opened")


@pytest.mark.parametrize(
    ("name", "is_noted"), [("ask_billing", True), ("transfer_to_billing", False)]
)
async def test_a_paused_handoff_that_was_removed_is_refused_and_can_be_abandoned(
    desk, name, is_noted
):
    calls = [FunctionCall("1", '{"order": "A1"}', "refund"), FunctionCall("2", "{}", name)]
    options = {"tools": [desk.refund], "needs_approval": {"refund": True}}
    handoffs = [Handoff(target="billing", name=name)]
    await run(old := AssistantAgent("clerk", scripted(calls), handoffs=handoffs, **options), "Go.")
    state = json.loads(await snapshot(old))
    for call in [] if is_noted else state["unfinished_turn"]["step"]["calls"]:
        del call["is_handoff"]  # As version 1.2 stored it.

    new = AssistantAgent("clerk", FakeModel(), **options)
    await restore(new, json.dumps(state).encode(), allow_changes=True)
    approve(new, pending(new)[0].id)
    with pytest.raises(StateError, match=f"handoff {name} was removed.*Abandon"):
        await run(new)
    await abandon(new)
    assert desk.ran == [] and b"Transferred" not in await snapshot(new)


@pytest.mark.parametrize("streams", [False, True])
async def test_anthropics_reflection_after_a_pause_is_the_same_request(server, streams):
    anthropic = pytest.importorskip("autogen_ext.models.anthropic", exc_type=ImportError)
    call = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}}
    text = {"type": "text", "text": "Sunny."}
    server.answer = lambda r: claude_says(r, text if len(r["messages"]) > 1 else call)
    models = []

    def build(make=AssistantAgent, **guards):
        info = {**ABILITIES, "family": "unknown"}
        settings = {"model": "m", "api_key": "none", "base_url": server.url, "model_info": info}
        models.append(anthropic.AnthropicChatCompletionClient(**settings))
        options = {"tools": [weather], "handoffs": ["b"], "reflect_on_tool_use": True}
        options |= {"system_message": "Hi.", "model_client_stream": streams}
        return make("a", models[-1], **options, **guards)

    await build(agent).run(task="Oslo?")
    async with session(lambda: build(needs_approval={"weather": True}), "chat.json") as paused:
        await run(paused, "Oslo?")
    async with session(lambda: build(needs_approval={"weather": True}), "chat.json") as resumed:
        approve(resumed, pending(resumed)[0].id)
        await run(resumed)
    assert server.requests[:2] == server.requests[2:] and server.requests[3]["tools"]
    for model in models:
        await model.close()
