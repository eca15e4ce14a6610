"""The HTTP routes over Chats, with their bodies and their streams."""

import asyncio
import json
import logging
import re
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

import fastapi
from fastapi import Depends, FastAPI, Header, Query, params
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field, StrictBool, StrictInt, model_validator
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.routing import Route

from _state_persistence.errors import StateError
from _state_persistence.saved_tree import Json, to_json

from ._chats.chat_errors import ChatError, as_chat_error, as_chat_errors, no_such_chat
from ._chats.public_stream import without_images
from ._chats.requests import MAX_DECISIONS, Decision, Request
from ._chats.turn import ACCEPTED
from ._chats.view import View
from ._database.outages import OUTAGES
from ._database.reads import Chat
from ._database.writes import create
from .chats import Chats, Event, Events, read_events

_MAX_BODY_BYTES = 2**20
_RANDOM_ID = re.compile(r"[A-Za-z0-9_-]{43}")  # As secrets.token_urlsafe(32) makes one.
_SILENT_SECONDS = 15  # Proxies close a stream that is idle for longer.
_EVENT_STREAM = "text/event-stream"
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The last is nginx's.
_SILENCE = Event("", {})
_Dependency = Callable[..., Any]
_IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key")]
_Accept = Annotated[str, Header()]
_Text = Annotated[str, Field(min_length=0)]  # With any constraint, a lone surrogate is refused.
_Digits = Annotated[str, Field(pattern=r"^[0-9]{1,18}$")]  # As the header Chat-Version gives them.


class WebChats(Chats):
    """Chats with what only HTTP needs: random ids, and a refusal before a stream begins."""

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
        """Take a request, or a stored turn by its id. A refusal at once gets its plain status."""
        chat = await self._chat(id, user)
        if isinstance(request, str):
            events = await self._start_a_retry(chat, request)
        else:
            events = self._start(chat, request)
        if _EVENT_STREAM not in accept.lower():
            [done] = [event async for event in read_events(events) if event.name == "done"]
            return AnyTextResponse(done.data)
        if isinstance(first := await events.get(), ChatError):
            raise first
        lines = _lines(first, events)
        return StreamingResponse(lines, media_type=_EVENT_STREAM, headers=_UNBUFFERED)

    def leave_interrupted_calls_to_approvers(self) -> None:
        self._builder.has_approvers = True

    async def _chat(self, id: str, user: str | None) -> Chat:
        """Return the chat. With no owner its id is its password, so an easy one is a 404."""
        if user is None and not _RANDOM_ID.fullmatch(id):
            raise no_such_chat()
        return await super()._chat(id, user)


# ---- The routes ----
def make_app(
    chats: WebChats,
    dependencies: Sequence[params.Depends] = (),
    user: _Dependency | None = None,
    approvers: Sequence[params.Depends] = (),
) -> FastAPI:
    if approvers:
        chats.leave_interrupted_calls_to_approvers()

    @asynccontextmanager
    async def lifespan(_app: object) -> AsyncIterator[None]:
        if user is None:  # Else build() needs a real user's name, so the first request checks it.
            await chats.check()
        async with chats:
            yield

    app = FastAPI(
        lifespan=lifespan,
        dependencies=dependencies,
        default_response_class=AnyTextResponse,
        # Its spans would hold each path, and so a session's id, which can be a password.
        telemetry={"tracing": False, "operation_spans": False, "logs": False},
    )
    app.state.chats = chats
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_MAX_BODY_BYTES)
    app.add_exception_handler(RequestValidationError, _answer_a_bad_request)
    for kind in (StateError, *OUTAGES):
        app.add_exception_handler(kind, _answer_an_error)
    _guard_the_docs(app)

    owner = _nobody if user is None else _checked(user)
    _add_sessions(app, chats, owner)
    decider = _named_in_the_query if user and approvers else owner
    _add_approvals(app, chats, owner, decider, approvers)
    if user:
        _add_lists(app, chats, owner, approvers)
    return app


def _add_sessions(app: FastAPI, chats: WebChats, owner: _Dependency) -> None:
    @app.post("/sessions", status_code=201)
    async def create_session(name: Annotated[Any, Depends(owner)]) -> Any:
        return {"id": await chats.create(name)}

    @app.post("/sessions/{id}/messages")
    async def take_turn(
        id: str,
        name: Annotated[Any, Depends(owner)],
        body: MessageBody,
        key: _IdempotencyKey = None,
        accept: _Accept = "",
    ) -> Any:
        return await chats.respond(id, name, body.as_request(key), accept)

    @app.get("/sessions/{id}")
    async def read_session(id: str, name: Annotated[Any, Depends(owner)]) -> Any:
        if (view := await chats.view(id, user=name)) is None:
            raise no_such_chat()
        # As a response, since FastAPI would first walk through each of the messages.
        return AnyTextResponse(_as_json(view), headers={"Chat-Version": str(view.version)})

    @app.delete("/sessions/{id}", status_code=204)
    async def delete_session(id: str, name: Annotated[Any, Depends(owner)]) -> None:
        await chats.delete(id, user=name)


