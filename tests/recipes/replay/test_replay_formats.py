"""The logs that people really have: Chat Completions, AutoGen 0.2 to 0.5, Studio and samples."""

import copy
import json

import PIL.Image
import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import SelectorGroupChat, Swarm
from autogen_core import FunctionCall, Image
from autogen_core.models import AssistantMessage, FunctionExecutionResultMessage, UserMessage
from logs import dumps, history, replay_in_doubt
from openai.types.chat import ChatCompletionMessage
from support import FakeModel, agent, scripted, team, weather

from recipes.replay import replay
from state_persistence import StateError

PICTURE = Image(PIL.Image.new("RGB", (2, 2), "red")).to_openai_format()


def row(role, content, name=None, **more):
    return {"role": role, "content": content, **({"name": name} if name else {}), **more}


def call(id, name="weather", arguments='{"city":  "Köln"}'):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text(content):
    return {"type": "text", "text": content}


async def sent_again(rows, client, server):
    await replay(target := agent("helper", client), rows)
    await target.run()
    return server.requests[-1]["messages"][1:]


async def test_the_real_client_sends_a_chat_completions_log_again(client, server):
    rows = [
        row("user", [text("Where?"), PICTURE, text("And how?")], "user"),
        row("assistant", None, tool_calls=[call("a"), call("b"), call("b")]),
        *(row("tool", f"Result {n}", tool_call_id=id) for n, id in enumerate("bab")),
        row("assistant", "Once more.", tool_calls=[call("a", arguments='{ "n" :1.0}')]),
        row("tool", "", tool_call_id="a"),
        row("assistant", "Sunny."),
    ]
    untouched = copy.deepcopy(rows)
    assert await sent_again(rows, client, server) == untouched == rows


async def test_looser_spellings_are_sent_as_the_api_wants_them(client, server):
    rows = [
        row("user", [text("Hi.")], tool_calls=None),
        {"role": "assistant", "tool_calls": [call("a", arguments={"city": "Köln"})]},
        row("user", "Hurry."),  # The result came late.
        row("tool", [text("One"), text("Two")], "weather"),
        row("assistant", "", function_call={"name": "clock", "arguments": "{}"}),
        row("function", None, "clock"),
        row("assistant", None, tool_calls=[]),
    ]
    assert await sent_again(rows, client, server) == [
        row("user", "Hi.", "user"),
        row("assistant", None, tool_calls=[call("a", arguments='{"city": "Köln"}')]),
        row("tool", "One\nTwo", tool_call_id="a"),
        row("user", "Hurry.", "user"),
        row("assistant", None, tool_calls=[call("call_5_0", "clock", "{}")]),
        row("tool", "", tool_call_id="call_5_0"),
        row("assistant", "[empty message]"),
    ]


async def test_a_call_at_the_end_keeps_its_text_and_is_marked_interrupted(client, server):
    rows = [row("assistant", "Checking.", tool_calls=[call("a")])]
    calls, result = await sent_again(rows, client, server)
    assert calls == rows[0] and result["tool_call_id"] == "a" and "interrupted" in result["content"]


async def test_in_a_team_a_result_goes_to_its_caller_whatever_the_tool_is_called(client, server):
    rows = [
        row("user", "Plan.", "user"),
        row("assistant", None, "writer", tool_calls=[call("a", "critic")]),
        row("tool", "Private.", "critic", tool_call_id="a"),
        row("assistant", "Draft.", "writer"),
    ]
    await replay(target := team(model=client, max_turns=2), rows)
    await target.run()
    critic, writer = ([m["content"] for m in r["messages"][1:]] for r in server.requests)
    assert critic == ["Plan.", "Draft."]
    assert writer == ["Plan.", None, "Private.", "Draft.", "Fine."]


