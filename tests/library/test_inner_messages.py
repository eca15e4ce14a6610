"""A custom agent's inner messages stay private, and its answers stay public."""

import json
from pathlib import Path

import pytest
from autogen_agentchat.agents import BaseChatAgent
from autogen_agentchat.base import Response
from autogen_agentchat.messages import TextMessage
from support import agent, scripted, talked, team

from recipes.change_team import carry_over
from recipes.transcript import transcript
from state_persistence import session, snapshot


class Thinker(BaseChatAgent):
    produced_message_types = (TextMessage,)

    def __init__(self, name="thinker"):
        super().__init__(name, "Thinks first.")

    async def on_messages(self, messages, cancellation_token):
        inner = [TextMessage(source=name, content="Secret.") for name in (self.name, "user", "a")]
        return Response(
            chat_message=TextMessage(source=self.name, content="Done."), inner_messages=inner
        )

    async def on_reset(self, cancellation_token):
        pass


def said(data):
    return [f"{row['name']}: {row['content']}" for row in transcript(data)]


TEAMS = {
    "alone": (lambda: team([Thinker()], max_turns=1), ["thinker: Done."]),
    "pair": (
        lambda: team([agent("a", scripted("Hi.")), Thinker()], max_turns=2),
        ["a: Hi.", "thinker: Done."],
    ),
    "nested": (
        lambda: team(
            [team([Thinker()], max_turns=1, name="inner"), agent("a", scripted("Hi."))], max_turns=2
        ),
        ["thinker: Done.", "a: Hi."],
    ),
}


@pytest.mark.parametrize("kind", TEAMS)
async def test_a_transcript_has_the_answers_of_each_block_and_no_inner_message(kind):
    build, answers = TEAMS[kind]
    for _ in range(2):
        async with session(build, "chat") as target:
            await talked(target)
    assert said(Path("chat").read_bytes()) == ["user: Hello.", *answers] * 2


@pytest.mark.parametrize("is_bare", [False, True])
async def test_a_state_with_no_note_shows_what_another_member_was_sent(is_bare):
    target = await talked(team([Thinker(), agent("a", scripted("Hi."))], max_turns=2))
    data = json.dumps(await target.save_state()).encode() if is_bare else await snapshot(target)
    assert said(data) == ["user: Hello.", "thinker: Done.", "a: Hi."]


async def test_a_newcomer_gets_no_inner_message():
    async with session(TEAMS["alone"][0], "chat") as target:
        await talked(target)
    await carry_over(new := team([Thinker(), agent("a")]), Path("chat").read_bytes())
    unread = (await new.save_state())["agent_states"]["a"]["message_buffer"]
    assert [message["content"] for message in unread] == ["Hello.", "Done."]
