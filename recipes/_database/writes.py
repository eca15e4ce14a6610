"""Save, replace and delete a chat. Each is one transaction over all of the chat's tables."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sql

from _state_persistence.errors import StateError
from _state_persistence.text import to_json

from . import keeper
from .chats import Chat, Json, Row, escaped, hash_of
from .engines import COUNTED, code_of, execute, insert, now, transaction, upsert
from .holds import Hold
from .tables import (
    BESIDE_A_SESSION,
    CHATS,
    CLOSED_KEY,
    HOLDS,
    OPEN_KEY,
    RECORDS,
    REPLIES,
    SESSIONS,
    UNFINISHED,
    make_tables,
)

_FROZE_IN_A_TRANSACTION = "25P03"  # PostgreSQL's code.
_OVERTAKEN = "the conversation was taken over, changed or deleted during this turn."


class OvertakenError(StateError):
    """The turn has lost a race, so nothing more of it was stored."""


class Key(NamedTuple):
    """A request's Idempotency-Key."""

    text: str
    content_hash: str


@dataclass
class Served:
    """What the web service stores beside a state."""

    messages: list[Json] = field(default_factory=list)  # The public ones that the record lacks.
    key: Key | None = None
    reply: str | None = None  # None while the request is not answered.
    gives_up: bool = False  # The unfinished turn was abandoned.


class Writer:
    """Saves one turn over the row that it has read, unless that has changed or the hold is lost."""

    def __init__(self, chat: Chat, row: Row | None, hold: Hold | None) -> None:
        self.chat, self.hold = chat, hold
        self.revision = row.revision if row else None
        self.is_recorded = row is None or row.is_recorded
        self.is_unfinished = row is not None and row.pending is not None

    async def save(
        self,
        state: bytes,
        pending: list[Json] | None,
        served: Served | None = None,
        *,
        is_last: bool = True,
    ) -> None:
        """`pending` is None unless the turn is unfinished. The last save lets go of the hold."""
        revision, write = self._write(state, is_served=served is not None)
        beside = [
            _stamp(self.chat, revision),
            *self._unfinished(revision, pending),
            *self._record(revision, len(state), served),
            *self._keys(served or Served(gives_up=True)),
        ]
        await _commit(self.chat, write, self.hold, is_last, beside)
        self.revision, self.is_unfinished = revision, pending is not None
        self.is_recorded = served is not None

    def _write(self, state: bytes, is_served: bool) -> tuple[int, sql.Executable]:
        if self.revision is not None:
            update = SESSIONS.update().where(self.chat.owns(SESSIONS))
            update = update.where(SESSIONS.c.revision == self.revision)
            return self.revision + 1, update.values(state=state, revision=self.revision + 1)
        revision = 0 if is_served else _random_revision()  # The service's ids are never used twice.
        row = {"id_hash": self.chat.key, "revision": revision, "state": state}
        return revision, insert(self.chat.engine, SESSIONS).values(row).on_conflict_do_nothing()

    def _unfinished(self, revision: int, pending: list[Json] | None) -> Iterator[sql.Executable]:
        if pending is not None:
            assert self.hold  # Only create_app takes none, and its agent never pauses.
            row = {"revision": revision, "holder": self.hold.holder, "pending": to_json(pending)}
            yield upsert(self.chat.engine, UNFINISHED, self.chat.key, **row)
        elif self.is_unfinished:
            yield UNFINISHED.delete().where(self.chat.owns(UNFINISHED))

    def _record(self, revision: int, size: int, served: Served | None) -> Iterator[sql.Executable]:
        if served:
            if not self.is_recorded:
                yield RECORDS.delete().where(self.chat.owns(RECORDS))
            row = {"revision": revision, "state_size": size, "messages": to_json(served.messages)}
            yield RECORDS.insert().values(id_hash=self.chat.key, **row)

    def _keys(self, served: Served) -> Iterator[sql.Executable]:
        """The keys of a turn's earlier tries end as the turn does."""
        reply = OPEN_KEY if served.reply is None else served.reply.encode()
        if self.is_unfinished and (served.gives_up or served.reply is not None):
            yield _settle_open_keys(self.chat, CLOSED_KEY if served.gives_up else reply)
        if key := served.key:
            row = {"key_hash": hash_of(key.text), "content_hash": key.content_hash, "reply": reply}
            add = insert(self.chat.engine, REPLIES).values(id_hash=self.chat.key, **row)
            yield add.on_conflict_do_nothing()


async def replace(chat: Chat, hold: Hold, state: bytes) -> None:
    """Make or replace the chat, and forget all that described its earlier state."""
    revision = _random_revision()
    write = upsert(chat.engine, SESSIONS, chat.key, revision=revision, state=state)
    forget = [table.delete().where(chat.owns(table)) for table in BESIDE_A_SESSION]
    await _commit(chat, write, hold, True, [*forget, _stamp(chat, revision)])


async def delete(chat: Chat) -> bool:
    await make_tables(chat.engine)
    # With no hold, not even a chat's first turn can store. Apart, as a save locks this row second.
    await execute(chat.engine, HOLDS.delete().where(chat.owns(HOLDS)))
    async with transaction(chat.engine, keeper.HOLD_SECONDS) as connection:
        deleted = await connection.execute(SESSIONS.delete().where(chat.owns(SESSIONS)))
        for table in BESIDE_A_SESSION:
            await connection.execute(table.delete().where(chat.owns(table), is_left_behind(table)))
    return bool(deleted.rowcount)


async def close_open_keys(chat: Chat) -> None:
    await execute(chat.engine, _settle_open_keys(chat, CLOSED_KEY))


def is_left_behind(table: sql.Table) -> sql.ColumnElement[bool]:
    """Not EXISTS, for which PostgreSQL may read all sessions, and for each batch of an expiry."""
    session = sql.select(SESSIONS.c.id_hash).where(SESSIONS.c.id_hash == table.c.id_hash)
    return session.correlate(table).scalar_subquery().is_(None)


async def _commit(
    chat: Chat,
    write: sql.Executable,
    hold: Hold | None,
    lets_go: bool,
    beside: list[sql.Executable],
) -> None:
    try:
        async with transaction(chat.engine, keeper.HOLD_SECONDS) as connection:
            # The state goes first: a worker that freezes while it sends so much holds no lock yet.
            written = await connection.execute(write, execution_options=COUNTED)
            if not written.rowcount or (hold and not await hold.confirm(connection, lets_go)):
                raise OvertakenError(_OVERTAKEN)
            for statement in beside:
                await connection.execute(statement)
    except sql.exc.DBAPIError as error:
        if code_of(error) == _FROZE_IN_A_TRANSACTION:
            raise OvertakenError(_OVERTAKEN) from error
        raise
    if hold and lets_go:
        hold.is_held = False


def _stamp(chat: Chat, revision: int) -> sql.Executable:
    names = {} if chat.user is None else {"owner": escaped(chat.user), "id": escaped(chat.id)}
    return upsert(chat.engine, CHATS, chat.key, revision=revision, used=now(chat.engine), **names)


def _settle_open_keys(chat: Chat, reply: bytes) -> sql.Executable:
    is_open = chat.owns(REPLIES) & (REPLIES.c.reply == OPEN_KEY)
    return REPLIES.update().where(is_open).values(reply=reply)


def _random_revision() -> int:
    """So that a turn which read an earlier chat of this id never finds its revision again."""
    return 2**20 + secrets.randbelow(2**30)