async def test_a_swarm_whose_rows_end_in_a_handoffs_result_goes_on_with_its_target():
    rows = [
        row("assistant", None, "a", tool_calls=[call("h", "transfer_to_b")]),
        row("tool", "Transferred.", tool_call_id="h"),
    ]
    await replay(swarm := Swarm([agent("a", handoffs=["b"]), agent("b")], max_turns=1), rows)
    assert (await swarm.run()).messages[-1].source == "b"


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row("user", [text("Hear."), {"type": "input_audio"}]), "input_audio part"),
        (row("user", [{"type": "file", "file": {}}]), "file part"),
        (row("user", [{**PICTURE, "image_url": "data:image/png;base64,AAAA"}]), "no readable"),
        (row("assistant", [PICTURE]), "image_url part"),
        (row("assistant", None, tool_calls=[{"name": "f", "args": {}}]), "tool_calls"),
        ({"role": "model"}, "needs a text"),
        (row("user", None), "needs a text"),
    ],
)
async def test_what_cannot_be_carried_is_named(bad, cause):
    with pytest.raises(StateError, match=f"^Row 2 cannot be used: .*{cause}"):
        await replay(agent(), [row("user", "Hi."), bad])


async def test_an_image_at_a_url_is_refused_and_not_fetched(server):
    server.verify_request = lambda *_: server.requests.append("a connection")
    with pytest.raises(StateError, match="image_url part is no data: URL"):
        await replay(agent(), [row("user", [{**PICTURE, "image_url": {"url": server.url}}])])
    assert server.requests == []


@pytest.mark.parametrize("role", ["ai", "AI", "Model", "bot", "ASSISTANT"])
async def test_roles_as_other_tools_spell_them(role):
    await replay(target := agent("helper"), [row("HUMAN", "A river?"), row(role, "The Loire.")])
    assert await history(target) == [
        ("UserMessage", "user", "A river?"),
        ("AssistantMessage", "helper", "The Loire."),
    ]


@pytest.mark.parametrize("name", ["bot", "Model"])
async def test_a_participant_named_like_a_role_is_that_participant(name):
    target = team([own := agent(name), "critic"])
    await replay(target, [{"source": "narrator", "content": "Once."}, row(name, "Twice.")])
    assert await history(own) == [
        ("UserMessage", "narrator", "Once."),
        ("AssistantMessage", name, "Twice."),
    ]


@pytest.mark.parametrize("in_team", [False, True])
async def test_autogen_0_2s_history_is_read_by_its_names(in_team):
    responses = [row("tool", "Sunny", tool_call_id="a"), row("tool", "Wet", tool_call_id="b")]
    rows = [
        row("assistant", "Weather?", "user_proxy"),
        row("assistant", None, tool_calls=[call("a"), call("b")]),
        row("tool", "Sunny\n\nWet", "user_proxy", tool_responses=responses),
        row("user", "It varies.", "helper"),
    ]
    helper = agent("helper")
    await replay(team([UserProxyAgent("user_proxy"), helper]) if in_team else helper, rows)
    task, calls, results, reply = await helper.model_context.get_messages()
    assert (task.type, task.source) == ("UserMessage", "user_proxy")
    assert [(r.call_id, r.content) for r in results.content] == [("a", "Sunny"), ("b", "Wet")]
    assert (reply.type, reply.content, len(calls.content)) == ("AssistantMessage", "It varies.", 2)


@pytest.mark.parametrize("in_team", [False, True])
async def test_a_user_who_shares_the_agents_name_is_a_user_in_the_whole_log(in_team):
    rows = [row(role, "Hi.", "sam") for role in ("user", "assistant", "user", "assistant")]
    sam = agent("sam")
    await replay(team([sam, "critic"]) if in_team else sam, rows)
    assert [kind for kind, _, _ in await history(sam)] == ["UserMessage", "AssistantMessage"] * 2


@pytest.mark.parametrize(
    ("speakers", "reading", "kind"),
    [
        (["user proxy", "user sam"], "the agent's", "AssistantMessage"),
        (["assistant proxy", "assistant sam", "user sam"], "a user's", "UserMessage"),
    ],
)
async def test_a_log_that_could_be_from_either_side_is_in_doubt(speakers, reading, kind):
    rows = [row(role, "Hi.", name) for role, name in map(str.split, speakers)]
    await replay_in_doubt(
        target := agent("sam"), rows, f"role user and the name sam are taken to be {reading}"
    )
    assert (await history(target))[-1][0] == kind


