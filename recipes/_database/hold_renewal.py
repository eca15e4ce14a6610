"""A thread that renews an engine's holds and stored turns, and listens for stops.

The thread has its own event loop and connection. So it waits neither behind the worker's requests,
nor for the engine's pool, nor for the default threads, in which host names are looked up.
"""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from _state_persistence.errors import LOG
from _state_persistence.explaining import explain_for_the_log

from . import connections
from .connections import execute
from .dialects import NOW
from .engine_state import state_of
from .outages import NoAnswerError, is_locked, within
from .tables import HOLDS, TURNS

HOLD_SECONDS = 10.0
RENEW_SECONDS = 2.0
_LISTEN_SECONDS = 0.3


@dataclass(eq=False)
class RenewedHold:
    """What the thread knows of a hold."""

    id_hash: str
    holder: str
    on_stop: Callable[[], None] | None  # Only while a served turn waits or runs.
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    # Held while the thread uses the user's engine. The block's end waits for this lock, so that
    # none of our statements runs after the block.
    engine_in_use: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_active: bool = False  # From when the hold is taken until it is being let go.
    has_started: bool = False  # Whether a served turn has ended its wait, and runs.

    def stop(self) -> None:
        """Tell the turn to stop, unless it has ended. Call it in the hold's own event loop."""
        if self.on_stop:
            self.on_stop()


class _BlockEndedError(Exception):
    """A block has ended before its event loop could run a statement for the thread."""


_LOCK = threading.Lock()


@asynccontextmanager
async def renewing(engine: AsyncEngine, hold: RenewedHold) -> AsyncIterator[None]:
    """Renew the hold and listen for its stop, for as long as the block runs."""
    state = state_of(engine)
    with _LOCK:
        if state.renewed_holds is None:
            state.renewed_holds = set()
            work = _renew_and_listen(engine)
            threading.Thread(target=asyncio.run, args=[work], daemon=True).start()
        holds = state.renewed_holds
        holds.add(hold)
    try:
        yield
    finally:
        with _LOCK:
            holds.remove(hold)
        async with hold.engine_in_use:
            pass


async def _renew_and_listen(engine: AsyncEngine) -> None:
    renewer = _Renewer(engine)
    renewals = _RenewalLog()
    while True:
        holds = await _next_holds(engine)
        renewals.warn_if_expired()  # Also with no holds left, since a lost hold ends its turn.
        if not holds:
            break
        # An error is no reason to stop a block: its save checks the hold, and a hold expires.
        if renewals.seconds_since_the_last() >= RENEW_SECONDS:
            try:
                await renewer.renew(holds)
                renewals.note_success()
            except _BlockEndedError:
                pass  # The next round asks another block's event loop.
            except Exception as error:
                renewals.note_failure(error)
        with suppress(Exception):
            await renewer.listen([hold for hold in holds if hold.on_stop])
    await renewer.close()


async def _next_holds(engine: AsyncEngine) -> list[RenewedHold]:
    """Pause, and return the engine's holds. With none, the next block starts a new thread."""
    await asyncio.sleep(min(_LISTEN_SECONDS, RENEW_SECONDS))
    state = state_of(engine)
    with _LOCK:
        holds = [hold for hold in state.renewed_holds or () if not hold.loop.is_closed()]
        if not holds:
            state.renewed_holds = None
        return holds


class _RenewalLog:
    """Knows when the holds were last renewed. It logs a failure and an expiry once each."""

    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._renewed_at = time.monotonic()
        self._failure: str | None = None
        self._has_expired = False

    def seconds_since_the_last(self) -> float:
        return time.monotonic() - self._renewed_at

    def note_success(self) -> None:
        self.warn_if_expired()  # The process may have been frozen within the renewal.
        self._start_afresh()

    def note_failure(self, error: Exception) -> None:
        if self._failure is None:
            self._failure = explain_for_the_log(error)
            LOG.warning("The holds of the running turns cannot be renewed: %s", self._failure)

    def warn_if_expired(self) -> None:
        seconds = self.seconds_since_the_last()
        if seconds > HOLD_SECONDS and not self._has_expired:
            self._has_expired = True
            LOG.warning(
                "The holds of the running turns have expired, so other workers can take their "
                "chats. They were not renewed for %.0f seconds: %s",
                seconds,
                self._failure or "this process was frozen or had no time",
            )


