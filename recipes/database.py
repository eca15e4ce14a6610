"""session(), on a row of SQLite or PostgreSQL, for your own app or task queue.

The other functions read, replace, list and delete the chats that are stored.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from sqlalchemy.ext.asyncio import AsyncEngine

from _state_persistence.blocks import open_block
from _state_persistence.documents import parse
from _state_persistence.errors import as_state_errors
from _state_persistence.targets import AnyTarget, Build
from state_persistence import StateError, snapshot

from ._approvals.steps import pending_if_unfinished
from ._database.chats import Chat, check_user, ids_of, read_row
from ._database.expiry import expire
from ._database.holds import holding
from ._database.migrations import POOL_SIZE, open_engine
from ._database.writes import Writer, delete, replace
from ._shared.loading import Load, restore_or_load
from ._shared.states import check_is_autogens, has_an_unfinished_turn


@asynccontextmanager
async def db_session(
    build: Build[AnyTarget],
    engine: AsyncEngine,
    id: str,
    *,
    allow_changes: bool = False,
    user: str | None = None,
    load: Load | None = None,
) -> AsyncIterator[AnyTarget]:
    """Yield build() with the id's row loaded, and save it if the block ends without an error."""

    async def store_within(data: bytes) -> None:
        await writer.save(data, pending_if_unfinished(target), is_last=False)

    chat = Chat(engine, id, user)
    async with holding(chat) as hold:
        row = await read_row(chat, with_state=True)
        writer = Writer(chat, row, hold)
        async with open_block(build, chat.conversation, row is None, store_within) as target:
            if row is not None:
                await restore_or_load(target, row.state, load, allow_changes=allow_changes)
            yield target
            await writer.save(await snapshot(target), pending_if_unfinished(target))


async def open_database(url: str, *, pool_size: int = POOL_SIZE) -> AsyncEngine:
    """Connect to postgresql://, postgres:// or sqlite:///FILE, and make the tables."""
    if pool_size < 1:
        raise ValueError("pool_size must be at least 1")
    return await open_engine(url, pool_size)


async def db_read(engine: AsyncEngine, id: str, *, user: str | None = None) -> bytes | None:
    """The chat's snapshot, or None. It does not wait for a turn."""
    row = await read_row(Chat(engine, id, user), with_state=True)
    return row.state if row else None


async def db_write(engine: AsyncEngine, id: str, data: bytes, *, user: str | None = None) -> None:
    """Wait for the chat's turn, and then make or replace it: an undo, a fork or an import."""
    chat = Chat(engine, id, user)
    _check_writable(data)
    async with holding(chat) as hold:
        await replace(chat, hold, data.encode() if isinstance(data, str) else bytes(data))


async def db_delete(engine: AsyncEngine, id: str, *, user: str | None = None) -> bool:
    """Remove the chat from every table, and return whether there was one."""
    return await delete(Chat(engine, id, user))


async def db_list(engine: AsyncEngine, user: str) -> list[str]:
    """The ids of the user's chats, last used first."""
    check_user(user)
    return await ids_of(engine, user)


async def db_expire(engine: AsyncEngine, idle: timedelta) -> int:
    """Delete the chats that have had no turn for longer than `idle`, and return their number."""
    if not isinstance(idle, timedelta):
        raise TypeError(f"idle must be a timedelta, not a {type(idle).__name__}")
    if idle <= timedelta(0):
        raise ValueError("idle must be more than zero")
    return await expire(engine, idle.total_seconds())


def _check_writable(data: bytes) -> None:
    state, setups = parse(data, "db_write")
    check_is_autogens(state, setups)
    with as_state_errors("the state is malformed"):
        if has_an_unfinished_turn(state):
            raise StateError("the state holds an unfinished turn, whose tools could run twice.")
