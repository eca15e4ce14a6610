"""An answer as JSON, or as a stream of server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, Response, StreamingResponse

from _state_persistence.saved_tree import to_json

from .._chats.chat_errors import ChatError
from .._chats.public_stream import without_images
from .._chats.turn import ACCEPTED
from .._chats.view import View
from ..chats import Event, Events, read_events

_SILENT_SECONDS = 15  # Proxies close a stream that is idle for longer.
_EVENT_STREAM = "text/event-stream"
# X-Accel-Buffering tells nginx to pass each event on at once.
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_SILENCE = Event("", {})


class AnyTextResponse(JSONResponse):
    """JSON that can hold half an emoji, as a call's arguments can. FastAPI's own JSON cannot."""

    def render(self, content: Any) -> bytes:
        return to_json(content, fast=True)


async def turn_response(events: Events, accept: str) -> Response:
    """Answer as the Accept header asks. A turn that is refused at once gets its plain status."""
    if _EVENT_STREAM not in accept.lower():
        [done] = [event async for event in read_events(events) if event.name == "done"]
        return AnyTextResponse(done.data)
    first = await events.get()
    if isinstance(first, ChatError):
        raise first
    return StreamingResponse(_lines(first, events), media_type=_EVENT_STREAM, headers=_UNBUFFERED)


def view_response(view: View) -> Response:
    """Answer with the view, without its photos and without the fields that are empty."""
    messages = [without_images(each) if "images" in each else each for each in view.messages]
    turns = [
        {**vars(turn), "messages": list(map(without_images, turn.messages))} for turn in view.turns
    ]
    optional = {
        "running": view.running,
        "pending": view.pending,
        "turns": turns,
        "calls": view.calls,
    }
    body = {"messages": messages} | {name: value for name, value in optional.items() if value}
    # As a response, since FastAPI would first walk through each of the messages.
    return AnyTextResponse(body, headers={"Chat-Version": str(view.version)})


async def _lines(event: Event, events: Events) -> AsyncIterator[str]:
    while True:
        if event is _SILENCE:
            yield ": still here\n\n"
        elif event.name != ACCEPTED:
            yield f"event: {event.name}\ndata: {json.dumps(event.data)}\n\n"
        if event.name in ("done", "error"):
            return
        # A timer, since a timeout around get() can lose an event.
        timer = asyncio.get_running_loop().call_later(_SILENT_SECONDS, events.put_nowait, _SILENCE)
        try:
            event = _as_event(await events.get())
        finally:
            timer.cancel()


def _as_event(item: Event | ChatError) -> Event:
    if isinstance(item, ChatError):
        return Event("error", {"status": item.status, "detail": item.detail})
    return item
