"""Turns that outlive their readers."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from .._database.chats import Chat, Json, read_row
from .._database.waits import OUTAGES
from .errors import ChatError, as_chat_error
from .requests import Request
from .service import Service, found
from .stops import stop_turn
from .turns import Ticket, answer


@dataclass(frozen=True)
class Event:
    """One step of a turn: a chunk, a message, or done."""

    name: str
    data: Json


Events = asyncio.Queue[Event | ChatError]  # The last one is done, or the error.


class RunningTurns:
    """Runs each turn as a task of its own, so a reader who leaves cannot stop it after a tool."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.running: dict[asyncio.Task[None], Ticket] = {}  # Oldest first.

    def start(self, chat: Chat, request: Request, creates: bool = False) -> Events:
        """Start the turn, and return its events. They have no limit, so no reader slows it."""
        events: Events = asyncio.Queue()
        ticket = Ticket(chat, request, creates, on_created=partial(self._note_as_stored, chat))
        has_to_wait = self._first_of(chat) is not None
        self._run(ticket, self._take(ticket, events))
        if creates and has_to_wait:
            self._run(ticket, _note_if_stored(ticket))
        return events

    async def stop(self, chat: Chat) -> None:
        """End the turn that runs or is unfinished now, also if it has no hold yet."""
        first = self._first_of(chat)
        row = await read_row(chat)
        if first in self.running and not (row and row.holder):
            self.running[first].stop.cancel()
            await asyncio.wait([first])
            if row is None:
                return
        await stop_turn(self.service, chat, row or await found(chat))

    async def close(self) -> None:
        """Wait until no turn runs, and then close a database that the service has opened."""
        while self.running:
            await asyncio.wait(self.running)
        await self.service.close()

    def _first_of(self, chat: Chat) -> asyncio.Task[None] | None:
        return next((task for task, each in self.running.items() if each.chat == chat), None)

    def _note_as_stored(self, chat: Chat) -> None:
        for ticket in self.running.values():
            ticket.creates &= ticket.chat != chat

    def _run(self, ticket: Ticket, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self.running[task] = ticket
        task.add_done_callback(self.running.pop)

    async def _take(self, ticket: Ticket, events: Events) -> None:
        def emit(name: str, data: Json) -> None:
            events.put_nowait(Event(name, data))

        try:
            emit("done", await answer(self.service, ticket, emit))
        except (Exception, asyncio.CancelledError) as error:
            events.put_nowait(as_chat_error(error))


async def _note_if_stored(ticket: Ticket) -> None:
    """Keep a turn from making its chat again, if that is deleted while the turn waits."""
    with suppress(*OUTAGES):  # The turn reports that itself.
        if await read_row(ticket.chat):
            ticket.creates = False
