"""Save and replace a chat. Each is one transaction over all of the chat's tables."""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection

from _state_persistence.block import Store
from _state_persistence.errors import StateError
from _state_persistence.saved_tree import Json, to_json

from . import hold_renewal
from .connections import COUNTED, NOW, code_of, execute, insert, transact, upsert
from .holds import Hold
from .migrations import prepare_tables
from .reads import Chat, ChatRow, difference, escaped, hash_of
from .tables import BESIDE_A_SESSION, RECORDS, REPLIES, SESSIONS

_FROZE_IN_A_TRANSACTION = "25P03"  # PostgreSQL's code.
_TITLE_CHARACTERS = 80
_OVERTAKEN = "the conversation was taken over, changed or deleted during this turn."


class OvertakenError(StateError):
    """The turn was stopped or has lost a race, so nothing more of it was stored."""


class IdempotencyKey(NamedTuple):
    """A request's Idempotency-Key, and the hash of what the request asks for."""

    text: str
    content_hash: str


@dataclass
class SaveDetails:
    """What a served turn stores beside a state."""

    messages: list[Json] = field(default_factory=list)  # The public ones that the record lacks.
    key: IdempotencyKey | None = None
    reply: str | None = None  # None while the request is not answered.
    is_cut_off: bool = False
    tool_has_begun: bool = False  # A guarded one.
    gives_up: bool = False  # The unfinished turn was abandoned.


class Writer:
    """Saves one turn over the row that it has read, unless that has changed or the hold is lost."""

    def __init__(self, chat: Chat, row: ChatRow | None, hold: Hold) -> None:
        self.chat, self.hold = chat, hold
        self.revision = row.revision if row else None
        self.state = row.state if row else None  # What the next save's difference leads back to.
        self.is_recorded = row is not None and row.is_recorded
        self.title = row.title if row and row.is_recorded else None
        self.is_unfinished = row is not None and row.pending is not None
        self._replaced_from: int | None = None

    def go_back(self, revision: int, state: bytes) -> None:
        """Let the next save replace this one and all after it. `state` is the one before them."""
        self._replaced_from, self.state, self.is_unfinished = revision, state, False

    def note_title(self, messages: list[Json]) -> None:
        """Take the title from the messages with which the chat begins."""
        self.title = messages[0]["content"][:_TITLE_CHARACTERS] if messages else None

    async def save(
        self, state: bytes, pending: list[Json] | None, served: SaveDetails, *, is_last: bool = True
    ) -> None:
        """Store a served turn's state as the chat's next revision, or raise OvertakenError.

        `pending` is None unless the turn is unfinished. The last save lets go of the hold.
        """
        revision = self._next_revision()
        earlier = self.state and difference(self.state, state)
        added = _add_to_record(self.chat, revision, state, served.messages).values(
            earlier_state=earlier, tool_has_begun=served.tool_has_begun
        )
        beside = [*self._what_is_replaced(), added, *self._keys(revision, served)]
        if self.title is None:
            self.note_title(served.messages)
        await self._store(revision, state, pending, beside, is_last, served.gives_up)
        self.is_recorded, self._replaced_from = True, None

    async def save_a_block(
        self, state: bytes, pending: list[Json] | None, news: list[Json] | None, is_last: bool
    ) -> None:
        """Store the state of a db_session, which starts the history afresh.

        The record gains the `news`. If they are None, it ends.
        """
        if self.is_recorded and self.revision is not None and state == self.state:  # Only a look.
            return await _commit(self.hold, self._write({"used": NOW}), [], lets_go=is_last)
        revision, is_its = self._next_revision(), self.chat.owns(RECORDS)
        beside = list(self._keys(revision, SaveDetails(gives_up=True)))
        if news is not None:
            is_kept = RECORDS.c.earlier_state.is_not(None)
            beside.append(RECORDS.update().where(is_its, is_kept).values(earlier_state=None))
            beside.append(_add_to_record(self.chat, revision, state, news))
        elif self.is_recorded:
            beside.append(RECORDS.delete().where(is_its))
            self.title = None
        await self._store(revision, state, pending, beside, is_last)
        self.is_recorded = news is not None

    def _next_revision(self) -> int:
        return _first_revision() if self.revision is None else self.revision + 1

    async def _store(
        self,
        revision: int,
        state: bytes,
        pending: list[Json] | None,
        beside: list[sql.Executable],
        is_last: bool,
        gives_up: bool = False,
    ) -> None:
        values = _session(self.chat, revision, state, self.title)
        if pending is not None:
            values |= {"saved_by": self.hold.holder, "pending": to_json(pending)}
        await _commit(self.hold, self._write(values), beside, lets_go=is_last, gives_up=gives_up)
        self.revision, self.state, self.is_unfinished = revision, state, pending is not None

    def _write(self, values: dict[str, Any]) -> sql.Executable:
        if self.revision is None:
            row = insert(self.chat.engine, SESSIONS).values(id_hash=self.chat.id_hash, **values)
            return row.on_conflict_do_nothing()
        is_unchanged = self.chat.owns(SESSIONS) & (SESSIONS.c.revision == self.revision)
        return SESSIONS.update().where(is_unchanged).values(values)

    def _what_is_replaced(self) -> Iterator[sql.Executable]:
        """Remove a record that does not cover the state, or the turns that an edit replaces."""
        if not self.is_recorded:
            yield RECORDS.delete().where(self.chat.owns(RECORDS))
        if (first := self._replaced_from) is not None:
            yield RECORDS.delete().where(self.chat.owns(RECORDS), RECORDS.c.revision >= first)
            keys = REPLIES.update().where(self.chat.owns(REPLIES), REPLIES.c.revision >= first)
            yield keys.values(status="replaced", reply=b"")

    def _keys(self, revision: int, served: SaveDetails) -> Iterator[sql.Executable]:
        """Store the request's key. The keys of the turn's earlier tries end as the turn does."""
        outcome = {
            "status": "open" if served.reply is None else "answered",
            "reply": (served.reply or "").encode(),
            "is_cut_off": served.is_cut_off,
        }
        if self.is_unfinished and served.gives_up:
            yield _open_keys(self.chat).values(status="closed")
        elif self.is_unfinished and served.reply is not None:
            yield _open_keys(self.chat).values(outcome)
        if key := served.key:
            add = insert(self.chat.engine, REPLIES).values(
                id_hash=self.chat.id_hash,
                key_hash=hash_of(key.text),
                content_hash=key.content_hash,
                revision=revision,
                **outcome,
            )
            yield add.on_conflict_do_nothing()


