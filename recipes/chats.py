"""The web service without HTTP: stream, edit, reload and list chats from your own front end.

async with Chats(build, "sqlite:///sessions.db") as chats:
    async for event in chats.send("trip", "Hello.", user="ann"):
        print(event.name, event.data)
"""

import asyncio
import builtins
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from sqlalchemy.ext.asyncio import AsyncEngine

from _state_persistence.block import Load
from _state_persistence.saved_tree import Json
from state_persistence import image_from_bytes

from ._chats.builder import Builder, ServedBuild
from ._chats.chat_errors import NO_SESSION, as_chat_error, as_chat_errors, found
from ._chats.chat_errors import ChatError as ChatError
from ._chats.public_state import View as View
from ._chats.public_state import read_view
from ._chats.redaction import calls_without_keys
from ._chats.requests import Decision, Request
from ._chats.stops import stop_turn
from ._chats.turn import QueuedRequest, answer
from ._database.connections import OUTAGES
from ._database.deletes import delete
from ._database.migrations import open_engine, prepare_tables
from ._database.reads import Chat, check_user, read_row, summaries_of, waiting_chats
from ._database.reads import ChatSummary as ChatSummary


@dataclass(frozen=True)
class Event:
    """One step of a turn: a chunk, a message, or done."""

    name: str
    data: Json


Events = asyncio.Queue[Event | ChatError]  # The last one is done, or the error.


class Chats:
    """The chats of one build() in one database. Use it with `async with`, on one event loop.

    `engine` is an engine or a URL. `load(target, data)` gets a state that does not fit the target.
    A call on one chat takes `user`, the chat's owner, and build() then gets that name.
    Each failure is a ChatError.
    """

    def __init__(
        self, build: ServedBuild, engine: AsyncEngine | str, load: Load | None = None
    ) -> None:
        self._builder, self._database = Builder(build, load), engine
        self._own_engine: AsyncEngine | None = None
        self._opening = asyncio.Lock()
        self._running: dict[asyncio.Task[None], QueuedRequest] = {}  # Oldest first.

    async def __aenter__(self) -> "Chats":
        # Now, so that no turn waits for it and loses its place in its chat's queue.
        await prepare_tables(await self._engine())
        return self

    async def __aexit__(self, *_error: object) -> None:
        """Wait for the turns that are running, and close a database that was given by its URL."""
        while self._running:
            await asyncio.wait(self._running)
        if engine := self._own_engine:
            self._own_engine = None
            await engine.dispose()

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
        try:
            with as_chat_errors():
                return await read_view(self._builder, await self._chat(id, user))
        except ChatError as error:
            if error.status != 404:
                raise
            return None

    async def stop(self, id: str, *, user: str | None = None) -> None:
        """End the chat's turn that is running or unfinished, on whichever worker it runs."""
        chat = await self._chat(id, user)
        with as_chat_errors():
            first, row = self._first_of(chat), await read_row(chat)
            if first in self._running and not (row and row.holder):  # It has no hold yet.
                self._running[first].stop.cancel()
                await asyncio.wait([first])
                if row is None:
                    return
            await stop_turn(self._builder, chat, row or await found(chat))

    async def list(
        self, user: str, *, limit: int = 50, offset: int = 0
    ) -> builtins.list[ChatSummary]:
        """Return up to `limit` of the user's chats, last used first, after `offset` others."""
        with _as_bad_requests():
            check_user(user)
            if not (0 <= limit < 2**31 and 0 <= offset < 2**31):
                raise ValueError("limit and offset must be from 0 to 2,147,483,647")
        with as_chat_errors():
            return await summaries_of(await self._engine(), user, limit, offset)

    async def delete(self, id: str, *, user: str | None = None) -> None:
        """Remove the chat from every table, and stop its turn."""
        with as_chat_errors():
            if not await delete(await self._chat(id, user)):
                raise ChatError(404, NO_SESSION)

    async def pending(self) -> builtins.list[Json]:
        """Return the chats that have an owner and a call that waits, oldest first."""
        with as_chat_errors():
            chats = await waiting_chats(await self._engine())
        return [{**each, "pending": calls_without_keys(each["pending"])} for each in chats]

    async def check(self, user: str | None = None) -> None:
        """Raise StateError for a build() that cannot be served, or build()'s own error."""
        await self._builder.check(user)

    async def _take_turn(
        self, id: str, user: str | None, request: Request, creates: bool
    ) -> AsyncIterator[Event]:
        events = self._start(await self._chat(id, user), request, creates)
        while True:
            if isinstance(event := await events.get(), ChatError):
                raise event
            yield event
            if event.name == "done":
                return

    def _start(self, chat: Chat, request: Request, creates: bool = False) -> Events:
        """Run the turn as a task of its own, so a reader who leaves cannot stop it after a tool."""
        events: Events = asyncio.Queue()  # With no limit, so that no reader slows the turn.
        queued = QueuedRequest(chat, request, creates, partial(self._note_as_stored, chat))
        work = [_answer_into(events, self._builder, queued)]
        if creates and self._first_of(chat):
            work.append(_note_if_stored(queued))
        for task in map(asyncio.create_task, work):
            self._running[task] = queued
            task.add_done_callback(self._running.pop)
        return events

    def _first_of(self, chat: Chat) -> asyncio.Task[None] | None:
        return next((task for task, each in self._running.items() if each.chat == chat), None)

    def _note_as_stored(self, chat: Chat) -> None:
        for queued in self._running.values():
            queued.creates &= queued.chat != chat

    async def _engine(self) -> AsyncEngine:
        if not isinstance(self._database, str):
            return self._database
        async with self._opening:  # An app that is mounted within another has no start.
            self._own_engine = self._own_engine or await open_engine(self._database)
            return self._own_engine

    async def _chat(self, id: str, user: str | None) -> Chat:
        with as_chat_errors():
            engine = await self._engine()
        with _as_bad_requests():
            return Chat(engine, id, user)


async def _answer_into(events: Events, builder: Builder, queued: QueuedRequest) -> None:
    def emit(name: str, data: Json) -> None:
        events.put_nowait(Event(name, data))

    try:
        emit("done", await answer(builder, queued, emit))
    except (Exception, asyncio.CancelledError) as error:
        events.put_nowait(as_chat_error(error))


async def _note_if_stored(queued: QueuedRequest) -> None:
    """Keep a turn from making its chat again, if that is deleted while the turn waits."""
    with suppress(*OUTAGES):  # The turn reports that itself.
        if await read_row(queued.chat):
            queued.creates = False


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
