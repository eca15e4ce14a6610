"""Turns that outlive their readers."""

import asyncio
from dataclasses import dataclass

from .._database.chats import Chat, Json
from .errors import ChatError, as_chat_error
from .requests import Request
from .service import Service
from .turns import answer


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
        self.running: set[asyncio.Task[None]] = set()

    def start(self, chat: Chat, request: Request, creates: bool = False) -> Events:
        """Start the turn, and return its events. They have no limit, so no reader slows it."""
        events: Events = asyncio.Queue()
        turn = asyncio.create_task(self._take(chat, request, creates, events))
        self.running.add(turn)
        turn.add_done_callback(self.running.remove)
        return events

    async def close(self) -> None:
        """Wait until no turn runs, and then close a database that the service has opened."""
        while self.running:
            await asyncio.wait(self.running)
        await self.service.close()

    async def _take(self, chat: Chat, request: Request, creates: bool, events: Events) -> None:
        def emit(name: str, data: Json) -> None:
            events.put_nowait(Event(name, data))

        try:
            emit("done", await answer(self.service, chat, request, emit, creates))
        except (Exception, asyncio.CancelledError) as error:
            events.put_nowait(as_chat_error(error))
