"""RunningTurns that outlive their requests, and their events as JSON or as a stream."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, Response, StreamingResponse

from _state_persistence.text import to_json

from .._database.chats import Chat, Json
from .errors import Refusal, as_refusal
from .requests import Request
from .service import Service, found
from .turns import answer

_SILENT_SECONDS = 15  # Proxies close a stream that is idle for longer.
_EVENT_STREAM = "text/event-stream"
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The last is nginx's.
_LAST = ("done", "error")
_Events = asyncio.Queue[tuple[str, Json]]


class AnyTextResponse(JSONResponse):
    """FastAPI's own fails on half an emoji, which a call's arguments or a user's name can hold."""

    def render(self, content: Any) -> bytes:
        return to_json(content, fast=True)


class RunningTurns:
    """Each turn is a task of its own, so a client that hangs up cannot stop it after a tool ran."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.running: set[asyncio.Task[None]] = set()

    async def respond(self, chat: Chat, request: Request, accept: str) -> Response:
        events: _Events = asyncio.Queue()  # With no limit, so that no reader slows a turn.
        if (known := await _known_answer(chat, request)) is not None:
            events.put_nowait(("done", known))
        else:
            turn = asyncio.create_task(self._take(chat, request, events))
            self.running.add(turn)
            turn.add_done_callback(self.running.remove)
        if _EVENT_STREAM not in accept.lower():
            return await _as_json(events)
        return StreamingResponse(_lines(events), media_type=_EVENT_STREAM, headers=_UNBUFFERED)

    async def finish(self) -> None:
        while self.running:
            await asyncio.wait(self.running)

    async def _take(self, chat: Chat, request: Request, events: _Events) -> None:
        def emit(name: str, data: Json) -> None:
            events.put_nowait((name, data))

        try:
            emit("done", await answer(self.service, chat, request, emit))
        except (Exception, asyncio.CancelledError) as error:
            refusal = as_refusal(error)
            emit("error", {"status": refusal.status_code, "detail": refusal.detail})


async def _known_answer(chat: Chat, request: Request) -> Json | None:
    """Answer or refuse what needs no wait, so that it gets a plain status."""
    row = await found(chat, key=request.key)
    if not row.is_running:
        return request.answer_without_a_turn(row)
    reply = request.earlier_reply(row)
    # A call that is running looks like a pending one.
    return reply if row.pending is None else None


async def _as_json(events: _Events) -> Response:
    name = ""
    while name not in _LAST:
        name, data = await events.get()
    if name == "error":
        raise Refusal(data["status"], data["detail"])
    return AnyTextResponse(data)


async def _lines(events: _Events) -> AsyncIterator[str]:
    name = ""
    while name not in _LAST:
        # A timer, since a timeout around get() can lose an event.
        timer = asyncio.get_running_loop().call_later(_SILENT_SECONDS, events.put_nowait, ("", {}))
        try:
            name, data = await events.get()
        finally:
            timer.cancel()
        yield f"event: {name}\ndata: {json.dumps(data)}\n\n" if name else ": still here\n\n"
