"""The rows that hold a tool's result, and the call that each of them answers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from autogen_core import FunctionCall

from .rows import Fields
from .values import leaves

RESULT_ROLES = ("tool", "function")
_CALL_ID = re.compile(r"(\w+_)?(tool|function)_?(call|invocation|use)_?id|call_?id")
_TOOL_NAME = re.compile(r"(tool|function|func|fn)(_?name)?")
_NO_CLUES = ("role", "content", "tool_responses")


def is_result(row: Fields) -> bool:
    return str(row.get("role")).strip().lower() in RESULT_ROLES


def results_in(row: Fields) -> list[Any]:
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
