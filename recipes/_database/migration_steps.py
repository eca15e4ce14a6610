"""The steps that bring the tables from each released version to the next."""

from collections.abc import Callable, Collection

import sqlalchemy as sql
from sqlalchemy.schema import CreateColumn, CreateTable, DropTable

from .dialects import NOW, is_postgresql
from .tables import HOLDS, PHOTOS, REPLIES, SAVES, SESSIONS, is_orphan, stored_columns

# ---- Migration 1: from the tables of versions 1.0 to 1.2 of this package ----
# A database has between one and all seven of them. The new columns are taken from tables.py.

UNVERSIONED_COLUMNS = {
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
            old = _unversioned(name)
            connection.execute(move(old))
            connection.execute(DropTable(old))

    for marker, status in _MARKERS.items():
        is_marked = REPLIES.c.reply == marker
        connection.execute(REPLIES.update().where(is_marked).values(status=status, reply=b""))
    for table in (REPLIES, SAVES):  # An older release's delete did not know all tables.
        connection.execute(table.delete().where(is_orphan(table)))
    for index in SESSIONS.indexes:
        index.create(connection)


def _unversioned(name: str) -> sql.Table:
    return sql.Table(name, sql.MetaData(), *map(sql.Column, UNVERSIONED_COLUMNS[name]))


def _alter(connection: sql.Connection, table: sql.Table) -> None:
    """Change a table of PostgreSQL in place, so that it keeps its grants and policies."""
    old_columns = UNVERSIONED_COLUMNS[table.name]
    changes = _additions(connection, table, old_columns)
    if "revision" in old_columns:
        changes.append("ALTER COLUMN revision TYPE bigint")
    _alter_table(connection, table, ", ".join(changes))


def _copy(connection: sql.Connection, table: sql.Table) -> None:
    """Make a table of SQLite anew, since ALTER could add a column only after the large ones."""
    old = _unversioned(table.name)
    new = table.to_metadata(sql.MetaData(), name=f"{table.name}_new")
    connection.execute(CreateTable(new))
    connection.execute(new.insert().from_select(old.columns.keys(), old.select()))
    connection.execute(DropTable(old))
    _alter_table(connection, new, f"RENAME TO {table.name}")


def _additions(connection: sql.Connection, table: sql.Table, stored: Collection[str]) -> list[str]:
    """Return an ADD COLUMN for each of the table's columns that is not stored yet."""
    missing = [column for column in table.columns if column.name not in stored]
    return [f"ADD COLUMN {CreateColumn(column).compile(connection)}" for column in missing]


def _alter_table(connection: sql.Connection, table: sql.Table, change: str) -> None:
    statement = sql.DDL(f"ALTER TABLE %(fullname)s {change}")  # type: ignore[no-untyped-call]
    connection.execute(statement.against(table))


# Not each release wrote each table. So a row counts only if it names its chat's last revision.
def _move_owners_and_times(chats: sql.Table) -> sql.Executable:
    is_same_chat = chats.c.id_hash == SESSIONS.c.id_hash
    is_current = is_same_chat & (chats.c.revision == SESSIONS.c.revision)
    return SESSIONS.update().values(
        owner=_value(chats.c.owner, is_same_chat),  # The owner and the id never change.
        id=_value(chats.c.id, is_same_chat),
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


# ---- Migration 2: from the tables of version 2.0. migrations.py then adds agent_turns. ----


def _add_counts_and_calls(connection: sql.Connection) -> None:
    stored = stored_columns(connection, SAVES.name)  # Migration 1 may have added the columns.
    for change in _additions(connection, SAVES, stored):
        _alter_table(connection, SAVES, change)


# ---- Migration 3: from the tables of version 3.0. A chat's photos move at its next save. ----


def _add_photos(connection: sql.Connection) -> None:
    if not stored_columns(connection, PHOTOS.name):
        connection.execute(CreateTable(PHOTOS))


# Migration n stands at place n, counted from 1. Tables with no version are at version 0.
STEPS: list[Callable[[sql.Connection], None]] = [
    _merge_the_seven_tables,
    _add_counts_and_calls,
    _add_photos,
]
VERSION = len(STEPS)
