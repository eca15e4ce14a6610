"""Rows from other apps: each is read rightly, or refused with its number and the cause."""

import json

import pytest
from autogen_agentchat.messages import TextMessage, ToolCallRequestEvent
from autogen_core import FunctionCall
from autogen_core.models import AssistantMessage, UserMessage
from support import FakeModel, agent, team, weather

from recipes import approvals
from recipes.replay import replay
from state_persistence import StateError

ASK = {"role": "user", "content": "Book a room."}
PIXEL = "R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="
PIXEL_URL = f"data:image/gif;base64,{PIXEL}"


def call(id, name):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}}


def calling(*calls, **columns):
    return {"role": "assistant", "content": None, "tool_calls": list(calls), **columns}


def result(content, **columns):
    return {"role": "tool", "content": content, **columns}


def reply(content, **columns):
    return {"role": "assistant", "content": content, **columns}


async def messages_after(*rows):
    await replay(target := agent("clerk"), rows)
    return await target.model_context.get_messages()


# ---- Roles ----


@pytest.mark.parametrize("role", ["reasoning", "tool_result", "error", "toolCall", "Ann", 3])
@pytest.mark.parametrize("more", [{}, {"source": "clerk"}, {"name": "clerk"}])
async def test_a_role_that_is_not_known_is_refused(role, more):
    with pytest.raises(StateError, match=f"^Row 2 .*role '{str(role).lower()}' .* into source"):
        await messages_after(ASK, {"role": role, "content": "Private.", **more}, reply("Done."))


@pytest.mark.parametrize("more", [{}, {"source": "web"}, {"name": "Chat 7"}])
async def test_a_participants_name_is_a_role_in_its_own_letter_case(more):
    target = team([writer := agent("Writer"), "critic"])
    await replay(target, [ASK, {"role": "Writer", "content": "Done.", **more}])
    assert (await writer.model_context.get_messages())[-1].type == "AssistantMessage"


@pytest.mark.parametrize("type_", ["reasoning", "tool_call", "toolResult", "error", "image"])
@pytest.mark.parametrize("column", ["type", "message_type"])
async def test_a_row_whose_type_says_that_it_holds_no_words_is_refused(column, type_):
    with pytest.raises(StateError, match=f"^Row 2 .*'{column}' says that it is '{type_}'"):
        await messages_after(ASK, reply("Private.", **{column: type_}))


async def test_a_result_under_the_role_user_is_refused():
    rows = [calling(call("x", "book")), {"role": "user", "content": "Room 4", "toolUseId": "x"}]
    with pytest.raises(StateError, match="^Row 2 .*give it the role tool"):
        await messages_after(*rows)


# ---- Other columns ----

BOOKED = {"toolCallId": "x", "toolName": "book", "args": {}, "result": "Room 4"}
LOST = [
    ("toolInvocations", [BOOKED], "a tool call"),
    ("toolCalls", [call("x", "book")], "a tool call"),
    ("Tool Calls", json.dumps([call("x", "book")]), "a tool call"),
    ("additional_kwargs", {"function_call": {"name": "book"}}, "a tool call"),
    ("extra", json.dumps({"steps": [{"name": "book", "arguments": "{}"}]}), "a tool call"),
    ("steps", [{"tool": "book", "input": "a room"}], "a tool call"),
    ("parts", [{"type": "tool-book", "toolCallId": "x", "input": {}}], "a tool call"),
    ("parts", [{"functionCall": {"name": "book", "args": {}}}], "a tool call"),
    ("blocks", [{"type": "tool_use", "id": "x", "name": "book", "input": {}}], "a tool call"),
    ("tool_name", "book", "a tool call"),
    ("tool_result", 4, "a tool's result"),
    ("toolOutputs", [{"call_id": "x", "output": "Room 4"}], "a tool's result"),
    ("events", [{"type": "function_call_output", "output": "Room 4"}], "a tool's result"),
    ("files", ["plan.pdf"], "an attachment"),
    ("experimental_attachments", [{"url": "plan.pdf"}], "an attachment"),
    ("imageBase64", PIXEL, "an attachment"),
    ("file_id", 7, "an attachment"),
    ("metadata", {"uploads": [{"id": 7}]}, "an attachment"),
    ("extras", [{"mimeType": "application/pdf", "uri": "plan.pdf"}], "an attachment"),
    ("elements", [{"type": "image", "key": "7"}], "an attachment"),
    ("scan", PIXEL_URL, "an attachment"),
]


