"""Chats, with what only HTTP needs."""

import re
import secrets
from functools import partial

from fastapi.responses import Response

from .._chats.chat_errors import as_chat_errors, no_such_chat
from .._chats.requests import Request
from .._chats.stops import delete_unless_a_call_is_in_doubt
from .._database.chat import Chat
from .._database.writes import create
from ..chats import Chats
from .responses import turn_response

RANDOM_ID = re.compile(r"[A-Za-z0-9_-]{43}")  # As secrets.token_urlsafe(32) makes them.


class WebChats(Chats):
    """Chats that makes random ids, and answers a turn with an HTTP response."""

    @property
    def has_running_turns(self) -> bool:
        return bool(self._running)

    async def create(self, user: str | None) -> str:
        """Store an empty chat under a random id, and return that id."""
        chat = await self._chat(secrets.token_urlsafe(32), user)
        with as_chat_errors():
            await self._builder.store_empty(chat, partial(create, chat, is_random=True))
        return chat.id

    async def respond(
        self, id: str, user: str | None, request: Request | str, accept: str
    ) -> Response:
        """Take a turn for a request, or retry the stored turn whose id is given in its place."""
        chat = await self._chat(id, user)
        if isinstance(request, str):
            events = await self._start_a_retry(chat, request)
        else:
            events = self._start(chat, request)
        return await turn_response(events, accept)

    async def delete_as_the_person(self, id: str, user: str | None) -> None:
        """Delete the chat, unless approvers have yet to learn what became of a guarded call."""
        if not self._builder.has_approvers:
            await self.delete(id, user=user)
            return
        with as_chat_errors():
            await delete_unless_a_call_is_in_doubt(await self._chat(id, user))

    def leave_interrupted_calls_to_approvers(self) -> None:
        self._builder.has_approvers = True

    async def _chat(self, id: str, user: str | None) -> Chat:
        """Return the chat. With no owner, the id is its password, so an easy id is a 404."""
        if user is None and not RANDOM_ID.fullmatch(id):
            raise no_such_chat()
        return await super()._chat(id, user)
