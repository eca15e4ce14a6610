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
from .connections import COUNTED, execute, transact
from .dialects import NOW, code_of, insert, upsert
from .holds import Hold
from .migrations import prepare_tables
from .reads import Chat, ChatRow, difference, escaped, read_record
from .stored_turns import StoredTurn
from .tables import IS_LIVE, RECORDS, REPLIES, SESSIONS, TURNS

_FROZE_IN_A_TRANSACTION = "25P03"  # PostgreSQL's code.
BEGINS_A_TURN = "begins_a_turn"  # In the record. A message that was read from a state lacks it.
_TITLE_CHARACTERS = 80
_STANDS_LAST = TURNS.c.position.is_(None)
_OVERTAKEN = "the conversation was taken over, changed or deleted during this turn."


class OvertakenError(StateError):
    """The turn was stopped or has lost a race, so nothing more of it was stored."""


class Edit(NamedTuple):
    revision: int  # Of the first save that it replaces.
    replaced: Json  # The message.
    earlier: list[Json]  # All messages before that one.
    unsaved: list[Json]  # Those of them that were stored in that save.


@dataclass
class SaveDetails:
    """What a save stores beside a state."""

    pending: list[Json] | None  # None unless the turn is unfinished.
    messages: list[Json] | None  # The public ones that the record lacks. None ends the record.
    calls: list[Json] = field(default_factory=list)  # Those that have ended since the last save.
    gives_up: bool = False  # The unfinished turn was abandoned.
    # The rest is of a served request.
    content_hash: str | None = None  # None if its key need not be stored.
    reply: str | None = None  # None while it is not answered.
    is_cut_off: bool = False
    tool_has_begun: bool = False  # A guarded one.
    words: list[Json] = field(default_factory=list)  # What is still streaming.