async def test_a_reply_under_a_name_that_the_target_lacks_may_be_a_rename():
    rows = [row("user", "Go."), row("assistant", "A.", "author"), row("assistant", "B.", "critic")]
    await replay_in_doubt(team(), rows, "renamed")


async def test_an_autogen_0_2_history_with_no_names_is_in_doubt_where_it_can_be_recognized():
    rows = [
        row("assistant", "Weather?"),
        row("assistant", None, tool_calls=[call("a")]),
        row("tool", "Sunny", tool_responses=[row("tool", "Sunny", tool_call_id="a")]),
        row("user", "It is sunny."),
    ]
    await replay_in_doubt(agent(), rows, "roles may be swapped")


async def test_a_whole_request_in_place_of_its_rows_is_named():
    with pytest.raises(StateError, match="Row 1 cannot be used: it is a str, not a dict"):
        await replay(agent(), {"messages": [row("user", "Hi.")]})


@pytest.mark.parametrize("kind", ["TextMessage", "LLMCallEventMessage"])
async def test_autogen_studios_traces_are_skipped(kind):
    task, reply = await dumps(first := agent(model=scripted("Saturday.")))
    trace = {**task, "source": "llm_call_event", "content": "Another's prompt.", "type": kind}
    await replay(second := agent(), [task, trace, reply])
    assert await second.save_state() == await first.save_state()


def as_autogen_0_4(fields):
    new = {"id", "created_at", "tool_calls", "results"} if "source" in fields else set()
    new |= {"name"} if "call_id" in fields else set()
    return {key: value for key, value in fields.items() if key not in new}


def without_ids(state):
    def drop(fields):
        return {**fields, "id": None, "created_at": None} if "created_at" in fields else fields

    return json.loads(json.dumps(state), object_hook=drop)


async def test_an_old_dump_replays_like_a_current_one():
    def build():
        ask, hand = (
            FunctionCall("a", '{"city": "x"}', "weather"),
            FunctionCall("b", "{}", "transfer_to_b"),
        )
        first = agent("a", scripted([ask], [ask, hand]), tools=[weather], handoffs=["b"])
        return Swarm([first, agent("b")], max_turns=2)

    rows = await dumps(build())
    assert {"ToolCallSummaryMessage", "HandoffMessage"} <= {each["type"] for each in rows}
    await replay(current := build(), rows)
    await replay(old := build(), json.loads(json.dumps(rows), object_hook=as_autogen_0_4))
    _task, summary, _handoff = (await old.save_state())["agent_states"]["b"]["message_buffer"]
    assert summary["results"][0]["name"] == summary["tool_calls"][0]["name"] == "weather"
    assert without_ids(await old.save_state()) == without_ids(await current.save_state())


def with_proxy(name):
    return team(["helper", UserProxyAgent(name, input_func=lambda _: "Asked.")], max_turns=1)


def unannounced(proxy):
    return [TextMessage(source=s, content="Hi.").dump() for s in ("user", "helper", proxy)]


async def test_a_person_whose_answer_ends_a_log_without_requests_is_not_asked_again():
    await replay(target := with_proxy("ann"), unannounced("ann"))
    assert (await target.run()).messages[-1].source == "helper"
    heard = (await target.save_state())["agent_states"]["helper"]["agent_state"]["llm_context"]
    assert [m["source"] for m in heard["messages"]] == ["user", "helper", "ann", "helper"]


@pytest.mark.parametrize(
    ("reshape", "reading", "speaker"),
    [(dict, "a new task", "user"), (as_autogen_0_4, "an answer", "helper")],
)
async def test_an_answer_that_could_be_a_new_task_is_in_doubt(reshape, reading, speaker):
    await replay_in_doubt(
        target := with_proxy("user"),
        list(map(reshape, unannounced("user"))),
        f"user's answer or a new task, and counts as {reading}",
    )
    assert (await target.run()).messages[-1].source == speaker


