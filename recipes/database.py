"""session(), on a row of SQLite or PostgreSQL, for your own app or task queue.

A database lock would need a connection for as long as the block runs. So a turn has a hold
instead: a row that says who works on the conversation, and that expires unless it is renewed.
"""

import asyncio
import hashlib
import secrets
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from state_persistence import StateError, _Build, _built, _Target, restore, snapshot

_HOLD_SECONDS = 10.0
_RENEW_SECONDS = 2.0
_POLL_SECONDS = 0.05
_COUNTED = {"preserve_rowcount": True}  # Else an INSERT does not say whether it wrote a row.
_READ_ONLY, _FROZE_IN_A_TRANSACTION = "25006", "25P03"  # PostgreSQL's codes for these errors.
_OVERTAKEN = "the conversation was taken over, changed or deleted during this turn."
_SESSIONS = sql.Table(
    "agent_sessions",
    sql.MetaData(),
    sql.Column("id_hash", sql.String(64), primary_key=True),
    sql.Column("revision", sql.Integer, nullable=False),
    sql.Column("state", sql.LargeBinary, nullable=False),
)
_HOLDS = sql.Table(  # One row for each block that is running.
    "agent_holds",
    sql.MetaData(),
    sql.Column("id_hash", sql.String(64), primary_key=True),
    sql.Column("holder", sql.String(32), nullable=False),
    sql.Column("expires", sql.Double, nullable=False),  # In seconds since 1970.
)


@asynccontextmanager
async def db_session(
    build: _Build[_Target], engine: AsyncEngine, id: str, *, allow_changes: bool = False
) -> AsyncIterator[_Target]:
    """Yield build() with the id's row loaded, and save it if the block ends without an error."""
    if not isinstance(id, str):
        raise TypeError(f"id must be a string, not a {type(id).__name__}")
    async with _holding(engine, id) as hold:
        row = await _fetch(engine, id)
        async with _built(build, _conversation(engine, id), is_new=row is None) as target:
            if row is not None:
                await restore(target, row.state, allow_changes=allow_changes)
            yield target
            await _store(engine, id, await snapshot(target), over=row, hold=hold)


async def open_database(url: str) -> AsyncEngine:
    """Connect to postgresql://, postgres:// or sqlite:///FILE, and make the table of sessions."""
    scheme, _, rest = url.partition("://")
    options: dict[str, Any] = {"pool_pre_ping": True, "hide_parameters": True}
    if scheme in ("postgresql", "postgres"):
        address = sql.make_url(f"postgresql+psycopg://{rest}")
        options["connect_args"] = {"prepare_threshold": None}  # For transaction poolers.
        options |= {"pool_size": 15, "max_overflow": 0}  # Keep them open: a new one is slow.
    elif scheme == "sqlite" and len(rest) > 1 and "?" not in rest:
        address = sql.make_url(f"sqlite+aiosqlite://{rest}?timeout=30")
        if address.database == ":memory:":  # It lives in one connection, so requests take turns.
            options |= {"poolclass": sql.AsyncAdaptedQueuePool, "pool_size": 1, "max_overflow": 0}
        else:
            Path(str(address.database)).touch(mode=0o600)  # The name as SQLAlchemy reads it.
    else:
        raise ValueError("DATABASE_URL must be postgresql://..., postgres://... or sqlite:///FILE")
    engine = create_async_engine(address, **options)
    await _make_table(engine, _SESSIONS)
    return engine


# ---- The row ----


class _OvertakenError(StateError):
    """The turn has lost a race, so nothing of it was stored."""


def _hash(text: str) -> str:
    """The id can be a credential, so the database holds only its hash."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _is(id: str, table: sql.Table = _SESSIONS) -> sql.ColumnElement[bool]:
    return table.c.id_hash == _hash(id)


def _conversation(engine: AsyncEngine, id: str) -> object:
    return engine.url, id


async def _fetch(engine: AsyncEngine, id: str, columns: Any = _SESSIONS) -> Any:
    return (await _execute(engine, sql.select(columns).where(_is(id)))).first()


async def _store(
    engine: AsyncEngine,
    id: str,
    state: bytes,
    *,
    over: Any = None,
    hold: "_Hold | None" = None,
    also: sql.Insert | None = None,
) -> None:
    """Store the state, unless its row has changed since it was read or the hold has been lost."""
    write: sql.Executable
    if over is None:
        row = {"id_hash": _hash(id), "revision": 0, "state": state}
        write = _insert(engine, _SESSIONS).values(row).on_conflict_do_nothing()
    else:
        write = _SESSIONS.update().where(_is(id), _SESSIONS.c.revision == over.revision)
        write = write.values(state=state, revision=over.revision + 1)
    # The state goes first: a worker that freezes while it sends so much holds no lock yet.
    statements = [write, hold.release if hold else None, also]
    try:
        async with _transaction(engine) as connection:
            for statement in (each for each in statements if each is not None):
                if not (await connection.execute(statement, execution_options=_COUNTED)).rowcount:
                    raise _OvertakenError(_OVERTAKEN)
    except sql.exc.DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) == _FROZE_IN_A_TRANSACTION:
            raise _OvertakenError(_OVERTAKEN) from error
        raise
    if hold:
        hold.is_released = True


# ---- The hold ----

_QUEUES: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()
_HAS_TABLES: weakref.WeakSet[sql.Engine] = weakref.WeakSet()


@asynccontextmanager
async def _holding(engine: AsyncEngine, id: str) -> AsyncIterator["_Hold"]:
    """Wait for the conversation's turn, and keep it until the block ends."""
    # The tasks of one process wait in a queue, so that only the first asks the database.
    async with _QUEUES.setdefault((asyncio.get_running_loop(), engine, id), asyncio.Lock()):
        hold = _Hold(engine, id)
        # In a task of its own, so that a cancel never lands between a write and its answer.
        keeper = asyncio.create_task(hold.keep())
        try:
            await asyncio.wait([hold.taken, keeper], return_when=asyncio.FIRST_COMPLETED)
            if keeper.done():
                keeper.result()  # It has failed.
            yield hold
        finally:
            hold.done.set()
            await asyncio.shield(keeper)