@pytest.mark.parametrize(("column", "value", "what"), LOST)
@pytest.mark.parametrize("content", ["", "Done."])
async def test_what_another_column_would_lose_is_refused(column, value, what, content):
    cause = f"^Row 2 .*column '{column}' holds {what}.*Move it .* or drop the column"
    with pytest.raises(StateError, match=cause):
        await messages_after(ASK, reply(content, **{column: value}))


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("text", "Yes"),
        ("messageBody", "Yes"),
        ("blocks", [{"block_type": "text", "text": "Yes"}]),
        ("extra", '{"answer": "Yes"}'),
        ("said", "It is booked"),
        ("said", "已预订"),
    ],
)
@pytest.mark.parametrize("content", [None, "", " ", []])
async def test_text_in_another_column_is_refused_if_the_content_is_empty(column, value, content):
    with pytest.raises(StateError, match=f"^Row 2 .*text is in the column '{column}'"):
        await messages_after(ASK, reply(content, **{column: value}))
    assert (await messages_after(ASK, reply("No.", **{column: value})))[-1].content == "No."


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        ([calling({**call("x", "book"), "result": "Room 4"})], "tool_calls"),
        ([calling(call("x", "book"), output="Room 4")], "output"),
        ([calling(call("x", "book"), toolInvocations=[BOOKED])], "toolInvocations"),
        ([calling(call("x", "book")), result(None, response={"room": 4})], "response"),
        ([calling(call("x", "book")), result("OK", result={"room": 4})], "result"),
    ],
)
async def test_a_result_beside_a_call_that_is_read_is_refused(rows, column):
    with pytest.raises(StateError, match=f"column '{column}' holds a tool's result"):
        await messages_after(ASK, *rows)


async def test_the_columns_of_each_piece_of_a_reply_are_checked():
    pieces = [calling(call("x", "book")), reply("Wait.", files=["plan.pdf"])]
    with pytest.raises(StateError, match="^Row 2 .*'files'"):
        await messages_after(*pieces, result("Room 4", tool_call_id="x"))


HARMLESS = {
    "id": 7,
    "parentId": "5f2c",
    "createdAt": "2026-03-01 10:00:00",
    "sent": "2026-03-01 10:00:00",
    "title": "A trip to Köln",
    "model": "small model",
    "finish_reason": "tool_calls",
    "status": "in progress",
    "usage": {"total_tokens": 9, "tool_calls": 1, "details": {"audio_tokens": 0}},
    "image_count": "2",
    "num_tool_calls": 1,
    "has_attachments": "false",
    "stats": {"images": 2, "tool_calls": 1},
    "citations": [{"type": "file", "file_id": "f1", "text": "Rooms are free."}],
    "source_documents": [{"page_content": "Rooms are free."}],
    "annotations": [{"type": "url_citation", "title": "Our rooms"}],
    "reasoning_content": "They want a room.",
    "thinking_blocks": [{"type": "thinking", "thinking": "They want a room."}],
    "parts": [{"type": "step-start"}, {"type": "reasoning", "text": "They want a room."}],
    "avatar_url": "https://example.com/ann.png",
    "profileImage": PIXEL_URL,
    "author": {"name": "Ann Lee", "image": "ann.png"},
    "tools": [{"type": "function", "function": {"name": "book", "parameters": {}}}],
    "tool_choice": {"type": "tool", "name": "book"},
    "metadata": {"user_agent": "Any Browser 1.0", "files": []},
    "attachments": "[]",
    "image": float("nan"),
    "audio": None,
}
BOOKING = [ASK, calling(call("x", "book")), result("Room 4", tool_call_id="x"), reply("Done.")]


@pytest.mark.parametrize("column", HARMLESS)
async def test_a_column_that_holds_nothing_for_the_model_is_ignored(column):
    rows = [{**row, column: HARMLESS[column]} for row in BOOKING]
    assert await messages_after(*rows) == await messages_after(*BOOKING)


@pytest.mark.parametrize(
    ("place", "columns"),
    [
        (0, {"parts": [{"type": "text", "text": "Book a room."}]}),
        (1, {"additional_kwargs": {"tool_calls": [call("x", "book")]}}),
        (1, {"raw": json.dumps({"choices": [{"message": calling(call("x", "book"))}]})}),
        (1, {"function_call": call("x", "book")["function"], "tool_name": "book"}),
        (1, {"toolInvocations": [BOOKED]}),
        (2, {"tool_name": "book", "tool_args": {"beds": 2}, "result": "Room 4"}),
        (3, {"toolInvocations": [BOOKED], "html": "<p>Done.</p>"}),
    ],
)
async def test_a_copy_of_what_was_read_is_ignored(place, columns):
    rows = [{**row, **columns} if row is BOOKING[place] else row for row in BOOKING]
    assert await messages_after(*rows) == await messages_after(*BOOKING)


