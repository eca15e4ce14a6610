"""The FastAPI app: its start and end, its guards, and its answers to errors."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import fastapi
from fastapi import FastAPI, params
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.routing import Route

from _state_persistence.errors import StateError

from .._chats.chat_errors import as_chat_error
from .._chats.requests import MAX_DECISIONS
from .._database.outages import OUTAGES
from .access_log import IdFilter
from .responses import AnyTextResponse
from .routes import Dependency, add_routes
from .web_chats import WebChats

_MAX_BODY_BYTES = 2**20


def make_app(
    chats: WebChats,
    dependencies: Sequence[params.Depends] = (),
    user: Dependency | None = None,
    approvers: Sequence[params.Depends] = (),
) -> FastAPI:
    """Return the app that serves the chats. create_service() explains the arguments."""
    if approvers:
        chats.leave_interrupted_calls_to_approvers()

    id_filter = IdFilter()

    @asynccontextmanager
    async def lifespan(_app: object) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if user is None:
                stack.enter_context(id_filter.installed())
                await chats.check()  # With users, build() needs a name, so a request checks it.
            await stack.enter_async_context(chats)
            yield

    app = FastAPI(
        lifespan=lifespan,
        dependencies=dependencies,
        default_response_class=AnyTextResponse,
        # FastAPI's spans would hold each path, and so a session's id, which can be a password.
        telemetry={"tracing": False, "operation_spans": False, "logs": False},
    )
    app.state.chats = chats
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_MAX_BODY_BYTES)
    if user is None:  # An app that is mounted within another may get no lifespan.
        app.add_middleware(id_filter.around_each_request)
    app.add_exception_handler(RequestValidationError, _answer_a_bad_request)
    for kind in (StateError, *OUTAGES):
        app.add_exception_handler(kind, _answer_an_error)
    _guard_the_docs(app)

    add_routes(app, chats, user, approvers)
    return app


def _guard_the_docs(app: FastAPI) -> None:
    """Put the app's dependencies on the docs. FastAPI adds its docs with no guard."""
    for route in list(app.router.routes):
        assert isinstance(route, Route)
        app.router.routes.remove(route)
        methods = ["GET", "HEAD"]
        app.add_api_route(route.path, route.endpoint, methods=methods, include_in_schema=False)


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
