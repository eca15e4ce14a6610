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
        address = sql.make_url(
            f"sqlite+aiosqlite://{rest}?timeout={0.9 * connections.LONG_SECONDS}"
        )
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