class Writer:
    """Saves one turn over the row that it has read, unless that has changed or the hold is lost."""

    def __init__(self, hold: Hold, row: ChatRow | None, turn: StoredTurn | None = None) -> None:
        self.chat, self.hold, self.turn = hold.chat, hold, turn
        self.revision = row.revision if row else None
        self.state = (row.state or None) if row else None  # The next difference leads back to it.
        self.is_recorded = row is not None and row.is_recorded
        self.message_count = row.message_count if row and row.is_recorded else 0
        self.is_unfinished = row is not None and row.pending is not None
        self._has_other_turns = row is not None and row.turn_count > (1 if turn else 0)
        self._title: str | None = None  # For a chat that has none.
        self._old_title: str | None = None  # An edit replaces it, unless the chat was renamed.
        self._edit: list[sql.Executable] = []

    def go_back(self, edit: Edit, state: bytes) -> None:
        """Let the next save replace the edit's save and all after it. `state` is from before."""
        owns, position = self.chat.owns, len(edit.earlier)
        self.state, self.is_unfinished = state, False
        self.message_count = position - len(edit.unsaved)
        self._old_title = None if position else title_of(edit.replaced["content"])
        keys = REPLIES.update().where(owns(REPLIES), REPLIES.c.revision >= edit.revision)
        self._edit = [
            RECORDS.delete().where(owns(RECORDS), RECORDS.c.revision >= edit.revision),
            keys.values(status="replaced", reply=b""),
            TURNS.delete().where(
                owns(TURNS), ~IS_LIVE, _STANDS_LAST | (TURNS.c.position > position)
            ),
        ]

    async def save(
        self, state: bytes, details: SaveDetails, *, is_last: bool = True, is_served: bool = True
    ) -> None:
        """Store the state as the chat's next revision, or raise OvertakenError.

        The last save lets go of the hold. One that is not served starts the history afresh.
        """
        if not is_served and self.is_recorded and state == self.state:  # The block only looked.
            return await _commit(self.hold, [self._write({"used": NOW})], [], lets_go=is_last)
        revision = _first_revision() if self.revision is None else self.revision + 1
        count = None if details.messages is None else await self._count_messages(details.messages)
        values = _session(self.chat, revision, state)
        title = sql.func.nullif(SESSIONS.c.title, self._old_title)
        values["title"] = sql.func.coalesce(title, self._title)
        if details.messages is None and (self.is_recorded or self.revision is None):
            values["title"] = None
        if details.pending is not None:
            values |= {"saved_by": self.hold.holder, "pending": to_json(details.pending)}
        beside = [
            *self._edit,
            *self._record(revision, state, details, count, is_served),
            *self._keys(revision, details),
        ]
        required = [self._write(values), *self._own_turn(details)]
        await _commit(self.hold, required, beside, lets_go=is_last)
        self.revision, self.state, self.is_unfinished = revision, state, details.pending is not None
        self.is_recorded, self.message_count, self._edit = count is not None, count, []

    async def _count_messages(self, news: list[Json]) -> int:
        """Return the number of the chat's messages with these, and note its first as the title."""
        earlier: list[Json] = []
        if self.message_count is None:  # The chat was migrated.
            saves = await read_record(self.chat, self.revision or 0) or []
            earlier = [message for save in saves for message in save.messages]
            self.message_count = len(earlier)
        if first := (earlier if self.message_count else news)[:1]:
            self._title = title_of(first[0]["content"])
        return self.message_count + len(news)

    def _write(self, values: dict[str, Any]) -> sql.Executable:
        if self.revision is None:
            row = insert(self.chat.engine.name, SESSIONS).values(
                id_hash=self.chat.id_hash, **values
            )
            has_no_state = sql.func.length(SESSIONS.c.state) == 0  # A request has come meanwhile.
            changes = {name: row.excluded[name] for name in values if name != "title"}
            return row.on_conflict_do_update(
                index_elements=["id_hash"], set_=changes, where=has_no_state
            )
        is_unchanged = self.chat.owns(SESSIONS) & (SESSIONS.c.revision == self.revision)
        return SESSIONS.update().where(is_unchanged).values(values)

    def _own_turn(self, details: SaveDetails) -> Iterator[sql.Executable]:
        """Remove an answered request's row, or else note its progress. A stop fails this."""
        if self.turn and details.reply is not None:
            yield TURNS.delete().where(self.turn.may_write)
        elif self.turn:
            has_begun = TURNS.c.tool_has_begun | details.tool_has_begun
            progress = TURNS.update().values(words=to_json(details.words), tool_has_begun=has_begun)
            yield progress.where(self.turn.may_write)

    def _record(
        self, revision: int, state: bytes, details: SaveDetails, count: int | None, is_served: bool
    ) -> Iterator[sql.Executable]:
        """Add the save to the record, and keep the turns that have ended before its messages."""
        is_its, messages = self.chat.owns(RECORDS), details.messages
        if not self.is_recorded or messages is None:  # Then it does not cover the state.
            yield RECORDS.delete().where(is_its)
        if messages is None:
            return
        if not is_served:
            is_kept = RECORDS.c.earlier_state.is_not(None)
            yield RECORDS.update().where(is_its, is_kept).values(earlier_state=None)
        calls = [{"position": count, **call} for call in details.calls]
        yield _add_to_record(self.chat, revision, state, messages, count).values(
            calls=to_json(calls) if calls else None,
            tool_has_begun=details.tool_has_begun,
            earlier_state=difference(self.state, state) if self.state and is_served else None,
        )
        if messages and self._has_other_turns:
            own = next((n for n, each in enumerate(messages) if BEGINS_A_TURN in each), 0)
            ended = TURNS.update().where(self.chat.owns(TURNS), ~IS_LIVE, _STANDS_LAST)
            yield ended.values(position=(self.message_count or 0) + own)

    def _keys(self, revision: int, details: SaveDetails) -> Iterator[sql.Executable]:
        """Store the request's key. The turn's earlier tries end as it does, and lose their rows."""
        outcome = {
            "status": "open" if details.reply is None else "answered",
            "reply": (details.reply or "").encode(),
            "is_cut_off": details.is_cut_off,
        }
        if self.is_unfinished and details.gives_up:
            yield _open_keys(self.chat).values(status="closed")
        elif self.is_unfinished and self.turn:
            tries = sql.select(REPLIES.c.key_hash).where(_is_open(self.chat))
            tries = tries.where(REPLIES.c.key_hash != self.turn.id)
            yield TURNS.delete().where(self.chat.owns(TURNS), ~IS_LIVE, TURNS.c.id.in_(tries))
            yield _open_keys(self.chat).values(outcome)
        if self.turn and details.content_hash is not None:
            key = {"key_hash": self.turn.id, "content_hash": details.content_hash}
            add = insert(self.chat.engine.name, REPLIES).values(
                id_hash=self.chat.id_hash, revision=revision, **key, **outcome
            )
            yield add.on_conflict_do_nothing()


