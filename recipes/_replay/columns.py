"""Refuse the columns that replay does not understand."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from _state_persistence.errors import StateError

from .contents import calls_of, has_calls
from .roles import RESULT_ROLES
from .rows import SHAPE, LogRow, Participants, unusable
from .values import is_empty, leaves, letters_of, parsed

_OF_TOOLS = {"tool_calls", "function_call", "tool_call_id", "tool_responses"}
READ_COLUMNS = {"role", "name", "source", "content", *_OF_TOOLS}
_READ_WITHOUT_A_ROLE = READ_COLUMNS - {"name"}  # With no role, "name" may be the name of the chat.
_OF_A_CALL = {"id", "type", "function", "index"}
# These match the letters_of() a column's name.
ROW_ID = re.compile(r"(message|msg|row)?id|uuid")
CREATED = re.compile(r"created(at|on)?|(create|creation)?time|timestamp")
_CHAT_ID = re.compile(r"(conversation|session|thread|chat|user)id")
_HARMLESS = re.compile(
    rf"{ROW_ID.pattern}|{CREATED.pattern}|updated(at|on)?|updatetime|model(name|id)?"
    r"|(token|models)?usage|\w*tokens|\w*tokencount|(finish|stop)reason"
    r"|reasoning(content|details)?|citations|annotations|parsed"
)


def check_columns(rows: list[LogRow], participants: Participants, ignore: Collection[str]) -> None:
    """Refuse each column that is not read, not ignored and not known to be harmless."""
    columns = _filled_unread_columns(rows, participants, ignore)
    unknown = [name for name in columns if not _is_one_chats_id(name, columns[name])]
    if not unknown:
        return
    for name in unknown:
        for row in columns[name]:
            if missing := _what_is_missing(row):  # To ignore the columns would leave no message.
                raise unusable(
                    row.number,
                    f"it has no {missing}, and replay does not read the columns {unknown}. "
                    f"Map each row to {SHAPE}, with any calls in tool_calls",
                )
    raise StateError(
        f"replay does not read the columns {unknown}, which could change what the log means. "
        "Select the rows of one conversation, and move its words into content and tool_calls. "
        f"If nothing in those columns matters, pass ignore={[*ignore, *unknown]}."
    )


@lru_cache(maxsize=1024)
def is_harmless(name: str) -> bool:
    """Return whether the column holds nothing for a model, such as a time or a count of tokens."""
    return bool(_HARMLESS.fullmatch(letters_of(name)))


def _filled_unread_columns(
    rows: list[LogRow], participants: Participants, ignore: Collection[str]
) -> dict[str, list[LogRow]]:
    """Return each unread column that could matter, with the rows that have a value in it."""
    columns = defaultdict(list)
    # Computed late, since few logs need it.
    call_clues = cache(lambda: _ids_and_names_of_calls(rows))
    for row in rows:
        for name, value in _unread_fields(row, participants):
            if name in ignore or is_harmless(name) or is_empty(parsed(value)):
                continue
            if not _names_a_call(row, value, call_clues):
                columns[name].append(row)
    return columns


def _unread_fields(row: LogRow, participants: Participants) -> list[tuple[str, Any]]:
    read = _fields_of_its_class(row, participants) if "type" in row.fields else frozenset()
    if row.is_dump and not read:
        return []  # The reader refuses a dump of an unknown class.
    unread: list[tuple[str, Any]] = []
    if not row.is_dump:
        columns = READ_COLUMNS if row.role else _READ_WITHOUT_A_ROLE
        read = read | columns if read else columns
        if "tool_calls" in row.fields:
            unread += _unread_fields_of_calls(row.fields["tool_calls"])
    if not row.fields.keys() <= read:
        unread += [(name, value) for name, value in row.fields.items() if name not in read]
    return unread


def _unread_fields_of_calls(calls: object) -> Iterator[tuple[str, Any]]:
    for call in calls if isinstance(calls, list) else ():
        if isinstance(call, Mapping) and "function" in call:
            for name, value in call.items():
                if name not in _OF_A_CALL:
                    yield f"tool_calls.{name}", value


def _fields_of_its_class(row: LogRow, participants: Participants) -> Set[str]:
    kind = str(row.fields["type"]).partition("[")[0]  # Each StructuredMessage[...] is alike here.
    return _fields_of(participants.classes.get(kind))


@lru_cache
def _fields_of(kind: Any) -> frozenset[str]:
    return frozenset([*kind.model_fields, "type"] if kind else [])


def _names_a_call(row: LogRow, value: object, call_clues: Callable[[], set[str]]) -> bool:
    """Return whether this value in a result's row holds a call's id or its tool's name."""
    if row.role not in RESULT_ROLES:
        return False
    if isinstance(parsed(value), dict | list) and is_empty(row.fields.get("content")):
        return False  # The value may be the result itself.
    return any(text in call_clues() for _, text in leaves(value))


def _ids_and_names_of_calls(rows: list[LogRow]) -> set[str]:
    clues = set()
    for row in rows:
        # The reader reports a malformed call, with the row's number.
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            for call in calls_of(row):
                clues |= {call.id, call.name}
    return clues


def _is_one_chats_id(name: str, rows: list[LogRow]) -> bool:
    if not _CHAT_ID.fullmatch(letters_of(name)):
        return False
    return len({str(row.fields[name]) for row in rows}) == 1


def _what_is_missing(row: LogRow) -> str | None:
    """Say what the row lacks to be a message."""
    if row.is_dump:
        return None
    if not row.source:
        return "role"
    has_words = row.fields.get("content") or row.fields.get("tool_responses") or has_calls(row)
    return None if has_words else "words in content"