async def create_under_a_random_id(chat: Chat, state: bytes) -> None:
    """Store a new, served chat. No chat has had its id, so it needs no hold and starts at 0."""

    async def work(connection: AsyncConnection) -> None:
        row = _session(chat, 0, state)
        await connection.execute(SESSIONS.insert().values(id_hash=chat.id_hash, **row))
        await connection.execute(_add_to_record(chat, 0, state, []))

    await prepare_tables(chat.engine)
    await transact(chat.engine, work, hold_renewal.HOLD_SECONDS)


async def replace(chat: Chat, hold: Hold, state: bytes) -> None:
    """Make or replace the chat, and forget all that described its earlier state."""
    write = upsert(chat.engine, SESSIONS, chat.id_hash, **_session(chat, _first_revision(), state))
    forget: list[sql.Executable] = [t.delete().where(chat.owns(t)) for t in BESIDE_A_SESSION]
    await _commit(hold, write, forget, lets_go=True)


async def close_open_keys(hold: Hold) -> None:
    """Refuse each retry of the chat's unfinished turn from now on, unless the hold is lost."""
    close = _open_keys(hold.chat).values(status="closed").where(sql.exists().where(hold.is_mine))
    await execute(hold.chat.engine, close)


async def _commit(
    hold: Hold,
    write: sql.Executable,
    beside: list[sql.Executable],
    *,
    lets_go: bool,
    gives_up: bool = False,
) -> None:
    async def work(connection: AsyncConnection) -> None:
        # The state goes first: a worker that freezes while it sends so much holds no lock yet.
        written = await connection.execute(write, execution_options=COUNTED)
        if not written.rowcount or not await hold.confirm(connection, lets_go, gives_up):
            raise OvertakenError(_OVERTAKEN)
        for statement in beside:
            await connection.execute(statement)

    try:
        await transact(hold.chat.engine, work, hold_renewal.HOLD_SECONDS)
    except sql.exc.DBAPIError as error:
        if code_of(error) == _FROZE_IN_A_TRANSACTION:
            raise OvertakenError(_OVERTAKEN) from error
        raise
    hold.is_held = not lets_go


def _session(chat: Chat, revision: int, state: bytes, title: str | None = None) -> dict[str, Any]:
    """Return the values of a chat's row, as for a turn that has finished."""
    names: dict[str, Any] = (
        {} if chat.user is None else {"owner": escaped(chat.user), "id": escaped(chat.id)}
    )
    finished = {"saved_by": None, "pending": None}
    names["title"] = title and escaped(title)
    return {"revision": revision, "used": NOW, **names, **finished, "state": state}


def _add_to_record(chat: Chat, revision: int, state: bytes, messages: list[Json]) -> sql.Insert:
    row = {"revision": revision, "state_size": len(state), "messages": to_json(messages)}
    return RECORDS.insert().values(id_hash=chat.id_hash, **row)


def _open_keys(chat: Chat) -> sql.Update:
    return REPLIES.update().where(chat.owns(REPLIES), REPLIES.c.status == "open")


def _first_revision() -> int:
    """Return a random revision, so that none of an earlier chat with this id comes again.

    It is above those that migrated chats have, and JavaScript's numbers hold it exactly.
    """
    return 2**32 + secrets.randbelow(2**52)


@dataclass
class ChatStore(Store):
    """A chat's state as the store of a block. Without `on_write`, the block saves nothing."""

    chat: Chat
    state: bytes | None
    on_write: Callable[[bytes, bool], Awaitable[None]] | None = None

    def __post_init__(self) -> None:
        self.conversation, self.is_read_only = self.chat.conversation, self.on_write is None

    def read(self) -> bytes | None:
        return self.state

    async def write(self, data: bytes, is_last: bool) -> None:
        assert self.on_write
        await self.on_write(data, is_last)
