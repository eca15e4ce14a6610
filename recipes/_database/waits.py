"""Time limits for waits on the database, whatever its driver does about a silent server."""

import asyncio
import math
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import sqlalchemy as sql

OUTAGES = (
    sql.exc.OperationalError,
    sql.exc.InterfaceError,
    sql.exc.InternalError,  # Such as a server that has become read-only.
    sql.exc.TimeoutError,  # No connection of the pool came free.
)
# A turn that meets an outage has one long wait and up to two short ones, all within 30 seconds.
LONG_SECONDS = 20.0
SHORT_SECONDS = 3.0
_TICK_SECONDS = 0.5

_Result = TypeVar("_Result")


class NoAnswerError(sql.exc.OperationalError):
    """The database did not answer in time. A write may or may not have been stored."""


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
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Else it is logged.
    for _ in range(cancels):
        task.cancel()
        await asyncio.wait([task], timeout=_TICK_SECONDS / 2)


class Queue:
    """Tasks that take turns. An outage fails all that wait, so that their waits do not add up."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._outage: Exception | None = None

    @asynccontextmanager
    async def first_place(self) -> AsyncIterator[None]:
        """Wait until the tasks that came earlier have left, and raise an outage that one met."""
        earlier = self._outage
        async with self._lock:
            if self._outage is not None and self._outage is not earlier:
                cause = getattr(self._outage, "orig", self._outage)
                raise sql.exc.OperationalError(None, None, cause) from self._outage
            yield

    @contextmanager
    def sharing_outages(self) -> Iterator[None]:
        """Pass an outage within this block on to the tasks that wait."""
        try:
            yield
        except OUTAGES as outage:
            self._outage = outage
            raise