async def test_under_a_selector_such_an_answer_is_in_doubt_too():
    target = SelectorGroupChat([agent("helper"), UserProxyAgent("user")], FakeModel())
    await replay_in_doubt(target, unannounced("user"), "answer or a new task")


@pytest.mark.parametrize("whole", [False, True])
async def test_the_objects_of_openais_sdk_are_read_among_dicts(client, server, whole):
    rows = [
        row("user", "Where?", "user"),
        row("assistant", None, tool_calls=[call("a")]),
        row("tool", "Sunny", tool_call_id="a"),
        row("assistant", "Sunny."),
    ]
    calls, reply = (ChatCompletionMessage(**rows[place]) for place in (1, 3))
    calls = calls if whole else row("assistant", None, tool_calls=calls.tool_calls)
    assert await sent_again([rows[0], calls, rows[2], reply], client, server) == rows


def calling(*ids, content=None):
    return row("assistant", content, tool_calls=[call(id) for id in ids])


def answers(*ids):
    return [row("tool", f"Result {id}", tool_call_id=id) for id in ids]


@pytest.mark.parametrize(
    ("parts", "joined", "ids"),
    [
        ([calling("a"), calling("b")], calling("a", "b"), "ab"),
        ([calling("a"), calling("b")], calling("a", "b"), "ba"),
        ([calling("a"), row("assistant", "Wait.")], calling("a", content="Wait."), "a"),
        (
            [calling("a", content="One."), row("assistant", "Two."), calling("b")],
            calling("a", "b", content="One.\nTwo."),
            "ab",
        ),
    ],
)
async def test_a_reply_that_was_stored_as_several_rows_is_joined(
    client, server, parts, joined, ids
):
    before = row("assistant", "An earlier reply.")
    sent = await sent_again([before, *parts, *answers(*ids)], client, server)
    assert sent == [before, joined, *answers(*ids)]


@pytest.mark.parametrize("second", ["a", "b"])
async def test_rows_stay_apart_if_no_result_answers_the_earlier_one(client, server, second):
    rows = [calling("a"), calling(second), *answers(second)]
    first, interrupted, *rest = await sent_again(rows, client, server)
    assert [first, *rest] == rows and "interrupted" in interrupted["content"]


async def test_the_rows_of_two_speakers_are_never_joined():
    rows = [{**calling("a"), "name": "writer"}, {**calling("b"), "name": "critic"}, *answers("a")]
    with pytest.raises(StateError, match="Row 3 cannot be used: its tool call is not logged"):
        await replay(team(), rows)


HELLO = UserMessage(content="Hello.", source="user")
CALLS = AssistantMessage(content=[FunctionCall("a", "{}", "weather")], source="assistant")
STRAY = FunctionExecutionResultMessage(content=[{"call_id": "b", "name": "f", "content": ""}])


async def test_a_call_with_no_result_in_a_model_context_is_marked_interrupted():
    await replay(target := agent(), [HELLO, CALLS, HELLO, CALLS])
    messages = await target.model_context.get_messages()
    assert len(messages) == 6 and all("interrupted" in m.content[0].content for m in messages[2::3])


@pytest.mark.parametrize(
    ("make", "rows", "cause"),
    [
        (team, [HELLO], "Row 1 .* cannot describe a team"),
        (agent, [HELLO, CALLS, STRAY], "Row 3 .* not logged"),
        (agent, [HELLO, row("user", "Hi.")], "Row 2 .* this one is not"),
        (agent, [HELLO, {"type": "UserMessage", "content": "Hi."}], "Row 2 .*source"),
    ],
)
async def test_a_model_context_that_cannot_be_used_is_refused(make, rows, cause):
    with pytest.raises(StateError, match=cause):
        await replay(make(), rows)
