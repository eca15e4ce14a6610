"""A thread that renews an engine's holds, and listens for stops.

It has an event loop and a connection of its own. So it waits neither behind the worker's requests,
nor for the engine's pool, nor for the default threads, in which host names are looked up.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from .engines import execute, now
from .tables import HOLDS, STOPS

HOLD_SECONDS = 10.0
RENEW_SECONDS = 2.0
_LISTEN_SECONDS = 0.3


@dataclass(eq=False)
class Kept:
    key: str
    holder: str
    on_stop: Callable[[], None] | None
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    # Held while the thread borrows the engine, so that nothing of ours runs on after the block.
    lending: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_letting_go: bool = False  # A worker that freezes now must lose its hold.


_KEPT: dict[sql.Engine, set[Kept]] = {}  # An engine is in here for as long as it has a thread.
_LOCK = threading.Lock()


@asynccontextmanager
async def keeping(engine: AsyncEngine, hold: Kept) -> AsyncIterator[None]:
    with _LOCK:
        if engine.sync_engine not in _KEPT:
            _KEPT[engine.sync_engine] = set()
            threading.Thread(target=asyncio.run, args=[_keep(engine)], daemon=True).start()
        holds = _KEPT[engine.sync_engine]
        holds.add(hold)
    try:
        yield
    finally:
        with _LOCK:
            holds.remove(hold)
        async with hold.lending:
            pass


async def _keep(engine: AsyncEngine) -> None:
    keeper, renewed = _Keeper(engine), time.monotonic()
    while holds := await _after_a_while(engine):
        # An error is no reason to stop a block: its save checks the hold, and a hold expires.
        if time.monotonic() - renewed >= RENEW_SECONDS:
            with suppress(Exception):
                await keeper.renew([hold for hold in holds if not hold.is_letting_go])
                renewed = time.monotonic()
        with suppress(Exception):
            await keeper.listen([hold for hold in holds if hold.on_stop])
    await keeper.close()


async def _after_a_while(engine: AsyncEngine) -> list[Kept]:
    await asyncio.sleep(min(_LISTEN_SECONDS, RENEW_SECONDS))
    with _LOCK:
        holds = [hold for hold in _KEPT[engine.sync_engine] if not hold.loop.is_closed()]
        if not holds:
            del _KEPT[engine.sync_engine]
        return holds


class _Keeper:
    def __init__(self, engine: AsyncEngine) -> None:
        self.engine = engine
        self.own: AsyncEngine | None = None

    async def renew(self, holds: list[Kept]) -> None:
        if holds:
            mine = sql.select(HOLDS.c.id_hash).where(_is_of(HOLDS, holds))
            mine = mine.with_for_update(skip_locked=True)  # One in a save must not delay all.
            renew = HOLDS.update().where(HOLDS.c.id_hash.in_(mine))
            await self._execute(renew.values(expires=now(self.engine) + HOLD_SECONDS), holds)

    async def listen(self, holds: list[Kept]) -> None:
        if holds:
            query = sql.select(STOPS.c.holder).where(_is_of(STOPS, holds))
            stopped = set((await self._execute(query, holds)).scalars())
            for hold in holds:
                if hold.holder in stopped and hold.on_stop:
                    hold.loop.call_soon_threadsafe(hold.on_stop)

    async def _execute(self, statement: sql.Executable, holds: list[Kept]) -> Any:
        try:
            self.own = self.own or create_async_engine(
                self.engine.url,
                pool=self.engine.pool.recreate(),  # It connects as the engine does.
                execution_options=self.engine.get_execution_options(),
            )
            return await asyncio.wait_for(execute(self.own, statement), HOLD_SECONDS / 2)
        except Exception:  # A database in memory, or a full server, has no further connection.
            queued = asyncio.run_coroutine_threadsafe(
                self._borrow(statement, holds[0]), holds[0].loop
            )
            return queued.result(RENEW_SECONDS)  # This thread has nothing else to do.

    async def _borrow(self, statement: sql.Executable, hold: Kept) -> Any:
        """This runs in the hold's own event loop."""
        async with hold.lending:
            if hold not in _KEPT.get(self.engine.sync_engine, ()):
                raise LookupError("the block has ended")
            return await execute(self.engine, statement)

    async def close(self) -> None:
        if self.own:
            await self.own.dispose()


def _is_of(table: sql.Table, holds: list[Kept]) -> sql.ColumnElement[bool]:
    keys, holders = [hold.key for hold in holds], [hold.holder for hold in holds]
    return table.c.id_hash.in_(keys) & table.c.holder.in_(holders)