def _as_json(view: View) -> Json:
    """Return the view without its photos, and without the keys that say nothing."""
    turns = [
        {**vars(turn), "messages": list(map(without_images, turn.messages))} for turn in view.turns
    ]
    more = {"running": view.running, "pending": view.pending, "turns": turns, "calls": view.calls}
    messages = [without_images(each) if "images" in each else each for each in view.messages]
    return {"messages": messages} | {name: value for name, value in more.items() if value}


def _add_approvals(
    app: FastAPI,
    chats: WebChats,
    owner: _Dependency,
    decider: _Dependency,
    approvers: Sequence[params.Depends],
) -> None:
    @app.post("/sessions/{id}/decisions", dependencies=approvers)
    async def decide(
        id: str,
        name: Annotated[Any, Depends(decider)],
        body: DecisionsBody,
        key: _IdempotencyKey = None,
        accept: _Accept = "",
    ) -> Any:
        return await chats.respond(id, name, body.as_request(key), accept)

    @app.post("/sessions/{id}/stop", status_code=204)
    async def stop(id: str, name: Annotated[Any, Depends(owner)]) -> None:
        await chats.stop(id, user=name)

    @app.post("/sessions/{id}/turns/{turn}/retry")
    async def retry(
        id: str, turn: str, name: Annotated[Any, Depends(owner)], accept: _Accept = ""
    ) -> Any:
        return await chats.respond(id, name, turn, accept)

    @app.delete("/sessions/{id}/turns/{turn}", status_code=204)
    async def dismiss(id: str, turn: str, name: Annotated[Any, Depends(owner)]) -> None:
        await chats.dismiss(id, turn, user=name)


def _add_lists(
    app: FastAPI, chats: WebChats, owner: _Dependency, approvers: Sequence[params.Depends]
) -> None:
    @app.get("/sessions")
    async def list_sessions(name: Annotated[Any, Depends(owner)]) -> Any:
        listed = await chats.list(name, limit=2**31 - 1)
        return AnyTextResponse({"sessions": [chat.id for chat in listed]})

    if approvers:

        @app.get("/pending", dependencies=approvers)
        async def list_pending() -> Any:
            return AnyTextResponse({"sessions": await chats.pending()})


def _guard_the_docs(app: FastAPI) -> None:
    """Put the app's dependencies on the docs. FastAPI adds them as routes that have none."""
    for route in list(app.router.routes):
        assert isinstance(route, Route)
        app.router.routes.remove(route)
        methods = ["GET", "HEAD"]
        app.add_api_route(route.path, route.endpoint, methods=methods, include_in_schema=False)


# ---- Whose session it is ----


async def _nobody() -> None:
    return None


def _checked(user: _Dependency) -> _Dependency:
    async def owner(name: Annotated[Any, Depends(user)]) -> str:
        if not (isinstance(name, str) and name):  # All such people would share one account.
            logging.error("The user dependency must return a name as a string that is not empty.")
            raise ChatError(500, "The login gave no user's name.")
        return name

    return owner


async def _named_in_the_query(user: Annotated[str, Query(min_length=1)]) -> str:
    return user


# ---- Errors ----


async def _answer_an_error(request: fastapi.Request, error: Exception) -> JSONResponse:
    """Answer with our own words. A traceback in the server's log could hold an API key."""
    chat_error = as_chat_error(error)
    return JSONResponse({"detail": chat_error.detail}, chat_error.status)


async def _answer_a_bad_request(request: fastapi.Request, error: Any) -> JSONResponse:
    """Answer 422. FastAPI's own answer echoes the input, and fails on what JSON cannot carry."""
    place, *names = error.errors()[0]["loc"]
    if place != "body":
        detail = f"The {place} value {'.'.join(map(str, names))} is missing or wrong."
    elif request.url.path.endswith("/decisions"):
        example = '{"decisions": [{"id": "...", "approve": true}]}'
        detail = f"Send JSON with some decisions, at most {MAX_DECISIONS}: {example}."
    else:
        detail = (
            'Send JSON with some text: {"content": "Hello"}. '
            'The only other keys are "replaces" and "version".'
        )
    return JSONResponse({"detail": detail}, 422)


# ---- Bodies ----


class MessageBody(BaseModel):
    content: Annotated[str, Field(pattern=r"\S")]
    replaces: StrictInt | None = None
    version: StrictInt | _Digits | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, body: Any) -> Any:
        """Refuse them with one error. pydantic would make one for each, and use much memory."""
        if isinstance(body, dict) and not body.keys() <= cls.model_fields.keys():
            raise ValueError("it has an unknown key")
        return body

    def as_request(self, key: str | None) -> Request:
        version = None if self.version is None else int(self.version)
        return Request.of_a_message(key, self.content, None, self.replaces, version)


class DecisionBody(BaseModel):
    id: _Text
    approve: StrictBool
    reason: _Text | None = None


class DecisionsBody(BaseModel):
    decisions: Annotated[list[DecisionBody], Field(min_length=1, max_length=MAX_DECISIONS)]

    def as_request(self, key: str | None) -> Request:
        decisions = [Decision(each.id, each.approve, each.reason or "") for each in self.decisions]
        return Request.of_decisions(key, decisions)


# ---- Answers ----


class AnyTextResponse(JSONResponse):
    """JSON that can hold a lone surrogate, as a call's arguments can. FastAPI's fails on one."""

    def render(self, content: Any) -> bytes:
        return to_json(content, fast=True)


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
