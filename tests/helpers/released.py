"""The fixtures of released databases, on SQLite or PostgreSQL."""

import shutil

import sqlalchemy as sql
from support import FIXTURES

RANDOM_ID = "Zq3" * 14 + "A"  # It has the form of the service's own.
SERVED = f"/sessions/{RANDOM_ID}"


def plain_engine(database):
    """A synchronous engine for a URL of the `database` fixture."""
    url = database.replace("postgresql:", "postgresql+psycopg:") or "sqlite:///sessions.db"
    return sql.create_engine(url, poolclass=sql.NullPool)


def install(fixture, database, version="format-1"):
    """Give the empty database the fixture's tables and rows, and return its URL."""
    shutil.copy(FIXTURES / f"{version}-{fixture}.db", "sessions.db")
    if not database:
        return "sqlite:///sessions.db"
    (tables := sql.MetaData()).reflect(plain_engine(""))
    rows = contents("")
    with plain_engine(database).begin() as connection:
        for table in tables.tables.values():
            for column in table.columns:
                column.type = column.type.as_generic()
                is_a_flag = isinstance(column.type, sql.Boolean)
                column.server_default = sql.DefaultClause(sql.false()) if is_a_flag else None
            table.indexes.clear()
            table.create(connection)
            if rows[table.name]:
                connection.execute(table.insert(), rows[table.name])
    return database


def contents(database):
    """Each table's rows, as dicts."""
    with plain_engine(database).connect() as connection:
        (tables := sql.MetaData()).reflect(connection)
        return {
            name: [row._asdict() for row in connection.execute(table.select().order_by(*table.c))]
            for name, table in tables.tables.items()
        }
