"""Delete a chat, or all idle chats in batches, beside the turns that are running."""

import asyncio
import secrets
from collections.abc import AsyncIterator

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from _state_persistence.autogen_internals.stopping import uninterrupted

from . import hold_renewal
from .chat import Chat
from .connections import execute, transact
from .dialects import NOW, insert, is_postgresql
from .holds import Hold
from .migrations import prepare_tables
from .tables import BESIDE_A_SESSION, HOLDS, SESSIONS, TURNS, is_orphan

_BATCH = 500
_PAUSE_SECONDS = 0.12  # SQLite's waiting writers sleep for up to 0.1 s at a time.
_Condition = sql.ColumnElement[bool]


async def delete(chat: Chat) -> bool:
    """Remove the chat from every table, stop its served turn, and return whether there was one."""

    async def work(connection: AsyncConnection) -> bool:
        deleted = await connection.execute(SESSIONS.delete().where(chat.owns(SESSIONS)))
        await _delete_the_other_rows(connection, chat)
        return bool(deleted.rowcount)

    async def seize_and_delete() -> bool:
        # With the hold, no turn stores or starts meanwhile. It is taken in a transaction of its
        # own, or it could deadlock with a save.
        await Hold(chat).seize_for_a_delete()
        return await transact(chat.engine, work, hold_renewal.HOLD_SECONDS)

    await prepare_tables(chat.engine)
    return await uninterrupted(seize_and_delete())  # Else a cancel would leave the hold behind.


async def delete_if_unchanged(chat: Chat, revision: int) -> bool:
    """Do what delete() does if the chat still has this revision. Else leave its turn running."""
    is_unchanged = chat.owns(SESSIONS) & (SESSIONS.c.revision == revision)

    async def work(connection: AsyncConnection) -> bool:
        deleted = await connection.execute(SESSIONS.delete().where(is_unchanged))
        if deleted.rowcount:
            await _delete_the_other_rows(connection, chat)
        return bool(deleted.rowcount)

    return await transact(chat.engine, work, hold_renewal.HOLD_SECONDS)


async def _delete_the_other_rows(connection: AsyncConnection, chat: Chat) -> None:
    await connection.execute(HOLDS.delete().where(chat.owns(HOLDS)))
    for table in BESIDE_A_SESSION:
        await connection.execute(table.delete().where(chat.owns(table), is_orphan(table)))


async def expire(engine: AsyncEngine, idle_seconds: float) -> int:
    """Delete the chats that have had no turn for so long, and return their number."""
    await prepare_tables(engine)
    # The clock is read once, so that no chat grows old while this runs.
    cutoff = float((await execute(engine, sql.select(NOW))).scalar_one()) - idle_seconds
    # A killed worker's hold is a sign of use too, so remove only the holds from before the cutoff.
    await execute(engine, HOLDS.delete().where(HOLDS.c.expires < cutoff))

    is_a_recent_request = (TURNS.c.id_hash == SESSIONS.c.id_hash) & (TURNS.c.expires >= cutoff)
    is_idle = (SESSIONS.c.used < cutoff) & ~sql.exists().where(is_a_recent_request)
    deleted = 0
    async for id_hashes in _batches(engine, is_idle):
        deleted += await _delete_idle(engine, id_hashes, is_idle)
    return deleted


async def _batches(engine: AsyncEngine, is_idle: _Condition) -> AsyncIterator[list[str]]:
    """Yield the idle chats, a few at a time. Even to read too many would block SQLite."""
    column = SESSIONS.c.id_hash
    last = ""
    query = sql.select(column, is_idle).order_by(column).limit(_BATCH)
    while rows := (await execute(engine, query.where(column > last))).all():
        last = rows[-1].id_hash
        id_hashes = [id_hash for id_hash, chat_is_idle in rows if chat_is_idle]
        if id_hashes:
            yield id_hashes
            await asyncio.sleep(0 if is_postgresql(engine) else _PAUSE_SECONDS)


async def _delete_idle(engine: AsyncEngine, id_hashes: list[str], is_idle: _Condition) -> int:
    """Delete those of the chats that are still idle, and return their number."""
    holder = secrets.token_hex(16)
    rows = sql.select(SESSIONS.c.id_hash, sql.literal(holder), NOW + hold_renewal.HOLD_SECONDS)
    rows = rows.where(SESSIONS.c.id_hash.in_(id_hashes)).order_by(SESSIONS.c.id_hash)
    take = insert(engine.name, HOLDS).from_select(["id_hash", "holder", "expires"], rows)
    is_mine = HOLDS.c.id_hash.in_(id_hashes) & (HOLDS.c.holder == holder)
    is_held = SESSIONS.c.id_hash.in_(sql.select(HOLDS.c.id_hash).where(is_mine))

    async def work(connection: AsyncConnection) -> int:
        # The holds go first, or a turn that is just starting would lose its chat.
        await connection.execute(take.on_conflict_do_nothing())
        deleted = await connection.execute(SESSIONS.delete().where(is_held, is_idle))
        for table in BESIDE_A_SESSION:
            is_gone = table.c.id_hash.in_(id_hashes) & is_orphan(table)
            await connection.execute(table.delete().where(is_gone))
        await connection.execute(HOLDS.delete().where(is_mine))
        return deleted.rowcount

    return await transact(engine, work, hold_renewal.HOLD_SECONDS)
