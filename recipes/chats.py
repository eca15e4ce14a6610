"""Stored chats for your own front end: send, view, edit, approve, stop and list them.

async with Chats(build, "sqlite:///sessions.db") as chats:
    async for event in chats.send("trip", "Hello.", user="ann"):
        print(event.name, event.data)
"""

import asyncio
import builtins
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from autogen_core import Image
from sqlalchemy.ext.asyncio import AsyncEngine

from _state_persistence.block import Load
from _state_persistence.saved_tree import Json

from ._chats.builder import Builder, ServedBuild
from ._chats.chat_errors import ChatError as ChatError
from ._chats.chat_errors import as_chat_error, as_chat_errors, bad_request, no_such_chat
from ._chats.lookups import request_or_404, shown_turn_or_404
from ._chats.redaction import calls_without_api_keys
from ._chats.requests import Decision, Request, stored_answer, why_no_retry
from ._chats.stops import dismiss_turn, stop_turn
from ._chats.turn import ACCEPTED, ServedTurn
from ._chats.view import Turn as Turn
from ._chats.view import View as View
from ._chats.view import read_view
from ._database.chat import Chat, check_user
from ._database.deletes import delete
from ._database.lists import ChatSummary as ChatSummary
from ._database.lists import summaries_of, waiting_chats
from ._database.migrations import open_engine, prepare_tables
from ._database.stored_text import escaped
from ._database.titles import rename

_MAX_TITLE_CHARACTERS = 200


@dataclass(frozen=True)
class Event:
    """One step of a turn: a chunk, a message, or done."""

    name: str
    data: Json


Events = asyncio.Queue[Event | ChatError]  # The last item is the event done, or the error.


