"""The first step of replay: read rows, in the forms that people store, as AutoGen's messages."""

import re
from collections.abc import Mapping
from typing import Any
from zlib import crc32

from autogen_agentchat import messages as chat
from autogen_core import FunctionCall
from autogen_core.models import FunctionExecutionResult

from _state_persistence.saved_tree import Json

from .._old_dumps import OldDumps, with_text_metadata
from . import rows
from .results import answered_call, call_ids_in, results_in, with_whole_replies
from .rows import Doubts, LogEntry, Participants, PlainText

# What model_validate() calls. Its wrapper would add half as much again to each row.
_validate_text = chat.TextMessage.__pydantic_validator__.validate_python


def read_rows(
    numbers: list[int], table: list[Json], participants: Participants, doubts: Doubts
) -> list[LogEntry]:
    speakers = rows.speakers_of(table, participants)
    namesakes = rows.namesakes_of(speakers, participants, doubts)
    from_proxys_side = any(("user", name) in speakers for name in participants.agents)
    if rows.is_unnamed_autogen_0_2(table, speakers):
        cause = "the log is from AutoGen 0.2 and has no names, so its roles may be swapped"
        doubts[cause] = "swapped_roles"
    reader = _Reader(participants, namesakes, from_proxys_side)
    for number, row in with_whole_replies(numbers, table, participants):
        try:
            reader.read(number, row)
        except Exception as error:
            raise rows.unusable(number, error) from error
    return reader.log


class _Reader:
    def __init__(
        self, participants: Participants, namesakes: set[str], from_proxys_side: bool
    ) -> None:
        self.participants = participants
        self.namesakes = namesakes
        self.from_proxys_side = from_proxys_side  # Then the role assistant may be a person's.
        self.log: list[LogEntry] = []
        self.old_dumps = OldDumps()
        # The last row of calls that was no dump: who made them, and how far they are answered.
        self.caller = ""
        self.unanswered: list[FunctionCall] = []
        self.answers: chat.ToolCallExecutionEvent | None = None

    def read(self, number: int, row: Json) -> None:
        if rows.is_skipped(row, self.participants):
            return
        if not rows.is_dump(row):
            self._read_plain(number, row)
        elif row.get("type") == "TextMessage":
            self._read_text(number, row)
        else:
            self._read_dump(number, row)

    # ---- Rows from message.dump() ----

    def _read_text(self, number: int, row: Json) -> None:
        """Read a TextMessage without the factory, since most rows are of this kind."""
        row = with_text_metadata(row)
        message = _validate_text(row)
        text = PlainText(message.source, message.content, row)
        self.log.append(LogEntry(number, text, True, message.models_usage is not None))

    def _read_dump(self, number: int, row: Json) -> None:
        message = self.participants.parse(self.old_dumps.complete(row))
        by_model = message.models_usage is not None
        if type(message) is chat.TextMessage:  # A lone agent reads a structured message so.
            text = PlainText(message.source, message.content, row)
            self.log.append(LogEntry(number, text, True, by_model))
            return
        is_structured = isinstance(message, chat.StructuredMessage)
        if is_structured and _unordered(message.dump()["content"]) != _unordered(row["content"]):
            raise ValueError(f"its {row['type']} does not read back equal")  # As with an alias.
        self.log.append(LogEntry(number, message, True, by_model))

    # ---- Rows of a speaker and a text, such as those of Chat Completions ----

    def _read_plain(self, number: int, row: Json) -> None:
        role, source = rows.role_and_source(row, self.participants)
        rows.check_role(role, self.participants)
        for result in results_in(row):
            self._read_result(number, result)
        if role in rows.RESULT_ROLES:
            return

        source = self._speaker(row, role, source)
        if calls := rows.calls_of(number, row):
            self._read_calls(number, row, source, calls)
        elif source in self.participants.agents:
            self.log.append(LogEntry(number, PlainText(source, rows.reply_of(row))))
        else:
            self._check_is_no_result(row)
            is_reply = role == "assistant" and not self.from_proxys_side
            by_model = is_reply and source not in self.participants.names
            message = rows.said_by_a_user(source, row.get("content"))
            self.log.append(LogEntry(number, message, by_model=by_model))

    def _speaker(self, row: Json, role: str, source: str) -> str:
        if not source:
            raise ValueError("it needs a text as content, and a source or a speaker's role")
        if rows.is_unnamed_reply(row, role, source, self.participants):
            if len(self.participants.agents) != 1:
                raise ValueError("its role is assistant, but it has no name to say which one")
            return next(iter(self.participants.agents))
        if role == "user" and source in self.namesakes:
            return "user"
        if source in self.participants.names or re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", source):
            return source
        # The checksum keeps apart names that differ only in what the API does not accept.
        return f"{re.sub(r'[^a-zA-Z0-9_-]', '_', source)[:55]}_{crc32(source.encode()):08x}"

    def _check_is_no_result(self, row: Json) -> None:
        if any(call.id in call_ids_in(row) for call in self.unanswered):
            raise ValueError("it gives the id of an open tool call, so give it the role tool")

    def _read_calls(self, number: int, row: Json, source: str, calls: list[FunctionCall]) -> None:
        if thought := rows.text_of(row.get("content")):
            self.log.append(LogEntry(number, chat.ThoughtEvent(source=source, content=thought)))
        event = chat.ToolCallRequestEvent(source=source, content=calls)
        self.log.append(LogEntry(number, event, by_model=True))
        self.caller, self.unanswered, self.answers = source, list(calls), None

    def _read_result(self, number: int, row: Json) -> None:
        """Add one result's row to the one event in which AutoGen has all results of a reply."""
        call = answered_call(row, self.unanswered)
        if call is None:
            raise ValueError("its tool call is not logged")
        self.unanswered.remove(call)
        if self.answers is None:
            self.answers = chat.ToolCallExecutionEvent(source=self.caller, content=[])
            self.log.append(LogEntry(number, self.answers))
        result = FunctionExecutionResult(
            content=rows.text_of(row["content"]), name=call.name, call_id=call.id
        )
        self.answers.content.append(result)


def _unordered(value: Any) -> Any:
    """Return the value with its lists sorted, because a set is dumped in any order."""
    if isinstance(value, Mapping):
        return {key: _unordered(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return sorted(map(_unordered, value), key=repr)
    return value
