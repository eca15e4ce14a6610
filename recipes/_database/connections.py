"""Statements and transactions with a time limit, on any engine for SQLite or PostgreSQL."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.util import greenlet_spawn

from .dialects import code_of, is_postgresql
from .encodings import escape_what_the_encoding_lacks, refuse_sql_ascii
from .engine_state import state_of
from .outages import OUTAGES, NoAnswerError, within

# A turn that meets an outage has one long wait and up to two short waits, within 30 seconds.
LONG_SECONDS = 20.0
SHORT_SECONDS = 3.0
COUNTED = {"preserve_rowcount": True}  # Else an INSERT does not say whether it wrote a row.
# PostgreSQL's codes for errors.
_READ_ONLY = "25006"
_NOT_SERIALIZABLE = "40001"
_OUTAGE_CODES = ("08", "53", "57", _READ_ONLY)  # No connection, no resources, a shutdown.

_Result = TypeVar("_Result")


# ---- Running statements, with a time limit ----


async def execute(
    engine: AsyncEngine,
    statement: sql.Executable,
    values: Mapping[str, Any] | None = None,
    *,
    seconds: float | None = None,
) -> Any:
    """Run one statement with no transaction around it, so that a frozen worker keeps no lock."""
    return await limited(engine, _execute(engine, statement, values), seconds)


async def transact(
    engine: AsyncEngine, work: Callable[[AsyncConnection], Awaitable[_Result]], idle_seconds: float
) -> _Result:
    """Await work(connection) within one transaction, and return its result.

    The work must begin with a write: SQLite waits for no lock if a read turns into a write.
    """

    async def run() -> _Result:
        async with transaction(engine, idle_seconds) as connection:
            return await work(connection)

    return await limited(engine, run())


async def limited(
    engine: AsyncEngine, work: Coroutine[Any, Any, _Result], seconds: float | None = None
) -> _Result:
    """Await work on the engine for a limited time. Discard a pool that has proved useless."""
    pool = engine.pool
    # After a cancel, PostgreSQL's drivers wait for the server again, so they need further cancels.
    cancels = 3 if is_postgresql(engine) else 1
    try:
        return await within(seconds or LONG_SECONDS, work, cancels)
    except OUTAGES as error:
        state_of(engine).last_outage = time.monotonic()
        # After a failover, the pool's connections still lead to the server that was demoted.
        is_read_only = code_of(error) == _READ_ONLY or "readonly database" in str(error)
        is_silent = isinstance(error, NoAnswerError) and is_postgresql(engine)
        if (is_read_only or is_silent) and engine.pool is pool:
            # Replace the pool first, since even to close a connection can hang.
            await engine.dispose(close=False)
            with suppress(NoAnswerError):
                await within(0.5, greenlet_spawn(pool.dispose))
        raise


async def write_if_possible(engine: AsyncEngine, statement: sql.Executable) -> None:
    """Run a statement that cleans up. Ignore an error, and wait only briefly after an outage."""
    has_just_failed = time.monotonic() - state_of(engine).last_outage < LONG_SECONDS
    with suppress(sql.exc.SQLAlchemyError):
        await execute(engine, statement, seconds=SHORT_SECONDS if has_just_failed else None)


# ---- Connections, with no time limit ----


async def _execute(
    engine: AsyncEngine, statement: sql.Executable, values: Mapping[str, Any] | None
) -> Any:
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
            if code_of(error) != _NOT_SERIALIZABLE:
                raise
            # The server's default isolation is strict, and the statement lost a race. Try again.


@asynccontextmanager
async def transaction(engine: AsyncEngine, idle_seconds: float) -> AsyncIterator[AsyncConnection]:
    """Yield a connection within a transaction, which PostgreSQL ends if it is idle for so long."""
    level = "READ COMMITTED" if is_postgresql(engine) else "SERIALIZABLE"
    async with _writing(engine), connect(engine, level) as connection, connection.begin():
        if is_postgresql(engine):  # LOCAL, since a pooler gives the connection to others too.
            limit = f"SET LOCAL idle_in_transaction_session_timeout = '{idle_seconds}s'"
            await connection.exec_driver_sql(limit)
        yield connection


@asynccontextmanager
async def _writing(engine: AsyncEngine) -> AsyncIterator[None]:
    """Let SQLite's writers in one by one. In SQLite's own wait they poll, and some would starve."""
    if is_postgresql(engine):
        yield
        return
    lock = state_of(engine).lock("writers")
    async with lock.acquired():
        with lock.sharing_outages():
            yield


@asynccontextmanager
async def connect(engine: AsyncEngine, level: str | None = None) -> AsyncIterator[AsyncConnection]:
    """Yield a connection at this isolation level, on which each outage is one of OUTAGES."""
    connection = None
    try:
        async with AsyncExitStack() as stack:
            connection = await stack.enter_async_context(engine.connect())
            if is_postgresql(engine):
                await escape_what_the_encoding_lacks(connection)
            if level:
                await connection.execution_options(isolation_level=level)
            yield connection
    except OUTAGES:
        raise
    except Exception as error:  # asyncpg raises errors of its own, and of the operating system.
        if connection is None:
            refuse_sql_ascii(error)
        is_cut = isinstance(error, OSError) or getattr(error, "connection_invalidated", False)
        has_an_outages_code = code_of(error).startswith(_OUTAGE_CODES)
        if connection is None or is_cut or has_an_outages_code:
            raise sql.exc.OperationalError(None, None, getattr(error, "orig", error)) from error
        raise
