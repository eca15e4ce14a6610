"""Rows from other apps: each is read rightly, or refused with its number and the cause."""

import re

import pytest
from autogen_agentchat.messages import TextMessage, ToolCallRequestEvent
from autogen_core import FunctionCall
from autogen_core.models import AssistantMessage, UserMessage
from support import FakeModel, agent, team, weather

from recipes import approvals
from recipes.replay import replay
from state_persistence import StateError

ASK = {"role": "user", "content": "Book a room."}


def call(id, name):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}}


def calling(*calls, **columns):
    return {"role": "assistant", "content": None, "tool_calls": list(calls), **columns}


def result(content, **columns):
    return {"role": "tool", "content": content, **columns}


def reply(content, **columns):
    return {"role": "assistant", "content": content, **columns}


async def messages_after(*rows, **options):
    await replay(target := agent("clerk"), rows, **options)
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


async def test_a_result_under_the_role_user_is_refused():
    rows = [calling(call("x", "book")), {"role": "user", "content": "Room 4", "toolUseId": "x"}]
    with pytest.raises(StateError, match="^Row 2 .*give it the role tool"):
        await messages_after(*rows, ignore=["toolUseId"])


@pytest.mark.parametrize("empty", [{}, {"role": None, "source": ""}])
async def test_with_no_speaker_a_type_that_is_a_role_is_the_role(empty):
    rows = [
        {"type": "system", "content": "Answer in French."},
        {"type": "Human", "content": "Book a room."},
        {"type": "ai", "content": None, "tool_calls": [call("x", "book")]},
        {"type": "tool", "content": "Room 4", "tool_call_id": "x"},
        {"type": "assistant", "content": "Done."},
    ]
    assert await messages_after(*(row | empty for row in rows)) == await messages_after(*BOOKING)


@pytest.mark.parametrize("speaker", [{"role": "user"}, {"source": "guest"}])
async def test_beside_a_speaker_a_type_is_an_unknown_column(speaker):
    with pytest.raises(StateError, match=re.escape("ignore=['type']")):
        await messages_after({"type": "ai", "content": "Hello.", **speaker})


# ---- System rows ----

SUMMARY = "Earlier, the guest asked for a quiet floor."


@pytest.mark.parametrize(
    "speaker", [{"role": "system"}, {"role": "developer"}, {"source": "system"}, {"type": "system"}]
)
@pytest.mark.parametrize("first", [ASK, {"role": "system", "content": "Answer in French."}])
async def test_a_system_row_within_the_log_is_a_doubt(speaker, first):
    rows = [first, {**speaker, "content": SUMMARY}, reply("Done.")]
    with pytest.raises(StateError, match=r"such as row 2\b.*accept=\['system_rows'\]"):
        await messages_after(*rows)


async def test_an_accepted_system_row_is_left_out():
    rows = [ASK, {"role": "system", "content": SUMMARY}, reply("Done.")]
    expected = await messages_after(ASK, reply("Done."))
    assert await messages_after(*rows, accept=["system_rows"]) == expected


@pytest.mark.parametrize("content", ["Book rooms.\n", [{"type": "text", "text": "Book rooms."}]])
@pytest.mark.parametrize("in_a_team", [False, True])
async def test_an_agents_own_prompt_is_no_doubt_anywhere(content, in_a_team):
    own = agent("clerk", system_message="Book rooms.")
    rows = [ASK, {"role": "system", "content": content}, reply("Done.", name="clerk")]
    await replay(team(["critic", own]) if in_a_team else own, rows)
    said = [message.content for message in await own.model_context.get_messages()]
    assert said == ["Book a room.", "Done."]


# ---- Other columns ----

BOOKING = [ASK, calling(call("x", "book")), result("Room 4", tool_call_id="x"), reply("Done.")]
BOOKED = {"toolCallId": "x", "toolName": "book", "args": {}, "result": "Room 4"}
UNKNOWN = {
    "toolInvocations": [BOOKED],
    "additional_kwargs": {"tool_calls": [call("x", "book")]},
    "blocks": [{"block_type": "text", "text": "Yes"}],
    "files": ["plan.pdf"],
    "parentId": "a",
    "active": 0,
    "deleted": False,
    "message_type": "reasoning",
    "mood": "calm",
    "refusal": "No.",
}


@pytest.mark.parametrize("column", UNKNOWN)
@pytest.mark.parametrize("row", [ASK, TextMessage(source="user", content="Hi.").dump()])
async def test_a_column_that_is_not_read_is_refused_until_it_is_ignored(column, row):
    rows = [{**row, column: UNKNOWN[column]}]
    with pytest.raises(StateError, match=re.escape(f"pass ignore=['{column}']")):
        await replay(target := agent("clerk"), rows)
    assert await target.model_context.get_messages() == []
    assert await messages_after(*rows, ignore=[column]) == await messages_after(row)


async def test_one_error_names_each_column_and_keeps_those_that_were_ignored():
    rows = [{**ASK, "mood": 1, "a": 1}, calling({**call("x", "book"), "result": "Room 4"}, b=2)]
    with pytest.raises(
        StateError, match=re.escape("ignore=['mood', 'a', 'tool_calls.result', 'b']")
    ):
        await messages_after(*rows, ignore=["mood"])


async def test_a_result_that_stands_beside_its_id_and_not_in_content_is_refused():
    with pytest.raises(StateError, match="'response'"):
        await messages_after(BOOKING[1], result(None, response={"id": "x", "room": 4}))