class Chats:
    """The chats of one build() in one database. Use it with `async with`, on one event loop.

    `engine` is an engine or a URL. `load(target, data)` gets a state that does not fit the target.
    A call on one chat takes `user`, the chat's owner, and build() then gets that name.
    Each failure is a ChatError, except those of `async with` and check().
    """

    def __init__(
        self, build: ServedBuild, engine: AsyncEngine | str, load: Load | None = None
    ) -> None:
        self._builder = Builder(build, load)
        self._database = engine
        self._own_engine: AsyncEngine | None = None
        self._opening = asyncio.Lock()
        self._running: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> "Chats":
        # Make the tables now, or a turn could lose its place in the queue while it waits for them.
        await prepare_tables(await self._engine())
        return self

    async def __aexit__(self, *_error: object) -> None:
        """Wait for the turns that are running, and close a database that was given by its URL."""
        while self._running:
            await asyncio.wait(self._running)
        engine = self._own_engine
        if engine:
            self._own_engine = None
            await engine.dispose()

    async def send(
        self,
        id: str,
        content: str,
        *,
        images: Sequence[bytes | Image] | None = None,
        replaces: int | None = None,
        version: int | None = None,
        key: str | None = None,
        user: str | None = None,
    ) -> AsyncIterator[Event]:
        """Take a turn, and yield its events. A chat that does not exist is made.

        The turn starts at the first read, and goes on if you stop reading. With `images`, `content`
        may be empty. To edit, pass the position of one of the person's messages as `replaces`, and
        the `version` of the view that you took it from. An edit with no `images` keeps the photos
        of that message. A repeat of the idempotency `key` gets the stored answer.
        """
        with _as_bad_requests():
            request = Request.of_a_message(key, content, images, replaces, version)
        chat = await self._chat(id, user)
        async for event in read_events(self._start(chat, request, creates=replaces is None)):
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
            listed = [_decision(*each) for each in dict(decisions).items()]
            request = Request.of_decisions(key, listed)
        chat = await self._chat(id, user)
        async for event in read_events(self._start(chat, request)):
            yield event

    async def retry(self, id: str, turn: str, *, user: str | None = None) -> AsyncIterator[Event]:
        """Take one of the view's turns again, and yield its events. No guarded tool runs twice."""
        chat = await self._chat(id, user)
        async for event in read_events(await self._start_a_retry(chat, turn)):
            yield event

    async def dismiss(self, id: str, turn: str, *, user: str | None = None) -> None:
        """Remove one of the view's turns that has ended, and abandon what it left unfinished."""
        with as_chat_errors():
            await dismiss_turn(self._builder, await self._chat(id, user), turn)

    async def view(self, id: str, *, start: int = 0, user: str | None = None) -> View | None:
        """Return what the person may see of the chat, or None. It does not wait for a turn.

        The first `start` messages are left out. Positions still count them.
        """
        with _as_bad_requests():
            _check_counts(start=start)
        try:
            with as_chat_errors():
                return await read_view(self._builder, await self._chat(id, user), start)
        except ChatError as error:
            if error.status != 404:
                raise
            return None

    async def stop(self, id: str, *, user: str | None = None) -> None:
        """End the chat's turn that is running or unfinished, on whichever worker it runs."""
        with as_chat_errors():
            await stop_turn(self._builder, await self._chat(id, user))

    async def rename(self, id: str, title: str, *, user: str | None = None) -> None:
        """Give the chat a title of 1 to 200 characters, which later turns keep."""
        if not (isinstance(title, str) and title.strip() and len(title) <= _MAX_TITLE_CHARACTERS):
            raise ChatError(422, f"A title has 1 to {_MAX_TITLE_CHARACTERS} characters.")
        with as_chat_errors():
            if not await rename(await self._chat(id, user), title):
                raise no_such_chat()

    async def list(
        self, user: str, *, limit: int = 50, offset: int = 0
    ) -> builtins.list[ChatSummary]:
        """Return up to `limit` of the user's chats, last used first, after `offset` others."""
        with _as_bad_requests():
            check_user(user)
            _check_counts(limit=limit, offset=offset)
        with as_chat_errors():
            return await summaries_of(await self._engine(), user, limit, offset)

    async def delete(self, id: str, *, user: str | None = None) -> None:
        """Remove the chat from every table, and stop its turn."""
        with as_chat_errors():
            if not await delete(await self._chat(id, user)):
                raise no_such_chat()

    async def pending(self) -> builtins.list[Json]:
        """Return the chats that have an owner and a call that waits, oldest first."""
        with as_chat_errors():
            chats = await waiting_chats(await self._engine())
        return [{**each, "pending": calls_without_api_keys(each["pending"])} for each in chats]

    async def check(self, user: str | None = None) -> None:
        """Raise StateError for a build() that cannot be served, or build()'s own error."""
        await self._builder.check(user)

    def _start(self, chat: Chat, request: Request, creates: bool = False) -> Events:
        """Run the turn as a task of its own, so a reader who leaves cannot stop it after a tool."""
        events: Events = asyncio.Queue()  # With no limit, so that no reader slows the turn.

        def emit(name: str, data: Json) -> None:
            events.put_nowait(Event(name, data))

        async def answer() -> None:
            try:
                emit("done", await ServedTurn(self._builder, chat, request, emit).answer(creates))
            except (Exception, asyncio.CancelledError) as error:
                events.put_nowait(as_chat_error(error))

        task = asyncio.create_task(answer())
        self._running.add(task)
        task.add_done_callback(self._running.remove)
        return events

    async def _start_a_retry(self, chat: Chat, turn_id: str) -> Events:
        turn_id = escaped(str(turn_id))
        with as_chat_errors():
            try:
                stored = await shown_turn_or_404(chat, turn_id)
            except ChatError:  # Another retry may have answered the turn just now.
                answer = stored_answer(await request_or_404(chat, turn_id))
                if answer is None:
                    raise
                events: Events = asyncio.Queue()
                events.put_nowait(Event("done", answer))
                return events
        refusal = None if stored.state.is_under_way else why_no_retry(stored)
        if refusal:
            raise refusal
        return self._start(chat, Request.of_a_stored_turn(stored))

    async def _engine(self) -> AsyncEngine:
        if not isinstance(self._database, str):
            return self._database
        # A mounted web app gets no startup event, so its first request opens the engine.
        async with self._opening:
            self._own_engine = self._own_engine or await open_engine(self._database)
            return self._own_engine

    async def _chat(self, id: str, user: str | None) -> Chat:
        with as_chat_errors():
            engine = await self._engine()
        with _as_bad_requests():
            return Chat(engine, id, user)


async def read_events(events: Events) -> AsyncIterator[Event]:
    """Yield a turn's events up to done, or raise its error."""
    while True:
        event = await events.get()
        if isinstance(event, ChatError):
            raise event
        if event.name != ACCEPTED:
            yield event
        if event.name == "done":
            return


def _check_counts(**counts: int) -> None:
    if not all(isinstance(count, int) and 0 <= count < 2**31 for count in counts.values()):
        raise ValueError(f"{' and '.join(counts)} must be from 0 to 2,147,483,647")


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
        raise bad_request(f"The request was refused: {error}.") from error
