"""session(), on a row of SQLite or PostgreSQL, for your own app or task queue.

The other functions read, replace, list and delete the chats that are stored.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from sqlalchemy.ext.asyncio import AsyncEngine

from _state_persistence.block import Load, open_block
from _state_persistence.errors import as_state_errors
from _state_persistence.live_tree import AnyTarget, Build, build_tree
from _state_persistence.saved_tree import check_is_autogens, parse, unpacked
from _state_persistence.validation import check_can_be_copied
from state_persistence import StateError

from ._approvals.unfinished_turn import pending_if_unfinished
from ._chats.public_state import StateReading
from ._chats.redaction import knowing_the_api_keys_of
from ._chats.stops import ended_calls
from ._database.chat import Chat, check_user
from ._database.chat_store import ChatStore
from ._database.deletes import delete, expire
from ._database.holds import holding
from ._database.lists import summaries_of
from ._database.migrations import POOL_SIZE, open_engine
from ._database.reads import read_row
from ._database.writer import SaveDetails, Writer
from ._database.writes import replace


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
    machine. The further saves and `allow_changes` are as in session(). `load(target, data)` gets a
    row that does not fit.
    Raise StateError if the row cannot be resumed or saved exactly, and SQLAlchemy's errors.
    """
    stored: StateReading | None = None

    async def write(data: bytes, is_last: bool) -> None:
        nonlocal stored
        reading = await StateReading.of(tree) if writer.is_recorded else None
        news = reading.news_since(stored) if reading and stored else None
        pending = pending_if_unfinished(tree)
        with knowing_the_api_keys_of(tree):
            calls = ended_calls(writer, None if pending is None else data)
        # Close the open requests, or a retry would repeat this block's work on their turn.
        details = SaveDetails(pending, news, calls, closes_open_requests=True)
        await writer.save(data, details, is_last=is_last, is_served=False)
        stored = reading

    chat = Chat(engine, id, user)
    async with holding(chat) as hold:
        row = await read_row(chat, with_state=True)
        writer = Writer(hold, row)
        tree = await build_tree(build)
        store = ChatStore(chat, writer.state, write)
        async with open_block(
            tree, store, allow_changes=allow_changes, load=load, keeps_ended_runs=True
        ):
            if writer.is_recorded:  # The chat is also served, so its public messages go on.
                stored = await StateReading.of(tree)
            yield tree.target


async def open_database(url: str, *, pool_size: int = POOL_SIZE) -> AsyncEngine:
    """Return an engine for postgresql://, postgres:// or sqlite:///FILE, with its tables ready.

    Raise ValueError for another URL, and StateError for tables of a later version or another
    program. Call the engine's dispose() when you are done.
    """
    if pool_size < 1:
        raise ValueError("pool_size must be at least 1")
    return await open_engine(url, pool_size)


async def db_read(engine: AsyncEngine, id: str, *, user: str | None = None) -> bytes | None:
    """Return the chat's snapshot, or None if it has none. It does not wait for a turn."""
    row = await read_row(Chat(engine, id, user), with_state=True)
    return unpacked(row.state) if row and row.state else None


async def db_write(engine: AsyncEngine, id: str, data: bytes, *, user: str | None = None) -> None:
    """Wait until the chat is free, and then make or replace it: an undo, a fork or an import.

    Raise StateError if `data` is no snapshot or bare state, or if it holds an unfinished turn or
    the address of a thread that a service keeps.
    """
    chat = Chat(engine, id, user)
    _check_writable(data)
    async with holding(chat) as hold:
        await replace(hold, data.encode() if isinstance(data, str) else bytes(data))


async def db_delete(engine: AsyncEngine, id: str, *, user: str | None = None) -> bool:
    """Remove the chat from every table, and return whether there was one."""
    return await delete(Chat(engine, id, user))


async def db_list(engine: AsyncEngine, user: str) -> list[str]:
    """Return the ids of the user's chats, last used first."""
    check_user(user)
    return [chat.id for chat in await summaries_of(engine, user)]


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
    saved = parse(data, "db_write")
    check_is_autogens(saved)
    check_can_be_copied(saved)
    with as_state_errors("the state is malformed"):
        if saved.paused_agents:
            raise StateError("the state holds an unfinished turn, whose tools could run twice.")