class _Hold:
    def __init__(self, engine: AsyncEngine, id: str) -> None:
        self.engine, self.id, self.holder = engine, id, secrets.token_hex(16)
        self.taken = asyncio.get_running_loop().create_future()
        self.done = asyncio.Event()
        self.is_released = False  # By the transaction that saved the turn.
        is_mine = _is(id, _HOLDS) & (_HOLDS.c.holder == self.holder)
        self.renew = _HOLDS.update().where(is_mine).values(expires=_now(engine) + _HOLD_SECONDS)
        self.release = _HOLDS.delete().where(is_mine)

    async def keep(self) -> None:
        """Take the hold, renew it until the block is done, and let go."""
        if not await self._take():
            return
        self.taken.set_result(None)
        # An error is no reason to stop the block: the save checks the hold, and a hold expires.
        try:
            while not await self._is_done_within(_RENEW_SECONDS):
                with suppress(sql.exc.SQLAlchemyError):
                    await _execute(self.engine, self.renew)
        finally:
            if not self.is_released:
                with suppress(sql.exc.SQLAlchemyError):
                    await _execute(self.engine, self.release)

    async def _take(self) -> bool:
        if self.engine.sync_engine not in _HAS_TABLES:  # On first use, whoever made the engine.
            await _make_table(self.engine, _SESSIONS)
            await _make_table(self.engine, _HOLDS)
            _HAS_TABLES.add(self.engine.sync_engine)

        mine = {"holder": self.holder, "expires": _now(self.engine) + _HOLD_SECONDS}
        insert = _insert(self.engine, _HOLDS).values(id_hash=_hash(self.id), **mine)
        take: sql.Executable = insert.on_conflict_do_nothing()
        polls = 0
        while not (await _execute(self.engine, take)).rowcount:
            if await self._is_done_within(_POLL_SECONDS):
                return False
            polls += 1
            # After an outage every hold has expired, so a living holder first gets time to renew.
            if polls * _POLL_SECONDS > 1.5 * _RENEW_SECONDS:
                has_expired = _HOLDS.c.expires < _now(self.engine)
                take = insert.on_conflict_do_update(
                    index_elements=["id_hash"], set_=mine, where=has_expired
                )
        return True

    async def _is_done_within(self, seconds: float) -> bool:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.done.wait(), seconds)
        return self.done.is_set()


# ---- The two databases ----


def _is_postgresql(engine: AsyncEngine) -> bool:
    return engine.dialect.name == "postgresql"


def _insert(engine: AsyncEngine, table: sql.Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if _is_postgresql(engine) else sqlite.insert(table)


def _now(engine: AsyncEngine) -> sql.ColumnElement[float]:
    """By the database's clock, since the workers' clocks may differ."""
    if _is_postgresql(engine):
        return sql.literal_column("extract(epoch FROM clock_timestamp())", sql.Double)
    return sql.literal_column("((julianday('now') - 2440587.5) * 86400)", sql.Double)


async def _execute(engine: AsyncEngine, statement: sql.Executable) -> sql.CursorResult[Any]:
    """One statement with no transaction around it, so that a frozen worker keeps no lock."""
    async with _connect(engine) as connection:
        await connection.execution_options(isolation_level="AUTOCOMMIT")
        return await connection.execute(statement, execution_options=_COUNTED)


@asynccontextmanager
async def _transaction(engine: AsyncEngine) -> AsyncIterator[AsyncConnection]:
    async with _connect(engine) as connection, connection.begin():
        if _is_postgresql(engine):  # LOCAL, since a pooler gives the connection to others too.
            limit = f"SET LOCAL idle_in_transaction_session_timeout = '{_HOLD_SECONDS}s'"
            await connection.exec_driver_sql(limit)
        yield connection


def _connect(engine: AsyncEngine) -> AsyncConnection:
    if not sql.event.contains(engine.sync_engine, "handle_error", _reconnect_if_read_only):
        sql.event.listen(engine.sync_engine, "handle_error", _reconnect_if_read_only)
    return engine.connect()


def _reconnect_if_read_only(context: sql.engine.ExceptionContext) -> None:
    """After a failover, the pool's connections still lead to the server that was demoted."""
    error = context.original_exception
    if getattr(error, "sqlstate", None) == _READ_ONLY or "readonly database" in str(error):
        context.is_disconnect = True


async def _has_table(connection: AsyncConnection, table: sql.Table) -> bool:
    return await connection.run_sync(lambda sync: sql.inspect(sync).has_table(table.name))


async def _make_table(engine: AsyncEngine, table: sql.Table) -> None:
    async with _transaction(engine) as connection:
        if await _has_table(connection, table):
            return
        if _is_postgresql(engine):  # Its IF NOT EXISTS can fail when workers race.
            await connection.execute(sql.text("SELECT pg_advisory_xact_lock(hashtext('agents'))"))
        await connection.execute(sql.schema.CreateTable(table, if_not_exists=True))
