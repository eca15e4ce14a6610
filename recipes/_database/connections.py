"""Statements and transactions with a time limit, on any engine for SQLite or PostgreSQL."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.util import greenlet_spawn

from _state_persistence.autogen_internals.stopping import never_log_error_of

OUTAGES = (
    sql.exc.OperationalError,
    sql.exc.InterfaceError,
    sql.exc.InternalError,  # Such as a server that has become read-only.
    sql.exc.TimeoutError,  # No connection of the pool came free.
)
# A turn that meets an outage has one long wait and up to two short ones, all within 30 seconds.
LONG_SECONDS = 20.0
SHORT_SECONDS = 3.0
POLL_SECONDS = 0.05
_TICK_SECONDS = 0.5
COUNTED = {"preserve_rowcount": True}  # Else an INSERT does not say whether it wrote a row.
_READ_ONLY, _NOT_SERIALIZABLE = "25006", "40001"  # PostgreSQL's codes for these errors.
_OUTAGE_CODES = ("08", "53", "57", _READ_ONLY)  # Also no connection, no resources, a shutdown.
_BAD_ADDRESS = (
    "DATABASE_URL has a port that is no number. Write several hosts as "
    "postgresql://USER:PASSWORD@/DATABASE?host=ONE:5432&host=TWO:5432&connect_timeout=5"
)

_Result = TypeVar("_Result")


class NoAnswerError(sql.exc.OperationalError):
    """The database did not answer in time. A write may or may not have been stored."""


@dataclass
class EngineState:
    """All that this process keeps for one engine."""

    has_tables: bool = False
    last_outage: float = -math.inf
    renewed_holds: set[Any] | None = None  # None unless a thread renews them.
    _queues: "WeakValueDictionary[object, Queue]" = field(default_factory=WeakValueDictionary)

    def queue(self, *name: str) -> "Queue":
        """Return the queue of this name, for the tasks of the running event loop."""
        return self._queues.setdefault((asyncio.get_running_loop(), *name), Queue())


_STATES: WeakKeyDictionary[sql.Engine, EngineState] = WeakKeyDictionary()


def state_of(engine: AsyncEngine) -> EngineState:
    key = engine.sync_engine
    return _STATES.get(key) or _STATES.setdefault(key, EngineState())


def new_engine(url: str, pool_size: int) -> AsyncEngine:
    """Return an engine for the URL, without connecting."""
    scheme, _, rest = url.partition("://")
    options: dict[str, Any] = {"hide_parameters": True}
    if scheme in ("postgresql", "postgres"):
        try:
            address = sql.make_url(f"postgresql+psycopg://{rest}")
        except ValueError:
            raise ValueError(_BAD_ADDRESS) from None  # Its own words could quote a password.
        options["pool_pre_ping"] = True
        options["connect_args"] = {"prepare_threshold": None}  # For transaction poolers.
    elif scheme == "sqlite" and len(rest) > 1 and "?" not in rest:
        # SQLite has to give up before we do, since nothing can cancel its wait for a lock.
        address = sql.make_url(f"sqlite+aiosqlite://{rest}?timeout={0.9 * LONG_SECONDS}")
        # A cached statement would keep the last state that it wrote, in each connection.
        options["connect_args"] = {"cached_statements": 0}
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


def is_postgresql(engine: AsyncEngine | sql.Connection) -> bool:
    return engine.dialect.name == "postgresql"


def insert(dialect: str, table: sql.Table) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT that can take an ON CONFLICT clause."""
    return postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)


def upsert(engine: AsyncEngine, table: sql.Table, id_hash: str, **values: Any) -> sql.Executable:
    """Return a statement that adds the chat's row, or changes it if there is one."""
    row = insert(engine.name, table).values(id_hash=id_hash, **values)
    changes = {name: row.excluded[name] for name in values}
    return row.on_conflict_do_update(index_elements=["id_hash"], set_=changes)


class _Now(sql.FunctionElement[float]):
    type = sql.Double()
    inherit_cache = True


