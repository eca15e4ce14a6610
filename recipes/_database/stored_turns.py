"""A request's row in agent_turns, from its arrival until it is answered or dismissed."""

from contextlib import suppress
from functools import cache

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection

from _state_persistence.packing import Packer, photos_of
from _state_persistence.saved_tree import Json, to_json

from . import hold_renewal
from .chat import Chat
from .connections import COUNTED, execute, transact, write_if_possible
from .dialects import NOW, insert
from .outages import OUTAGES
from .photos import deleting_photos_of_removed_turns, set_request_photos
from .polling import poll_while
from .tables import IS_LIVE, SESSIONS, TURNS
from .titles import updating_the_title

MAX_ENDED_TURNS = 20


class StoredTurn:
    """Writes the row for one try. Its writes count only while the row has this try's holder."""

    def __init__(self, chat: Chat, id: str, holder: str) -> None:
        self.chat = chat
        self.id = id
        self.holder = holder
        self.is_mine = chat.owns(TURNS) & (TURNS.c.id == id) & (TURNS.c.holder == holder)
        self.may_write = self.is_mine & (TURNS.c.status == "live")

    async def begin(self, request: Json, is_a_retry: bool) -> bool:
        """Store the request as the last in its chat's queue. Return False if a try is live.

        A retry only takes a row over. If the row is gone, the turn was answered or removed.
        """
        engine = self.chat.engine
        # The photos get rows of their own, or each write of the words would copy them.
        packed = Packer().pack(request, to_json)
        beginning = _beginning(engine.name, is_a_retry)
        values = {
            "chat": self.chat.id_hash,
            "request_id": self.id,
            "new_holder": self.holder,
            "seconds": hold_renewal.HOLD_SECONDS,
            "json": packed,
        }
        if not photos_of(packed):
            return bool((await execute(engine, beginning, values)).rowcount)

        async def work(connection: AsyncConnection) -> bool:
            result = await connection.execute(beginning, values, execution_options=COUNTED)
            if result.rowcount:
                await set_request_photos(connection, self.chat, self.id, photos_of(packed))
            return bool(result.rowcount)

        return await transact(engine, work, hold_renewal.HOLD_SECONDS)

    async def wait_for_earlier_ones(self) -> None:
        """Wait until no request that came before this one is live, on any worker."""
        own = sql.select(TURNS.c.number).where(self.is_mine).correlate(None).scalar_subquery()
        query = sql.select(TURNS.c.id).where(self.chat.owns(TURNS), IS_LIVE, TURNS.c.number < own)

        async def has_an_earlier_one() -> bool:
            return (await execute(self.chat.engine, query)).first() is not None

        await poll_while(has_an_earlier_one)

    async def write_words(self, words: list[Json]) -> None:
        await self._change_if_live(words=to_json(words))

    async def fail(self, error: Json, words: list[Json], edit_position: int | None) -> None:
        """End the try as failed, unless it was stopped."""
        change = TURNS.update().values(
            status=sql.case((TURNS.c.status == "live", "failed"), else_=TURNS.c.status),
            # A try that had expired may have got its position from a later save.
            position=TURNS.c.position if edit_position is None else edit_position,
            error=to_json(error),
            words=to_json(words),
        )
        await write_if_possible(self.chat.engine, change.where(self.is_mine))

    async def stop(self) -> None:
        await self._change_if_live(status="stopped")

    async def _change_if_live(self, **values: object) -> None:
        await execute(self.chat.engine, TURNS.update().where(self.may_write).values(values))

    async def remove(self) -> None:
        await write_if_possible(self.chat.engine, TURNS.delete().where(self.is_mine))
        await _delete_photos_of_removed_turns(self.chat)

    async def dismiss(self) -> bool:
        """Remove the row, unless it is live, and return whether it was removed."""
        async with updating_the_title(self.chat):
            result = await execute(self.chat.engine, TURNS.delete().where(self.is_mine, ~IS_LIVE))
        await _delete_photos_of_removed_turns(self.chat)
        return bool(result.rowcount)


async def remove_old_turns(chat: Chat) -> None:
    """Keep only the chat's last ended turns. After an outage, a later request does this."""
    has_ended = chat.owns(TURNS) & ~IS_LIVE
    newest_first = sql.select(TURNS.c.id).where(has_ended).order_by(TURNS.c.number.desc())
    is_old = TURNS.c.id.not_in(newest_first.limit(MAX_ENDED_TURNS).correlate(None))
    with suppress(*OUTAGES):
        async with updating_the_title(chat):
            await write_if_possible(chat.engine, TURNS.delete().where(has_ended, is_old))
    await _delete_photos_of_removed_turns(chat)


async def _delete_photos_of_removed_turns(chat: Chat) -> None:
    """Delete the photos of requests whose rows are gone. If this fails, the next save does it."""
    await write_if_possible(chat.engine, deleting_photos_of_removed_turns(chat))


@cache  # To build the statement takes longer than to run it.
def _beginning(dialect: str, is_a_retry: bool) -> sql.Executable:
    chat = sql.bindparam("chat", type_=sql.String)
    request_id = sql.bindparam("request_id", type_=sql.String)
    last = sql.select(sql.func.max(TURNS.c.number)).where(TURNS.c.id_hash == chat)
    fresh = {
        "number": sql.func.coalesce(last.correlate(None).scalar_subquery(), 0) + 1,
        "position": sql.cast(None, sql.Integer),
        "expires": NOW + sql.bindparam("seconds"),
        "holder": sql.bindparam("new_holder"),
        "status": "live",
        "error": sql.cast(None, sql.LargeBinary),
        "words": b"[]",
        "request": sql.bindparam("json"),
    }
    if is_a_retry:
        is_the_requests = (TURNS.c.id_hash == chat) & (TURNS.c.id == request_id)
        return TURNS.update().where(is_the_requests, ~IS_LIVE).values(fresh)
    values = {"id_hash": chat, "id": request_id, "tool_has_begun": False, **fresh}
    row = sql.select(*(sql.type_coerce(each, TURNS.c[name].type) for name, each in values.items()))
    # With a lock on the chat's row, so that a delete leaves no turn behind.
    row = row.where(SESSIONS.c.id_hash == chat).with_for_update(read=True, key_share=True)
    add = insert(dialect, TURNS).from_select(list(values), row)
    changes = {name: add.excluded[name] for name in fresh}
    return add.on_conflict_do_update(index_elements=["id_hash", "id"], set_=changes, where=~IS_LIVE)