@pytest.mark.parametrize("copy", [PIXEL, PIXEL_URL, {"type": "file", "url": PIXEL_URL}])
async def test_a_copy_of_an_image_is_ignored_but_not_a_second_image(copy):
    row = {"role": "user", "content": ["See.", {"type": "image_url", "image_url": PIXEL_URL}]}
    [message] = await messages_after({**row, "images": [copy]})
    assert len(message.content) == 2
    with pytest.raises(StateError, match="'images' holds an attachment"):
        await messages_after({**row, "images": [copy, "plan.png"]})


# ---- Which call a result answers ----


async def answers_after(*rows):
    *_, results = await messages_after(*rows)
    return {each.name: each.content for each in results.content}


@pytest.mark.parametrize(
    "clue",
    [
        *({key: "y"} for key in ["toolCallId", "tool_use_id", "call_id", "TOOL-CALL-ID", "id"]),
        *({key: "y"} for key in ["tool_id", "in_reply_to"]),
        *({key: "price"} for key in ["tool_name", "toolName", "function", "source", "action"]),
        {"metadata": '{"toolCallId": "y"}'},
        {"tool": {"name": "price"}},
        {"name": "clerk", "tool_name": "price"},
        {"callId": "y", "tool_name": "book"},
        {"tool_call_id": None, "toolCallId": "y"},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_split", [False, True])
async def test_a_result_goes_to_the_call_whose_id_or_name_it_gives(clue, is_split):
    calls = [call("x", "book"), call("y", "price")]
    rows = map(calling, calls) if is_split else [calling(*calls)]
    got = await answers_after(*rows, result("80", **clue), result("Room 4"))
    assert got == {"book": "Room 4", "price": "80"}


async def test_position_decides_if_a_result_gives_neither():
    calls = calling(call("0", "book"), call("1", "price"))
    got = await answers_after(calls, result("Room 4", id=7, chat_id=1), result("80", id=8))
    assert got == {"book": "Room 4", "price": "80"}


@pytest.mark.parametrize("clue", [{"toolCallId": "z"}, {"tool_name": "cancel"}])
async def test_a_result_that_gives_another_id_or_name_is_refused(clue):
    with pytest.raises(StateError, match="^Row 2 .*its tool call is not logged"):
        await messages_after(calling(call("x", "book")), result("Gone.", **clue))


async def test_of_two_calls_with_one_id_the_one_with_no_result_is_marked_interrupted():
    calls = calling(call("x", "book"), call("x", "price"))
    got = await answers_after(calls, result("Room 4", tool_call_id="x"))
    assert got["book"] == "Room 4" and "interrupted" in got["price"]


# ---- A call that may be waiting for approval ----

WEATHER = FunctionCall("x", "{}", "weather")
ENDINGS = {
    "plain": [ASK, {**calling(call("x", "weather")), "name": "clerk"}],
    "one of two": [
        ASK,
        {**calling(call("x", "weather"), call("y", "clock")), "name": "clerk"},
        result("Noon", tool_call_id="y"),
    ],
    "dumps": [
        TextMessage(source="user", content="Hi."),
        ToolCallRequestEvent(source="clerk", content=[WEATHER]),
    ],
    "context": [
        UserMessage(source="user", content="Hi."),
        AssistantMessage(source="clerk", content=[WEATHER]),
    ],
}


def clerk(**guards):
    return approvals.AssistantAgent("clerk", FakeModel(), tools=[weather], **guards)


@pytest.mark.parametrize("rows", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.parametrize("rule", [True, lambda arguments: True])
async def test_a_log_that_ends_in_an_open_call_that_needs_approval_is_refused(rows, rule):
    target = clerk(needs_approval={"weather": rule})
    with pytest.raises(StateError, match="^Row 2 .*weather, which needs approval.*Append a result"):
        await replay(target, rows)
    assert await target.model_context.get_messages() == []


async def test_such_a_log_is_refused_for_a_team_too():
    with pytest.raises(StateError, match="needs approval"):
        await replay(team(["critic", clerk(needs_approval={"weather": True})]), ENDINGS["dumps"])


@pytest.mark.parametrize(
    ("guards", "more", "outcome"),
    [
        ({"needs_approval": {"weather": True}}, [result("Denied.", tool_call_id="x")], "Denied."),
        ({"needs_approval": {"weather": True}}, [ASK, reply("Done.")], "interrupted"),
        ({"runs_once": ["weather"]}, [], "interrupted"),
    ],
)
async def test_a_call_that_cannot_be_waiting_is_read(guards, more, outcome):
    await replay(target := clerk(**guards), [*ENDINGS["plain"], *more])
    assert outcome in (await target.model_context.get_messages())[2].content[0].content
