"""The web service without HTTP: stream, edit, reload and list chats from your own front end.

async with Chats(build, "sqlite:///sessions.db") as chats:
    async for event in chats.send("trip", "Hello.", user="ann"):
        print(event.name, event.data)
"""

import builtins
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager

from sqlalchemy.ext.asyncio import AsyncEngine

from state_persistence import image_from_bytes

from ._chats.errors import ChatError as ChatError
from ._chats.errors import as_chat_errors
from ._chats.requests import Decision, Request
from ._chats.running import Event as Event
from ._chats.running import RunningTurns
from ._chats.service import Build, Service
from ._chats.service import View as View
from ._database.chats import Chat, check_user, summaries_of
from ._database.chats import ChatSummary as ChatSummary
from ._database.migrations import prepare_tables
from ._shared.loading import Load


class Chats:
    """The chats of one build() in one database. Use it with `async with`, on one event loop.

    `engine` is an engine or a URL. `load(target, data)` gets a state that does not fit the target.
    A call on one chat takes `user`, the chat's owner, and build() then gets that name.
    Each failure is a ChatError.
    """

    def __init__(self, build: Build, engine: AsyncEngine | str, load: Load | None = None) -> None:
        self._service = Service(build, engine, load=load)
        self._turns = RunningTurns(self._service)

    async def __aenter__(self) -> "Chats":
        # Now, so that no turn waits for it and loses its place in its chat's queue.
        await prepare_tables(await self._service.engine())
        return self

    async def __aexit__(self, *_error: object) -> None:
        """Wait for the turns that are running."""
        await self._turns.close()

    async def send(
        self,
        id: str,
        content: str,
        *,
        images: Sequence[bytes] = (),
        replaces: int | None = None,
        version: int | None = None,
        key: str | None = None,
        user: str | None = None,
    ) -> AsyncIterator[Event]:
        """Take a turn, and yield its events. A new chat is first stored empty.

        The turn starts at the first read, and goes on if you stop reading. With `images`, which
        are the bytes of files, `content` may be empty. To edit, pass the position of one of the
        person's messages as `replaces`, and the `version` of the view that you took it from.
        A repeat of the idempotency `key` gets the stored answer.
        """
        if content is None:
            raise ChatError(422, "A message needs some text.")
        with _as_bad_requests():
            request = Request(key, content, list(map(image_from_bytes, images)), replaces, version)
        async for event in self._take_turn(id, user, request, creates=replaces is None):
            yield event

    async def decide(
        self,
        id: str,
        decisions: Mapping[str, bool | str],
        *,
        key: str | None = None,
        user: str | None = None,
    ) -> AsyncIterator[Event]:
        """Go on with a turn that waits, and yield its events as send() does.

        `decisions` maps a call's id to True, to False, or to the reason for a denial.
        """
        with _as_bad_requests():
            request = Request(key, decisions=[_decision(*each) for each in dict(decisions).items()])
        async for event in self._take_turn(id, user, request, creates=False):
            yield event

    async def view(self, id: str, *, user: str | None = None) -> View | None:
        """Return what the person may see of the chat, or None. It does not wait for a turn."""
        chat = await self._chat(id, user)
        try:
            with as_chat_errors():
                return await self._service.view(chat)
        except ChatError as error:
            if error.status != 404:
                raise
            return None

    async def stop(self, id: str, *, user: str | None = None) -> None:
        """End the chat's turn that is running or unfinished, on whichever worker it runs."""
        chat = await self._chat(id, user)
        with as_chat_errors():
            await self._turns.stop(chat)

    async def list(
        self, user: str, *, limit: int = 50, offset: int = 0
    ) -> builtins.list[ChatSummary]:
        """Return up to `limit` of the user's chats, last used first, after `offset` others."""
        with _as_bad_requests():
            check_user(user)
            if not (0 <= limit < 2**31 and 0 <= offset < 2**31):
                raise ValueError("limit and offset must be from 0 to 2,147,483,647")
        with as_chat_errors():
            return await summaries_of(await self._service.engine(), user, limit, offset)

    async def _take_turn(
        self, id: str, user: str | None, request: Request, creates: bool
    ) -> AsyncIterator[Event]:
        events = self._turns.start(await self._chat(id, user), request, creates)
        while True:
            if isinstance(event := await events.get(), ChatError):
                raise event
            yield event
            if event.name == "done":
                return

    async def _chat(self, id: str, user: str | None) -> Chat:
        with as_chat_errors():
            engine = await self._service.engine()
        with _as_bad_requests():
            return Chat(engine, id, user)


def _decision(id: str, verdict: bool | str) -> Decision:
    if isinstance(verdict, bool):
        return Decision(id, verdict)
    return Decision(id, False, verdict)


@contextmanager
def _as_bad_requests() -> Iterator[None]:
    """Convert the error of a wrong argument to a 422."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ChatError(422, f"The request was refused: {error}.") from error
