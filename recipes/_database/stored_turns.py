"""A request's row in agent_turns, from its arrival until it is answered or dismissed."""

import asyncio

import sqlalchemy as sql

from _state_persistence.saved_tree import Json, to_json

from . import hold_renewal
from .connections import NOW, POLL_SECONDS, execute, insert, write_if_possible
from .reads import Chat
from .tables import IS_LIVE, RECORDS, SESSIONS, TURNS

MAX_ENDED_TURNS = 20


class StoredTurn:
    """One try of a request. Its writes count only while the row has this try's holder."""

    def __init__(self, chat: Chat, id: str, holder: str) -> None:
        self.chat, self.id, self.holder = chat, id, holder
        self.is_mine = chat.owns(TURNS) & (TURNS.c.id == id) & (TURNS.c.holder == holder)
        self.may_write = self.is_mine & (TURNS.c.status == "live")

    async def begin(self, request: Json) -> bool:
        """Store the request as the last in its chat's queue. Return False if a try is live."""
        number = sql.select(sql.func.coalesce(sql.func.max(TURNS.c.number), 0) + 1)
        count = sql.select(RECORDS.c.message_count).where(self.chat.owns(RECORDS))
        fresh = {
            "number": number.where(self.chat.owns(TURNS)).scalar_subquery(),
            "position": count.where(RECORDS.c.revision == SESSIONS.c.revision).scalar_subquery(),
            "expires": NOW + hold_renewal.HOLD_SECONDS,
            "holder": self.holder,
            "status": "live",
            "error": sql.cast(None, sql.LargeBinary),
            "words": b"[]",
            "request": to_json(request),
        }
        values = {"id_hash": SESSIONS.c.id_hash, "id": self.id, "tool_has_begun": False, **fresh}
        columns = [sql.type_coerce(value, TURNS.c[name].type) for name, value in values.items()]
        # From the chat's row, and with a lock on that, so that a delete leaves no turn behind.
        row = (
            sql.select(*columns)
            .where(self.chat.owns(SESSIONS))
            .with_for_update(read=True, key_share=True)
        )
        add = insert(self.chat.engine, TURNS).from_select(list(values), row)
        changes = {name: add.excluded[name] for name in fresh}
        add = add.on_conflict_do_update(
            index_elements=["id_hash", "id"], set_=changes, where=~IS_LIVE
        )
        return bool((await execute(self.chat.engine, add)).rowcount)

    async def wait_for_earlier_ones(self) -> None:
        """Wait until no request that came before this one is live, on any worker."""
        own = sql.select(TURNS.c.number).where(self.is_mine).correlate(None).scalar_subquery()
        query = sql.select(TURNS.c.id).where(self.chat.owns(TURNS), IS_LIVE, TURNS.c.number < own)
        while (await execute(self.chat.engine, query)).first():
            await asyncio.sleep(POLL_SECONDS)

    async def write_words(self, words: list[Json]) -> None:
        await execute(
            self.chat.engine, TURNS.update().where(self.may_write).values(words=to_json(words))
        )

    async def fail(self, error: Json, words: list[Json], replaces: int | None) -> None:
        """End the try. One that was stopped stays so. `replaces` is the position of an edit."""
        change = (
            TURNS.update()
            .where(self.is_mine)
            .values(
                status=sql.case((TURNS.c.status == "live", "failed"), else_=TURNS.c.status),
                position=TURNS.c.position if replaces is None else replaces,
                error=to_json(error),
                words=to_json(words),
            )
        )
        await write_if_possible(self.chat.engine, change)

    async def stop(self) -> None:
        await execute(
            self.chat.engine, TURNS.update().where(self.may_write).values(status="stopped")
        )

    async def remove(self) -> None:
        await write_if_possible(self.chat.engine, TURNS.delete().where(self.is_mine))

    async def dismiss(self) -> bool:
        """Remove the row, unless it is live, and return whether that was done."""
        remove = TURNS.delete().where(self.is_mine, ~IS_LIVE)
        return bool((await execute(self.chat.engine, remove)).rowcount)


async def remove_old_turns(chat: Chat) -> None:
    """Keep only the chat's last ended turns."""
    has_ended = chat.owns(TURNS) & ~IS_LIVE
    last = (
        sql.select(TURNS.c.id)
        .where(has_ended)
        .order_by(TURNS.c.number.desc())
        .limit(MAX_ENDED_TURNS)
    )
    await write_if_possible(
        chat.engine, TURNS.delete().where(has_ended, TURNS.c.id.not_in(last.correlate(None)))
    )
