"""Make an engine from a database's URL."""

from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from . import connections

_BAD_ADDRESS = (
    "DATABASE_URL has a port that is no number. Write several hosts as "
    "postgresql://USER:PASSWORD@/DATABASE?host=ONE:5432&host=TWO:5432&connect_timeout=5"
)


def new_engine(url: str, pool_size: int) -> AsyncEngine:
    """Return an engine for the URL, without connecting."""
    scheme, _, rest = url.partition("://")
    if scheme in ("postgresql", "postgres"):
        return _postgresql_engine(rest, pool_size)
    names_only_a_file = len(rest) > 1 and "?" not in rest
    if scheme == "sqlite" and names_only_a_file:
        return _sqlite_engine(rest, pool_size)
    raise ValueError("DATABASE_URL must be postgresql://..., postgres://... or sqlite:///FILE")


def _postgresql_engine(location: str, pool_size: int) -> AsyncEngine:
    try:
        address = sql.make_url(f"postgresql+psycopg://{location}")
    except ValueError:
        raise ValueError(_BAD_ADDRESS) from None  # SQLAlchemy's words could quote a password.
    connect_args = {"prepare_threshold": None}  # For transaction poolers.
    return _pooled_engine(address, pool_size, connect_args=connect_args, pool_pre_ping=True)


def _sqlite_engine(location: str, pool_size: int) -> AsyncEngine:
    # SQLite has to give up before we do, since nothing can cancel its wait for a lock.
    timeout = 0.9 * connections.LONG_SECONDS
    address = sql.make_url(f"sqlite+aiosqlite://{location}?timeout={timeout}")
    if address.database == ":memory:":  # Such a database lives in a single connection.
        pool_size = 1
    else:
        Path(str(address.database)).touch(mode=0o600)  # The name as SQLAlchemy reads it.
    # A cached statement would keep the last state that it wrote, in each connection.
    return _pooled_engine(address, pool_size, connect_args={"cached_statements": 0})


def _pooled_engine(address: sql.URL, pool_size: int, **options: Any) -> AsyncEngine:
    return create_async_engine(
        address,
        hide_parameters=True,
        poolclass=sql.AsyncAdaptedQueuePool,
        pool_size=pool_size,
        max_overflow=0,  # So all connections stay open. To connect is slow.
        **options,
    )
