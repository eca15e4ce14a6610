"""One save of a chat: its state, its record, its request and its photos, in one transaction."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection

from _state_persistence.packing import Packer, photos_of
from _state_persistence.saved_tree import Json, packed, to_json

from . import photos
from .dialects import NOW, insert
from .earlier_states import difference
from .holds import Hold
from .record import BEGINS_A_TURN, messages_in, read_record
from .request_state import ChatRow
from .stored_turns import StoredTurn
from .tables import IS_LIVE, REPLIES, SAVES, SESSIONS, TURNS
from .titles import title_in_place_of, title_of_messages
from .writes import (
    adding_to_the_record,
    commit,
    first_revision,
    is_an_open_request,
    session_values,
    updating_open_requests,
)

_STANDS_LAST = TURNS.c.position.is_(None)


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
        # The next save keeps this state, as a difference, so that an edit can go back to it.
        self.state = (row.state or None) if row else None
        self.is_recorded = row is not None and row.is_recorded
        self.message_count = row.message_count if row and row.is_recorded else 0
        self.is_unfinished = row is not None and row.pending is not None
        self._has_other_turns = row is not None and row.stored_turn_count > (1 if turn else 0)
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
            mark_as_used = self._session_statement({"used": NOW})
            await commit(self.hold, [mark_as_used], [], lets_go=is_last)
            return
        new = _NewSave(
            revision=first_revision() if self.revision is None else self.revision + 1,
            state=state,
            messages=Packer(earlier=state).pack(details.messages or [], to_json),
            message_count=await self._count_with(details.messages),
            keeps_earlier_states=is_served and details.messages is not None,
        )
        values = session_values(self.chat, new.revision, state)
        values |= await self._title_values(details.messages)
        if details.pending is not None:
            values |= {"saved_by": self.hold.holder, "pending": to_json(details.pending)}
        required = [self._session_statement(values), *self._turn_statements(details)]
        beside = [
            *self._edit_statements(),
            *self._record_statements(new, details),
            *self._reply_statements(new.revision, details),
        ]
        write_photos = partial(self._write_photos, new)
        await commit(self.hold, required, beside, write_photos, lets_go=is_last)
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
        elif not self._has_other_turns:  # Only their dismissal could take the title away meanwhile.
            return {}
        return {"title": title_in_place_of(old, title_of_messages(earlier + news))}

    async def _recorded_messages(self) -> list[Json]:
        return messages_in(await read_record(self.chat, self.revision or 0) or [])

    def _edit_statements(self) -> Iterator[sql.Executable]:
        """Remove what the edit replaces."""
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

    def _session_statement(self, values: dict[str, Any]) -> sql.Executable:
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

    def _turn_statements(self, details: SaveDetails) -> Iterator[sql.Executable]:
        """Remove an answered request's row, or note its progress. After a stop, no row matches."""
        if self.turn and details.reply is not None:
            yield TURNS.delete().where(self.turn.may_write)
        elif self.turn:
            has_begun = TURNS.c.tool_has_begun | details.tool_has_begun
            progress = TURNS.update().values(words=to_json(details.words), tool_has_begun=has_begun)
            yield progress.where(self.turn.may_write)

    def _record_statements(self, new: _NewSave, details: SaveDetails) -> Iterator[sql.Executable]:
        """Add the save to the record. Place the ended stored turns before its new messages."""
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
        add = adding_to_the_record(
            self.chat, new.revision, new.state, new.messages, new.message_count
        )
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

    def _reply_statements(self, revision: int, details: SaveDetails) -> Iterator[sql.Executable]:
        """Store the outcome. The earlier requests of the turn share it, and lose their rows."""
        outcome = {
            "status": "open" if details.reply is None else "answered",
            "reply": (details.reply or "").encode(),
            "is_cut_off": details.is_cut_off,
        }
        if self.is_unfinished and details.closes_open_requests:
            yield updating_open_requests(self.chat).values(status="closed")
        elif self.is_unfinished and self.turn:
            earlier = sql.select(REPLIES.c.key_hash).where(is_an_open_request(self.chat))
            earlier = earlier.where(REPLIES.c.key_hash != self.turn.id)
            yield TURNS.delete().where(self.chat.owns(TURNS), ~IS_LIVE, TURNS.c.id.in_(earlier))
            yield updating_open_requests(self.chat).values(outcome)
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
