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
from ._chats.states import Follower
from ._database.chats import Chat, check_user, ids_of, read_row
from ._database.expiry import expire
from ._database.holds import holding
from ._database.migrations import POOL_SIZE, open_engine
from ._database.writes import Writer, delete, replace
from ._shared.loading import Load, restore_or_load
from ._shared.states import check_is_autogens, unfinished_states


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
    """Yield build() with the chat's row loaded, and save it if the block ends without an error.

    `id` and `user` name the chat. Another block on the same chat waits for this one, on any
    machine. `allow_changes` is as in session(). `load(target, data)` gets a row that does not fit.
    Raise StateError if the row cannot be resumed or saved exactly, and SQLAlchemy's errors.
    """

    async def store(data: bytes, is_last: bool = False) -> None:
        news = await follower.news() if follower and writer.is_recorded else None
        await writer.save_a_block(data, pending_if_unfinished(target), news, is_last)
        if follower:
            follower.stored()

    chat, follower = Chat(engine, id, user), None
    async with holding(chat) as hold:
        row = await read_row(chat, with_state=True)
        writer = Writer(chat, row, hold)
        async with open_block(build, chat.conversation, row is None, store) as target:
            if row is not None:
                await restore_or_load(target, row.state, load, allow_changes=allow_changes)
            if writer.is_recorded:  # The chat is also served, so its public messages go on.
                follower = await Follower.of(target)
            yield target
            await store(await snapshot(target), is_last=True)


async def open_database(url: str, *, pool_size: int = POOL_SIZE) -> AsyncEngine:
    """Return an engine for postgresql://, postgres:// or sqlite:///FILE, with its tables ready.

    Raise ValueError for another URL, and StateError for tables of a later version or another
    program. Call the engine's dispose() when you are done.
    """
    if pool_size < 1:
        raise ValueError("pool_size must be at least 1")
    return await open_engine(url, pool_size)


async def db_read(engine: AsyncEngine, id: str, *, user: str | None = None) -> bytes | None:
    """Return the chat's snapshot, or None if there is no such chat. It does not wait for a turn."""
    row = await read_row(Chat(engine, id, user), with_state=True)
    return row.state if row else None


async def db_write(engine: AsyncEngine, id: str, data: bytes, *, user: str | None = None) -> None:
    """Wait for the chat's turn, and then make or replace it: an undo, a fork or an import.

    Raise StateError if `data` is no snapshot or bare state, or holds an unfinished turn.
    """
    chat = Chat(engine, id, user)
    _check_writable(data)
    async with holding(chat) as hold:
        await replace(chat, hold, data.encode() if isinstance(data, str) else bytes(data))


async def db_delete(engine: AsyncEngine, id: str, *, user: str | None = None) -> bool:
    """Remove the chat from every table, and return whether there was one."""
    return await delete(Chat(engine, id, user))


async def db_list(engine: AsyncEngine, user: str) -> list[str]:
    """Return the ids of the user's chats, last used first."""
    check_user(user)
    return await ids_of(engine, user)


async def db_expire(engine: AsyncEngine, idle: timedelta) -> int:
    """Delete the chats that have had no turn for longer than `idle`, and return their number.

    Raise ValueError unless `idle` is more than zero.
    """
    if not isinstance(idle, timedelta):
        raise TypeError(f"idle must be a timedelta, not a {type(idle).__name__}")
    if idle <= timedelta(0):
        raise ValueError("idle must be more than zero")
    return await expire(engine, idle.total_seconds())


def _check_writable(data: bytes) -> None:
    state, setups = parse(data, "db_write")
    check_is_autogens(state, setups)
    with as_state_errors("the state is malformed"):
        if unfinished_states(state):
            raise StateError("the state holds an unfinished turn, whose tools could run twice.")
