"""Open a database: make its tables, or bring them to this version in one transaction."""

import asyncio
import os
import time
from collections.abc import Callable, Collection

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.schema import CreateColumn, CreateTable, DropTable

from _state_persistence.errors import StateError

from . import connections, tables
from .dialects import NOW, is_postgresql
from .engine_state import state_of
from .engines import new_engine
from .outages import is_locked
from .tables import HOLDS, PHOTOS, REPLIES, SAVES, SESSIONS, TABLES, TURNS, stored_columns

POOL_SIZE = 15
_IDLE_SECONDS = 60


async def open_engine(url: str, pool_size: int = POOL_SIZE) -> AsyncEngine:
    """Return an engine for the URL, with its tables ready."""
    engine = new_engine(url, pool_size)
    try:
        await prepare_tables(engine)
    except BaseException:
        await engine.dispose()
        raise
    return engine


async def prepare_tables(engine: AsyncEngine) -> None:
    """Make or migrate the tables if need be. It asks the database only once for each engine."""
    if state_of(engine).has_tables:
        return
    while not await _try_to_prepare(engine):
        await asyncio.sleep(0.1)
    state_of(engine).has_tables = True


async def _try_to_prepare(engine: AsyncEngine) -> bool:
    """Return False if SQLite stayed locked, and another worker's migration may be the cause."""
    is_due = False
    try:
        if is_due := not await connections.limited(engine, _is_ready(engine)):
            # With no time limit.
            async with connections.transaction(engine, _IDLE_SECONDS) as connection:
                await _lock_out_other_workers(connection)
                await connection.run_sync(_migrate)
    except sql.exc.OperationalError as error:
        if is_locked(engine, error) and (is_due or _is_being_written(engine)):
            return False
        raise
    return True


def _is_being_written(engine: AsyncEngine) -> bool:
    """Return whether SQLite's file has just changed. A migration locks out even its readers."""
    file = engine.url.database or ""
    recently = time.time() - connections.LONG_SECONDS / 2
    return os.path.isfile(file) and os.path.getmtime(file) > recently


async def _is_ready(engine: AsyncEngine) -> bool:
    def check(connection: sql.Connection) -> bool:
        if _stored_version(connection) < _VERSION:
            return False
        return all(stored_columns(connection, name) for name in TABLES.tables)

    async with connections.connect(engine) as connection:
        return await connection.run_sync(check)


async def _lock_out_other_workers(connection: AsyncConnection) -> None:
    if is_postgresql(connection.engine):
        await connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
        await connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('agents'))")
        return
    # Python's driver sends no BEGIN before a CREATE, and the engine's own may take no lock.
    driver = (await connection.get_raw_connection()).driver_connection
    if driver and driver.in_transaction:
        await connection.exec_driver_sql("COMMIT")
    await connection.exec_driver_sql("BEGIN IMMEDIATE")


def _migrate(connection: sql.Connection) -> None:
    version = _stored_version(connection)  # Another worker may have been first.
    _check_new_names_are_free(connection, version)
    if version == 0:
        _check_is_unversioned_and_ours(connection)
    if stored_columns(connection, SESSIONS.name):
        for migration in _MIGRATIONS[version:]:
            migration(connection)
    else:
        _check_is_in_no_later_schema(connection)
    missing = [each for each in TABLES.sorted_tables if not stored_columns(connection, each.name)]
    TABLES.create_all(connection, missing, checkfirst=False)
    if version < _VERSION:
        connection.execute(tables.MIGRATIONS.insert().values(version=_VERSION))


def _stored_version(connection: sql.Connection) -> int:
    """Return the version of the tables, and refuse one that this code does not know."""
    if not (columns := stored_columns(connection, tables.MIGRATIONS.name)):
        return 0
    _check_has_columns(tables.MIGRATIONS.name, columns, ["version"])
    version = connection.scalar(sql.select(sql.func.max(tables.MIGRATIONS.c.version))) or 0
    if version > _VERSION:
        raise StateError(
            f"the database has tables of version {version}, and this program knows only those up "
            f"to {_VERSION}. Upgrade autogen-state-persistence."
        )
    return version


def _check_new_names_are_free(connection: sql.Connection, version: int) -> None:
    """Refuse another program's table that has the name of one which a migration adds."""
    for table, since_version in [(TURNS, 2), (PHOTOS, 3)]:
        if version < since_version and (columns := stored_columns(connection, table.name)):
            _check_has_columns(table.name, columns, table.columns.keys())


def _check_is_in_no_later_schema(connection: sql.Connection) -> None:
    """Refuse tables that only PostgreSQL's search_path leads to. They may be another app's."""
    uses_the_path = not connection.schema_for_object(SESSIONS)
    if uses_the_path and sql.inspect(connection).has_table(SESSIONS.name):
        raise StateError(
            f"the table {SESSIONS.name} is only in a later schema of the search_path. If it is "
            "yours, put that schema first. If not, open the database once without that schema."
        )


def _check_is_unversioned_and_ours(connection: sql.Connection) -> None:
    """Refuse a table that holds more than a release has stored, since that could be lost."""
    for name, ours in _RELEASED_COLUMNS.items():
        if columns := stored_columns(connection, name):
            _check_has_columns(name, columns, ours)
            if added := ", ".join(sorted(columns.difference(ours))):
                raise StateError(
                    f"the table {name} cannot be migrated, since it has more columns than ours: "
                    f"{added}. Move them to a table of your own."
                )


def _check_has_columns(name: str, columns: set[str], ours: Collection[str]) -> None:
    if not columns.issuperset(ours):
        raise StateError(
            f"the table {name} is another program's: it has other columns than ours. "
            "Use another database or schema."
        )


