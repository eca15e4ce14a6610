"""Delete idle chats in batches, beside the turns that are running."""

import asyncio
import secrets
from collections.abc import AsyncIterator

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine

from . import keeper
from .chats import is_current
from .engines import execute, insert, is_postgresql, now, transaction
from .tables import BESIDE_A_SESSION, CHATS, HOLDS, SESSIONS, make_tables
from .writes import is_left_behind

_BATCH = 500
_PAUSE_SECONDS = 0.12  # SQLite's waiting writers sleep for up to 0.1 s at a time.
_Condition = sql.ColumnElement[bool]


async def expire(engine: AsyncEngine, idle_seconds: float) -> int:
    await make_tables(engine)
    # Once, so that no chat grows old while this runs.
    cutoff = float((await execute(engine, sql.select(now(engine)))).scalar_one()) - idle_seconds

    used = sql.select(CHATS.c.used).where(is_current(CHATS)).correlate(SESSIONS).scalar_subquery()
    async for keys in _batches(engine, SESSIONS, used.is_(None)):
        await execute(engine, _stamp(engine, keys))

    deleted, is_idle = 0, used < cutoff
    async for keys in _batches(engine, SESSIONS, is_idle):
        deleted += await _delete(engine, keys, is_idle, cutoff)

    leftovers = {table: is_left_behind(table) for table in BESIDE_A_SESSION}
    leftovers[HOLDS] = is_left_behind(HOLDS) & _is_dead(cutoff)
    for table, condition in leftovers.items():
        async for keys in _batches(engine, table, condition):
            await execute(engine, table.delete().where(table.c.id_hash.in_(keys), condition))
    return deleted


async def _batches(
    engine: AsyncEngine, table: sql.Table, condition: _Condition
) -> AsyncIterator[list[str]]:
    """The keys of the rows that meet the condition. Even to read too many would block SQLite."""
    key, last = table.c.id_hash, ""
    query = sql.select(key, condition).order_by(key).limit(_BATCH)
    while rows := (await execute(engine, query.where(key > last))).all():
        last = rows[-1].id_hash
        if keys := [id_hash for id_hash, is_met in rows if is_met]:
            yield keys
            await asyncio.sleep(0 if is_postgresql(engine) else _PAUSE_SECONDS)


def _stamp(engine: AsyncEngine, keys: list[str]) -> sql.Executable:
    """An earlier release keeps no time, so its chats count as used now."""
    rows = sql.select(SESSIONS.c.id_hash, SESSIONS.c.revision, now(engine))
    rows = rows.where(SESSIONS.c.id_hash.in_(keys)).order_by(SESSIONS.c.id_hash)
    add = insert(engine, CHATS).from_select(["id_hash", "revision", "used"], rows)
    changes = {"revision": add.excluded.revision, "used": add.excluded.used}
    return add.on_conflict_do_update(index_elements=["id_hash"], set_=changes)


async def _delete(engine: AsyncEngine, keys: list[str], is_idle: _Condition, cutoff: float) -> int:
    """Take each chat's hold first, or a turn that is just starting would lose its chat."""
    holder = secrets.token_hex(16)
    rows = sql.select(SESSIONS.c.id_hash, sql.literal(holder), now(engine) + keeper.HOLD_SECONDS)
    rows = rows.where(SESSIONS.c.id_hash.in_(keys)).order_by(SESSIONS.c.id_hash)
    add = insert(engine, HOLDS).from_select(["id_hash", "holder", "expires"], rows)
    take = add.on_conflict_do_update(
        index_elements=["id_hash"], set_={"holder": holder}, where=_is_dead(cutoff)
    )
    is_mine = HOLDS.c.id_hash.in_(keys) & (HOLDS.c.holder == holder)
    is_held = SESSIONS.c.id_hash.in_(sql.select(HOLDS.c.id_hash).where(is_mine))

    async with transaction(engine, keeper.HOLD_SECONDS) as connection:
        await connection.execute(take)
        deleted = await connection.execute(SESSIONS.delete().where(is_held, is_idle))
        for table in BESIDE_A_SESSION:
            is_gone = table.c.id_hash.in_(keys) & is_left_behind(table)
            await connection.execute(table.delete().where(is_gone))
        await connection.execute(HOLDS.delete().where(is_mine))
    return deleted.rowcount


def _is_dead(cutoff: float) -> _Condition:
    """A killed worker's hold shows a turn too, so it has to be as old as an idle chat."""
    return HOLDS.c.expires < cutoff
