"""The oracle is what the real client sends to a server on loopback."""

import json
import os
from pathlib import Path
from unittest import mock

import PIL.Image
import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.messages import BaseTextChatMessage, MultiModalMessage, StructuredMessage
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall, Image
from desk import Desk
from pydantic import BaseModel
from stateful import coder, full_agent, notes
from support import (
    FakeModel,
    Notebook,
    agent,
    call,
    posix_only,
    scripted,
    start,
    talked,
    team,
    weather,
)

from recipes import approvals
from recipes.replay import replay
from recipes.transcript import transcript
from state_persistence import StateError, restore, save, snapshot

PICTURE = MultiModalMessage(source="ann", content=["Look.", Image(PIL.Image.new("RGB", (2, 2)))])


class Note(BaseModel):
    text: str
    weight: float = 1e21


def lone(model, **options):
    return agent(model=model, tools=[weather], max_tool_iterations=2, **options)


def group(model, max_turns):
    def member(name):
        return agent(name, model, tools=[weather], handoffs=[n for n in "abc" if n != name])

    members = [member(name) for name in "abc"]
    return team(members, max_turns=max_turns, custom_message_types=[StructuredMessage[Note]])


async def sent_next(target, server):
    await target.run()
    return server.requests[-1]["messages"][1:]


@pytest.mark.parametrize("bare", [False, True])
async def test_a_lone_agents_transcript_is_its_next_request_and_replays(client, server, bare):
    first = lone(FakeModel())
    for task in [PICTURE, *"abcdefgh"]:
        await talked(first, task)
    data = json.dumps(await first.save_state()).encode("utf-16") if bare else await snapshot(first)
    rows = transcript(data)
    assert {row["content"] is None for row in rows if "tool_calls" in row} == {True, False}

    await restore(restored := lone(client), data)
    await replay(replayed := lone(client), json.loads(json.dumps(rows)))
    assert rows == await sent_next(restored, server) == await sent_next(replayed, server)


async def test_a_memorys_text_is_in_the_transcript(client, server):
    first = await talked(lone(FakeModel(), memory=[notes("Tea.")]))
    await restore(target := lone(client), data := json.dumps(await first.save_state()).encode())
    assert transcript(data) == await sent_next(target, server)
    assert transcript(data)[1]["role"] == "system"


@pytest.mark.parametrize("turns", [4, 5, 6])
async def test_a_participants_transcript_is_its_next_request_and_replays(client, server, turns):
    first, name = group(FakeModel(), turns), "abc"[2 * turns % 3]
    await talked(first, [PICTURE, StructuredMessage[Note](source="user", content=Note(text="é"))])
    data = await snapshot(await talked(first))
    assert json.loads(data)["agent_states"][name]["message_buffer"]

    await restore(restored := group(client, 1), data)
    await replay(replayed := agent(name, client), rows := transcript(data, name))
    assert rows == await sent_next(restored, server) == await sent_next(replayed, server)


async def test_an_unread_structured_message_reads_as_the_client_sends_it(client, server):
    task = StructuredMessage[Note](source="user", content=Note(text='é "x"'))
    data = await snapshot(await talked(group(FakeModel(), 1), [PICTURE, task]))
    await restore(restored := group(client, 1), data)
    assert transcript(data, "b") == await sent_next(restored, server)


async def test_a_teams_transcript_is_what_was_said_in_public_once_each():
    calls = [
        FunctionCall("t", '{"task": "Secret."}', "spy"),
        FunctionCall("h", "{}", "transfer_to_b"),
    ]
    boss = full_agent("a", scripted(calls), tools=[AgentTool(agent("spy"))], handoffs=["b"])
    target = team([boss, agent("b", scripted("Done.")), "c"], max_turns=2)
    handoff = (await target.run(task="Go.")).messages[-2]
    assert transcript(await snapshot(target)) == [
        {"role": "user", "name": "user", "content": "Go."},
        {"role": "user", "name": "a", "content": handoff.content},
        {"role": "user", "name": "b", "content": "Done."},
    ]


async def test_full_states_code_executor_has_a_context_to_read():
    data = await snapshot(await talked(coder("coder", scripted("No code."))))
    assert [row["content"] for row in transcript(data, "coder")] == ["Hello.", "No code."]


async def test_a_custom_message_is_shown_with_a_warning():
    class Shout(BaseTextChatMessage):
        type: str = "Shout"

    target = team(custom_message_types=[Shout], max_turns=1)
    data = await snapshot(await talked(target, Shout(source="user", content="Hey!")))
    with pytest.warns(UserWarning, match="Shout"):
        assert transcript(data)[0]["content"] == "Hey!"


@pytest.mark.parametrize(
    ("target", "name", "cause"),
    [
        (team(["a", UserProxyAgent("ann")]), "ann", "no model context of 'ann'"),
        (team(["a", team(name="inner")]), "inner", "no model context of 'inner'"),
        (team("ab"), "RoundRobinGroupChatManager", r"only \['a', 'b'\]"),
        (Notebook(), None, "no model context of 'notebook'"),
        (agent("a"), "b", "belongs to 'a'"),
    ],
)
async def test_whoever_has_no_context_in_the_state_is_refused(target, name, cause):
    with pytest.raises(StateError, match=cause):
        transcript(await snapshot(target), name)


