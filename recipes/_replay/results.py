"""The rows that hold a tool's result, and the call that each of them answers."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from autogen_core import FunctionCall
from pydantic import BaseModel

from _state_persistence.saved_tree import Json

from .rows import (
    RESULT_ROLES,
    Participants,
    calls_of,
    is_dump,
    is_unnamed_reply,
    role_and_source,
    text_of,
)

_CALL_ID = re.compile(r"(\w+_)?(tool|function)_?(call|invocation|use)_?id|call_?id")
_TOOL_NAME = re.compile(r"(tool|function|func|fn)(_?name)?")
_NO_CLUES = ("role", "content", "tool_responses")


def is_result(row: Json) -> bool:
    return str(row.get("role")).strip().lower() in RESULT_ROLES


def results_in(row: Json) -> list[Any]:
    """Return the results that a row holds. AutoGen 0.2 puts several into one row."""
    return row.get("tool_responses") or ([row] if is_result(row) else [])


def call_ids_in(row: Mapping[str, Any]) -> list[str]:
    """Return the values under tool_call_id, toolCallId, tool_use_id and the like."""
    return [value for name, value in _clues(row) if _CALL_ID.fullmatch(name)]


def answered_call(result: Mapping[str, Any], calls: Sequence[FunctionCall]) -> FunctionCall | None:
    """Return the call whose id the result gives, else whose name, else the first of the calls.

    Return None if it gives the id or the name of no call among these.
    """
    if call_id := result.get("tool_call_id"):
        return next((call for call in calls if call.id == str(call_id)), None)
    if ids := call_ids_in(result):
        return next((call for call in calls if call.id in ids), None)

    # A column of any other name can give an id or a name too, if its value is that of a call.
    clues = _clues(result)
    values = {value for name, value in clues if not _may_match_by_chance(name, value)}
    with_the_id = [call for call in calls if call.id in values]
    if len(with_the_id) == 1:
        return with_the_id[0]
    calls = with_the_id or calls
    names = [value for name, value in clues if _TOOL_NAME.fullmatch(name)]
    names = names or [call.name for call in calls if call.name in values]
    if names or result.get("name"):
        return next((call for call in calls if call.name in names), None)
    return next(iter(calls), None)


def _may_match_by_chance(name: str, value: str) -> bool:
    """Return whether this is a number such as a chat's id. Some servers number their calls."""
    return value.isdigit() and not re.fullmatch(r"((tool|function|call)\w*)?id", name)


def _clues(row: Mapping[str, Any]) -> list[tuple[str, str]]:
    return list(leaves({name: value for name, value in row.items() if name not in _NO_CLUES}))


# ---- Some apps store one reply as several rows ----
def with_whole_replies(
    row_numbers: list[int], table: list[Json], participants: Participants
) -> Iterator[tuple[int, Json]]:
    """Yield each row with its number. Two lists, since a tuple for each row is slow to collect."""
    numbers: list[int] = []
    rows: list[Json] = []
    start = 0
    for are_results, group in groupby(table, is_result):
        run = list(group)
        if are_results and rows:
            with suppress(AttributeError, LookupError, TypeError, ValueError):  # Reading names it.
                _join_last_reply(numbers, rows, run, participants)
        numbers += row_numbers[start : start + len(run)]
        rows += run
        start += len(run)
    return zip(numbers, rows, strict=True)


def _join_last_reply(
    numbers: list[int], rows: list[Json], results: list[Json], participants: Participants
) -> None:
    first = _start_of_the_reply(numbers, rows, results, participants)
    if first < len(rows) - 1:
        pieces = list(zip(numbers[first:], rows[first:], strict=True))
        text = "\n".join(filter(None, [text_of(row.get("content")) for _, row in pieces]))
        calls = [call for number, row in pieces for call in calls_of(number, row)]
        rows[first:] = [{**rows[first], "content": text, "tool_calls": calls}]
        del numbers[first + 1 :]


def _start_of_the_reply(
    numbers: list[int], rows: list[Json], results: list[Json], participants: Participants
) -> int:
    """Return the earliest of an agent's last rows that one of the results answers."""
    first = len(rows) - 1
    role, source = role_and_source(rows[-1], participants)
    if not (
        source in participants.agents or is_unnamed_reply(rows[-1], role, source, participants)
    ):
        return first
    calls: list[FunctionCall] = []  # The latest row's come first, since ids can repeat.
    places: list[int] = []
    for place in reversed(range(len(rows))):
        if is_dump(rows[place]) or role_and_source(rows[place], participants) != (role, source):
            break
        for call in calls_of(numbers[place], rows[place]):
            calls.append(call)
            places.append(place)
    for result in (each for row in results for each in results_in(row)):
        if answered := answered_call(result, calls):
            index = calls.index(answered)
            del calls[index]
            first = min(first, places.pop(index))
    return first


# ---- Names and values, apart from how an app or a database spells them ----
@lru_cache(maxsize=1024)
def words(name: str) -> str:
    """Spell a name in lower case with underscores: toolCallID becomes tool_call_id."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name)
    return "_".join(re.findall(r"[^\W_]+", spaced)).lower()


def parsed(value: object) -> object:
    """Return the dict or list that a value stands for, such as the JSON text of an SQL column."""
    if isinstance(value, str):
        if value.lstrip().startswith(("[", "{")):
            with suppress(ValueError):
                return json.loads(value)
    elif isinstance(value, tuple):
        return list(value)
    elif isinstance(value, BaseModel):
        return value.model_dump(warnings=False)
    return value


def is_empty(value: object) -> bool:
    """Return whether a value holds nothing. pandas has NaN for that, and SQL may have "null"."""
    if isinstance(value, str):
        return value.strip() in ("", "null")
    if isinstance(value, list | Mapping):
        return not value
    return value is None or (isinstance(value, float) and value != value)


def leaves(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text and number within a value, as text, after the words of its name."""
    value = parsed(value)
    if isinstance(value, Mapping):
        for inner_name, inner in value.items():
            yield from leaves(inner, words(str(inner_name)))
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, name)
    elif not is_empty(value):
        yield name, str(value)
