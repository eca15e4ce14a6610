"""What this process keeps for each engine."""

import asyncio
import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine

from .ordered_lock import OrderedLock


@dataclass
class EngineState:
    """All that this process keeps for one engine."""

    has_tables: bool = False
    codec: str | None = None  # Python's name for PostgreSQL's encoding, once it is known.
    last_outage: float = -math.inf
    renewed_holds: set[Any] | None = None  # None unless a thread renews them.
    _locks: WeakValueDictionary[object, OrderedLock] = field(default_factory=WeakValueDictionary)

    def lock(self, *name: str) -> OrderedLock:
        """Return the lock of this name, for the tasks of the running event loop."""
        return self._locks.setdefault((asyncio.get_running_loop(), *name), OrderedLock())


_STATES: WeakKeyDictionary[sql.Engine, EngineState] = WeakKeyDictionary()


def state_of(engine: AsyncEngine) -> EngineState:
    key = engine.sync_engine
    return _STATES.get(key) or _STATES.setdefault(key, EngineState())