class _Renewer:
    """Runs the thread's statements, on a connection of its own if it can get any."""

    def __init__(self, engine: AsyncEngine) -> None:
        self.engine = engine
        self.own_engine: AsyncEngine | None = None

    async def renew(self, holds: list[RenewedHold]) -> None:
        """Make the holds, and the rows of their turns, last longer."""
        active = [hold for hold in holds if hold.is_active]
        served = [hold for hold in holds if hold.on_stop]
        if active:
            await self._execute(_renewal(HOLDS, active), active)
        if served:
            await self._execute(_renewal(TURNS, served).where(_may_go_on(served)), served)

    async def listen(self, holds: list[RenewedHold]) -> None:
        """Stop each turn that was stopped or has lost its row or its hold, and so cannot save."""
        if not holds:
            return
        # Note this before the query, since a hold can be taken while the query runs.
        active = {hold for hold in holds if hold.is_active}
        is_its_hold = (HOLDS.c.id_hash == TURNS.c.id_hash) & (HOLDS.c.holder == TURNS.c.holder)
        query = sql.select(TURNS.c.holder, sql.exists().where(is_its_hold))
        query = query.where(_is_one_of(TURNS, holds), TURNS.c.status == "live", _may_go_on(holds))
        has_its_hold = dict((await self._execute(query, holds)).all())  # For each live turn.
        for hold in holds:
            is_live = hold.holder in has_its_hold
            if not is_live or (hold in active and not has_its_hold[hold.holder]):
                hold.loop.call_soon_threadsafe(hold.stop)

    async def _execute(self, statement: sql.Executable, holds: list[RenewedHold]) -> Any:
        try:
            self.own_engine = self.own_engine or create_async_engine(
                self.engine.url,
                pool=self.engine.pool.recreate(),  # With the settings of the user's pool.
                execution_options=self.engine.get_execution_options(),
            )
            return await execute(self.own_engine, statement, seconds=HOLD_SECONDS / 2)
        except Exception as error:
            hold = next((each for each in holds if each.is_active or each.on_stop), None)
            if hold is None or is_locked(self.engine, error):
                raise
            # A database in memory, or a full server, has no further connection.
            work = self._execute_in_its_loop(statement, hold)
            queued = asyncio.run_coroutine_threadsafe(work, hold.loop)
            # This thread has nothing else to do, so it may block.
            if not concurrent.futures.wait([queued], RENEW_SECONDS).done:
                raise
            return queued.result()

    async def _execute_in_its_loop(self, statement: sql.Executable, hold: RenewedHold) -> Any:
        """Run the statement on the engine itself. Call it in the hold's own event loop."""
        async with hold.engine_in_use:
            if hold not in (state_of(self.engine).renewed_holds or ()):
                raise _BlockEndedError
            return await execute(self.engine, statement, seconds=connections.SHORT_SECONDS)

    async def close(self) -> None:
        if self.own_engine:
            with suppress(NoAnswerError):
                await within(connections.SHORT_SECONDS, self.own_engine.dispose())


def _renewal(table: sql.Table, holds: list[RenewedHold]) -> sql.Update:
    """Return the statement that renews these holds' rows of the table."""
    # A row that a save has locked is skipped, or it would delay all the others.
    unlocked = sql.select(table.c.holder).where(_is_one_of(table, holds))
    unlocked = unlocked.with_for_update(skip_locked=True).correlate(None)
    renewal = table.update().where(_is_one_of(table, holds), table.c.holder.in_(unlocked))
    return renewal.values(expires=NOW + HOLD_SECONDS)


def _is_one_of(table: sql.Table, holds: list[RenewedHold]) -> sql.ColumnElement[bool]:
    id_hashes = [hold.id_hash for hold in holds]
    holders = [hold.holder for hold in holds]
    return table.c.id_hash.in_(id_hashes) & table.c.holder.in_(holders)


def _may_go_on(holds: list[RenewedHold]) -> sql.ColumnElement[bool]:
    """Match the turns that run or have not expired.

    A waiting turn that has expired shows as interrupted, so the person may have sent it again.
    """
    started = [hold.holder for hold in holds if hold.has_started]
    return (TURNS.c.expires > NOW) | TURNS.c.holder.in_(started)
