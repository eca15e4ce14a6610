"""One odd reply does not end a chat. The real clients talk to a server that enforces each rule."""

import json

import pytest
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import SelectorGroupChat, Swarm
from autogen_core import FunctionCall
from autogen_core.models import AssistantMessage, FunctionExecutionResultMessage
from loopback import completion
from strict import anthropic, calling_with, text, tool_use, vllm
from support import FakeModel, agent, scripted, talked, team, weather

from recipes import approvals
from state_persistence import restore, session, snapshot

EMPTY = "[empty message]"


async def turns(build, *tasks):
    for task in tasks:
        async with session(build, "chat.json") as target:
            said = await target.run(task=task)
    return said.messages[-1].to_text()


def sent(server):
    return [message for message in server.requests[-1]["messages"] if message["role"] != "system"]


# ---- Anthropic ----


@pytest.mark.parametrize("blocks", [[], [text("\n\n")]])
async def test_an_empty_reply_after_a_tool_becomes_a_fixed_text(claude, server, blocks):
    server.answer = anthropic([tool_use("weather", city="Bonn")], blocks)

    def build():
        return agent(model=claude, tools=[weather], max_tool_iterations=3)

    assert await turns(build, "Weather?", "Well?") == "Fine."
    assert sent(server)[3] == {"role": "assistant", "content": EMPTY}


async def test_an_empty_reply_is_mended_for_the_member_that_has_not_read_it(claude, server):
    server.answer = anthropic([])
    assert await turns(lambda: team(model=claude, max_turns=1), "Write.", None) == "Fine."
    assert [message["content"] for message in sent(server)] == ["Write.", EMPTY]


async def test_an_empty_reply_is_mended_for_a_member_that_has_read_it(claude, server):
    data = await snapshot(await talked(team(model=scripted("", "What?"), max_turns=2)))
    server.answer = anthropic()
    await restore(target := team(model=claude, max_turns=2), data)
    assert (await target.run()).messages[-1].source == "critic"
    assert sent(server)[1] == {"role": "user", "content": EMPTY}


THINKS_UNASKED = {"type": "thinking", "thinking": "", "signature": "s"}


async def test_an_empty_thought_beside_a_call_is_dropped(claude, server):
    server.answer = anthropic([THINKS_UNASKED, tool_use("weather", city="Bonn")])
    assert await turns(lambda: agent(model=claude, tools=[weather]), "Weather?", "So?") == "Fine."
    assert [block["type"] for block in sent(server)[1]["content"]] == ["tool_use"]


async def test_the_context_of_a_handoff_that_is_not_read_yet_is_mended(claude, server):
    calls = [tool_use("weather", city="Bonn"), {**tool_use("transfer_to_b"), "id": "c2"}]
    server.answer = anthropic([THINKS_UNASKED, *calls])

    def build():
        first = agent("a", claude, tools=[weather], handoffs=["b"])
        return Swarm([first, agent("b", claude, tools=[weather])], max_turns=1)

    assert await turns(build, "Weather?", None) == "Fine."
    assert [block["type"] for block in sent(server)[1]["content"]] == ["tool_use"]


@pytest.mark.parametrize("arguments", ['{"city": "Bo', ""])
async def test_anthropics_client_sends_cut_arguments_as_it_did_before(claude, server, arguments):
    server.answer = anthropic()
    first = agent(model=scripted([FunctionCall("c1", arguments, "weather")]), tools=[weather])
    data = await snapshot(await talked(first))
    await (plain := agent(model=claude, tools=[weather])).load_state(json.loads(data))
    await restore(mended := agent(model=claude, tools=[weather]), data)
    for target in (plain, mended):
        await target.run(task="So?")
    assert server.requests[0] == server.requests[1]


# ---- vLLM and SGLang, and the clients themselves ----


@pytest.mark.parametrize(
    ("stored", "mended"),
    [
        ('{"city": "Kö', {"text": '{"city": "Kö'}),
        ("", {"text": " "}),
        ('["Bonn"]', {"text": '["Bonn"]'}),
        ('{"city": NaN}', {"text": '{"city": NaN}'}),
        ('{"city": "\ud83d', {"text": '{"city": "\ufffd'}),
        ('{"city": "\ud83d!"}', {"city": "\ufffd!"}),
        (r'{"city": "\uDE00\ud83d\ude00\ud83d"}', {"city": "\ufffd😀\ufffd"}),
        (r'{"city": "\\ud83d \ud83d"}', {"city": "\\ud83d \ufffd"}),
    ],
    ids=ascii,
)
async def test_arguments_become_an_object_that_can_be_sent(client, server, stored, mended):
    server.answer = vllm(calling_with(stored))
    assert await turns(lambda: agent(model=client, tools=[weather]), "Weather?", "So?") == "Fine."
    assert json.loads(sent(server)[1]["tool_calls"][0]["function"]["arguments"]) == mended


