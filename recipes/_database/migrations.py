"""Open a database: make its tables, or bring them to this version in one transaction."""

import asyncio
import os
import time
import weakref
from collections.abc import Callable, Collection

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from _state_persistence.errors import StateError

from . import waits
from .engines import connect, is_locked, is_postgresql, limited, new_engine, transaction
from .migration_1 import RELEASED_COLUMNS, merge_the_seven_tables
from .tables import MIGRATIONS, SESSIONS, TABLES, stored_columns

POOL_SIZE = 15
# Migration n stands at place n, counted from 1. Tables with no version are at version 0.
_MIGRATIONS: list[Callable[[sql.Connection], None]] = [merge_the_seven_tables]
_VERSION = len(_MIGRATIONS)
_IDLE_SECONDS = 60
_READY: weakref.WeakSet[sql.Engine] = weakref.WeakSet()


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
    if engine.sync_engine in _READY:
        return
    while not await _try_to_prepare(engine):
        await asyncio.sleep(0.1)
    _READY.add(engine.sync_engine)


async def _try_to_prepare(engine: AsyncEngine) -> bool:
    """Return False if SQLite stayed locked, and another worker's migration may be the cause."""
    is_due = False
    try:
        if is_due := not await limited(engine, _is_ready(engine)):
            async with transaction(engine, _IDLE_SECONDS) as connection:  # With no time limit.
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
    return os.path.isfile(file) and time.time() - os.path.getmtime(file) < waits.LONG_SECONDS / 2


async def _is_ready(engine: AsyncEngine) -> bool:
    def check(connection: sql.Connection) -> bool:
        if _stored_version(connection) < _VERSION:
            return False
        return all(stored_columns(connection, name) for name in TABLES.tables)

    async with connect(engine) as connection:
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
    if version == 0:
        _check_is_unversioned_and_ours(connection)
    if stored_columns(connection, SESSIONS.name):
        for migration in _MIGRATIONS[version:]:
            migration(connection)
    TABLES.create_all(connection)
    if version < _VERSION:
        connection.execute(MIGRATIONS.insert().values(version=_VERSION))


def _stored_version(connection: sql.Connection) -> int:
    """Return the version of the tables, and refuse one that this code does not know."""
    if not (columns := stored_columns(connection, MIGRATIONS.name)):
        return 0
    _check_has_columns(MIGRATIONS.name, columns, ["version"])
    version = connection.scalar(sql.select(sql.func.max(MIGRATIONS.c.version))) or 0
    if version > _VERSION:
        raise StateError(
            f"the database has tables of version {version}, and this program knows only those up "
            f"to {_VERSION}. Upgrade autogen-state-persistence."
        )
    return version


def _check_is_unversioned_and_ours(connection: sql.Connection) -> None:
    """Refuse a table that holds more than a release has stored, since that could be lost."""
    for name, ours in RELEASED_COLUMNS.items():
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