@pytest.mark.parametrize(
    ("row", "missing"),
    [
        ({"sender": "guest", "message": "Hello."}, "role"),
        ({"sender": "guest", "content": "Hello."}, "role"),
        ({"type": "note", "content": "Hello."}, "role"),
        ({"role": "user", "message": "Hello."}, "words"),
        ({"role": "model", "parts": [{"text": "Hello."}]}, "words"),
        ({"type": "human", "data": {"content": "Hello."}}, "words"),
        (reply("", toolInvocations=[BOOKED]), "words"),
        (reply(None, additional_kwargs={"tool_calls": [call("x", "book")]}), "words"),
        (reply(None, blocks=[{"block_type": "text", "text": "Hello."}]), "words"),
    ],
)
async def test_a_row_that_would_lack_a_speaker_or_words_gets_the_shape_as_advice(row, missing):
    with pytest.raises(StateError, match=f"^Row 2 .*has no {missing}") as caught:
        await messages_after(ASK, row)
    advice = str(caught.value)
    assert '{"role": "user" or "assistant", "content": ' in advice
    assert any(repr(column) in advice for column in row)
    assert "ignore" not in advice


async def test_a_call_with_an_empty_name_is_refused():
    with pytest.raises(StateError, match="^Row 2 .*its tool call has no name"):
        await messages_after(ASK, calling(call("x", "")))


HARMLESS = {
    "ID": 7,
    "createdAt": "2026-03-01 10:00:00",
    "Updated At": "2026-03-01 10:00:00",
    "model": "small model",
    "finish_reason": "tool_calls",
    "usage": {"total_tokens": 9},
    "promptTokens": 3,
    "citations": [{"type": "file", "text": "Rooms are free."}],
    "annotations": [{"type": "url_citation"}],
    "reasoning_content": "They want a room.",
    "parsed": {"room": 4},
    "conversation_id": 1,
    "attachments": "[]",
    "files": [],
    "extra": {},
    "note": "",
    "image": float("nan"),
    "audio": None,
}


@pytest.mark.parametrize("column", HARMLESS)
async def test_a_column_that_holds_nothing_for_the_model_needs_no_argument(column):
    rows = [{**row, column: HARMLESS[column]} for row in BOOKING]
    assert await messages_after(*rows) == await messages_after(*BOOKING)


@pytest.mark.parametrize("column", ["conversation_id", "sessionId", "user_id"])
async def test_rows_of_two_conversations_are_refused(column):
    with pytest.raises(StateError, match=column):
        await messages_after({**ASK, column: 1}, reply("Yes.", **{column: 1}), {**ASK, column: 2})


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("createdAt", ["2026-03-01T10:00:05", "2026-03-01T10:00:05", "2026-03-01 10:00:00"]),
        ("timestamp", [1772359205, 1772359204.5, 1772359200]),
    ],
)
async def test_a_log_whose_times_run_backwards_is_refused_until_they_are_ignored(column, values):
    with pytest.raises(StateError, match=f"{column} runs backwards.*Reverse"):
        await messages_after(*numbered(column, values))
    assert len(await messages_after(*numbered(column, values), ignore=[column])) == 3


def numbered(column, values):
    return [{"role": "user", "content": f"{n}", column: each} for n, each in enumerate(values)]


@pytest.mark.parametrize("times", [[1, 2, 3], [1, 3, 2], [2, 2, 2]])
async def test_times_may_tie_or_fall_if_they_also_rise(times):
    assert len(await messages_after(*numbered("timestamp", times))) == 3


@pytest.mark.parametrize(
    ("column", "ids"),
    [
        ("id", [12, 11, 14, 13]),
        ("id", [10, 9, 2, 1]),
        ("id", [1, 2, 4, 3]),
        ("id", [None, 2.0, 1.0, 3.0]),
        ("message_id", ["1", "10", "2", "3"]),
        ("ID", ["2.0", "", "1.0", "3.0"]),
    ],
)
async def test_whole_number_ids_that_fall_anywhere_are_refused_until_they_are_ignored(column, ids):
    with pytest.raises(StateError, match=rf"{column} falls from \d+ to \d+.*Sort them by {column}"):
        await messages_after(*numbered(column, ids))
    assert len(await messages_after(*numbered(column, ids), ignore=[column])) == 4


async def test_ids_are_checked_also_if_the_first_row_has_none():
    with pytest.raises(StateError, match="id falls from 2 to 1"):
        await messages_after(ASK, *numbered("id", [2, 1]))


@pytest.mark.parametrize("ids", [["2", "9", "10"], [1, 1, 2], ["b", "a", "c"], ["7", "3", "f"]])
async def test_ids_that_never_fall_or_are_no_numbers_are_read(ids):
    assert len(await messages_after(*numbered("id", ids))) == 3


@pytest.mark.parametrize("order", ["01123", "012123", "01230123", "0111233"])
@pytest.mark.parametrize("prefix", ["m", ""])
async def test_rows_that_were_stored_again_are_read_once(order, prefix):
    rows = [{**BOOKING[int(n)], "id": prefix + n, "created": at} for at, n in enumerate(order)]
    assert await messages_after(*rows) == await messages_after(*BOOKING)


@pytest.mark.parametrize("ids", [[None, None], ["a", "b"], ["a", "b", "a"], ["a", None, "a", None]])
async def test_the_same_words_are_no_repeat_without_the_same_ids_just_before(ids):
    assert len(await messages_after(*({**ASK, "id": id} for id in ids))) == len(ids)


async def test_an_error_after_a_repeat_has_the_rows_own_number():
    with pytest.raises(StateError, match="^Row 3 "):
        await messages_after(*[{**ASK, "id": 1}] * 2, {"role": "error", "content": "No.", "id": 2})


# ---- Which call a result answers ----


async def answers_after(*rows, **options):
    *_, results = await messages_after(*rows, **options)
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
        await messages_after(calling(call("x", "book")), result("Gone.", **clue), ignore=list(clue))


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
