"""What the person may see of a chat at one moment: its messages, its calls and its turns."""

from dataclasses import dataclass, field
from typing import Literal

from _state_persistence.saved_tree import Json

from .._approvals.unfinished_turn import pending_if_unfinished
from .._database.chat import Chat
from .._database.chat_store import ChatStore
from .._database.engine_state import state_of
from .._database.record import Save, messages_in, read_record
from .._database.request_state import ChatRow, ListedRequest, RequestState
from .builder import Builder
from .lookups import turns_or_404
from .public_state import messages_in_the_state
from .public_stream import public_message
from .redaction import calls_without_api_keys
from .requests import Request, why_no_retry

_Status = Literal["waiting", "running", "failed", "stopped", "interrupted"]
_PUBLIC_FIELDS = ("source", "content", "cut_off", "images")


@dataclass(frozen=True)
class Turn:
    """A request that has not ended in an answer."""

    id: str
    status: _Status
    position: int  # How many of the chat's messages stand before it, or which one an edit replaces.
    messages: list[Json]  # The person's message and the words so far, unless the chat has them.
    error: str | None
    tool_has_begun: bool
    can_retry: bool
    is_an_edit: bool = False  # Then a retry replaces the messages from its position on.


@dataclass(frozen=True)
class View:
    """What the person may see of a chat, at one moment."""

    messages: list[Json]  # Each has a source and a content, and may have cut_off and images.
    pending: list[Json]  # The calls that wait for a decision.
    running: bool
    version: int  # An edit has to name the version that it saw.
    turns: list[Turn] = field(default_factory=list)  # Oldest first.
    calls: list[Json] = field(default_factory=list)  # Ended attempts and denials of guarded calls.


async def read_view(builder: Builder, chat: Chat, start: int = 0) -> View:
    """Return the chat's view without its first `start` messages. It does not wait for a turn."""
    saves = None
    while not saves:  # Again, if the record was replaced between the two queries.
        row, requests = await turns_or_404(chat)
        if row.is_recorded:
            saves = await read_record(chat, row.revision, start)
        else:
            row, requests, saves = await _read_the_state(builder, chat)
    messages = messages_in(saves)
    count = saves[-1].message_count or len(messages)
    skipped = count - len(messages)
    pending = None if row.is_held else row.pending  # A call that runs looks like one that waits.
    return View(
        messages=list(map(_public_fields, messages[max(0, start - skipped) :])),
        pending=calls_without_api_keys(pending or []),
        running=row.is_held,
        version=row.revision,
        turns=[_turn(stored, count) for stored in requests if stored.is_shown],
        calls=calls_without_api_keys([call for save in saves for call in save.calls]),
    )


def _turn(stored: ListedRequest, message_count: int) -> Turn:
    status = _status(stored)
    error = stored.turn.error
    return Turn(
        id=stored.turn.id,
        status=status,
        position=_position(stored, message_count),
        messages=list(map(_public_fields, _unsaved_messages(stored))),
        error=error["words"] if error and status == "failed" else None,
        tool_has_begun=stored.turn.tool_has_begun,
        can_retry=not stored.state.is_under_way and why_no_retry(stored) is None,
        is_an_edit=stored.edit_position is not None,
    )


def _status(stored: ListedRequest) -> _Status:
    if stored.state is RequestState.RUNNING:
        return "running"
    if stored.state is RequestState.WAITING:
        return "waiting"
    return "interrupted" if stored.turn.status == "live" else stored.turn.status


def _position(stored: ListedRequest, message_count: int) -> int:
    if stored.edit_position is not None:
        return stored.edit_position
    if stored.state.is_under_way or stored.turn.position is None:
        return message_count
    return min(stored.turn.position, message_count)


def _unsaved_messages(stored: ListedRequest) -> list[Json]:
    """Return what the turn has beyond the chat's messages."""
    if stored.is_saved:
        return stored.turn.words
    request = Request.of_a_stored_turn(stored)
    message = public_message("user", request.message or "", request.images or ())
    return [message, *stored.turn.words]


async def _read_the_state(
    builder: Builder, chat: Chat
) -> tuple[ChatRow, list[ListedRequest], list[Save]]:
    """Read a chat that has no record. Its state's messages stand for one save."""
    # To read a long state blocks the event loop. With the lock, other work runs between two reads.
    async with state_of(chat.engine).lock("state readers").acquired():
        row, requests = await turns_or_404(chat, with_state=True)
        async with builder.block(ChatStore(chat, row.state or None)) as tree:
            row.pending = pending_if_unfinished(tree)
            messages = await messages_in_the_state(tree)
    save = Save(row.revision, messages, calls=[], message_count=None, tool_has_begun=False)
    return row, requests, [save]


def _public_fields(message: Json) -> Json:
    return {name: message[name] for name in _PUBLIC_FIELDS if name in message}
