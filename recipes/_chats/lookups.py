"""Read a chat or one of its turns, or raise a 404."""

from .._database.chat import Chat
from .._database.reads import read_request, read_turns
from .._database.request_state import ChatRow, ListedRequest, StoredRequest
from .chat_errors import no_such_chat, no_such_turn


async def row_or_404(chat: Chat, *, with_state: bool = False) -> ChatRow:
    return (await request_or_404(chat, "", with_state=with_state)).row


async def request_or_404(chat: Chat, request_id: str, *, with_state: bool = False) -> StoredRequest:
    """Return what is stored of the request, which may be nothing. The 404 is for the chat."""
    stored = await read_request(chat, request_id, with_state=with_state)
    if stored is None:
        raise no_such_chat()
    return stored


async def turns_or_404(
    chat: Chat, *, with_state: bool = False
) -> tuple[ChatRow, list[ListedRequest]]:
    found = await read_turns(chat, with_state=with_state)
    if found is None:
        raise no_such_chat()
    return found


async def shown_turn_or_404(chat: Chat, request_id: str) -> ListedRequest:
    """Return the request of one of the view's turns."""
    _row, requests = await turns_or_404(chat)
    for stored in requests:
        if stored.turn.id == request_id and stored.is_shown:
            return stored
    raise no_such_turn()
