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
from ._chats.chat_errors import as_chat_error, as_chat_errors, bad_request, no_such_chat, row_or_404
from ._chats.redaction import calls_without_keys
from ._chats.requests import Decision, Request, stored_answer
from ._chats.stops import dismiss_turn, shown_turn, stop_turn
from ._chats.turn import ACCEPTED, ServedTurn
from ._chats.view import Turn as Turn
from ._chats.view import View as View
from ._chats.view import read_view, why_no_retry
from ._database.deletes import delete
from ._database.migrations import open_engine, prepare_tables
from ._database.reads import Chat, check_user, escaped, summaries_of, waiting_chats
from ._database.reads import ChatSummary as ChatSummary
from ._database.writes import set_title

_MAX_TITLE_CHARACTERS = 200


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
    Each failure is a ChatError, except those of `async with` and check().
    """

    def __init__(
        self, build: ServedBuild, engine: AsyncEngine | str, load: Load | None = None
    ) -> None:
        self._builder, self._database = Builder(build, load), engine
        self._own_engine: AsyncEngine | None = None
        self._opening = asyncio.Lock()
        self._running: set[asyncio.Task[None]] = set()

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
        async for event in read_events(self._start(await self._chat(id, user), request)):
            yield event

    async def retry(self, id: str, turn: str, *, user: str | None = None) -> AsyncIterator[Event]:
        """Take one of the view's turns again, and yield its events. No guarded tool runs twice."""
        async for event in read_events(await self._start_a_retry(await self._chat(id, user), turn)):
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
            if not await set_title(await self._chat(id, user), escaped(title)):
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
        return [{**each, "pending": calls_without_keys(each["pending"])} for each in chats]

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

        self._running.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._running.remove)
        return events

    async def _start_a_retry(self, chat: Chat, turn: str) -> Events:
        turn = escaped(str(turn))
        with as_chat_errors():
            try:
                row = await shown_turn(chat, turn)
            except ChatError:  # Another retry may have answered it just now.
                if (answer := stored_answer(await row_or_404(chat, turn=turn))) is None:
                    raise
                events: Events = asyncio.Queue()
                events.put_nowait(Event("done", answer))
                return events
        if row.turn_has_ended and (refusal := why_no_retry(row)):
            raise refusal
        return self._start(chat, Request.of_a_stored_turn(row))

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


async def read_events(events: Events) -> AsyncIterator[Event]:
    """Yield a turn's events up to done, or raise its error."""
    name = ""
    while name != "done":
        if isinstance(event := await events.get(), ChatError):
            raise event
        if (name := event.name) != ACCEPTED:
            yield event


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
