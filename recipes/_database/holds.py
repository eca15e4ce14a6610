"""Taking turns on a chat.

A database lock would need a connection for as long as the block runs. So a turn has a hold
instead: a row that says who works on the chat, and that expires unless it is renewed.
"""

import asyncio
import secrets
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection

from _state_persistence.autogen_internals.stopping import uninterrupted
from _state_persistence.errors import NESTED, StateError

from . import connections, hold_renewal
from .connections import POLL_SECONDS, execute
from .dialects import NOW, insert, upsert
from .engine_state import state_of
from .hold_renewal import RenewedHold, renewing
from .migrations import prepare_tables
from .outages import NoAnswerError
from .reads import Chat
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
    # The tasks of one process wait in a queue, so that only the first asks the database.
    queue, hold = state_of(chat.engine).lock("hold", chat.id_hash), hold or Hold(chat)
    async with renewing(chat.engine, hold.renewed), queue.acquired():
        open_holds.append(hold)
        try:
            with queue.sharing_outages():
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
    """One turn's right to write a chat. Each write checks that its row is still there.

    A served turn has `on_stop`. It is called if the turn is stopped, or loses its hold or its row.
    """

    def __init__(self, chat: Chat, on_stop: Callable[[], None] | None = None) -> None:
        self.chat, self.holder = chat, secrets.token_hex(16)
        self.renewed = RenewedHold(chat.id_hash, self.holder, on_stop)
        self.is_held = False
        self.is_mine = chat.owns(HOLDS) & (HOLDS.c.holder == self.holder)
        self._row = {"holder": self.holder, "expires": NOW + hold_renewal.HOLD_SECONDS}

    async def take(self) -> None:
        """Wait until the chat is free, and take it."""
        await uninterrupted(self._try())  # A cancel must not land between a write and its answer.
        while not self.is_held:
            await _wait_until_free(self.chat)
            await uninterrupted(self._try(takes_over=True))

    async def _try(self, takes_over: bool = False) -> None:
        row = insert(self.chat.engine.name, HOLDS).values(id_hash=self.chat.id_hash, **self._row)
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

    async def seize_for_a_delete(self) -> None:
        """Take the chat at once. A turn that has it can store nothing more."""
        engine, row = self.chat.engine, {**self._row, "holder": A_DELETE}
        await execute(engine, upsert(engine, HOLDS, self.chat.id_hash, **row))

    async def confirm(self, connection: AsyncConnection, lets_go: bool) -> bool:
        """Return whether this turn still has the hold, and lock that for the transaction."""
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
    # After an outage every hold has expired, so a living holder first gets time to renew.
    while expired_for <= 1.5 * hold_renewal.RENEW_SECONDS:
        await asyncio.sleep(POLL_SECONDS)
        if (has_expired := (await execute(chat.engine, query)).scalar()) is None:
            return
        expired_for = expired_for + POLL_SECONDS if has_expired else 0


async def wait_for_holder(chat: Chat, holder: str) -> None:
    """Return once this holder has let go or has lost the chat, and so can store nothing more."""
    await _wait_until_free(chat, holder)
    # A worker that is frozen or cut off has not let go, and could renew its hold later.
    await execute(chat.engine, HOLDS.delete().where(chat.owns(HOLDS), HOLDS.c.holder == holder))