@compiles(_Now)
def _now_as_sql(element: _Now, compiler: Any, **options: Any) -> str:
    if compiler.dialect.name == "postgresql":
        return "extract(epoch FROM clock_timestamp())"
    return "((julianday('now') - 2440587.5) * 86400)"


NOW = _Now()  # Seconds since 1970 by the database's clock, since the workers' clocks may differ.


def code_of(error: BaseException) -> str:
    """Return PostgreSQL's code for the error, if it has one."""
    return str(getattr(getattr(error, "orig", error), "sqlstate", None))


def is_locked(engine: AsyncEngine, error: Exception) -> bool:
    """Return whether the error says that SQLite stayed locked for as long as we waited."""
    has_waited = isinstance(error, NoAnswerError) or "database is locked" in str(error)
    return has_waited and not is_postgresql(engine)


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

    The work must begin with a write: SQLite does not wait for others if a read turns into one.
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
    # PostgreSQL's drivers answer a cancel with another wait for the server. SQLite's wait ends.
    cancels = 3 if is_postgresql(engine) else 1
    try:
        return await within(seconds or LONG_SECONDS, work, cancels)
    except OUTAGES as error:
        state_of(engine).last_outage = time.monotonic()
        # After a failover, the pool's connections still lead to the server that was demoted.
        is_read_only = code_of(error) == _READ_ONLY or "readonly database" in str(error)
        is_silent = isinstance(error, NoAnswerError) and is_postgresql(engine)
        if (is_read_only or is_silent) and engine.pool is pool:
            await engine.dispose(close=False)  # At once, since even to close can hang.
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
            if code_of(error) != _NOT_SERIALIZABLE:  # Under a strict default, it lost a race.
                raise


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
    """Let SQLite's writers in one by one. Its own waiters poll, so some of them would starve."""
    if is_postgresql(engine):
        yield
        return
    queue = state_of(engine).queue("writers")
    async with queue.first_place():
        with queue.sharing_outages():
            yield


@asynccontextmanager
async def connect(engine: AsyncEngine, level: str | None = None) -> AsyncIterator[AsyncConnection]:
    """Yield a connection at this isolation level, on which each outage is one of OUTAGES."""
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


# ---- Waiting ----


async def within(seconds: float, work: Coroutine[Any, Any, _Result], cancels: int = 1) -> _Result:
    """Await the work. After that time, cancel it up to `cancels` times and raise NoAnswerError."""
    task = asyncio.create_task(work)
    try:
        # In ticks, so that the time in which this event loop was blocked does not count.
        for _ in range(math.ceil(seconds / _TICK_SECONDS)):
            await asyncio.wait([task], timeout=_TICK_SECONDS)
            if task.done():
                return task.result()
    finally:
        if not task.done():
            await _abandon(task, cancels)
    cause = TimeoutError(f"the database did not answer within {seconds:g} seconds")
    raise NoAnswerError(None, None, cause)


async def _abandon(task: asyncio.Task[Any], cancels: int) -> None:
    """Cancel the task, and wait only a moment for its end."""
    never_log_error_of(task)
    for _ in range(cancels):
        task.cancel()
        await asyncio.wait([task], timeout=_TICK_SECONDS / 2)


class Queue:
    """Tasks that take turns. An outage fails all that wait, so that their waits do not add up."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._outage: Exception | None = None

    @asynccontextmanager
    async def first_place(self) -> AsyncIterator[None]:
        """Wait until the tasks that came earlier have left, and raise an outage that one met."""
        earlier = self._outage
        async with self._lock:
            if self._outage is not None and self._outage is not earlier:
                cause = getattr(self._outage, "orig", self._outage)
                raise sql.exc.OperationalError(None, None, cause) from self._outage
            yield

    @contextmanager
    def sharing_outages(self) -> Iterator[None]:
        """Pass an outage within this block on to the tasks that wait."""
        try:
            yield
        except OUTAGES as outage:
            self._outage = outage
            raise
