"""Refuse a row that holds a part of the conversation in a column that replay does not read."""

import re
from collections.abc import Iterator
from functools import cached_property

from .findings import (
    DATA_URL,
    REASONING_TYPE,
    TEXT_NAME,
    TYPE_FIELDS,
    Finding,
    Kind,
    find,
    kind_of_type,
)
from .results import is_result, results_in
from .rows import Fields
from .values import is_empty, leaves, parsed, words

_READ = frozenset({"role", "name", "source", "content", "tool_responses"})
# These names say too little within a value, but enough as the name of a column.
_CALL_COLUMNS = {"tool", "tool_name", "function", "function_name", "call", "calls", "invocations"}
_RESULT_COLUMN = re.compile(r"(result|output|observation)s?")
_PLACES = {
    Kind.CALL: "tool_calls, in the form of Chat Completions",
    Kind.RESULT: "the content of a row with the role tool",
    Kind.ATTACHMENT: "content, as text or as an image_url part",
    Kind.TEXT: "content",
}


class OtherColumns:
    """Checks the rows of one table. It needs them all, to know a copy when it sees one."""

    def __init__(self, table: list[Fields]) -> None:
        self._table = table

    def check(self, row: Fields) -> None:
        """Raise a ValueError that names the column, if replay would lose what it holds."""
        if row.keys() <= _READ:
            return
        for column, finding in _findings(row):
            if not self._is_a_copy(finding, row):
                cure = f"Move it into {_PLACES[finding.kind]}, or drop the column"
                raise ValueError(f"{_fault(finding.kind, row, column)}. {cure}")
        if not (is_result(row) or _calls_in(row) or isinstance(row.get("content"), list)):
            _check_type(row)

    def _is_a_copy(self, finding: Finding, row: Fields) -> bool:
        """Return whether replay reads the same thing from another place."""
        values = _values(finding.value)
        if finding.kind is Kind.RESULT:
            return values in self._results
        if finding.kind is Kind.CALL:  # The row of a result often repeats the call that it answers.
            return is_result(row) or bool(values & self._call_ids) or _repeats_a_call(finding, row)
        texts = [str(row.get("content")), *_values(row.get("content"))]
        if finding.kind is Kind.TEXT:
            return not _lacks_text(row) and any(finding.value.strip() in text for text in texts)
        images = {part for text in texts if DATA_URL.match(text) for part in text.partition(",")}
        return any(value.rpartition(",")[2] in images for value in values)

    @cached_property
    def _call_ids(self) -> set[str]:
        calls = [row.get("tool_calls") for row in self._table]
        return {value for name, value in leaves(calls) if name == "id" and not value.isdigit()}

    @cached_property
    def _results(self) -> set[frozenset[str]]:
        return {_values(result.get("content")) for row in self._table for result in results_in(row)}


def _findings(row: Fields) -> Iterator[tuple[str, Finding]]:
    """Yield each part of a conversation that a column holds, after the name of that column."""
    lacks_text, has_calls, is_a_result = _lacks_text(row), bool(_calls_in(row)), is_result(row)
    for column, value in row.items():
        if column in _READ or value is None:
            continue
        name = words(str(column))
        if (is_a_result or has_calls) and not is_empty(parsed(value)):
            is_the_missing_result = is_a_result and lacks_text and TEXT_NAME.fullmatch(name)
            if is_the_missing_result or _RESULT_COLUMN.fullmatch(name):
                yield column, Finding(Kind.RESULT, value)
        if name in _CALL_COLUMNS:
            name = "tool_call"
        # Parts are the message itself, so any text in them has to be in the content too.
        for finding in find(name, value, wants_text=lacks_text or name.endswith("parts")):
            is_read = column == _column_of_calls(row) and finding.kind is Kind.CALL
            if not is_read:
                yield column, finding


def _check_type(row: Fields) -> None:
    """Refuse a row whose type says that its content is something other than a speaker's words."""
    for column, value in row.items():
        if words(str(column)) not in TYPE_FIELDS:
            continue
        type_ = words(str(value))
        if kind_of_type(type_) or REASONING_TYPE.fullmatch(type_) or type_ == "error":
            fault = f"its column {column!r} says that it is {value!r}, and not a speaker's words"
            raise ValueError(f"{fault}. Give it the form of Chat Completions, or drop the row")


def _fault(kind: Kind, row: Fields, column: str) -> str:
    if kind is Kind.TEXT and _lacks_text(row):
        return f"it needs a text as content, but its text is in the column {column!r}"
    return f"its column {column!r} holds {kind.value}, which replay does not read there"


def _lacks_text(row: Fields) -> bool:
    return is_empty(row.get("content")) and not row.get("tool_responses")


def _column_of_calls(row: Fields) -> str:
    return "tool_calls" if row.get("tool_calls") else "function_call"


def _calls_in(row: Fields) -> object:
    return row.get(_column_of_calls(row))


def _repeats_a_call(finding: Finding, row: Fields) -> bool:
    """Return whether a call names one of the row's own tools, and gives no other call's id."""
    own, found = _values(_calls_in(row)), list(leaves(finding.value))
    ids = {value for name, value in found if name in ("id", "call_id", "tool_call_id")}
    names = {value for name, value in found if name in ("name", "tool", "tool_name")}
    return bool(own) and (ids | names or _values(finding.value)) <= own


def _values(value: object) -> frozenset[str]:
    return frozenset(leaf for _, leaf in leaves(value))
