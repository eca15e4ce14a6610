"""Save and replace a chat. Each is one transaction over all of the chat's tables."""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection

from _state_persistence.errors import StateError
from _state_persistence.packing import Packer, photos_of
from _state_persistence.saved_tree import Json, packed, to_json

from . import hold_renewal, photos
from .chat import Chat
from .connections import COUNTED, execute, transact
from .dialects import NOW, code_of, insert, upsert
from .earlier_states import difference
from .holds import Hold
from .migrations import prepare_tables
from .record import BEGINS_A_TURN, messages_in, read_record
from .request_state import ChatRow
from .stored_text import escaped
from .stored_turns import StoredTurn
from .tables import IS_LIVE, REPLIES, SAVES, SESSIONS, TURNS
from .titles import title_in_place_of, title_of_messages

_FROZE_IN_A_TRANSACTION = "25P03"  # PostgreSQL's code.
_STANDS_LAST = TURNS.c.position.is_(None)
_OVERTAKEN = "the conversation was taken over, changed or deleted during this turn."


class OvertakenError(StateError):
    """The turn was stopped or has lost a race, so nothing more of it was stored."""


class Edit(NamedTuple):
    """What an edit replaces, and what it keeps."""

    revision: int  # Of the first save that it replaces.
    earlier: list[Json]  # The messages before the edited message.
    replaced: list[Json]  # The edited message, and all after it.
    unsaved: list[Json]  # The earlier messages that were stored in a save that it replaces.


@dataclass
class SaveDetails:
    """What a save stores beside a state."""

    pending: list[Json] | None  # None unless the turn is unfinished.
    messages: list[Json] | None  # The public messages that the record lacks. None ends the record.
    calls: list[Json] = field(default_factory=list)  # Those that have ended since the last save.
    # Whether the requests of the chat's unfinished turn can no longer be retried.
    closes_open_requests: bool = False
    # The rest is of a served request.
    content_hash: str | None = None  # None if the request needs no row in agent_replies.
    reply: str | None = None  # None while the request is not answered.
    is_cut_off: bool = False
    tool_has_begun: bool = False  # Only a guarded tool counts.
    words: list[Json] = field(default_factory=list)  # What is still streaming.


class _NewSave(NamedTuple):
    """The values of one save that several of its statements need."""

    revision: int
    state: bytes
    messages: bytes  # The packed JSON list of the new public messages.
    message_count: int | None  # With the new messages. None if the save ends the record.
    keeps_earlier_states: bool


