"""Taking turns on a chat.

A database lock would need a connection for as long as the block runs. So a turn has a hold
instead: a row that says who works on the chat, and that expires unless it is renewed.
"""

import asyncio
import secrets
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection

from _state_persistence.autogen_internals.stopping import uninterrupted
from _state_persistence.errors import NESTED, StateError

from . import connections, hold_renewal
from .connections import NOW, NoAnswerError, execute, has_just_failed, insert, state_of, upsert
from .hold_renewal import RenewedHold, renewing
from .migrations import prepare_tables
from .reads import Chat
from .tables import HOLDS

_POLL_SECONDS = 0.05
_HOLDS_OF_TASKS: weakref.WeakKeyDictionary[object, list["Hold"]] = weakref.WeakKeyDictionary()


@asynccontextmanager
async def holding(chat: Chat, on_stop: Callable[[], None] | None = None) -> AsyncIterator["Hold"]:
    """Wait for the chat's turn, and keep it until the block ends.

    `on_stop` is called when the turn is stopped, or has lost its hold to a delete or another turn.
    """
    await prepare_tables(chat.engine)
    open_holds = _HOLDS_OF_TASKS.setdefault(asyncio.current_task(), [])
    await _check_is_not_nested(chat, open_holds)
    # The tasks of one process wait in a queue, so that only the first asks the database.
    queue, hold = state_of(chat.engine).queue("hold", chat.id_hash), Hold(chat, on_stop)
    async with queue.first_place(), renewing(chat.engine, hold.renewed):
        open_holds.append(hold)
        try:
            with queue.sharing_outages():
                await hold.take()
            yield hold
        finally:
            open_holds.remove(hold)
            if hold.is_held:
                await uninterrupted(hold.let_go())


async def _check_is_not_nested(chat: Chat, open_holds: list["Hold"]) -> None:
    for hold in open_holds:
        if hold.chat.id_hash == chat.id_hash:
            # Only the database can tell whether another engine leads to the same tables.
            is_there = sql.select(HOLDS.c.holder).where(hold.is_mine)
            if hold.chat.engine is chat.engine or (await execute(chat.engine, is_there)).first():
                raise StateError(NESTED.format("this chat"))


class Hold:
    """One turn's right to write a chat. Each write checks that its row is still there."""

    def __init__(self, chat: Chat, on_stop: Callable[[], None] | None = None) -> None:
        self.chat, self.holder = chat, secrets.token_hex(16)
        self.renewed = RenewedHold(chat.id_hash, self.holder, on_stop)
        self.is_held = False
        self.is_mine = chat.owns(HOLDS) & (HOLDS.c.holder == self.holder)
        self._row = {
            "holder": self.holder,
            "expires": NOW + hold_renewal.HOLD_SECONDS,
            "is_stopped": False,
        }

    async def take(self) -> None:
        """Wait until the chat is free, and take it."""
        await uninterrupted(self._try())  # A cancel must not land between a write and its answer.
        while not self.is_held:
            await _wait_until_free(self.chat)
            await uninterrupted(self._try(takes_over=True))

    async def _try(self, takes_over: bool = False) -> None:
        row = insert(self.chat.engine, HOLDS).values(id_hash=self.chat.id_hash, **self._row)
        take: sql.Executable = row.on_conflict_do_nothing()
        if takes_over:
            take = row.on_conflict_do_update(
                index_elements=["id_hash"], set_=self._row, where=HOLDS.c.expires < NOW
            )
        try:
            taken = await execute(self.chat.engine, take)
        except NoAnswerError:
            self.is_held = True  # It may be, so it has to be let go.
            raise
        self.is_held = self.renewed.is_active = bool(taken.rowcount)

    async def seize(self) -> None:
        """Take the chat at once. A turn that has it can store nothing more."""
        engine = self.chat.engine
        await execute(engine, upsert(engine, HOLDS, self.chat.id_hash, **self._row))

    async def confirm(self, connection: AsyncConnection, lets_go: bool, gives_up: bool) -> bool:
        """Return whether this turn may still write, and lock its hold for the transaction.

        A turn that listens for stops may, after one, only give up what it has stored.
        """
        may_write = self.is_mine
        if self.renewed.on_stop and not gives_up:
            may_write &= ~HOLDS.c.is_stopped
        change = HOLDS.delete() if lets_go else HOLDS.update().values(expires=self._row["expires"])
        if not (await connection.execute(change.where(may_write))).rowcount:
            self.renewed.stop()  # Sooner than the thread that listens would.
            return False
        self.renewed.is_active = not lets_go  # A worker that freezes now must lose its hold.
        return True

    async def let_go(self) -> None:
        """Free the chat. If that fails, the hold expires."""
        self.renewed.is_active, engine = False, self.chat.engine
        seconds = connections.SHORT_SECONDS if has_just_failed(engine) else None
        with suppress(sql.exc.SQLAlchemyError):
            await execute(engine, HOLDS.delete().where(self.is_mine), seconds=seconds)


async def _wait_until_free(chat: Chat, holder: str | None = None) -> None:
    """Wait until there is no hold, or none of this holder, or it has been expired for a while."""
    query = sql.select(HOLDS.c.expires < NOW).where(chat.owns(HOLDS))
    if holder:
        query = query.where(HOLDS.c.holder == holder)
    expired_for = 0.0
    # After an outage every hold has expired, so a living holder first gets time to renew.
    while expired_for <= 1.5 * hold_renewal.RENEW_SECONDS:
        await asyncio.sleep(_POLL_SECONDS)
        if (has_expired := (await execute(chat.engine, query)).scalar()) is None:
            return
        expired_for = expired_for + _POLL_SECONDS if has_expired else 0


async def stop_holder(chat: Chat, holder: str) -> None:
    """Stop the holder's turn, and return once it can store nothing more.

    A turn that does not listen for stops ends by itself.
    """
    is_its = chat.owns(HOLDS) & (HOLDS.c.holder == holder)
    await execute(chat.engine, HOLDS.update().where(is_its).values(is_stopped=True))
    await _wait_until_free(chat, holder)
    # A worker that is frozen or cut off has not let go, and could renew its hold later.
    await execute(chat.engine, HOLDS.delete().where(is_its))
