"""Migration 1: from the tables of versions 1.0 to 1.2 of this package, which have no number.

A database has between one and all seven of them. This takes the new columns from tables.py, so a
later migration has to leave their definitions of version 1 here.
"""

import sqlalchemy as sql
from sqlalchemy.schema import CreateColumn, CreateTable, DropTable

from .engines import NOW, is_postgresql
from .tables import BESIDE_A_SESSION, HOLDS, RECORDS, REPLIES, SESSIONS, is_orphan, stored_columns

RELEASED_COLUMNS = {
    "agent_sessions": ["id_hash", "revision", "state"],
    "agent_holds": ["id_hash", "holder", "expires"],
    "agent_replies": ["id_hash", "key_hash", "content_hash", "reply"],
    "agent_public_messages": ["id_hash", "revision", "state_size", "messages"],
    "agent_chats": ["id_hash", "revision", "used", "owner", "id"],
    "agent_unfinished_turns": ["id_hash", "revision", "holder", "pending"],
    "agent_stops": ["id_hash", "holder"],
}
_MARKERS = {b"\xff": "open", b"\xfe": "closed"}  # These bytes stood in place of a reply.


def merge_the_seven_tables(connection: sql.Connection) -> None:
    """Give four of the tables their new columns, and fill those from the other three."""
    reshape = _alter if is_postgresql(connection) else _copy
    for table in (SESSIONS, HOLDS, REPLIES, RECORDS):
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
    for table in BESIDE_A_SESSION:  # A delete removed a chat only from the tables that it knew.
        connection.execute(table.delete().where(is_orphan(table)))
    for index in SESSIONS.indexes:
        index.create(connection)


def _released(name: str) -> sql.Table:
    return sql.Table(name, sql.MetaData(), *map(sql.Column, RELEASED_COLUMNS[name]))


# ---- The new columns ----


def _alter(connection: sql.Connection, table: sql.Table) -> None:
    """Change a table of PostgreSQL in place, so that it keeps its grants and policies."""
    released = RELEASED_COLUMNS[table.name]
    changes = [
        f"ADD COLUMN {CreateColumn(column).compile(connection)}"
        for column in table.columns
        if column.name not in released
    ]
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


def _alter_table(connection: sql.Connection, table: sql.Table, change: str) -> None:
    statement = sql.DDL(f"ALTER TABLE %(fullname)s {change}")  # type: ignore[no-untyped-call]
    connection.execute(statement.against(table))


# ---- Their values ----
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
