"""What the person may see of a chat at one moment: its messages, its calls and its turns."""

from dataclasses import dataclass, field
from typing import Any, Literal

from _state_persistence.saved_tree import Json

from .._approvals.unfinished_turn import pending_if_unfinished
from .._database.engine_state import state_of
from .._database.reads import Chat, ChatRow, Save, read_record
from .._database.writes import ChatStore
from .builder import Builder
from .chat_errors import ChatError, turns_or_404
from .public_state import messages_in_the_state
from .public_stream import public_message
from .redaction import calls_without_keys
from .requests import Request, closed_key

_PUBLIC_FIELDS = ("source", "content", "cut_off", "images")


@dataclass(frozen=True)
class Turn:
    """A request that has not ended in an answer."""

    id: str
    status: Literal["waiting", "running", "failed", "stopped", "interrupted"]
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
    version: int  # An edit has to name it.
    turns: list[Turn] = field(default_factory=list)  # Oldest first.
    calls: list[Json] = field(default_factory=list)  # Those that needed approval, and have ended.


async def read_view(builder: Builder, chat: Chat, start: int = 0) -> View:
    """Return the chat's view without its first `start` messages. It does not wait for a turn."""
    saves = None
    while not saves:  # Again, if the record was replaced between the two queries.
        rows = await turns_or_404(chat)
        if rows[0].is_recorded:
            saves = await read_record(chat, rows[0].revision, start)
        else:
            rows, saves = await _read_the_state(builder, chat)
    row, messages = rows[0], [message for save in saves for message in save.messages]
    count = saves[-1].message_count or len(messages)
    skipped = count - len(messages)
    pending = None if row.is_running else row.pending  # A call that runs looks like one that waits.
    return View(
        messages=list(map(_public_fields, messages[max(0, start - skipped) :])),
        pending=calls_without_keys(pending or []),
        running=bool(row.is_running),
        version=row.revision,
        turns=[_turn(each, count) for each in rows if is_shown(each)],
        calls=calls_without_keys([call for save in saves for call in save.calls]),
    )


def is_shown(row: ChatRow) -> bool:
    """Return whether the row has a turn. A decision is one only once it has saved something."""
    if row.turn_id and row.key_status is None:
        return row.request["message"] is not None
    return bool(row.turn_id) and row.key_status in ("open", "closed")


def why_no_retry(row: ChatRow) -> ChatError | None:
    """Return why this stored turn, which has ended, cannot be taken again now."""
    if row.edit_position is not None:
        was_refused = row.turn_status == "failed" and row.error and row.error["status"] < 500
        is_stale = was_refused or row.request["version"] != row.revision
        return ChatError(409, "This edit no longer fits the chat.") if is_stale else None
    if row.key_status is None and row.is_running:  # A call that runs looks like one that waits.
        return None
    if row.key_status not in (None, "open") or (row.key_status and row.pending is None):
        return closed_key()
    return ChatError(409, "A tool call waits for a decision.") if row.pending else None


def _turn(row: ChatRow, count: int) -> Turn:
    status: Any = "interrupted" if row.turn_status == "live" else row.turn_status
    position = count if row.position is None else min(row.position, count)
    if not row.turn_has_ended:
        status, position = "running" if row.turn_is_running else "waiting", count
    request, messages = Request.of_a_stored_turn(row), row.words
    replaces = row.edit_position
    if row.key_status is None:  # Nothing of it is in the chat's messages yet.
        messages = [public_message("user", request.message or "", request.images or ()), *messages]
    error = row.error["words"] if row.error and status == "failed" else None
    can_retry = row.turn_has_ended and why_no_retry(row) is None
    shown, has_begun = list(map(_public_fields, messages)), bool(row.tool_has_begun)
    position, is_an_edit = (position, False) if replaces is None else (replaces, True)
    return Turn(str(row.turn_id), status, position, shown, error, has_begun, can_retry, is_an_edit)


async def _read_the_state(builder: Builder, chat: Chat) -> tuple[list[ChatRow], list[Save]]:
    # To read a long state blocks the event loop, so other work gets a turn between two of them.
    async with state_of(chat.engine).lock("state readers").acquired():
        row, *_ = rows = await turns_or_404(chat, with_state=True)
        async with builder.block(ChatStore(chat, row.state or None)) as tree:
            row.pending = pending_if_unfinished(tree)
            return rows, [Save(row.revision, await messages_in_the_state(tree), [], None, False)]


def _public_fields(message: Json) -> Json:
    return {name: message[name] for name in _PUBLIC_FIELDS if name in message}
