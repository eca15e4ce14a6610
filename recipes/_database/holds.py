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

from .._shared.stopping import uninterrupted
from . import keeper
from .chats import Chat
from .engines import execute, insert, now
from .tables import HOLDS, STOPS, make_tables

_POLL_SECONDS = 0.05
_QUEUES: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()


@asynccontextmanager
async def holding(chat: Chat, on_stop: Callable[[], None] | None = None) -> AsyncIterator["Hold"]:
    """Wait for the chat's turn, and keep it until the block ends."""
    # The tasks of one process wait in a queue, so that only the first asks the database.
    place = (asyncio.get_running_loop(), chat.engine, chat.key)
    async with _QUEUES.setdefault(place, asyncio.Lock()):
        await make_tables(chat.engine)
        hold = Hold(chat, on_stop)
        async with keeper.keeping(chat.engine, hold.kept):
            try:
                await hold.take()
                yield hold
            finally:
                if hold.is_held:
                    await uninterrupted(hold.let_go())


class Hold:
    def __init__(self, chat: Chat, on_stop: Callable[[], None] | None) -> None:
        self.chat, self.holder = chat, secrets.token_hex(16)
        self.kept = keeper.Kept(chat.key, self.holder, on_stop)
        self.is_held = False
        self._is_mine = chat.owns(HOLDS) & (HOLDS.c.holder == self.holder)
        self._mine = {"holder": self.holder, "expires": now(chat.engine) + keeper.HOLD_SECONDS}

    async def take(self) -> None:
        await uninterrupted(self._try())  # A cancel must not land between a write and its answer.
        while not self.is_held:
            await _wait_until_free(self.chat)
            await uninterrupted(self._try(takes_over=True))

    async def _try(self, takes_over: bool = False) -> None:
        engine = self.chat.engine
        row = insert(engine, HOLDS).values(id_hash=self.chat.key, **self._mine)
        take: sql.Executable = row.on_conflict_do_nothing()
        if takes_over:
            has_expired = HOLDS.c.expires < now(engine)
            take = row.on_conflict_do_update(
                index_elements=["id_hash"], set_=self._mine, where=has_expired
            )
        self.is_held = bool((await execute(engine, take)).rowcount)

    async def confirm(self, connection: AsyncConnection, lets_go: bool) -> bool:
        """Within a save's transaction: whether the hold is still ours."""
        change = HOLDS.delete() if lets_go else HOLDS.update().values(self._mine)
        is_ours = bool((await connection.execute(change.where(self._is_mine))).rowcount)
        self.kept.is_letting_go = lets_go
        return is_ours

    async def let_go(self) -> None:
        with suppress(sql.exc.SQLAlchemyError):  # Then it expires.
            await execute(self.chat.engine, HOLDS.delete().where(self._is_mine))


async def _wait_until_free(chat: Chat, holder: str | None = None) -> None:
    """Until there is no hold, or none of this holder, or it has been expired for a while."""
    query = sql.select(HOLDS.c.expires < now(chat.engine)).where(chat.owns(HOLDS))
    if holder:
        query = query.where(HOLDS.c.holder == holder)
    expired_for = 0.0
    # After an outage every hold has expired, so a living holder first gets time to renew.
    while expired_for <= 1.5 * keeper.RENEW_SECONDS:
        await asyncio.sleep(_POLL_SECONDS)
        if (has_expired := (await execute(chat.engine, query)).scalar()) is None:
            return
        expired_for = expired_for + _POLL_SECONDS if has_expired else 0


async def stop_holder(chat: Chat, holder: str) -> None:
    """Ask it to stop, and wait until it has let go. One that does not listen ends by itself."""
    ask = insert(chat.engine, STOPS).values(id_hash=chat.key, holder=holder)
    await execute(chat.engine, ask.on_conflict_do_nothing())
    await _wait_until_free(chat, holder)
    still_holds = sql.exists().where(chat.owns(HOLDS), HOLDS.c.holder == STOPS.c.holder)
    await execute(chat.engine, STOPS.delete().where(chat.owns(STOPS), ~still_holds))