class Writer:
    """Saves a block over the row that it has read, unless the row changes or the hold is lost."""

    def __init__(self, hold: Hold, row: ChatRow | None, turn: StoredTurn | None = None) -> None:
        self.chat = hold.chat
        self.hold = hold
        self.turn = turn
        self.revision = row.revision if row else None
        self.state = (row.state or None) if row else None  # The next difference leads back to it.
        self.is_recorded = row is not None and row.is_recorded
        self.message_count = row.message_count if row and row.is_recorded else 0
        self.is_unfinished = row is not None and row.pending is not None
        self._has_other_turns = row is not None and row.turn_count > (1 if turn else 0)
        self._has_request_photos = row is not None and row.has_request_photos
        self._title = row.title if row else None
        self._edit: Edit | None = None  # Until the next save.

    def go_back(self, edit: Edit, state: bytes) -> None:
        """Let the next save replace the edit's save and all after it. `state` is from before."""
        self.state = state
        self.is_unfinished = False
        self.message_count = len(edit.earlier) - len(edit.unsaved)
        self._edit = edit

    async def save(
        self, state: bytes, details: SaveDetails, *, is_last: bool = True, is_served: bool = True
    ) -> None:
        """Store the state as the chat's next revision, or raise OvertakenError.

        The last save lets go of the hold. A save that is not served drops the earlier states.
        """
        has_only_looked = not is_served and details.messages == [] and self._is_stored(state)
        if has_only_looked:
            await _commit(self.hold, [self._write({"used": NOW})], [], lets_go=is_last)
            return
        new = _NewSave(
            revision=_first_revision() if self.revision is None else self.revision + 1,
            state=state,
            messages=Packer(earlier=state).pack(details.messages or [], to_json),
            message_count=await self._count_with(details.messages),
            keeps_earlier_states=is_served and details.messages is not None,
        )
        values = _session(self.chat, new.revision, state)
        values |= await self._title_values(details.messages)
        if details.pending is not None:
            values |= {"saved_by": self.hold.holder, "pending": to_json(details.pending)}
        required = [self._write(values), *self._own_turn(details)]
        beside = [
            *self._remove_what_the_edit_replaces(),
            *self._record(new, details),
            *self._replies(new.revision, details),
        ]
        write_photos = partial(self._write_photos, new)
        await _commit(self.hold, required, beside, write_photos, lets_go=is_last)
        self.revision = new.revision
        self.state = state
        self.is_unfinished = details.pending is not None
        self.is_recorded = new.message_count is not None
        self.message_count = new.message_count
        self._edit = None

    def _is_stored(self, state: bytes) -> bool:
        """Return whether the row has this state, though perhaps as an earlier release wrote it."""
        if self.state is None:
            return False
        return state == self.state or packed(state) == packed(self.state)

    async def _count_with(self, news: list[Json] | None) -> int | None:
        """Return the number of the chat's messages with the new ones, or None with no record."""
        if news is None:
            return None
        if self.message_count is None:  # The chat was migrated.
            self.message_count = len(await self._recorded_messages())
        return self.message_count + len(news)

    async def _title_values(self, news: list[Json] | None) -> dict[str, Any]:
        """Return the title's column as the save leaves it, or nothing if it does not change."""
        if news is None:  # A record that ends takes the title with it.
            return {"title": None} if self.is_recorded else {}
        old = None
        earlier: list[Json] = []
        if self._edit:
            earlier = self._edit.earlier
            old = title_of_messages(earlier + self._edit.replaced)
        elif not (self._title or "").strip():  # Version 3 took a photo's blank caption as a title.
            earlier = await self._recorded_messages() if self.message_count else []
            old = self._title
        return {"title": title_in_place_of(old, title_of_messages(earlier + news))}

    async def _recorded_messages(self) -> list[Json]:
        return messages_in(await read_record(self.chat, self.revision or 0) or [])

    def _remove_what_the_edit_replaces(self) -> Iterator[sql.Executable]:
        if self._edit is None:
            return
        owns = self.chat.owns
        revision = self._edit.revision
        yield SAVES.delete().where(owns(SAVES), SAVES.c.revision >= revision)
        yield photos.deleting_photos_since(self.chat, revision)
        later_replies = REPLIES.update().where(owns(REPLIES), REPLIES.c.revision >= revision)
        yield later_replies.values(status="replaced", reply=b"")
        stands_later = _STANDS_LAST | (TURNS.c.position > len(self._edit.earlier))
        yield TURNS.delete().where(owns(TURNS), ~IS_LIVE, stands_later)

    def _write(self, values: dict[str, Any]) -> sql.Executable:
        if self.revision is None:
            row = insert(self.chat.engine.name, SESSIONS).values(
                id_hash=self.chat.id_hash, **values
            )
            has_no_state = sql.func.length(SESSIONS.c.state) == 0  # A request has come meanwhile.
            changes = {name: row.excluded[name] for name in values}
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

    def _record(self, new: _NewSave, details: SaveDetails) -> Iterator[sql.Executable]:
        """Add the save to the record, and keep the turns that have ended before its messages."""
        is_the_chats = self.chat.owns(SAVES)
        messages = details.messages
        if not self.is_recorded or messages is None:  # Then the record does not cover the state.
            yield SAVES.delete().where(is_the_chats)
        if messages is None:
            return
        if not new.keeps_earlier_states:
            is_kept = SAVES.c.earlier_state.is_not(None)
            yield SAVES.update().where(is_the_chats, is_kept).values(earlier_state=None)
        calls = [{"position": new.message_count, **call} for call in details.calls]
        earlier_state = self.state if new.keeps_earlier_states else None
        add = _add_to_record(self.chat, new.revision, new.state, new.messages, new.message_count)
        yield add.values(
            calls=to_json(calls) if calls else None,
            tool_has_begun=details.tool_has_begun,
            earlier_state=difference(earlier_state, new.state) if earlier_state else None,
        )
        if messages and self._has_other_turns:
            starts = [place for place, each in enumerate(messages) if BEGINS_A_TURN in each]
            position = (self.message_count or 0) + min(starts, default=0)
            ended = TURNS.update().where(self.chat.owns(TURNS), ~IS_LIVE, _STANDS_LAST)
            yield ended.values(position=position)

    def _replies(self, revision: int, details: SaveDetails) -> Iterator[sql.Executable]:
        """Store the outcome. The earlier requests of the turn share it, and lose their rows."""
        outcome = {
            "status": "open" if details.reply is None else "answered",
            "reply": (details.reply or "").encode(),
            "is_cut_off": details.is_cut_off,
        }
        if self.is_unfinished and details.closes_open_requests:
            yield _update_open_requests(self.chat).values(status="closed")
        elif self.is_unfinished and self.turn:
            earlier = sql.select(REPLIES.c.key_hash).where(_is_open(self.chat))
            earlier = earlier.where(REPLIES.c.key_hash != self.turn.id)
            yield TURNS.delete().where(self.chat.owns(TURNS), ~IS_LIVE, TURNS.c.id.in_(earlier))
            yield _update_open_requests(self.chat).values(outcome)
        if self.turn and details.content_hash is not None:
            add = insert(self.chat.engine.name, REPLIES).values(
                id_hash=self.chat.id_hash,
                key_hash=self.turn.id,
                content_hash=details.content_hash,
                revision=revision,
                **outcome,
            )
            yield add.on_conflict_do_nothing()

    async def _write_photos(self, new: _NewSave, connection: AsyncConnection) -> None:
        """Store the save's new photos, and delete those that the chat no longer has."""
        of_state = photos_of(new.state)
        of_save = {**of_state, **photos_of(new.messages)}
        await photos.add_photos(connection, self.chat, of_save, new.revision)
        may_have_had_photos = self.is_recorded or bool(photos_of(self.state))
        if may_have_had_photos and not new.keeps_earlier_states:
            await photos.delete_unused_photos(connection, self.chat, of_state)
        if self._has_request_photos or self._edit:
            await connection.execute(photos.deleting_photos_of_removed_turns(self.chat))


