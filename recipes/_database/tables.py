"""The tables. Those of earlier releases never change, so each new fact has a new table."""

import weakref
from typing import Any

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine

from _state_persistence.errors import StateError

from .engines import connect, is_postgresql, new_engine, transaction

POOL_SIZE = 15
_TABLES = sql.MetaData()
_IDLE_SECONDS = 10


def _table(name: str, *columns: Any) -> sql.Table:
    return sql.Table(
        name, _TABLES, sql.Column("id_hash", sql.String(64), primary_key=True), *columns
    )


SESSIONS = _table(
    "agent_sessions",
    sql.Column("revision", sql.Integer, nullable=False),
    sql.Column("state", sql.LargeBinary, nullable=False),
)
HOLDS = _table(  # One row for each block that is running.
    "agent_holds",
    sql.Column("holder", sql.String(32), nullable=False),
    sql.Column("expires", sql.Double, nullable=False),
)
STOPS = _table(  # Someone has asked this holder to stop its turn.
    "agent_stops",
    sql.Column("holder", sql.String(32), primary_key=True),
)
REPLIES = _table(  # One row for each request that came with an Idempotency-Key.
    "agent_replies",
    sql.Column("key_hash", sql.String(64), primary_key=True),
    sql.Column("content_hash", sql.String(64), nullable=False),
    sql.Column("reply", sql.LargeBinary, nullable=False),  # PostgreSQL's text cannot hold a NUL.
)
# An earlier release does not write the next three. So each names the revision that it describes.
RECORDS = _table(  # One row for each save of the web service. Another SDK has agent_messages.
    "agent_public_messages",
    sql.Column("revision", sql.Integer, primary_key=True),
    sql.Column("state_size", sql.Integer, nullable=False),  # It shows most edits by hand.
    sql.Column("messages", sql.LargeBinary, nullable=False),  # A JSON list.
)
UNFINISHED = _table(  # One row for each chat whose turn is unfinished.
    "agent_unfinished_turns",
    sql.Column("revision", sql.Integer, nullable=False),
    sql.Column("holder", sql.String(32), nullable=False),  # The one that saved it.
    sql.Column("pending", sql.LargeBinary, nullable=False),  # A JSON list.
)
CHATS = _table(
    "agent_chats",
    sql.Column("revision", sql.Integer, nullable=False),
    sql.Column("used", sql.Double, nullable=False),
    sql.Column("owner", sql.Text),
    sql.Column("id", sql.Text),  # Only with an owner. Any other id is a password.
    sql.Index("agent_chats_by_owner", "owner", postgresql_using="hash"),  # For names of any length.
)
BESIDE_A_SESSION = (REPLIES, RECORDS, UNFINISHED, CHATS, STOPS)

# In place of a reply, which is UTF-8. An earlier release fails on them, and so runs no tool.
OPEN_KEY = b"\xff"  # Its turn is stored as unfinished, and may go on.
CLOSED_KEY = b"\xfe"  # Its turn was stopped or abandoned.


async def open_engine(url: str, pool_size: int = POOL_SIZE) -> AsyncEngine:
    engine = new_engine(url, pool_size)
    try:
        await make_tables(engine)
    except BaseException:
        await engine.dispose()
        raise
    return engine


_HAVE_TABLES: weakref.WeakSet[sql.Engine] = weakref.WeakSet()


async def make_tables(engine: AsyncEngine) -> None:
    """Make those that are missing. It asks the database only once for each engine."""
    if engine.sync_engine in _HAVE_TABLES:
        return
    async with connect(engine) as connection:
        missing = await connection.run_sync(_missing_tables)
    for table in missing:
        async with transaction(engine, _IDLE_SECONDS) as connection:
            if is_postgresql(engine):  # Its IF NOT EXISTS can fail when workers race.
                await connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('agents'))")
            await connection.execute(sql.schema.CreateTable(table, if_not_exists=True))
            for index in table.indexes:
                await connection.execute(sql.schema.CreateIndex(index, if_not_exists=True))
    _HAVE_TABLES.add(engine.sync_engine)


def _missing_tables(connection: sql.Connection) -> list[sql.Table]:
    inspector, missing = sql.inspect(connection), []
    for table in _TABLES.tables.values():
        schema = connection.schema_for_object(table)
        if not inspector.has_table(table.name, schema):
            missing.append(table)
            continue
        columns = {column["name"] for column in inspector.get_columns(table.name, schema)}
        if not columns.issuperset(table.columns.keys()):
            raise StateError(
                f"the table {table.name} is another program's: it has other columns than ours. "
                "Use another database or schema."
            )
    return missing
