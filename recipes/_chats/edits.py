"""Find the state from which an edit starts, or refuse the edit."""

from _state_persistence.saved_tree import Json

from .._database.chat import Chat
from .._database.earlier_states import state_before
from .._database.record import BEGINS_A_TURN, Save, messages_in, read_record
from .._database.request_state import ChatRow
from .._database.writer import Edit
from .builder import Builder
from .chat_errors import ChatError, bad_request
from .requests import Request
from .view import read_view

_CHANGED = (
    "The chat has changed. Reload it, and then edit.",
    "The chat has changed since this version. Read it again, and then edit.",
)
_NOT_KEPT = (
    "This message can no longer be edited.",
    "The state from before this message is not kept, so it cannot be replaced.",
)


async def check_edit(builder: Builder, chat: Chat, row: ChatRow, request: Request) -> Edit:
    """Return what the request replaces. This needs no earlier state, and so no hold."""
    if request.version != row.revision:
        raise ChatError(409, *_CHANGED)
    if not row.is_recorded:
        _check_is_the_persons((await read_view(builder, chat)).messages, request.replaces)
        raise ChatError(409, *_NOT_KEPT)
    saves = await read_record(chat, row.revision)
    if saves is None:
        raise ChatError(409, *_CHANGED)

    messages = messages_in(saves)
    position = _check_is_the_persons(messages, request.replaces)
    replaced_saves, place = _saves_from(saves, position)
    if any(save.tool_has_begun for save in replaced_saves):
        detail = "A guarded tool has begun since this message, and could run again."
        words = "This message cannot be edited, since a tool has run after it."
        raise ChatError(409, words, detail)
    if BEGINS_A_TURN not in messages[position]:
        raise ChatError(409, *_NOT_KEPT)
    return Edit(
        revision=replaced_saves[0].revision,
        earlier=messages[:position],
        replaced=messages[position:],
        unsaved=replaced_saves[0].messages[:place],
    )


async def starting_state(chat: Chat, row: ChatRow, edit: Edit) -> bytes:
    """Return the chat's state as it was before the message that the edit replaces."""
    state = await state_before(chat, edit.revision, row.state)
    if state is None:
        raise ChatError(409, *_NOT_KEPT)
    return state


def _check_is_the_persons(messages: list[Json], position: int | None) -> int:
    if position is not None and 0 <= position < len(messages):
        message = messages[position]
        if message["source"] == "user" and message.get(BEGINS_A_TURN, True):
            return position
    raise bad_request("replaces must be the position of one of the person's messages.")


def _saves_from(saves: list[Save], position: int) -> tuple[list[Save], int]:
    """Return the saves from the one that holds this message on, and the message's place in it."""
    number = 0
    while position >= len(saves[number].messages):
        position -= len(saves[number].messages)
        number += 1
    return saves[number:], position
