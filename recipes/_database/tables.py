"""The tables. A change to a released table needs a new migration in migrations.py."""

from typing import Any, Literal

import sqlalchemy as sql

from .dialects import NOW

TABLES = sql.MetaData()
# An open request's turn is stored as unfinished, and may go on. A closed request's turn was stopped
# or abandoned, so a retry could run a tool twice. A replaced request's turn is gone after an edit.
ReplyStatus = Literal["answered", "open", "closed", "replaced"]


def _table(name: str, *columns: Any) -> sql.Table:
    chat = sql.Column("id_hash", sql.String(64), primary_key=True)
    return sql.Table(name, TABLES, chat, *columns)


SESSIONS = _table(  # One row for each chat.
    "agent_sessions",
    sql.Column("revision", sql.BigInteger, nullable=False),  # Each save adds one.
    sql.Column("used", sql.Double, nullable=False, server_default=NOW),
    sql.Column("owner", sql.Text),
    sql.Column("id", sql.Text),  # Only with an owner. Any other id is a password.
    sql.Column("title", sql.Text),  # The start of the chat's first text, unless it was renamed.
    # The holder that saved an unfinished turn, and its waiting calls as a JSON list. Else NULL.
    sql.Column("saved_by", sql.String(32)),
    sql.Column("pending", sql.LargeBinary),
    # The state stands last, as SQLite reads through a large value to reach the columns after it.
    sql.Column("state", sql.LargeBinary, nullable=False),
)
# A hash index takes names of any length.
sql.Index("agent_sessions_by_owner", SESSIONS.c.owner, postgresql_using="hash")
_IS_UNFINISHED = SESSIONS.c.pending.is_not(None)
sql.Index(  # So that the list of waiting calls does not read each chat.
    "agent_sessions_unfinished",
    SESSIONS.c.used,
    postgresql_where=_IS_UNFINISHED,
    sqlite_where=_IS_UNFINISHED,
)
HOLDS = _table(  # One row for each block that is running.
    "agent_holds",
    sql.Column("holder", sql.String(32), nullable=False),
    sql.Column("expires", sql.Double, nullable=False),
    # This column is unused, but SQLite before 3.35 cannot drop a column.
    sql.Column("is_stopped", sql.Boolean, nullable=False, server_default=sql.false()),
)
REPLIES = _table(  # One row for each request that has an idempotency key, or that saved early.
    "agent_replies",
    sql.Column("key_hash", sql.String(64), primary_key=True),
    sql.Column("content_hash", sql.String(64), nullable=False),
    sql.Column("status", sql.String(16), nullable=False, server_default="answered"),
    sql.Column("revision", sql.BigInteger),  # Of the first save of its turn, for an edit to find.
    sql.Column("is_cut_off", sql.Boolean, nullable=False, server_default=sql.false()),
    sql.Column("reply", sql.LargeBinary, nullable=False),  # PostgreSQL's text cannot hold a NUL.
)
SAVES = _table(  # One row for each save of a served chat: its record, and its history for edits.
    "agent_public_messages",  # Another SDK has agent_messages.
    sql.Column("revision", sql.BigInteger, primary_key=True),
    sql.Column("state_size", sql.Integer, nullable=False),  # To notice a state changed by hand.
    sql.Column("tool_has_begun", sql.Boolean, nullable=False, server_default=sql.false()),
    sql.Column("message_count", sql.Integer),  # Up to and with this save. NULL in migrated rows.
    sql.Column("calls", sql.LargeBinary),  # A JSON list of the calls that have ended, if any.
    sql.Column("messages", sql.LargeBinary, nullable=False),  # A JSON list.
    sql.Column("earlier_state", sql.LargeBinary),  # As a difference from this save's, if kept.
)
TURNS = _table(  # One row for each request that has not ended in an answer.
    "agent_turns",
    sql.Column("id", sql.String(64), primary_key=True),  # As key_hash in agent_replies.
    sql.Column("number", sql.BigInteger, nullable=False),  # The place in the chat's queue.
    sql.Column("holder", sql.String(32), nullable=False),  # Of the request's last try.
    sql.Column("expires", sql.Double, nullable=False),
    sql.Column("status", sql.String(16), nullable=False),  # live, failed or stopped.
    sql.Column("position", sql.Integer),  # NULL while the request stands after all messages.
    sql.Column("tool_has_begun", sql.Boolean, nullable=False),
    sql.Column("error", sql.LargeBinary),  # This and the next two are JSON.
    sql.Column("words", sql.LargeBinary, nullable=False),
    sql.Column("request", sql.LargeBinary, nullable=False),
)
PHOTOS = _table(  # One row for each photo that a chat's saves have, or that a request has.
    "agent_photos",
    # The id of the request in agent_turns, or "" for a photo of the saves.
    sql.Column("turn_id", sql.String(64), primary_key=True),
    sql.Column("sha256", sql.String(64), primary_key=True),
    sql.Column("revision", sql.BigInteger),  # Of the first save with the photo. An edit goes by it.
    sql.Column("file", sql.LargeBinary, nullable=False),
)
IS_LIVE = (TURNS.c.status == "live") & (TURNS.c.expires > NOW)  # The request waits or runs.
BESIDE_A_SESSION = (REPLIES, SAVES, TURNS, PHOTOS)

MIGRATIONS = sql.Table(  # One row for each version that the tables have been brought to.
    "agent_migrations",
    TABLES,
    sql.Column("version", sql.Integer, primary_key=True, autoincrement=False),
)


def is_orphan(table: sql.Table) -> sql.ColumnElement[bool]:
    """Match rows whose chat is gone. EXISTS is slow here on PostgreSQL."""
    session = sql.select(SESSIONS.c.id_hash).where(SESSIONS.c.id_hash == table.c.id_hash)
    return session.correlate(table).scalar_subquery().is_(None)


def stored_columns(connection: sql.Connection, name: str) -> set[str]:
    """Return the names of the columns that the table has in the database, if it is there."""
    inspector = sql.inspect(connection)
    # With no schema, PostgreSQL would look in its whole search_path.
    schema = connection.schema_for_object(SESSIONS) or inspector.default_schema_name
    if not inspector.has_table(name, schema):
        return set()
    return {column["name"] for column in inspector.get_columns(name, schema)}
