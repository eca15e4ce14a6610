"""The first step of replay: make each row plain, whether it is from sqlite3, pandas or csv."""

import json
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from autogen_agentchat import messages as chat
from pydantic import BaseModel

from _state_persistence.saved_tree import Json

from .columns import READ_COLUMNS
from .roles import is_a_role, role_and_source
from .rows import LogRow, Participants, unusable
from .values import is_empty, letters_of

_MESSAGE_CLASS = re.compile(r"\w+(Message|Event)(\[.*\])?")
# These hold a list or a dict, which a table stores as JSON text.
_JSON_COLUMNS = {"tool_calls", "function_call", "tool_responses", "metadata", "models_usage"}
_BY_LETTERS = {letters_of(name): name for name in (*READ_COLUMNS, "type")}


def plain_rows(
    given: Iterable[object], participants: Participants, ignore: Collection[str]
) -> list[LogRow]:
    """Return the rows with plain values and known speakers, and without the blank rows."""
    rows = []
    for number, each in enumerate(given, 1):
        row = _plain_row(number, _as_fields(number, each), participants, ignore)
        if row.source or not _is_blank(row):
            rows.append(row)
    return rows


def _is_blank(row: LogRow) -> bool:
    """Return whether the row has cells, and all are empty, as spreadsheets leave them."""
    if not is_empty(row.fields.get("content")):  # A shortcut for most rows.
        return False
    return bool(row.fields) and all(map(is_empty, row.fields.values()))


def _as_fields(number: int, given: Any) -> Json:
    if isinstance(given, dict):
        return given
    try:
        if isinstance(given, chat.BaseMessage):
            return dict(given.dump())
        if isinstance(given, BaseModel):  # From a model context, or from OpenAI's SDK.
            return given.model_dump(warnings=False)
        return dict(given)
    except (TypeError, ValueError) as error:
        raise unusable(number, f"it is a {type(given).__name__}, not a dict") from error


def _plain_row(
    number: int, fields: Json, participants: Participants, ignore: Collection[str]
) -> LogRow:
    if None in fields:
        fields = _without_surplus_cells(number, fields)
    if _is_dump(fields):
        return LogRow(number, _with_plain_values(fields, is_dump=True), is_dump=True)
    if not fields.keys() <= READ_COLUMNS:
        fields = _with_usual_names(fields, ignore)
    fields = _with_plain_values(fields, is_dump=False)
    if "type" in fields:
        fields = _with_type_as_role(fields)
    role, source = role_and_source(fields, participants)
    return LogRow(number, fields, False, role, source)


def _without_surplus_cells(number: int, fields: dict[Any, Any]) -> Json:
    """Check the cells that have no column, which csv.DictReader puts under the name None."""
    if any(fields[None] or ()):
        cause = "it has more cells than the header. Check the file's header, delimiter and quotes"
        raise unusable(number, cause)
    return {name: value for name, value in fields.items() if name is not None}


def _is_dump(fields: Json) -> bool:
    if "models_usage" in fields:
        return True
    kind = fields.get("type")
    return isinstance(kind, str) and kind != "TextMessage" and bool(_MESSAGE_CLASS.fullmatch(kind))


def _with_usual_names(fields: Json, ignore: Collection[str]) -> Json:
    """Return the row with Role, toolCalls and the like under the names that replay reads."""
    for name, usual in _usual_names(tuple(fields)):
        if usual not in fields and name not in ignore:
            fields = {usual if each == name else each: value for each, value in fields.items()}
    return fields


@lru_cache
def _usual_names(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return each name that is another spelling of a read column, with the usual spelling."""
    pairs = []
    for name in names:
        usual = _BY_LETTERS.get(letters_of(name), name)
        # A leading space shows a CSV file with a space after each comma. Its texts are misread too,
        # so such a column stays unknown, and is refused.
        if usual != name and not name.startswith(" "):
            pairs.append((name, usual))
    return pairs


def _with_plain_values(fields: Json, is_dump: bool) -> Json:
    """Return the row with None for each NULL, and with the JSON text of its columns parsed."""
    changes = {}
    for name, value in fields.items():
        if isinstance(value, str):
            if name in _JSON_COLUMNS:
                changes[name] = _from_json(value)
        elif value is not None and not isinstance(value, dict):
            plain = _from_pandas(value)
            # pandas turns the whole numbers of a column into floats, if the column has a NULL.
            if not is_dump and isinstance(plain, float) and plain.is_integer():
                plain = int(plain)
            if plain is not value:
                changes[name] = plain
    return fields | changes if changes else fields


def _from_json(text: str) -> object:
    try:
        return json.loads(text.strip() or "null")  # csv has an empty text for NULL.
    except ValueError:
        return text  # The step that reads this column refuses it.


def _from_pandas(value: Any) -> object:
    if hasattr(value, "tolist"):  # A number or an array of NumPy.
        value = value.tolist()
    equals_itself = (value == value) is True  # False for NaN, NaT and NA.
    return value if equals_itself else None


def _with_type_as_role(fields: Json) -> Json:
    """Return the row with a type such as "human" as its role, unless it names a speaker."""
    if fields.get("role") or fields.get("source") or not is_a_role(fields["type"]):
        return fields
    return {**fields, "role": fields["type"], "type": None}
