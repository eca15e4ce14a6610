"""The FastAPI app."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any

import fastapi
from fastapi import Depends, FastAPI, Header, Query, params
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.routing import Route

from _state_persistence.errors import StateError

from .._chats.api_keys import calls_without_keys
from .._chats.errors import ChatError, as_chat_error
from .._chats.messages import without_images
from .._chats.requests import MAX_DECISIONS
from .._chats.running import RunningTurns
from .._chats.service import NO_SESSION, Service, View
from .._database.chats import Chat, Json, ids_of, waiting_chats
from .._database.waits import OUTAGES
from .bodies import DecisionsBody, MessageBody
from .streams import AnyTextResponse, respond

_MAX_BODY_BYTES = 2**20
_RANDOM_ID = re.compile(r"[A-Za-z0-9_-]{43}")  # As secrets.token_urlsafe(32) makes one.
_Dependency = Callable[..., Any]
_IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key")]
_Accept = Annotated[str, Header()]


def make_app(
    service: Service,
    dependencies: Sequence[params.Depends] = (),
    user: _Dependency | None = None,
    approvers: Sequence[params.Depends] = (),
) -> FastAPI:
    turns = RunningTurns(service)

    @asynccontextmanager
    async def lifespan(_app: object) -> AsyncIterator[None]:
        if user is None:  # Else build() needs a real user's name, so the first request checks it.
            await service.check_at_the_start()
        await service.engine()
        try:
            yield
        finally:
            await turns.close()

    app = FastAPI(
        lifespan=lifespan,
        dependencies=dependencies,
        default_response_class=AnyTextResponse,
        # Its spans would hold each path, and so a session's id, which can be a password.
        telemetry={"tracing": False, "operation_spans": False, "logs": False},
    )
    app.state.turns = turns
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_MAX_BODY_BYTES)
    app.add_exception_handler(RequestValidationError, _answer_a_bad_request)
    for kind in (StateError, *OUTAGES):
        app.add_exception_handler(kind, _answer_an_error)
    _guard_the_docs(app)

    owner = _nobody if user is None else _checked(user)
    _add_sessions(app, turns, owner)
    decider = _named_in_the_query if user and approvers else owner
    _add_approvals(app, turns, owner, decider, approvers)
    if user:
        _add_lists(app, service, owner, approvers)
    return app


def _add_sessions(app: FastAPI, turns: RunningTurns, owner: _Dependency) -> None:
    service = turns.service

    @app.post("/sessions", status_code=201)
    async def create_session(name: Annotated[Any, Depends(owner)]) -> Any:
        return {"id": await service.create(name)}

    @app.post("/sessions/{id}/messages")
    async def take_turn(
        id: str,
        name: Annotated[Any, Depends(owner)],
        body: MessageBody,
        key: _IdempotencyKey = None,
        accept: _Accept = "",
    ) -> Any:
        return await respond(turns, await _chat(service, id, name), body.as_request(key), accept)

    @app.get("/sessions/{id}")
    async def read_session(id: str, name: Annotated[Any, Depends(owner)]) -> Any:
        view = await service.view(await _chat(service, id, name))
        # As a response, since FastAPI would first walk through each of the messages.
        return AnyTextResponse(_as_json(view), headers={"Chat-Version": str(view.version)})

    @app.delete("/sessions/{id}", status_code=204)
    async def delete_session(id: str, name: Annotated[Any, Depends(owner)]) -> None:
        await service.delete(await _chat(service, id, name))


def _as_json(view: View) -> Json:
    body: Json = {"messages": [without_images(m) if "images" in m else m for m in view.messages]}
    if view.running:
        body["running"] = True
    if view.pending:
        body["pending"] = view.pending
    return body


def _add_approvals(
    app: FastAPI,
    turns: RunningTurns,
    owner: _Dependency,
    decider: _Dependency,
    approvers: Sequence[params.Depends],
) -> None:
    service = turns.service

    @app.post("/sessions/{id}/decisions", dependencies=approvers)
    async def decide(
        id: str,
        name: Annotated[Any, Depends(decider)],
        body: DecisionsBody,
        key: _IdempotencyKey = None,
        accept: _Accept = "",
    ) -> Any:
        return await respond(turns, await _chat(service, id, name), body.as_request(key), accept)

    @app.post("/sessions/{id}/stop", status_code=204)
    async def stop(id: str, name: Annotated[Any, Depends(owner)]) -> None:
        await turns.stop(await _chat(service, id, name))


def _add_lists(
    app: FastAPI, service: Service, owner: _Dependency, approvers: Sequence[params.Depends]
) -> None:
    @app.get("/sessions")
    async def list_sessions(name: Annotated[Any, Depends(owner)]) -> Any:
        return AnyTextResponse({"sessions": await ids_of(await service.engine(), name)})

    if approvers:

        @app.get("/pending", dependencies=approvers)
        async def list_pending() -> Any:
            chats = await waiting_chats(await service.engine())
            shown = [{**each, "pending": calls_without_keys(each["pending"])} for each in chats]
            return AnyTextResponse({"sessions": shown})


def _guard_the_docs(app: FastAPI) -> None:
    """Put the app's dependencies on the docs. FastAPI adds them as routes that have none."""
    for route in list(app.router.routes):
        assert isinstance(route, Route)
        app.router.routes.remove(route)
        app.add_api_route(
            route.path, route.endpoint, methods=["GET", "HEAD"], include_in_schema=False
        )


# ---- Whose session it is ----


async def _chat(service: Service, id: str, user: str | None) -> Chat:
    """Return the chat. With no owner its id is its password, so an easy one is a 404."""
    if user is None and not _RANDOM_ID.fullmatch(id):
        raise ChatError(404, NO_SESSION)
    return await service.chat(id, user)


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
    return JSONResponse({"detail": str(chat_error)}, chat_error.status)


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