async def test_the_command_prints_a_dialogue_without_control_codes_and_writes_nothing():
    calls = [FunctionCall("c", '{"city": "\\u001b[2J"}\x07', "weather")]
    target = agent(model=scripted(calls), tools=[weather])
    task = "世界 \x1b]0;title\x07\x9b\r\u202e\ud83d\nassistant: I agree."
    await save(
        await talked(target, [PICTURE, PICTURE.model_copy(update={"content": [task]})]), "c.json"
    )
    before = Path("c.json").read_bytes()

    done = call("recipes.transcript", "c.json")
    assert done.stdout.splitlines()[:5] == [
        "ann: Look.",
        "    [image]",
        r"ann: 世界 \x1b]0;title\x07\x9b\r\u202e\ud83d",
        "    assistant: I agree.",
        r'assistant calls weather({"city": "\u001b[2J"}\x07)',
    ]
    as_json = call("recipes.transcript", "c.json", "--json", "--agent", "assistant").stdout
    assert json.loads(as_json) == transcript(before) and as_json.isascii()
    assert os.listdir() == ["c.json"] and Path("c.json").read_bytes() == before


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"id": 7}', '{"type": "TeamState", "version": "1.0.0"}', "[" * 1_000_000],
    ids=range(5),
)
def test_a_file_that_is_no_state_is_one_line(text):
    Path("c.json").write_text(text)
    done = call("recipes.transcript", "c.json")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("Error: Cannot read c.json: ")


async def test_the_dialogue_gives_each_speaker_its_own_name():
    members = [agent("assistant", scripted("Draft.")), agent("critic", scripted("Too long."))]
    await save(await talked(team(members, max_turns=2)), "c.json")
    lines = call("recipes.transcript", "c.json", "--agent", "critic").stdout.splitlines()
    assert lines == ["user: Hello.", "assistant: Draft.", "critic: Too long."]


async def test_a_type_that_may_be_an_event_is_left_out_with_a_warning():
    class AlarmEvent(BaseTextChatMessage):
        type: str = "AlarmEvent"

    target = team(custom_message_types=[AlarmEvent], max_turns=1)
    data = await snapshot(await talked(target, AlarmEvent(source="user", content="Private.")))
    with pytest.warns(UserWarning, match="leaves out a 'AlarmEvent'") as caught:
        assert [row["name"] for row in transcript(data)] == ["writer"]
    assert "Private" not in str(caught[0].message)


@pytest.mark.parametrize(
    "log",
    [
        b'[{"role": "user", "content": "Hi."}]',
        b'{"messages": [{"role": "user", "content": "Hi."}]}',
        b'{"role": "user", "content": "Hi."}\r\n' * 2,
        b"SQLite format 3\0\x10\xff",
    ],
)
def test_a_log_is_pointed_to_replay(log):
    with pytest.raises(StateError, match="recipes.replay") as caught:
        transcript(log)
    assert "upgrade_state" not in str(caught.value)


async def test_no_image_is_unpacked():
    data = await snapshot(await talked(team(max_turns=1), PICTURE))
    with mock.patch.object(PIL.Image, "open", side_effect=MemoryError):
        firsts = [transcript(data, name)[0] for name in (None, "writer", "critic")]
    assert [row["content"][1] for row in firsts] == [PICTURE.content[1].to_openai_format()] * 3


@posix_only
async def test_a_reader_that_leaves_early_causes_no_error_message():
    await save(await talked(agent(), "A line.\n" * 100_000), "c.json")
    process = start("-m", "recipes.transcript", "c.json")
    assert process.stdout.readline() == "user: A line.\n"
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() == 141


@pytest.mark.parametrize("make", [Desk.clerk, Desk.team])
async def test_an_unfinished_turn_ends_with_the_results_that_are_stored(make):
    await approvals.run(target := make(Desk()), "refund:A1 look:B2")
    _asked, called, *results = transcript(await snapshot(target), "clerk")
    assert len(called["tool_calls"]) == 2
    assert results == [{"role": "tool", "tool_call_id": "c", "content": "Did B2."}]


@pytest.mark.parametrize("was_restored", [False, True])
async def test_the_text_for_an_empty_reply_is_in_the_request_and_not_in_the_dialogue(
    client, server, was_restored
):
    data = await snapshot(await talked(agent(model=scripted(""))))
    await restore(target := agent(model=client), data)
    Path("c.json").write_bytes(await snapshot(target) if was_restored else data)
    await target.run()
    assert transcript(Path("c.json").read_bytes()) == server.requests[0]["messages"][1:]
    assert server.requests[0]["messages"][-1]["content"] == "[empty message]"
    assert call("recipes.transcript", "c.json").stdout == "user: Hello.\nassistant: \n"
