"""Statements and transactions that mean the same on any engine for SQLite or PostgreSQL."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

COUNTED = {"preserve_rowcount": True}  # Else an INSERT does not say whether it wrote a row.
OUTAGES = (
    sql.exc.OperationalError,
    sql.exc.InterfaceError,
    sql.exc.InternalError,  # Such as a server that has become read-only.
    sql.exc.TimeoutError,  # No connection of the pool came free.
)
_READ_ONLY, _NOT_SERIALIZABLE = "25006", "40001"  # PostgreSQL's codes for these errors.
_OUTAGE_CODES = ("08", "53", "57", _READ_ONLY)  # Also no connection, no resources, a shutdown.
_WRITERS: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()


def new_engine(url: str, pool_size: int) -> AsyncEngine:
    scheme, _, rest = url.partition("://")
    options: dict[str, Any] = {"pool_pre_ping": True, "hide_parameters": True}
    if scheme in ("postgresql", "postgres"):
        address = sql.make_url(f"postgresql+psycopg://{rest}")
        options["connect_args"] = {"prepare_threshold": None}  # For transaction poolers.
    elif scheme == "sqlite" and len(rest) > 1 and "?" not in rest:
        address = sql.make_url(f"sqlite+aiosqlite://{rest}?timeout=30")
        if address.database == ":memory:":  # It lives in one connection, so requests take turns.
            pool_size = 1
        else:
            Path(str(address.database)).touch(mode=0o600)  # The name as SQLAlchemy reads it.
    else:
        raise ValueError("DATABASE_URL must be postgresql://..., postgres://... or sqlite:///FILE")
    # With no overflow, the connections stay open. A new one is slow.
    options |= {"poolclass": sql.AsyncAdaptedQueuePool, "pool_size": pool_size, "max_overflow": 0}
    return create_async_engine(address, **options)


# ---- The two dialects ----


def is_postgresql(engine: AsyncEngine) -> bool:
    return engine.dialect.name == "postgresql"


def insert(engine: AsyncEngine, table: sql.Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if is_postgresql(engine) else sqlite.insert(table)


def upsert(engine: AsyncEngine, table: sql.Table, key: str, **values: Any) -> sql.Executable:
    row = insert(engine, table).values(id_hash=key, **values)
    changes = {name: row.excluded[name] for name in values}
    return row.on_conflict_do_update(index_elements=["id_hash"], set_=changes)


def now(engine: AsyncEngine) -> sql.ColumnElement[float]:
    """Seconds since 1970 by the database's clock, since the workers' clocks may differ."""
    if is_postgresql(engine):
        return sql.literal_column("extract(epoch FROM clock_timestamp())", sql.Double)
    return sql.literal_column("((julianday('now') - 2440587.5) * 86400)", sql.Double)


def code_of(error: BaseException) -> str:
    """PostgreSQL's code for the error, if it has one."""
    return str(getattr(getattr(error, "orig", error), "sqlstate", None))


# ---- Running statements ----


async def execute(
    engine: AsyncEngine, statement: sql.Executable, values: Mapping[str, Any] | None = None
) -> Any:
    """One statement with no transaction around it, so that a frozen worker keeps no lock."""
    if statement.is_select and not is_postgresql(engine):  # To set a level would only cost time.
        async with connect(engine) as connection:
            return await connection.execute(statement, values)
    while True:
        try:
            async with _writing(engine), connect(engine, "AUTOCOMMIT") as connection:
                result = await connection.execute(statement, values, execution_options=COUNTED)
                await connection.commit()  # The engine's own events may have sent a BEGIN.
                return result
        except sql.exc.DBAPIError as error:
            if code_of(error) != _NOT_SERIALIZABLE:  # Under a strict default, it lost a race.
                raise


@asynccontextmanager
async def transaction(engine: AsyncEngine, idle_seconds: float) -> AsyncIterator[AsyncConnection]:
    """Begin with a write: SQLite does not wait for others if a read turns into one."""
    level = "READ COMMITTED" if is_postgresql(engine) else "SERIALIZABLE"
    async with _writing(engine), connect(engine, level) as connection, connection.begin():
        if is_postgresql(engine):  # LOCAL, since a pooler gives the connection to others too.
            limit = f"SET LOCAL idle_in_transaction_session_timeout = '{idle_seconds}s'"
            await connection.exec_driver_sql(limit)
        yield connection


def _writing(engine: AsyncEngine) -> AbstractAsyncContextManager[object]:
    """SQLite has one writer at a time, and its own waiters poll, so some of them would starve."""
    if is_postgresql(engine):
        return nullcontext()
    return _WRITERS.setdefault((asyncio.get_running_loop(), engine.pool), asyncio.Lock())


@asynccontextmanager
async def connect(engine: AsyncEngine, level: str | None = None) -> AsyncIterator[AsyncConnection]:
    """A connection at this isolation level, on which each outage is one of OUTAGES."""
    if not sql.event.contains(engine.sync_engine, "handle_error", _reconnect_if_read_only):
        sql.event.listen(engine.sync_engine, "handle_error", _reconnect_if_read_only)
    connection = None
    try:
        async with AsyncExitStack() as stack:
            connection = await stack.enter_async_context(engine.connect())
            yield await connection.execution_options(isolation_level=level) if level else connection
    except OUTAGES:
        raise
    except Exception as error:  # asyncpg raises errors of its own, and of the operating system.
        is_cut = isinstance(error, OSError) or getattr(error, "connection_invalidated", False)
        if connection is None or is_cut or code_of(error).startswith(_OUTAGE_CODES):
            raise sql.exc.OperationalError(None, None, getattr(error, "orig", error)) from error
        raise


def _reconnect_if_read_only(context: sql.engine.ExceptionContext) -> None:
    """After a failover, the pool's connections still lead to the server that was demoted."""
    error = context.original_exception
    if code_of(error) == _READ_ONLY or "readonly database" in str(error):
        context.is_disconnect = True
