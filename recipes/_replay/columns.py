"""Take only the columns and the rows that replay understands."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

from pydantic import TypeAdapter

from _state_persistence.errors import StateError
from _state_persistence.saved_tree import Json

from .results import is_empty, is_result, leaves, parsed
from .rows import Participants, calls_of, is_dump, is_skipped

_OF_TOOLS = {"tool_calls", "function_call", "tool_call_id", "tool_responses"}
_READ = {"role", "name", "source", "content", *_OF_TOOLS}
_OF_A_CALL = {"id", "type", "function", "index"}
# These match a name in lower case, without its spaces, hyphens and underscores.
_ROW_ID = re.compile(r"(message|msg|row)?id|uuid")
_CREATED = re.compile(r"created(at|on)?|(create|creation)?time|timestamp")
_CHAT_ID = re.compile(r"(conversation|session|thread|chat|user)id")
_HARMLESS = re.compile(
    rf"{_ROW_ID.pattern}|{_CREATED.pattern}|updated(at|on)?|updatetime|model(name|id)?"
    r"|(token|models)?usage|\w*tokens|\w*tokencount|(finish|stop)reason"
    r"|reasoning(content|details)?|citations|annotations|parsed"
)
_TIME = TypeAdapter(datetime)


def check_columns(table: list[Json], participants: Participants, ignore: Collection[str]) -> None:
    """Refuse each column that is not read and not known to be harmless, and a reversed log."""
    columns: dict[str, list[Any]] = defaultdict(list)
    calls = cache(lambda: {value for row in table for _, value in leaves(_calls_in(row))})
    for row in table:
        for name, value in _unread_fields(row, participants):
            if not (is_empty(parsed(value)) or _names_a_call(row, value, calls)):
                columns[name].append(value)
    if unknown := [n for n in columns if n not in ignore and not _is_harmless(n, columns[n])]:
        raise StateError(
            f"replay does not read the columns {unknown}, which could change what the log means. "
            "Select the rows of one conversation, and move its words into content and tool_calls. "
            f"If nothing in those columns matters, pass ignore={[*ignore, *unknown]}."
        )
    for name in table[0].keys() - set(ignore) if table else ():
        if _runs_backwards(name, (row.get(name) for row in table)):
            raise StateError(
                f"the rows' {name} runs backwards, so the newest row seems to be first. Reverse "
                f"the rows. If their order is right, pass ignore={[*ignore, name]}."
            )


def without_repeats(table: list[Json]) -> tuple[list[int], list[Json]]:
    """Return the rows' numbers and the rows, without those that repeat the ones just before."""
    names = {name for row in table for name in row}
    id_column = min((name for name in names if _ROW_ID.fullmatch(_plain(name))), default="id")
    ids = [None if is_empty(row.get(id_column)) else str(row[id_column]) for row in table]
    kept: list[int] = []
    places: dict[str | None, int] = {}  # Where in `kept` each id stands last.
    index = 0
    while index < len(table):
        earlier = range(places.get(ids[index], len(kept)), len(kept))
        count = 0
        for place, later in zip(earlier, range(index, len(table)), strict=False):
            first = kept[place]
            has_its_id = ids[first] and ids[first] == ids[later]
            if not (has_its_id and _is_same(table[first], table[later])):
                break
            count += 1
        if not earlier or count < len(earlier):
            for each in range(index, index + max(1, count)):
                places[ids[each]] = len(kept)
                kept.append(each)
        index += max(1, count)
    return [index + 1 for index in kept], [table[index] for index in kept]


def _is_same(one: Json, other: Json) -> bool:
    """Compare two rows apart from their times and counts, which a retry can change."""
    return all(one.get(n) == other.get(n) or _HARMLESS.fullmatch(_plain(n)) for n in one | other)


def _unread_fields(row: Json, participants: Participants) -> Iterator[tuple[str, Any]]:
    kind = str(row.get("type")).partition("[")[0]  # Each StructuredMessage[...] is alike here.
    read = _fields_of(participants.classes.get(kind))
    if row.keys() <= read or is_skipped(row, participants) or (is_dump(row) and not read):
        return  # The reader refuses a dump of an unknown class.
    if not is_dump(row):
        read |= _READ if row.get("role") else _READ - {"name"}  # It may be the chat's name.
        for call in row["tool_calls"] if isinstance(row.get("tool_calls"), list) else ():
            if isinstance(call, Mapping) and "function" in call:
                yield from ((f"tool_calls.{n}", call[n]) for n in call if n not in _OF_A_CALL)
    yield from ((name, value) for name, value in row.items() if name not in read)


@lru_cache
def _fields_of(kind: Any) -> frozenset[str]:
    return frozenset([*kind.model_fields, "type"] if kind else [])


def _names_a_call(row: Json, value: object, calls: Callable[[], set[str]]) -> bool:
    """Return whether this value in a result's row holds a call's id or its tool's name."""
    may_be_the_result = isinstance(parsed(value), dict | list) and is_empty(row.get("content"))
    return is_result(row) and not may_be_the_result and any(v in calls() for _, v in leaves(value))


def _calls_in(row: Json) -> list[list[str]]:
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # Reading the row names it.
        return [[call.id, call.name] for call in calls_of(0, row)]
    return []


def _is_harmless(name: str, values: list[Any]) -> bool:
    if _CHAT_ID.fullmatch(_plain(name)):
        return len(set(map(str, values))) == 1
    return bool(_HARMLESS.fullmatch(_plain(name)))


def _runs_backwards(name: str, values: Iterable[Any]) -> bool:
    """Return whether these whole-number ids or times fall at least once, and never rise."""
    is_an_id, has_fallen = _ROW_ID.fullmatch(_plain(name)), False
    if not (is_an_id or _CREATED.fullmatch(_plain(name))):
        return False
    read: Any = (lambda id: int(str(id))) if is_an_id else _TIME.validate_python
    try:
        for earlier, later in pairwise(read(value) for value in values if not is_empty(value)):
            if earlier < later:
                return False
            has_fallen |= earlier > later
    except (TypeError, ValueError):  # They have no order that we know.
        return False
    return has_fallen


@lru_cache(maxsize=1024)
def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()