async def create(
    chat: Chat, state: bytes, title: str | None = None, *, is_random: bool = False
) -> None:
    """Store a new, served chat, unless it exists. One with a random id can start at revision 0."""
    revision = 0 if is_random else _first_revision()
    values = {"id_hash": chat.id_hash, "title": title, **_session(chat, revision, state)}
    add = insert(chat.engine.name, SESSIONS).values(values).on_conflict_do_nothing()

    async def work(connection: AsyncConnection) -> None:
        if (await connection.execute(add, execution_options=COUNTED)).rowcount:
            await connection.execute(_add_to_record(chat, revision, state, [], 0))

    await prepare_tables(chat.engine)
    await transact(chat.engine, work, hold_renewal.HOLD_SECONDS)


async def replace(hold: Hold, state: bytes) -> None:
    """Make or replace the chat, and forget all that described its earlier state."""
    chat, values = hold.chat, _session(hold.chat, _first_revision(), state)
    write = upsert(chat.engine, SESSIONS, chat.id_hash, title=None, **values)
    forget: list[sql.Executable] = [t.delete().where(chat.owns(t)) for t in (REPLIES, RECORDS)]
    forget.append(TURNS.delete().where(chat.owns(TURNS), ~IS_LIVE))
    await _commit(hold, [write], forget, lets_go=True)


async def set_title(chat: Chat, title: str, *, only_if_missing: bool = False) -> bool:
    """Store a title that is escaped already, and return whether there is such a chat."""
    await prepare_tables(chat.engine)
    new = sql.func.coalesce(SESSIONS.c.title, title) if only_if_missing else title
    change = SESSIONS.update().where(chat.owns(SESSIONS)).values(title=new)
    return bool((await execute(chat.engine, change)).rowcount)


def title_of(text: str) -> str:
    return escaped(text[:_TITLE_CHARACTERS])


async def _commit(
    hold: Hold, required: list[sql.Executable], beside: list[sql.Executable], *, lets_go: bool
) -> None:
    """Run the statements in one transaction. Each required one has to find its row."""

    async def work(connection: AsyncConnection) -> None:
        # The state goes first: a worker that freezes while it sends so much holds no lock yet.
        found = [
            (await connection.execute(each, execution_options=COUNTED)).rowcount
            for each in required
        ]
        if not (all(found) and await hold.confirm(connection, lets_go)):
            hold.renewed.stop()  # Sooner than the thread that listens would.
            raise OvertakenError(_OVERTAKEN)
        if lets_go:  # A worker that freezes now must lose its hold.
            hold.renewed.is_active, hold.renewed.on_stop = False, None
        for statement in beside:
            await connection.execute(statement)

    try:
        await transact(hold.chat.engine, work, hold_renewal.HOLD_SECONDS)
    except sql.exc.DBAPIError as error:
        if code_of(error) == _FROZE_IN_A_TRANSACTION:
            raise OvertakenError(_OVERTAKEN) from error
        raise
    hold.is_held = not lets_go


def _session(chat: Chat, revision: int, state: bytes) -> dict[str, Any]:
    """Return the values of a chat's row, as for a turn that has finished."""
    names = {} if chat.user is None else {"owner": escaped(chat.user), "id": escaped(chat.id)}
    finished = {"saved_by": None, "pending": None}
    return {"revision": revision, "used": NOW, **names, **finished, "state": state}


def _add_to_record(
    chat: Chat, revision: int, state: bytes, messages: list[Json], count: int | None
) -> sql.Insert:
    row = {"revision": revision, "state_size": len(state), "messages": to_json(messages)}
    return RECORDS.insert().values(id_hash=chat.id_hash, message_count=count, **row)


def _is_open(chat: Chat) -> sql.ColumnElement[bool]:
    return chat.owns(REPLIES) & (REPLIES.c.status == "open")


async def close_open_keys(hold: Hold) -> None:
    """Refuse each retry of the chat's unfinished turn from now on, unless the hold is lost."""
    close = _open_keys(hold.chat).values(status="closed").where(sql.exists().where(hold.is_mine))
    await execute(hold.chat.engine, close)


def _open_keys(chat: Chat) -> sql.Update:
    return REPLIES.update().where(_is_open(chat))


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
