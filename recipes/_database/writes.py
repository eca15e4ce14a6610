"""Make or replace a chat, and commit a write only while its hold is still there."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection

from _state_persistence.errors import StateError
from _state_persistence.packing import photos_of
from _state_persistence.saved_tree import packed

from . import hold_renewal, photos
from .chat import Chat
from .connections import COUNTED, execute, transact
from .dialects import NOW, code_of, insert, upsert
from .holds import Hold
from .migrations import prepare_tables
from .stored_text import escaped
from .tables import IS_LIVE, REPLIES, SAVES, SESSIONS, TURNS

_FROZE_IN_A_TRANSACTION = "25P03"  # PostgreSQL's code.
_OVERTAKEN = "the conversation was taken over, changed or deleted during this turn."


class OvertakenError(StateError):
    """The turn was stopped or has lost a race, so nothing more of it was stored."""


async def create(
    chat: Chat, state: bytes, title: str | None = None, *, is_random: bool = False
) -> None:
    """Store a new, served chat, unless it exists. A chat with a random id starts at revision 0."""
    revision = 0 if is_random else first_revision()
    values = {"id_hash": chat.id_hash, "title": title and escaped(title)}
    values |= session_values(chat, revision, state)
    add = insert(chat.engine.name, SESSIONS).values(values).on_conflict_do_nothing()

    async def work(connection: AsyncConnection) -> None:
        if (await connection.execute(add, execution_options=COUNTED)).rowcount:
            await connection.execute(adding_to_the_record(chat, revision, state, b"[]", 0))
            await photos.add_photos(connection, chat, photos_of(state), revision)

    await prepare_tables(chat.engine)
    await transact(chat.engine, work, hold_renewal.HOLD_SECONDS)


async def replace(hold: Hold, state: bytes) -> None:
    """Make or replace the chat, and forget all that described its earlier state."""
    chat = hold.chat
    revision = first_revision()
    packed_state = packed(state)
    # A state with no photo keeps its very bytes.
    values = session_values(chat, revision, packed_state if photos_of(packed_state) else state)
    write = upsert(chat.engine, SESSIONS, chat.id_hash, title=None, **values)
    forget: list[sql.Executable] = [
        REPLIES.delete().where(chat.owns(REPLIES)),
        SAVES.delete().where(chat.owns(SAVES)),
        TURNS.delete().where(chat.owns(TURNS), ~IS_LIVE),
        photos.deleting_saved_photos(chat),
        photos.deleting_photos_of_removed_turns(chat),
    ]

    async def write_photos(connection: AsyncConnection) -> None:
        await photos.add_photos(connection, chat, photos_of(packed_state), revision)

    await commit(hold, [write], forget, write_photos, lets_go=True)


async def commit(
    hold: Hold,
    required: list[sql.Executable],
    beside: list[sql.Executable],
    write_photos: Callable[[AsyncConnection], Awaitable[None]] | None = None,
    *,
    lets_go: bool,
) -> None:
    """Run the statements in one transaction. Each required statement has to find its row."""

    async def work(connection: AsyncConnection) -> None:
        # The state goes first: a worker that freezes while it sends so much holds no lock yet.
        found = [
            (await connection.execute(each, execution_options=COUNTED)).rowcount
            for each in required
        ]
        if not (all(found) and await hold.confirm(connection, lets_go)):
            hold.renewed.stop()  # Stop the turn now. The renewing thread would notice only later.
            raise OvertakenError(_OVERTAKEN)
        if lets_go:  # A worker that freezes now must lose its hold.
            hold.renewed.is_active = False
            hold.renewed.on_stop = None
        for statement in beside:
            await connection.execute(statement)
        if write_photos:
            await write_photos(connection)

    try:
        await transact(hold.chat.engine, work, hold_renewal.HOLD_SECONDS)
    except sql.exc.DBAPIError as error:
        if code_of(error) == _FROZE_IN_A_TRANSACTION:
            raise OvertakenError(_OVERTAKEN) from error
        raise
    hold.is_held = not lets_go


def session_values(chat: Chat, revision: int, state: bytes) -> dict[str, Any]:
    """Return the values of a chat's row, as for a turn that has finished."""
    names = {} if chat.user is None else {"owner": escaped(chat.user), "id": escaped(chat.id)}
    finished = {"saved_by": None, "pending": None}
    return {"revision": revision, "used": NOW, **names, **finished, "state": state}


def adding_to_the_record(
    chat: Chat, revision: int, state: bytes, messages: bytes, count: int | None
) -> sql.Insert:
    row = {"revision": revision, "state_size": len(state), "messages": messages}
    return SAVES.insert().values(id_hash=chat.id_hash, message_count=count, **row)


def is_an_open_request(chat: Chat) -> sql.ColumnElement[bool]:
    return chat.owns(REPLIES) & (REPLIES.c.status == "open")


async def close_open_requests(hold: Hold) -> None:
    """Refuse each retry of the chat's unfinished turn from now on, unless the hold is lost."""
    close = updating_open_requests(hold.chat).values(status="closed")
    await execute(hold.chat.engine, close.where(sql.exists().where(hold.is_mine)))


def updating_open_requests(chat: Chat) -> sql.Update:
    return REPLIES.update().where(is_an_open_request(chat))


def first_revision() -> int:
    """Return a random revision, so that none of an earlier chat with this id comes again.

    It is above those that migrated chats have, and JavaScript's numbers hold it exactly.
    """
    return 2**32 + secrets.randbelow(2**52)
