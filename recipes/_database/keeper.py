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

from . import waits
from .engines import NOW, execute, is_locked
from .tables import HOLDS

HOLD_SECONDS = 10.0
RENEW_SECONDS = 2.0
_LISTEN_SECONDS = 0.3


@dataclass(eq=False)
class Kept:
    """What the thread knows of a hold."""

    id_hash: str
    holder: str
    on_stop: Callable[[], None] | None
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    # Held while the thread borrows the engine, so that nothing of ours runs on after the block.
    lending: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_active: bool = False  # From when the hold is taken until it is being let go.

    def stop(self) -> None:
        """Tell the turn to stop, unless it has ended. Call it in the hold's own event loop."""
        if self.is_active and self.on_stop:
            self.on_stop()


_KEPT: dict[sql.Engine, set[Kept]] = {}  # An engine is in here for as long as it has a thread.
_LOCK = threading.Lock()


@asynccontextmanager
async def keeping(engine: AsyncEngine, hold: Kept) -> AsyncIterator[None]:
    """Renew the hold and listen for its stop, for as long as the block runs."""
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
                await keeper.renew([hold for hold in holds if hold.is_active])
                renewed = time.monotonic()
        with suppress(Exception):
            await keeper.listen([hold for hold in holds if hold.is_active and hold.on_stop])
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
        """Make the holds last longer."""
        if holds:
            mine = sql.select(HOLDS.c.id_hash).where(_is_one_of(holds))
            mine = mine.with_for_update(skip_locked=True)  # One in a save must not delay all.
            renew = HOLDS.update().where(HOLDS.c.id_hash.in_(mine))
            await self._execute(renew.values(expires=NOW + HOLD_SECONDS), holds)

    async def listen(self, holds: list[Kept]) -> None:
        """Stop each turn whose hold is stopped or gone, since it can store nothing more."""
        if holds:
            query = sql.select(HOLDS.c.holder).where(_is_one_of(holds), ~HOLDS.c.is_stopped)
            may_go_on = set((await self._execute(query, holds)).scalars())
            for hold in holds:
                if hold.holder not in may_go_on:
                    hold.loop.call_soon_threadsafe(hold.stop)

    async def _execute(self, statement: sql.Executable, holds: list[Kept]) -> Any:
        try:
            self.own = self.own or create_async_engine(
                self.engine.url,
                pool=self.engine.pool.recreate(),  # It connects as the engine does.
                execution_options=self.engine.get_execution_options(),
            )
            return await execute(self.own, statement, seconds=HOLD_SECONDS / 2)
        except Exception as error:
            hold = next((each for each in holds if each.is_active), None)
            if hold is None or is_locked(self.engine, error):
                raise
            # A database in memory, or a full server, has no further connection.
            queued = asyncio.run_coroutine_threadsafe(self._borrow(statement, hold), hold.loop)
            return queued.result(RENEW_SECONDS)  # This thread has nothing else to do.

    async def _borrow(self, statement: sql.Executable, hold: Kept) -> Any:
        """Run the statement on the engine itself. Call it in the hold's own event loop."""
        async with hold.lending:
            if hold not in _KEPT.get(self.engine.sync_engine, ()):
                raise LookupError("the block has ended")
            return await execute(self.engine, statement, seconds=waits.SHORT_SECONDS)

    async def close(self) -> None:
        if self.own:
            with suppress(waits.NoAnswerError):
                await waits.within(waits.SHORT_SECONDS, self.own.dispose())


def _is_one_of(holds: list[Kept]) -> sql.ColumnElement[bool]:
    id_hashes, holders = [hold.id_hash for hold in holds], [hold.holder for hold in holds]
    return HOLDS.c.id_hash.in_(id_hashes) & HOLDS.c.holder.in_(holders)
