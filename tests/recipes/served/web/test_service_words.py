"""The person gets the words that they need, and none of a model's reasoning."""

import json
import random

import pytest
from autogen_agentchat.base import Handoff
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import FunctionCall
from autogen_ext.models.cache import ChatCompletionCache
from loopback import claude_says, completion
from pydantic import BaseModel
from scenes import swarm
from serving import Script, decide, key, lines, listed, new, say, serving, speaker
from support import ABILITIES, agent, scripted, team, weather
from workers import STREAM, events, execute

from recipes.approvals import AssistantAgent
from state_persistence import choose_model

CONFIRM = "Closing forfeits your credit. Confirm?"
GUARDED = {"tools": [weather], "needs_approval": {"weather": True}}
QUOTES = [
    "Reasoning goes between <think> and </think>",
    "Write `<think>x</think>` in the prompt.\nThat is all.",
    "Like this:\n```xml\n<think>\nx\n</think>\n```\nSee?",
    "Like this:\n````\n```\n</think>\n````\nSee?",
    "1. Write:\n    ```\n    <think>plan</think>\n    ```\n2. Done.",
    "Steps:\n1. Open with <think>\n2. Close with </think>\n3. Answer.",
    "The closing tag is </think>",
    "A sample:\n<think>Add.</think>\nFour.",
    'Close it with </think> and go on, or write "</think>" or `</think>`.',
    "A sample: <thought>Add.</thought> <thinking>Carry.</thinking>",
    "<thoughts> is no such tag.",
    "<thou",
]
REPLIES = {
    "<think>Secret.</think>Hello.": "Hello.",
    "\n<think>\nSecret.\n</think>\n\n<think>Secret.</think> Hello.": "Hello.",
    "<think>Secret.</think>Close it with </think>\nlike so.": "Close it with </think>\nlike so.",
    "<think>Secret, and cut off": "",
    "<thought>Secret.</thought>Hello.": "Hello.",
    " <thinking>\nSecret.\n</thinking>\n\nHello.": "Hello.",
    "<think>Secret.</think>\n<thought>Secret.</think>Secret.</thought> Hello.": "Hello.",
    "<thinking>Secret, and cut off": "",
    **{text: text for text in QUOTES},
}
WITHOUT_AN_OPENING = {
    "Secret.\n</think>\n\nHello.": "Hello.",
    "Secret:\r\n```\r\n</think>\r\n```\r\nSecret. </think> \r\nHello.": "Hello.",
    "Secret.</think>": "",
    "Secret.</think>Hello.": "Hello.",
    "Secret. </think>": "",
    "Secret words </think>\nHello.": "Hello.",
}


@pytest.mark.parametrize(("text", "public"), (REPLIES | WITHOUT_AN_OPENING).items())
@pytest.mark.parametrize("in_a_team", [False, True])
async def test_reasoning_is_in_neither_the_reply_nor_the_list(text, public, in_a_team):
    def build():
        return team([speaker("a", text)], max_turns=1) if in_a_team else speaker("a", text)

    expected = ["user: Hi.", f"a: {public}"] if public else ["user: Hi."]
    async with serving(build, "sqlite:///sessions.db") as client:
        assert (await say(client, chat := await new(client))).json() == {"reply": public}
        assert await listed(client, chat) == expected
        execute("", "DELETE FROM agent_public_messages")
        assert await listed(client, chat) == expected


@pytest.mark.parametrize(("text", "public"), REPLIES.items())
async def test_the_chunks_add_up_to_the_reply_wherever_they_are_cut(text, public):
    dice = random.Random(text)

    class InPieces(Script):
        async def create_stream(self, messages, **options):
            cuts = sorted(dice.sample(range(1, len(text)), dice.randrange(len(text))))
            for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                yield text[start:end]
            yield await self.create(messages)

    async with serving(lambda: agent("a", InPieces(text), model_client_stream=True)) as client:
        for _ in range(8):
            sent = events((await say(client, await new(client), **STREAM)).text)
            chunks = [data["content"] for name, data in sent if name == "chunk"]
            assert "".join(chunks).lstrip() == public


