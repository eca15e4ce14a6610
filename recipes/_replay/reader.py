"""Read rows, in the forms that people store, as AutoGen's messages."""

import re
from collections.abc import Mapping
from typing import Any
from zlib import crc32

from autogen_agentchat import messages as chat
from autogen_core import FunctionCall
from autogen_core.models import FunctionExecutionResult

from _state_persistence.saved_tree import Json

from .._old_dumps import OldDumps, with_text_metadata
from . import roles
from .contents import calls_of, reply_of, said_by_a_user, text_of
from .results import answered_call, call_ids_in, results_in, with_whole_replies
from .rows import SHAPE, Doubts, LogEntry, LogRow, Participants, PlainText, unusable

# model_validate() calls this function, and would make each row half as slow again.
_validate_text = chat.TextMessage.__pydantic_validator__.validate_python
_NAME_FOR_THE_API = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def read_rows(rows: list[LogRow], participants: Participants, doubts: Doubts) -> list[LogEntry]:
    speakers = roles.speakers_of(rows, participants)
    namesakes = roles.namesakes_of(speakers, participants, doubts)
    from_proxys_side = any(("user", name) in speakers for name in participants.agents)
    if roles.is_unnamed_autogen_0_2(rows, speakers):
        cause = "the log is from AutoGen 0.2 and has no names, so its roles may be swapped"
        doubts[cause] = "swapped_roles"
    reader = _Reader(participants, namesakes, from_proxys_side)
    for row in with_whole_replies(rows, participants):
        try:
            reader.read(row)
        except Exception as error:
            raise unusable(row.number, error) from error
    return reader.log


class _Reader:
    def __init__(
        self, participants: Participants, namesakes: set[str], from_proxys_side: bool
    ) -> None:
        self.participants = participants
        self.namesakes = namesakes
        # In a log from a user proxy's side, the role "assistant" may be a person's.
        self.from_proxys_side = from_proxys_side
        self.log: list[LogEntry] = []
        self.old_dumps = OldDumps()
        # The next three fields describe the last plain row of tool calls: who made the calls, which
        # are still open, and their results so far.
        self.caller = ""
        self.unanswered: list[FunctionCall] = []
        self.answers: chat.ToolCallExecutionEvent | None = None

    def read(self, row: LogRow) -> None:
        if not row.is_dump:
            self._read_plain(row)
        elif row.fields.get("type") == "TextMessage":
            self._read_text(row.number, row.fields)
        else:
            self._read_dump(row.number, row.fields)

    # ---- Rows from message.dump() ----

    def _read_text(self, number: int, dump: Json) -> None:
        """Read a TextMessage without the factory, since most rows are of this kind."""
        dump = with_text_metadata(dump)
        message = _validate_text(dump)
        text = PlainText(message.source, message.content, dump)
        by_model = message.models_usage is not None
        self.log.append(LogEntry(number, text, is_dump=True, by_model=by_model))

    def _read_dump(self, number: int, dump: Json) -> None:
        message = self.participants.parse(self.old_dumps.complete(dump))
        by_model = message.models_usage is not None
        if type(message) is chat.TextMessage:  # A lone agent reads a structured message as text.
            text = PlainText(message.source, message.content, dump)
            self.log.append(LogEntry(number, text, is_dump=True, by_model=by_model))
            return
        if isinstance(message, chat.StructuredMessage):
            read_back = message.dump()["content"]
            # A field's alias can cause this.
            if _unordered(read_back) != _unordered(dump["content"]):
                raise ValueError(f"its {dump['type']} does not read back equal")
        self.log.append(LogEntry(number, message, is_dump=True, by_model=by_model))

    # ---- Rows of a speaker and a text, such as those of Chat Completions ----

    def _read_plain(self, row: LogRow) -> None:
        roles.check_role(row.role, self.participants)
        for result in results_in(row):
            self._read_result(row.number, result)
        if row.role in roles.RESULT_ROLES:
            return

        source = self._speaker(row)
        if calls := calls_of(row):
            self._read_calls(row, source, calls)
        elif source in self.participants.agents:
            self.log.append(LogEntry(row.number, PlainText(source, reply_of(row))))
        else:
            self._read_input(row, source)

    def _speaker(self, row: LogRow) -> str:
        source = row.source
        if not source:
            raise ValueError(f"it has no speaker's role and no source. Map each row to {SHAPE}")
        if roles.is_unnamed_reply(row, self.participants):
            if len(self.participants.agents) != 1:
                raise ValueError("its role is assistant, but it has no name to say which one")
            return next(iter(self.participants.agents))
        if row.role == "user" and source in self.namesakes:
            return "user"
        if source in self.participants.names or _NAME_FOR_THE_API.fullmatch(source):
            return source
        # The checksum keeps apart names that differ only in what the API does not accept.
        return f"{re.sub(r'[^a-zA-Z0-9_-]', '_', source)[:55]}_{crc32(source.encode()):08x}"

    def _read_input(self, row: LogRow, source: str) -> None:
        """Read the words of a speaker who is no agent of the target."""
        for call in self.unanswered:
            if call.id in call_ids_in(row.fields):
                raise ValueError("it gives the id of an open tool call, so give it the role tool")
        is_reply = row.role == "assistant" and not self.from_proxys_side
        by_model = is_reply and source not in self.participants.names
        message = said_by_a_user(source, row.fields.get("content"))
        self.log.append(LogEntry(row.number, message, by_model=by_model))

    def _read_calls(self, row: LogRow, source: str, calls: list[FunctionCall]) -> None:
        if thought := text_of(row.fields.get("content")):
            self.log.append(LogEntry(row.number, chat.ThoughtEvent(source=source, content=thought)))
        event = chat.ToolCallRequestEvent(source=source, content=calls)
        self.log.append(LogEntry(row.number, event, by_model=True))
        self.caller = source
        self.unanswered = list(calls)
        self.answers = None

    def _read_result(self, number: int, fields: Json) -> None:
        """Add a result to the event in which AutoGen has all results of a reply."""
        call = answered_call(fields, self.unanswered)
        if call is None:
            raise ValueError("its tool call is not logged")
        self.unanswered.remove(call)
        if self.answers is None:
            self.answers = chat.ToolCallExecutionEvent(source=self.caller, content=[])
            self.log.append(LogEntry(number, self.answers))
        result = FunctionExecutionResult(
            content=text_of(fields["content"]), name=call.name, call_id=call.id
        )
        self.answers.content.append(result)


def _unordered(value: Any) -> Any:
    """Return the value with its lists sorted, because a set is dumped in any order."""
    if isinstance(value, Mapping):
        return {key: _unordered(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return sorted(map(_unordered, value), key=repr)
    return value