async def create(
    chat: Chat, state: bytes, title: str | None = None, *, is_random: bool = False
) -> None:
    """Store a new, served chat, unless it exists. A chat with a random id starts at revision 0."""
    revision = 0 if is_random else _first_revision()
    values = {"id_hash": chat.id_hash, "title": title and escaped(title)}
    values |= _session(chat, revision, state)
    add = insert(chat.engine.name, SESSIONS).values(values).on_conflict_do_nothing()

    async def work(connection: AsyncConnection) -> None:
        if (await connection.execute(add, execution_options=COUNTED)).rowcount:
            await connection.execute(_add_to_record(chat, revision, state, b"[]", 0))
            await photos.add_photos(connection, chat, photos_of(state), revision)

    await prepare_tables(chat.engine)
    await transact(chat.engine, work, hold_renewal.HOLD_SECONDS)


async def replace(hold: Hold, state: bytes) -> None:
    """Make or replace the chat, and forget all that described its earlier state."""
    chat = hold.chat
    revision = _first_revision()
    packed_state = packed(state)
    # A state with no photo keeps its very bytes.
    values = _session(chat, revision, packed_state if photos_of(packed_state) else state)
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

    await _commit(hold, [write], forget, write_photos, lets_go=True)


async def _commit(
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
            hold.renewed.stop()  # Sooner than the thread that listens would.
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


def _session(chat: Chat, revision: int, state: bytes) -> dict[str, Any]:
    """Return the values of a chat's row, as for a turn that has finished."""
    names = {} if chat.user is None else {"owner": escaped(chat.user), "id": escaped(chat.id)}
    finished = {"saved_by": None, "pending": None}
    return {"revision": revision, "used": NOW, **names, **finished, "state": state}


def _add_to_record(
    chat: Chat, revision: int, state: bytes, messages: bytes, count: int | None
) -> sql.Insert:
    row = {"revision": revision, "state_size": len(state), "messages": messages}
    return SAVES.insert().values(id_hash=chat.id_hash, message_count=count, **row)


def _is_open(chat: Chat) -> sql.ColumnElement[bool]:
    return chat.owns(REPLIES) & (REPLIES.c.status == "open")


async def close_open_requests(hold: Hold) -> None:
    """Refuse each retry of the chat's unfinished turn from now on, unless the hold is lost."""
    close = _update_open_requests(hold.chat).values(status="closed")
    await execute(hold.chat.engine, close.where(sql.exists().where(hold.is_mine)))


def _update_open_requests(chat: Chat) -> sql.Update:
    return REPLIES.update().where(_is_open(chat))


def _first_revision() -> int:
    """Return a random revision, so that none of an earlier chat with this id comes again.

    It is above those that migrated chats have, and JavaScript's numbers hold it exactly.
    """
    return 2**32 + secrets.randbelow(2**52)