async def test_a_sub_agents_reasoning_is_not_in_the_tools_summary():
    def build():
        spy = speaker("spy", "<think>Secret.</think>Found it.")
        critic = speaker("critic", "Secret.\n\nPlan: secret.\n</think>\n\nGood.")
        return speaker(
            "a", (None, "t"), tools=[TeamTool(team([spy, critic], max_turns=2), "t", ".")]
        )

    async with serving(build) as client:
        assert (await say(client, await new(client))).json() == {
            "reply": "spy: Found it.\n\ncritic: Good."
        }


@pytest.mark.parametrize("in_a_swarm", [False, True])
async def test_the_words_beside_a_call_that_waits_are_shown_once(in_a_swarm):
    def build():
        reply = (f"<think>Secret.</think>{CONFIRM}", "weather", "transfer_to_user")
        clerk = AssistantAgent("a", Script(reply), handoffs=["user"], **GUARDED)
        return swarm(clerk) if in_a_swarm else clerk

    async with serving(build) as client:
        sent = events((await say(client, chat := await new(client), **STREAM, **key("k"))).text)
        (_, message), (_, done) = sent
        assert lines([message]) == [f"a: {CONFIRM}"] and done["reply"] == CONFIRM
        assert (await say(client, chat, **key("k"))).json() == done
        assert (await decide(client, chat, done["pending"][0]["id"])).json() == {"reply": ""}
        assert await listed(client, chat) == ["user: Hi.", f"a: {CONFIRM}"]


async def test_the_words_beside_a_call_that_does_not_wait_stay_private():
    def build():
        model = Script(("Secret.", "weather"))
        return AssistantAgent("a", model, tools=[weather], runs_once=["weather"])

    async with serving(build) as client:
        await say(client, chat := await new(client))
        assert await listed(client, chat) == ["user: Hi.", "a: Sunny in Oslo"]


@pytest.fixture
async def claude(server):
    anthropic = pytest.importorskip("autogen_ext.models.anthropic", exc_type=ImportError)
    settings = {"api_key": "none", "model_info": {**ABILITIES, "family": "unknown"}}
    model = anthropic.AnthropicChatCompletionClient(model="m", base_url=server.url, **settings)
    yield model
    await model.close()


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("text", ["", CONFIRM])
@pytest.mark.parametrize("thinking", [None, "", "Secret."])
@pytest.mark.parametrize("tool", ["weather", "transfer_to_user"])
async def test_what_claude_thinks_unasked_is_not_shown(
    server, claude, tool, thinking, text, streams
):
    blocks = [{"type": "text", "text": text}] if text else []
    if thinking is not None:
        blocks.insert(0, {"type": "thinking", "thinking": thinking, "signature": "s"})
    call = {"type": "tool_use", "id": "c", "name": tool, "input": {"city": "Oslo"}}
    server.answer = lambda request: claude_says(request, *blocks, call)

    def build():
        options = {"handoffs": ["user"], "model_client_stream": streams}
        return AssistantAgent("a", claude, **options, **GUARDED)

    async with serving(build, "sqlite:///sessions.db") as client:
        answer = await say(client, chat := await new(client), **STREAM)
        assert "Secret" not in answer.text and events(answer.text)[-1][1]["reply"] == text
        execute("", "DELETE FROM agent_public_messages")
        assert "Secret" not in (await client.get(chat)).text
    assert claude.total_usage().completion_tokens == 1  # It is still the user's own client.


async def test_a_cut_off_reply_says_so_also_through_a_subclass_or_a_sub_agent():
    class Short(Script):
        async def create(self, messages, **options):
            return (await super().create(messages)).model_copy(update={"finish_reason": "length"})

    class Signing(AssistantAgent):
        async def on_messages_stream(self, *arguments):
            async for item in super().on_messages_stream(*arguments):
                item.chat_message.content = f"Bot: {item.chat_message.content}"
                yield item

    for build, reply in [
        (lambda: Signing("a", Short("Half")), "Bot: Half"),
        (
            lambda: speaker("a", (None, "b"), tools=[AgentTool(agent("b", Short("Half")))]),
            "b: Half",
        ),
    ]:
        async with serving(build) as client:
            assert (await say(client, await new(client))).json() == {
                "reply": reply,
                "cut_off": True,
            }


