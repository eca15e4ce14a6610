"""Open a database: make its tables, or bring them to this version in one transaction."""

import asyncio
import os
import time
from collections.abc import Collection

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from _state_persistence.errors import StateError

from . import connections, tables
from .dialects import is_postgresql
from .engine_state import state_of
from .engines import new_engine
from .migration_steps import STEPS, UNVERSIONED_COLUMNS, VERSION
from .outages import is_locked
from .tables import PHOTOS, SESSIONS, TABLES, TURNS, stored_columns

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
    """Make or migrate the tables if need be. This asks the database once for each engine."""
    if state_of(engine).has_tables:
        return
    while not await _try_to_prepare(engine):
        await asyncio.sleep(0.1)
    state_of(engine).has_tables = True


async def _try_to_prepare(engine: AsyncEngine) -> bool:
    """Return False if SQLite stayed locked, and another worker's migration may be the cause."""
    is_due = False
    try:
        is_due = not await connections.limited(engine, _is_ready(engine))
        if is_due:  # A migration has no time limit.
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
        if _stored_version(connection) < VERSION:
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
        for migration in STEPS[version:]:
            migration(connection)
    else:
        _check_is_in_no_later_schema(connection)
    missing = [each for each in TABLES.sorted_tables if not stored_columns(connection, each.name)]
    TABLES.create_all(connection, missing, checkfirst=False)
    if version < VERSION:
        connection.execute(tables.MIGRATIONS.insert().values(version=VERSION))


def _stored_version(connection: sql.Connection) -> int:
    """Return the version of the tables, and refuse one that this code does not know."""
    columns = stored_columns(connection, tables.MIGRATIONS.name)
    if not columns:
        return 0
    _check_has_columns(tables.MIGRATIONS.name, columns, ["version"])
    version = connection.scalar(sql.select(sql.func.max(tables.MIGRATIONS.c.version))) or 0
    if version > VERSION:
        raise StateError(
            f"the database has tables of version {version}, and this program knows only those up "
            f"to {VERSION}. Upgrade autogen-state-persistence."
        )
    return version


def _check_new_names_are_free(connection: sql.Connection, version: int) -> None:
    """Refuse another program's table that has the name of a table which a migration adds."""
    for table, since_version in [(TURNS, 2), (PHOTOS, 3)]:
        columns = stored_columns(connection, table.name)
        if columns and version < since_version:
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
    """Refuse a table that holds more than a release has stored, since the rest could be lost."""
    for name, ours in UNVERSIONED_COLUMNS.items():
        columns = stored_columns(connection, name)
        if not columns:
            continue
        _check_has_columns(name, columns, ours)
        added = ", ".join(sorted(columns.difference(ours)))
        if added:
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
