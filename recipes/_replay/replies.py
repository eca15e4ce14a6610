"""Some apps store one reply as several rows. This joins them."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from autogen_core import FunctionCall

from .contents import calls_of, text_of
from .results import answered_call, is_result, results_in
from .roles import is_unnamed_reply, role_and_source
from .rows import Cast, Fields, is_dump


def with_whole_replies(table: list[Fields], cast: Cast) -> Iterator[tuple[int, Fields]]:
    """Yield each row with its number. Two lists, since a tuple for each row is slow to collect."""
    numbers: list[int] = []
    rows: list[Fields] = []
    start = 1
    for are_results, group in groupby(table, is_result):
        run = list(group)
        if are_results and rows:
            with suppress(AttributeError, LookupError, TypeError, ValueError):  # Reading names it.
                _join_last_reply(numbers, rows, run, cast)
        numbers += range(start, start + len(run))
        rows += run
        start += len(run)
    return zip(numbers, rows, strict=True)


def _join_last_reply(
    numbers: list[int], rows: list[Fields], results: list[Fields], cast: Cast
) -> None:
    first = _start_of_the_reply(numbers, rows, results, cast)
    if first < len(rows) - 1:
        pieces = list(zip(numbers[first:], rows[first:], strict=True))
        text = "\n".join(filter(None, [text_of(row.get("content")) for _, row in pieces]))
        calls = [call for number, row in pieces for call in calls_of(number, row)]
        rows[first:] = [{**rows[first], "content": text, "tool_calls": calls}]
        del numbers[first + 1 :]


def _start_of_the_reply(
    numbers: list[int], rows: list[Fields], results: list[Fields], cast: Cast
) -> int:
    """Return the earliest of an agent's last rows that one of the results answers."""
    first = len(rows) - 1
    role, source = role_and_source(rows[-1], cast)
    if not (source in cast.agents or is_unnamed_reply(rows[-1], role, source, cast)):
        return first
    calls: list[FunctionCall] = []  # The latest row's come first, since ids can repeat.
    places: list[int] = []
    for place in reversed(range(len(rows))):
        if is_dump(rows[place]) or role_and_source(rows[place], cast) != (role, source):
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
