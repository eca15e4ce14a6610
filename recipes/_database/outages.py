"""The errors of a database that is not available, and a time limit for one that is silent."""

import asyncio
import math
from collections.abc import Coroutine
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine

from _state_persistence.autogen_internals.stopping import never_log_error_of

from .dialects import is_postgresql

OUTAGES = (
    sql.exc.OperationalError,
    sql.exc.InterfaceError,
    sql.exc.InternalError,  # Such as a server that has become read-only.
    sql.exc.TimeoutError,  # No connection of the pool came free.
)
_TICK_SECONDS = 0.5

_Result = TypeVar("_Result")


class NoAnswerError(sql.exc.OperationalError):
    """The database did not answer in time. A write may or may not have been stored."""


def is_locked(engine: AsyncEngine, error: Exception) -> bool:
    """Return whether the error says that SQLite stayed locked for as long as we waited."""
    has_waited = isinstance(error, NoAnswerError) or "database is locked" in str(error)
    return has_waited and not is_postgresql(engine)


async def within(seconds: float, work: Coroutine[Any, Any, _Result], cancels: int = 1) -> _Result:
    """Await the work. After that time, cancel it up to `cancels` times and raise NoAnswerError."""
    task = asyncio.create_task(work)
    try:
        # In ticks, so that the time in which this event loop was blocked does not count.
        for _ in range(math.ceil(seconds / _TICK_SECONDS)):
            await asyncio.wait([task], timeout=_TICK_SECONDS)
            if task.done():
                return task.result()
    finally:
        if not task.done():
            await _abandon(task, cancels)
    cause = TimeoutError(f"the database did not answer within {seconds:g} seconds")
    raise NoAnswerError(None, None, cause)


async def _abandon(task: asyncio.Task[Any], cancels: int) -> None:
    """Cancel the task, and wait only a moment for its end."""
    never_log_error_of(task)
    for _ in range(cancels):
        task.cancel()
        await asyncio.wait([task], timeout=_TICK_SECONDS / 2)