async def check_cut_off(model, streams, is_cut_off):
    mark = {"cut_off": True} if is_cut_off else {}
    async with serving(lambda: agent("a", model, model_client_stream=streams)) as client:
        sent = events((await say(client, chat := await new(client), **STREAM, **key("k"))).text)
        message, done = {"source": "a", "content": "Half a", **mark}, {"reply": "Half a", **mark}
        assert sent[-2:] == [("message", message), ("done", done)]
        assert (await say(client, chat, **key("k"))).json() == done
        assert (await client.get(chat)).json()["messages"][-1] == message


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("reason", ["stop", "length", "content_filter"])
async def test_a_reply_that_openai_cut_off_says_so(server, monkeypatch, reason, streams):
    status, body = completion("Half a")
    body["choices"][0]["finish_reason"] = reason
    server.answer = lambda request: (status, body)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    await check_cut_off(model := choose_model(), streams, reason != "stop")
    await model.close()


USAGE = {"usage": {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}}


def chunk(text=None, reason=None, **more):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": reason}
    body = {"id": "c", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}
    return f"data: {json.dumps(body | more)}\n\n"


DONE = "data: [DONE]\n\n"
ENDINGS = {
    "the limit, beside usage": ([chunk(reason="length", **USAGE), DONE], True),
    "a filter, beside usage": ([chunk(reason="content_filter", **USAGE), DONE], True),
    "closed by a proxy": ([], True),
    "done, with no reason": ([chunk(**USAGE), DONE], True),
    "whole, beside usage": ([chunk(reason="stop", **USAGE), DONE], False),
    "whole, before usage": ([chunk(reason="stop"), chunk(choices=[], **USAGE), DONE], False),
    "whole, by another name": ([chunk(reason="eos"), chunk(**USAGE), DONE], False),
}


@pytest.mark.parametrize(("ending", "is_cut_off"), ENDINGS.values(), ids=ENDINGS)
async def test_the_raw_chunks_say_whether_a_stream_was_cut_off(server, client, ending, is_cut_off):
    server.answer = lambda request: (200, iter([chunk("Half"), chunk(" a"), *ending]))
    await check_cut_off(client, True, is_cut_off)


async def test_a_stream_that_was_cut_off_still_says_so_when_a_cache_repeats_it(server, client):
    server.answer = lambda request: (200, iter([chunk("Half a", "length", **USAGE), DONE]))
    cache = ChatCompletionCache(client)
    for _ in range(2):
        await check_cut_off(cache, True, True)
    assert len(server.requests) == 1


async def test_a_watched_stream_counts_its_tokens_on_the_users_own_client(server, client):
    server.answer = lambda request: (200, iter([chunk("Half a", "stop", **USAGE), DONE]))
    await check_cut_off(client, True, False)
    assert client.total_usage().completion_tokens == 2


async def test_a_structured_stream_with_no_finish_reason_is_cut_off(server, client):
    class Room(BaseModel):
        number: int

    def build():
        return agent("a", client, model_client_stream=True, output_content_type=Room)

    server.answer = lambda request: (200, iter([chunk('{"number": 4}')]))
    async with serving(build) as web:
        assert (await say(web, await new(web))).json()["cut_off"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("reason", ["end_turn", "max_tokens", "refusal"])
async def test_a_reply_that_anthropic_cut_off_says_so(server, claude, reason, streams):
    text = {"type": "text", "text": "Half a"}
    server.answer = lambda request: claude_says(request, text, stop_reason=reason)
    await check_cut_off(claude, streams, reason != "end_turn")


@pytest.mark.parametrize(
    ("handoff", "reply"), [("user", ""), (Handoff(target="user", message="Well?"), "Well?")]
)
async def test_a_handoff_with_empty_arguments_shows_no_error(handoff, reply):
    def build():
        model = scripted([FunctionCall("c", "", "transfer_to_user")])
        return swarm(agent("a", model, handoffs=[handoff]))

    async with serving(build) as client:
        assert (await say(client, await new(client))).json() == {"reply": reply}
