"""The rows that hold a tool's result, and the call that each of them answers."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from autogen_core import FunctionCall

from .contents import calls_of, text_of
from .roles import RESULT_ROLES, is_unnamed_reply
from .rows import LogRow, Participants
from .values import leaves

_CALL_ID = re.compile(r"(\w+_)?(tool|function)_?(call|invocation|use)_?id|call_?id")
_TOOL_NAME = re.compile(r"(tool|function|func|fn)(_?name)?")
_NO_CLUES = ("role", "content", "tool_responses")


def results_in(row: LogRow) -> list[Any]:
    """Return the results that a row holds. AutoGen 0.2 puts several into one row."""
    return row.fields.get("tool_responses") or ([row.fields] if row.role in RESULT_ROLES else [])


def call_ids_in(fields: Mapping[str, Any]) -> list[str]:
    """Return the values under tool_call_id, toolCallId, tool_use_id and the like."""
    return [value for name, value in _clues(fields) if _CALL_ID.fullmatch(name)]


def answered_call(result: Mapping[str, Any], calls: Sequence[FunctionCall]) -> FunctionCall | None:
    """Return the call whose id the result gives, else whose name, else the first of the calls.

    Return None if the result gives the id or the name of no call among these.
    """
    ids = [str(result["tool_call_id"])] if result.get("tool_call_id") else call_ids_in(result)
    matches: Sequence[FunctionCall]
    if ids:
        matches = [call for call in calls if call.id in ids]
    else:
        matches = _calls_that_other_columns_give(result, calls)
    return matches[0] if matches else None


def _calls_that_other_columns_give(
    result: Mapping[str, Any], calls: Sequence[FunctionCall]
) -> Sequence[FunctionCall]:
    """Narrow the calls down by a column of any name whose value is a call's id or tool."""
    values = {value for name, value in _clues(result) if not _may_match_by_chance(name, value)}
    with_the_id = [call for call in calls if call.id in values]
    if len(with_the_id) == 1:
        return with_the_id
    return _calls_of_the_named_tool(result, with_the_id or calls, values)


def _calls_of_the_named_tool(
    result: Mapping[str, Any], calls: Sequence[FunctionCall], values: set[str]
) -> Sequence[FunctionCall]:
    """Return the calls of the tool that the result names, or all if the result names no tool."""
    tools = {value for name, value in _clues(result) if _TOOL_NAME.fullmatch(name)}
    if not tools:
        tools = values & {call.name for call in calls}
    if not tools and not result.get("name"):
        return calls
    return [call for call in calls if call.name in tools]


def _may_match_by_chance(name: str, value: str) -> bool:
    """Return whether this is a number such as a chat's id. Some servers number their calls."""
    return value.isdigit() and not re.fullmatch(r"((tool|function|call)\w*)?id", name)


def _clues(fields: Mapping[str, Any]) -> list[tuple[str, str]]:
    return list(leaves({name: value for name, value in fields.items() if name not in _NO_CLUES}))


# ---- Some apps store one reply as several rows ----


def with_whole_replies(rows: list[LogRow], participants: Participants) -> list[LogRow]:
    """Join an agent's consecutive rows into one, if the results after them answer an early row."""
    joined: list[LogRow] = []
    for are_results, group in groupby(rows, lambda row: row.role in RESULT_ROLES):
        run = list(group)
        if are_results and joined:
            # The reader reports a malformed row, with its number.
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                _join_last_reply(joined, run, participants)
        joined += run
    return joined


def _join_last_reply(rows: list[LogRow], results: list[LogRow], participants: Participants) -> None:
    first = _start_of_the_reply(rows, results, participants)
    pieces = rows[first:]
    if len(pieces) > 1:
        texts = [text_of(row.fields.get("content")) for row in pieces]
        calls = [call for row in pieces for call in calls_of(row)]
        whole = {"content": "\n".join(filter(None, texts)), "tool_calls": calls}
        rows[first:] = [replace(pieces[0], fields=pieces[0].fields | whole)]


def _start_of_the_reply(
    rows: list[LogRow], results: list[LogRow], participants: Participants
) -> int:
    """Return the place of the earliest of an agent's last rows that a result answers."""
    first = len(rows) - 1
    last = rows[-1]
    if last.source not in participants.agents and not is_unnamed_reply(last, participants):
        return first
    calls: list[FunctionCall] = []  # The latest row's calls come first, since ids can repeat.
    places: list[int] = []
    for place in reversed(range(len(rows))):
        if (rows[place].role, rows[place].source) != (last.role, last.source):
            break
        for call in calls_of(rows[place]):
            calls.append(call)
            places.append(place)
    for result in (each for row in results for each in results_in(row)):
        if answered := answered_call(result, calls):
            index = calls.index(answered)
            del calls[index]
            first = min(first, places.pop(index))
    return first
