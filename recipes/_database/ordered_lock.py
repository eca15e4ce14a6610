"""A lock for the tasks that need the database one after another."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import sqlalchemy as sql

from .outages import OUTAGES


class OrderedLock:
    """Lets tasks in as they arrived. An outage fails all that wait, so no waits add up."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._outage: Exception | None = None

    @asynccontextmanager
    async def acquired(self) -> AsyncIterator[None]:
        """Hold the lock for the block. Raise an outage that an earlier task has met meanwhile."""
        outage_before_waiting = self._outage
        async with self._lock:
            if self._outage is not None and self._outage is not outage_before_waiting:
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
