"""The fixtures of released databases, on SQLite or PostgreSQL."""

import hashlib
import shutil

import sqlalchemy as sql
from support import FIXTURES

RANDOM_ID = "Zq3" * 14 + "A"  # It has the form of the service's own.
SERVED = f"/sessions/{RANDOM_ID}"


def copy_under_a_random_id(fixture):
    """Copy the fixture as it is, but with an id that the service takes for a chat with no owner."""
    shutil.copy(FIXTURES / f"format-1-{fixture}.db", "sessions.db")
    id_hash = hashlib.sha256(RANDOM_ID.encode()).hexdigest()
    with plain_engine("").begin() as connection:
        for table in sql.inspect(connection).get_table_names():
            connection.exec_driver_sql(f"UPDATE {table} SET id_hash = '{id_hash}'")
    return "sessions.db"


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
