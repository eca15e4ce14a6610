"""A request's row in agent_turns, from its arrival until it is answered or dismissed."""

import asyncio
from functools import cache

import sqlalchemy as sql

from _state_persistence.saved_tree import Json, to_json

from . import hold_renewal
from .connections import POLL_SECONDS, execute, write_if_possible
from .dialects import NOW, insert
from .reads import Chat
from .tables import IS_LIVE, SESSIONS, TURNS

MAX_ENDED_TURNS = 20


class StoredTurn:
    """One try of a request. Its writes count only while the row has this try's holder."""

    def __init__(self, chat: Chat, id: str, holder: str) -> None:
        self.chat, self.id, self.holder = chat, id, holder
        self.is_mine = chat.owns(TURNS) & (TURNS.c.id == id) & (TURNS.c.holder == holder)
        self.may_write = self.is_mine & (TURNS.c.status == "live")

    async def begin(self, request: Json, is_a_retry: bool) -> bool:
        """Store the request as the last in its chat's queue. Return False if a try is live.

        A retry only takes a row over. If that is gone, the turn was answered or removed.
        """
        engine, beginning = self.chat.engine, _beginning(self.chat.engine.name, is_a_retry)
        values: Json = {"chat": self.chat.id_hash, "turn": self.id, "by": self.holder}
        values |= {"seconds": hold_renewal.HOLD_SECONDS, "json": to_json(request)}
        return bool((await execute(engine, beginning, values)).rowcount)

    async def wait_for_earlier_ones(self) -> None:
        """Wait until no request that came before this one is live, on any worker."""
        own = sql.select(TURNS.c.number).where(self.is_mine).correlate(None).scalar_subquery()
        query = sql.select(TURNS.c.id).where(self.chat.owns(TURNS), IS_LIVE, TURNS.c.number < own)
        while (await execute(self.chat.engine, query)).first():
            await asyncio.sleep(POLL_SECONDS)

    async def write_words(self, words: list[Json]) -> None:
        await self._change_if_live(words=to_json(words))

    async def fail(self, error: Json, words: list[Json], replaces: int | None) -> None:
        """End the try. One that was stopped stays so. `replaces` is the position of an edit."""
        change = TURNS.update().values(
            status=sql.case((TURNS.c.status == "live", "failed"), else_=TURNS.c.status),
            position=replaces,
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

    async def dismiss(self) -> bool:
        """Remove the row, unless it is live, and return whether that was done."""
        remove = TURNS.delete().where(self.is_mine, ~IS_LIVE)
        return bool((await execute(self.chat.engine, remove)).rowcount)


async def remove_old_turns(chat: Chat) -> None:
    """Keep only the chat's last ended turns."""
    has_ended = chat.owns(TURNS) & ~IS_LIVE
    newest_first = sql.select(TURNS.c.id).where(has_ended).order_by(TURNS.c.number.desc())
    is_old = TURNS.c.id.not_in(newest_first.limit(MAX_ENDED_TURNS).correlate(None))
    await write_if_possible(chat.engine, TURNS.delete().where(has_ended, is_old))


@cache  # To build it takes longer than to run it.
def _beginning(dialect: str, is_a_retry: bool) -> sql.Executable:
    chat = sql.bindparam("chat", type_=sql.String)
    last = sql.select(sql.func.max(TURNS.c.number)).where(TURNS.c.id_hash == chat)
    fresh = {
        "number": sql.func.coalesce(last.correlate(None).scalar_subquery(), 0) + 1,
        "position": sql.cast(None, sql.Integer),
        "expires": NOW + sql.bindparam("seconds"),
        "holder": sql.bindparam("by"),
        "status": "live",
        "error": sql.cast(None, sql.LargeBinary),
        "words": b"[]",
        "request": sql.bindparam("json"),
    }
    if is_a_retry:
        is_its = (TURNS.c.id_hash == chat) & (TURNS.c.id == sql.bindparam("turn"))
        return TURNS.update().where(is_its, ~IS_LIVE).values(fresh)
    values = {"id_hash": chat, "id": sql.bindparam("turn"), "tool_has_begun": False, **fresh}
    row = sql.select(*(sql.type_coerce(each, TURNS.c[name].type) for name, each in values.items()))
    # With a lock on the chat's row, so that a delete leaves no turn behind.
    row = row.where(SESSIONS.c.id_hash == chat).with_for_update(read=True, key_share=True)
    add = insert(dialect, TURNS).from_select(list(values), row)
    key, changes = ["id_hash", "id"], {name: add.excluded[name] for name in fresh}
    return add.on_conflict_do_update(index_elements=key, set_=changes, where=~IS_LIVE)
