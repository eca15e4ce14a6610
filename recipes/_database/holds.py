"""Let one block or served turn at a time work on a chat.

A database lock would need a connection for as long as the block runs. So a block has a hold
instead: a row that says who works on the chat, and that expires unless it is renewed.
"""

import asyncio
import secrets
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection

from _state_persistence.autogen_internals.stopping import uninterrupted
from _state_persistence.errors import NESTED, StateError

from . import connections, hold_renewal
from .chat import Chat
from .connections import execute
from .dialects import NOW, insert, upsert
from .engine_state import state_of
from .hold_renewal import RenewedHold, renewing
from .migrations import prepare_tables
from .outages import NoAnswerError
from .polling import growing_pauses, through_a_short_outage
from .tables import HOLDS

A_DELETE = "delete"  # The holder of a chat that is about to be removed.
_HOLDS_OF_TASKS: weakref.WeakKeyDictionary[object, list["Hold"]] = weakref.WeakKeyDictionary()


@asynccontextmanager
async def holding(
    chat: Chat, hold: "Hold | None" = None, wait_first: Callable[[], Awaitable[None]] | None = None
) -> AsyncIterator["Hold"]:
    """Wait until the chat is free, and hold it until the block ends."""
    await prepare_tables(chat.engine)
    open_holds = _HOLDS_OF_TASKS.setdefault(asyncio.current_task(), [])
    await _check_is_not_nested(chat, open_holds)
    hold = hold or Hold(chat)
    # The tasks of one process wait for this lock, so that only the first asks the database.
    lock = state_of(chat.engine).lock("hold", chat.id_hash)
    async with renewing(chat.engine, hold.renewed), lock.acquired():
        open_holds.append(hold)
        try:
            with lock.sharing_outages():
                if wait_first:
                    await wait_first()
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
    """The right to write a chat. Each write checks that the hold's row is still there.

    A served turn has `on_stop`. It is called if the turn is stopped, or loses its hold or its row.
    """

    def __init__(self, chat: Chat, on_stop: Callable[[], None] | None = None) -> None:
        self.chat = chat
        self.holder = secrets.token_hex(16)
        self.renewed = RenewedHold(chat.id_hash, self.holder, on_stop)
        self.is_held = False
        self.is_mine = chat.owns(HOLDS) & (HOLDS.c.holder == self.holder)
        self._is_served = on_stop is not None
        self._row = {"holder": self.holder, "expires": NOW + hold_renewal.HOLD_SECONDS}

    async def take(self) -> None:
        """Wait until the chat is free, and take it. A short outage does not end a wait."""
        if self._is_served:  # A served turn has been waiting since its request was stored.
            await through_a_short_outage(self._try_to_take)
        else:
            await self._try_to_take()
        while not self.is_held:
            await _wait_until_free(self.chat)
            await through_a_short_outage(partial(self._try_to_take, takes_over=True))

    async def _try_to_take(self, takes_over: bool = False) -> None:
        # A cancel must not land between the write and its answer.
        await uninterrupted(self._write_the_row(takes_over))

    async def _write_the_row(self, takes_over: bool) -> None:
        may_replace = HOLDS.c.holder == self.holder  # An outage can swallow the answer to a write.
        if takes_over:
            may_replace |= HOLDS.c.expires < NOW
        row = insert(self.chat.engine.name, HOLDS).values(id_hash=self.chat.id_hash, **self._row)
        take = row.on_conflict_do_update(
            index_elements=["id_hash"], set_=self._row, where=may_replace
        )
        try:
            taken = await execute(self.chat.engine, take)
        except NoAnswerError:
            self.is_held = True  # The row may have been written, so it has to be let go.
            raise
        self.is_held = bool(taken.rowcount)
        self.renewed.is_active = self.is_held

    async def seize_for_a_delete(self) -> None:
        """Take the chat at once. Its earlier holder can store nothing more."""
        engine = self.chat.engine
        row = {**self._row, "holder": A_DELETE}
        await execute(engine, upsert(engine, HOLDS, self.chat.id_hash, **row))

    async def confirm(self, connection: AsyncConnection, lets_go: bool) -> bool:
        """Return whether the hold is still ours, and lock its row for the transaction."""
        change = HOLDS.delete() if lets_go else HOLDS.update().values(expires=self._row["expires"])
        return bool((await connection.execute(change.where(self.is_mine))).rowcount)

    async def let_go(self) -> None:
        """Free the chat. If that fails, the hold expires."""
        self.renewed.is_active = False
        await connections.write_if_possible(self.chat.engine, HOLDS.delete().where(self.is_mine))


async def _wait_until_free(chat: Chat, holder: str | None = None) -> None:
    """Wait until there is no hold, or none of this holder, or it has been expired for a while."""
    query = sql.select(HOLDS.c.expires < NOW).where(chat.owns(HOLDS))
    if holder:
        query = query.where(HOLDS.c.holder == holder)
    expired_for = 0.0
    for pause in growing_pauses():
        await asyncio.sleep(pause)
        result = await through_a_short_outage(partial(execute, chat.engine, query))
        has_expired = result.scalar()
        if has_expired is None:
            return
        expired_for = expired_for + pause if has_expired else 0
        # After an outage every hold has expired, so a living holder first gets time to renew.
        if expired_for > 1.5 * hold_renewal.RENEW_SECONDS:
            return


async def wait_for_holder(chat: Chat, holder: str) -> None:
    """Return once this holder has let go or has lost the chat, and so can store nothing more."""
    await _wait_until_free(chat, holder)
    # A worker that is frozen or cut off has not let go, and could renew its hold later.
    await execute(chat.engine, HOLDS.delete().where(chat.owns(HOLDS), HOLDS.c.holder == holder))
