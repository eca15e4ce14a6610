"""A turn's events as an answer: one JSON object, or a stream."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, Response, StreamingResponse

from _state_persistence.text import to_json

from .._chats.errors import ChatError
from .._chats.requests import Request
from .._chats.running import Event, Events, RunningTurns
from .._chats.turns import known_answer
from .._database.chats import Chat

_SILENT_SECONDS = 15  # Proxies close a stream that is idle for longer.
_EVENT_STREAM = "text/event-stream"
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The last is nginx's.
_SILENCE = Event("", {})


class AnyTextResponse(JSONResponse):
    """JSON that can hold a lone surrogate, as a call's arguments can. FastAPI's fails on one."""

    def render(self, content: Any) -> bytes:
        return to_json(content, fast=True)


async def respond(turns: RunningTurns, chat: Chat, request: Request, accept: str) -> Response:
    """Take the turn. What can be refused with no wait gets its plain status, and no stream."""
    if (known := await known_answer(turns.service, chat, request)) is None:
        events = turns.start(chat, request)
    else:
        events = asyncio.Queue()
        events.put_nowait(Event("done", known))
    if _EVENT_STREAM not in accept.lower():
        return await _as_json(events)
    return StreamingResponse(_lines(events), media_type=_EVENT_STREAM, headers=_UNBUFFERED)


async def _as_json(events: Events) -> Response:
    while True:
        if isinstance(event := await events.get(), ChatError):
            raise event
        if event.name == "done":
            return AnyTextResponse(event.data)


async def _lines(events: Events) -> AsyncIterator[str]:
    event = _SILENCE
    while event.name not in ("done", "error"):
        # A timer, since a timeout around get() can lose an event.
        timer = asyncio.get_running_loop().call_later(_SILENT_SECONDS, events.put_nowait, _SILENCE)
        try:
            event = _as_event(await events.get())
        finally:
            timer.cancel()
        if event is _SILENCE:
            yield ": still here\n\n"
        else:
            yield f"event: {event.name}\ndata: {json.dumps(event.data)}\n\n"


def _as_event(item: Event | ChatError) -> Event:
    if isinstance(item, ChatError):
        return Event("error", {"status": item.status, "detail": str(item)})
    return item
