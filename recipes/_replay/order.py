"""Read a repeated row once, and refuse rows that are out of order."""

from collections.abc import Collection
from datetime import datetime
from itertools import chain, pairwise
from typing import Annotated, Any

from pydantic import FailFast, TypeAdapter

from _state_persistence.errors import StateError

from .columns import CREATED, ROW_ID, is_harmless
from .rows import LogRow
from .values import is_empty, letters_of

_WHOLE_NUMBERS = TypeAdapter[list[int]](Annotated[list[int], FailFast()])
_TIMES = TypeAdapter[list[datetime]](Annotated[list[datetime], FailFast()])


def without_repeats(rows: list[LogRow]) -> list[LogRow]:
    """Leave out each run of rows that repeats the run just before it, with the same ids."""
    id_columns = [name for name in _columns_of(rows) if ROW_ID.fullmatch(letters_of(name))]
    if not id_columns:
        return rows
    id_column = min(id_columns)
    if len({str(row.fields.get(id_column)) for row in rows}) == len(rows):  # No id repeats.
        return rows
    kept: list[LogRow] = []
    places: dict[str | None, int] = {}  # Where in `kept` each id stands last.
    index = 0
    while index < len(rows):
        start = places.get(_id_of(rows[index], id_column), len(kept))
        count = _count_repeats(kept, start, rows, index, id_column)
        is_a_whole_repeat = count > 0 and start + count == len(kept)
        end = index + max(1, count)
        if not is_a_whole_repeat:
            for row in rows[index:end]:
                places[_id_of(row, id_column)] = len(kept)
                kept.append(row)
        index = end
    return kept


def _count_repeats(
    kept: list[LogRow], start: int, rows: list[LogRow], index: int, id_column: str
) -> int:
    """Return how many rows from rows[index] on repeat those from kept[start] on."""
    most = min(len(kept) - start, len(rows) - index)
    for count in range(most):
        if not _repeats(rows[index + count], kept[start + count], id_column):
            return count
    return most


def _repeats(row: LogRow, earlier: LogRow, id_column: str) -> bool:
    """Compare two rows apart from their times and counts, which a retry can change."""
    row_id = _id_of(row, id_column)
    if row_id is None or row_id != _id_of(earlier, id_column):
        return False
    return all(
        row.fields.get(name) == earlier.fields.get(name) or is_harmless(name)
        for name in row.fields | earlier.fields
    )


def _id_of(row: LogRow, id_column: str) -> str | None:
    value = row.fields.get(id_column)
    return None if is_empty(value) else str(value)


def check_order(rows: list[LogRow], ignore: Collection[str]) -> None:
    """Refuse whole-number ids that fall anywhere, and times that fall and never rise."""
    for name in _columns_of(rows):
        if name in ignore:
            continue
        if ROW_ID.fullmatch(letters_of(name)):
            _check_ids(rows, name, ignore)
        elif CREATED.fullmatch(letters_of(name)) and _runs_backwards(rows, name):
            raise StateError(
                f"the rows' {name} runs backwards, so the newest row seems to be first. Reverse "
                f"the rows. If their order is right, pass ignore={[*ignore, name]}."
            )


def _check_ids(rows: list[LogRow], name: str, ignore: Collection[str]) -> None:
    for earlier, later in pairwise(_values_of(rows, name, _WHOLE_NUMBERS)):
        if earlier > later:
            raise StateError(
                f"the rows' {name} falls from {earlier} to {later}, so they seem to be out of "
                f"order. Sort them by {name}, as a number. If their order is right, pass "
                f"ignore={[*ignore, name]}."
            )


def _runs_backwards(rows: list[LogRow], name: str) -> bool:
    if _rises(_values_of([rows[0], rows[-1]], name, _TIMES)):  # A shortcut for most logs.
        return False
    times = _values_of(rows, name, _TIMES)
    return not _rises(times) and len(set(times)) > 1


def _rises(times: list[datetime]) -> bool:
    """Return whether any time is later than the one before it, or they cannot be compared."""
    try:
        return any(earlier < later for earlier, later in pairwise(times))
    except TypeError:  # Only some of the times have a time zone.
        return True


def _values_of(rows: list[LogRow], name: str, kind: TypeAdapter[list[Any]]) -> list[Any]:
    """Return the column's values as this kind, or no values if any is of another kind."""
    values = (row.fields.get(name) for row in rows)
    try:
        return kind.validate_python(value for value in values if not is_empty(value))
    except ValueError:
        return []


def _columns_of(rows: list[LogRow]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(row.fields for row in rows)))
