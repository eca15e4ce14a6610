"""A deploy while a turn is unfinished runs no tool twice, and leaves no chat stuck."""

import pytest
from autogen_agentchat.teams import SelectorGroupChat
from scenes import swarm
from serving import Script, decide, key, listed, new, say, serving, waiting
from support import FakeModel, agent, team, weather

from recipes.approvals import AssistantAgent
from recipes.change_team import carry_over

URL = "sqlite:///sessions.db"


async def test_the_key_of_a_turn_that_left_with_its_agent_is_refused(desk):
    def other():
        return AssistantAgent("other", desk, tools=[desk.mail], runs_once=["mail"])

    desk.fails = True
    async with serving(lambda: team([desk.clerk(), other()], max_turns=1), URL) as client:
        assert (await say(client, chat := await new(client), "mail:A1", **key("k"))).is_error

    async def load(target, data):
        await carry_over(target, data)

    desk.fails = False
    async with serving(lambda: team([other()], max_turns=1), URL, load=load) as client:
        for _ in range(2):
            answer = await say(client, chat, "mail:A1", **key("k"))
            assert answer.status_code == 409 and "abandoned" in answer.text
        assert (await say(client, chat, "Hi.")).json() == {"reply": "Hello."}
    assert desk.ran == ["A1"]


async def test_a_paused_handoff_that_was_removed_is_a_409_until_a_stop():
    def build(model, *handoffs):
        guards = {"tools": [weather], "needs_approval": {"weather": True}}
        return swarm(
            AssistantAgent("b", model, handoffs=list(handoffs), **guards), agent("billing")
        )

    model = Script((None, "weather", "transfer_to_billing"), "Hello.")
    async with serving(lambda: build(model, "billing"), URL) as client:
        chat, id = await waiting(client)
    async with serving(lambda: build(model), URL) as client:
        for approve in (True, False):
            answer = await decide(client, chat, id, approve=approve)
            assert answer.status_code == 409 and "Stop it" in answer.text
        assert (await client.post(f"{chat}/stop")).status_code == 204
        assert (await say(client, chat)).json() == {"reply": "Hello."}


@pytest.mark.parametrize(
    "around",
    [
        lambda clerk: clerk,
        lambda clerk: team(["first", clerk, "last"], max_turns=2),
        lambda clerk: SelectorGroupChat(
            [clerk, agent("b")], FakeModel(), max_turns=1, selector_func=lambda thread: "clerk"
        ),
    ],
    ids=["alone", "round robin", "selector"],
)
async def test_a_stop_frees_a_chat_whose_agent_went_back_to_autogens_class(around):
    def guarded():
        model = Script((None, "weather"))
        return around(AssistantAgent("clerk", model, tools=[weather], needs_approval=rules))

    rules, model = {"weather": True}, FakeModel()
    async with serving(guarded, URL) as client:
        (stopped_before, _), (chat, id) = await waiting(client), await waiting(client)
        await client.post(f"{stopped_before}/stop")
    async with serving(lambda: around(agent("clerk", model)), URL) as client:
        assert (await say(client, chat)).status_code == 409
        answer = await decide(client, chat, id)
        assert answer.status_code == 409 and "Stop it" in answer.text
        assert (await client.post(f"{chat}/stop")).status_code == 204
        for each in (chat, stopped_before):
            assert (await say(client, each, "Next.")).status_code == 200
        assert model.requests[0] == model.requests[1]
        assert await listed(client, chat) == await listed(client, stopped_before)
