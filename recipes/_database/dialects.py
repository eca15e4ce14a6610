"""The SQL that differs between SQLite and PostgreSQL."""

from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.ext.compiler import compiles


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