# ---- Migration 1: from the tables of versions 1.0 to 1.2 of this package ----
# A database has between one and all seven of them. The new columns are taken from tables.py.

_RELEASED_COLUMNS = {
    "agent_sessions": ["id_hash", "revision", "state"],
    "agent_holds": ["id_hash", "holder", "expires"],
    "agent_replies": ["id_hash", "key_hash", "content_hash", "reply"],
    "agent_public_messages": ["id_hash", "revision", "state_size", "messages"],
    "agent_chats": ["id_hash", "revision", "used", "owner", "id"],
    "agent_unfinished_turns": ["id_hash", "revision", "holder", "pending"],
    "agent_stops": ["id_hash", "holder"],
}
_MARKERS = {b"\xff": "open", b"\xfe": "closed"}  # These bytes stood in place of a reply.


def _merge_the_seven_tables(connection: sql.Connection) -> None:
    """Give four of the tables their new columns, and fill those from the other three."""
    reshape = _alter if is_postgresql(connection) else _copy
    for table in (SESSIONS, HOLDS, REPLIES, SAVES):
        if stored_columns(connection, table.name):
            reshape(connection, table)
        else:
            connection.execute(CreateTable(table))

    for name, move in [
        ("agent_chats", _move_owners_and_times),
        ("agent_unfinished_turns", _move_unfinished_turns),
        ("agent_stops", _move_stops),
    ]:
        if stored_columns(connection, name):
            connection.execute(move(old := _released(name)))
            connection.execute(DropTable(old))

    for marker, status in _MARKERS.items():
        is_marked = REPLIES.c.reply == marker
        connection.execute(REPLIES.update().where(is_marked).values(status=status, reply=b""))
    for table in (REPLIES, SAVES):  # A delete removed a chat only from the tables that it knew.
        connection.execute(table.delete().where(tables.is_orphan(table)))
    for index in SESSIONS.indexes:
        index.create(connection)


def _released(name: str) -> sql.Table:
    return sql.Table(name, sql.MetaData(), *map(sql.Column, _RELEASED_COLUMNS[name]))


def _alter(connection: sql.Connection, table: sql.Table) -> None:
    """Change a table of PostgreSQL in place, so that it keeps its grants and policies."""
    released = _RELEASED_COLUMNS[table.name]
    changes = _additions(connection, table, released)
    if "revision" in released:
        changes.append("ALTER COLUMN revision TYPE bigint")
    _alter_table(connection, table, ", ".join(changes))


def _copy(connection: sql.Connection, table: sql.Table) -> None:
    """Make a table of SQLite anew, since ALTER could add a column only after the large ones."""
    old, new = _released(table.name), table.to_metadata(sql.MetaData(), name=f"{table.name}_new")
    connection.execute(CreateTable(new))
    connection.execute(new.insert().from_select(old.columns.keys(), old.select()))
    connection.execute(DropTable(old))
    _alter_table(connection, new, f"RENAME TO {table.name}")


def _additions(connection: sql.Connection, table: sql.Table, has: Collection[str]) -> list[str]:
    missing = [column for column in table.columns if column.name not in has]
    return [f"ADD COLUMN {CreateColumn(column).compile(connection)}" for column in missing]


def _alter_table(connection: sql.Connection, table: sql.Table, change: str) -> None:
    statement = sql.DDL(f"ALTER TABLE %(fullname)s {change}")  # type: ignore[no-untyped-call]
    connection.execute(statement.against(table))


# Not each release wrote each table. So a row counts only if it names its chat's last revision.
def _move_owners_and_times(chats: sql.Table) -> sql.Executable:
    is_its = chats.c.id_hash == SESSIONS.c.id_hash
    is_current = is_its & (chats.c.revision == SESSIONS.c.revision)
    return SESSIONS.update().values(
        owner=_value(chats.c.owner, is_its),  # These two never change.
        id=_value(chats.c.id, is_its),
        used=sql.func.coalesce(_value(chats.c.used, is_current), NOW),
    )


def _move_unfinished_turns(turns: sql.Table) -> sql.Executable:
    is_current = (turns.c.id_hash == SESSIONS.c.id_hash) & (turns.c.revision == SESSIONS.c.revision)
    update = SESSIONS.update().where(SESSIONS.c.id_hash.in_(sql.select(turns.c.id_hash)))
    return update.values(
        saved_by=_value(turns.c.holder, is_current), pending=_value(turns.c.pending, is_current)
    )


def _move_stops(stops: sql.Table) -> sql.Executable:
    is_stopped = HOLDS.c.holder.in_(sql.select(stops.c.holder))
    return HOLDS.update().where(is_stopped).values(is_stopped=True)


def _value(
    column: sql.ColumnElement[object], condition: sql.ColumnElement[bool]
) -> sql.ColumnElement[object]:
    """Return the column's value for the chat that is being updated, or NULL."""
    return sql.select(column).where(condition).correlate(SESSIONS).scalar_subquery()


# ---- Migration 2: from the tables of version 2.0. _migrate() adds the missing agent_turns. ----


def _add_counts_and_calls(connection: sql.Connection) -> None:
    stored = stored_columns(connection, SAVES.name)  # Migration 1 adds them too.
    for change in _additions(connection, SAVES, stored):
        _alter_table(connection, SAVES, change)


# ---- Migration 3: from the tables of version 3.0. A chat's photos move at its next save. ----


def _add_photos(connection: sql.Connection) -> None:
    if not stored_columns(connection, PHOTOS.name):
        connection.execute(CreateTable(PHOTOS))


# Migration n stands at place n, counted from 1. Tables with no version are at version 0.
_MIGRATIONS: list[Callable[[sql.Connection], None]] = [
    _merge_the_seven_tables,
    _add_counts_and_calls,
    _add_photos,
]
_VERSION = len(_MIGRATIONS)