async def test_an_escaped_surrogate_is_mended_for_anthropics_client_too(claude, server):
    server.answer = anthropic([tool_use("weather", city="\ud83d")])
    assert await turns(lambda: agent(model=claude, tools=[weather]), "Weather?", "So?") == "Fine."
    assert sent(server)[1]["content"][0]["input"] == {"city": "\ufffd"}
    assert sent(server)[2]["content"][0]["content"] == "Sunny in \ufffd"


async def test_a_surrogate_in_a_summary_is_mended_for_the_next_speaker_and_the_selector(
    client, server
):
    server.answer = vllm(completion("a"), calling_with(r'{"city": "\ud83d"}'), completion("b"))

    def build():
        members = [agent("a", client, tools=[weather]), agent("b", client), agent("c", client)]
        return SelectorGroupChat(members, client, max_turns=1)

    assert await turns(build, "Weather?", None) == "Fine."
    assert "a: Sunny in \ufffd" in server.requests[-2]["messages"][0]["content"]
    assert sent(server)[-1]["content"] == "Sunny in \ufffd"


async def test_a_surrogate_in_a_reply_or_a_thought_is_mended(client, server):
    server.answer = vllm(completion("So \ud83d", "weather", city="Bonn"), completion("Oh \ud83d"))
    assert await turns(lambda: agent(model=client, tools=[weather]), "A?", "B?", "C?") == "Fine."
    assert [sent(server)[place]["content"] for place in (1, 4)] == ["So \ufffd", "Oh \ufffd"]


# ---- What stays as it is ----


async def test_sound_messages_keep_their_very_spelling():
    deep = '{"a":' * 300 + "1" + "}" * 300
    spellings = ['{ "a" :1.0}', r'{"a": "\ud83d\ude00 😀 \\ud83d"}', deep]
    calls = [FunctionCall("c", arguments, "weather") for arguments in spellings]
    results = [{"call_id": "c", "name": "weather", "content": ""}] * 3
    first = agent()
    for message in (
        AssistantMessage(source="assistant", content=calls, thought=" Hm. "),
        FunctionExecutionResultMessage(content=results),
        AssistantMessage(source="assistant", content=" 世界😀\n", thought=""),
    ):
        await first.model_context.add_message(message)
    await restore(second := agent(), await snapshot(first))
    assert await second.save_state() == await first.save_state()


async def test_a_snapshot_holds_what_was_said_and_a_teams_thread_keeps_it():
    data = await snapshot(await talked(team(model=scripted(""), max_turns=1)))
    assert EMPTY.encode() not in data
    await restore(target := team(), data)
    manager = (await target.save_state())["agent_states"]["RoundRobinGroupChatManager"]
    assert [TextMessage.load(dump).content for dump in manager["message_thread"]] == ["Hello.", ""]


@pytest.mark.parametrize("in_team", [False, True])
async def test_a_pending_call_runs_with_its_own_arguments_and_the_turn_goes_on(
    client, server, in_team
):
    cities = []

    async def book(city: str) -> str:
        cities.append(city)
        return f"Booked {city}"

    def build():
        options = {"tools": [book], "needs_approval": {"book": True}, "reflect_on_tool_use": True}
        clerk = approvals.AssistantAgent("clerk", client, **options)
        return team([clerk, "critic"], FakeModel(), max_turns=1) if in_team else clerk

    server.answer = vllm(calling_with(r'{"city": "\ud83d"}', "book"))
    async with session(build, "chat.json") as target:
        await approvals.run(target, "Book.")
    with pytest.raises(Exception, match="surrogates not allowed"):  # The new result holds one.
        async with session(build, "chat.json") as target:
            [call] = approvals.pending(target)
            assert call.arguments == r'{"city": "\ud83d"}'
            approvals.approve(target, call.id)
            await approvals.run(target)
    async with session(build, "chat.json") as target:
        assert (await approvals.run(target)).messages[-1].content == "Fine."
    assert cities == ["\ud83d"] and sent(server)[-1]["content"] == "Booked \ufffd"
