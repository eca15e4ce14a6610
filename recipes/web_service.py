"""Serve your agent or team over HTTP: python -m recipes.web_service --build my_module:build

Any worker can serve any turn, because each request builds a fresh target, restores it from a
database row, runs it, and stores it again. Without --build, it serves the demo's agent.
"""

import argparse
import asyncio
import json
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import sqlalchemy as sql
import uvicorn
from autogen_agentchat.base import ChatAgent, Team
from autogen_core.models import ChatCompletionClient
from fastapi import Body, FastAPI, Header, HTTPException, Request, params
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from sqlalchemy.ext.asyncio import AsyncEngine
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from uvicorn.importer import import_from_string

from state_persistence import StateError, _Build, _read_env, build_agent, choose_model, run_program

if not __package__:  # This file is run by its path. The imports below need a package.
    __package__, __path__ = __name__, [str(Path(__file__).parent)]

from ._web_keys import log_failure
from ._web_sessions import Sessions
from .database import open_database as open_database

_MAX_BODY_BYTES = 2**20
_MAX_KEY_LENGTH = 255
_SECONDS_FOR_READERS = 3  # At a shutdown, once the last turn has ended.
_OUTAGES = (
    sql.exc.OperationalError,
    sql.exc.InterfaceError,
    sql.exc.InternalError,  # Such as a server that has become read-only.
    sql.exc.TimeoutError,  # No connection of the pool came free.
)
_Event = tuple[str, dict[str, Any]]


def create_service(
    build: _Build[ChatAgent | Team],
    engine: AsyncEngine,
    *,
    dependencies: Sequence[params.Depends] = (),
) -> FastAPI:
    """The routes, for any agent or team. Racing turns of one session wait for each other."""
    return _create(Sessions(build, engine, waits=True), dependencies)


def create_app(model: ChatCompletionClient, engine: AsyncEngine) -> FastAPI:
    """The routes, for the demo's agent. It has no tools, so a turn that loses a race gets a 409."""
    return _create(Sessions(lambda: build_agent(model), engine, waits=False))


# ---- The routes ----


def _create(sessions: Sessions, dependencies: Sequence[params.Depends] = ()) -> FastAPI:
    turns = _Turns(sessions)
    app = FastAPI(lifespan=turns.lifespan, dependencies=dependencies)
    app.state.turns = turns
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_MAX_BODY_BYTES)
    for kind in (RequestValidationError, StateError, *_OUTAGES):
        app.add_exception_handler(kind, _answer_an_error)

    @app.post("/sessions", status_code=201)
    async def create_session() -> Any:
        return {"id": await sessions.create()}

    @app.post("/sessions/{id}/messages")
    async def take_turn(
        id: str,
        content: Annotated[str, Body(embed=True, pattern=r"\S")],
        key: Annotated[str | None, Header(alias="Idempotency-Key")] = None,
        accept: Annotated[str, Header()] = "",
    ) -> Any:
        if key is not None and not 0 < len(key) <= _MAX_KEY_LENGTH:
            raise HTTPException(422, f"An Idempotency-Key has 1 to {_MAX_KEY_LENGTH} characters.")
        events = await turns.start(id, content, key)
        return _as_a_stream(events) if "text/event-stream" in accept else await _as_json(events)

    @app.get("/sessions/{id}")
    async def read_session(id: str) -> Any:
        return {"messages": await sessions.read(id)}

    @app.delete("/sessions/{id}", status_code=204)
    async def delete_session(id: str) -> None:
        await sessions.delete(id)

    return app


async def _as_json(events: AsyncIterator[_Event]) -> dict[str, Any]:
    name, data = [event async for event in events][-1]
    if name == "error":
        raise HTTPException(data["status"], data["detail"])
    return data


def _as_a_stream(events: AsyncIterator[_Event]) -> StreamingResponse:
    lines = (f"event: {name}\ndata: {json.dumps(data)}\n\n" async for name, data in events)
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The second is nginx's.
    return StreamingResponse(lines, media_type="text/event-stream", headers=unbuffered)


# ---- Turns that outlive their requests ----


class _Turns:
    """Each turn is a task of its own, so a client that hangs up cannot stop it after a tool ran."""

    def __init__(self, sessions: Sessions) -> None:
        self.sessions = sessions
        self.running: set[asyncio.Task[str]] = set()

    async def start(self, id: str, content: str, key: str | None) -> AsyncIterator[_Event]:
        events: asyncio.Queue[_Event] = asyncio.Queue()  # With no limit, so no reader slows a turn.

        def emit(name: str, data: dict[str, Any]) -> None:
            events.put_nowait((name, data))

        if (reply := await self.sessions.check_request(id, content, key)) is not None:
            emit("done", {"reply": reply})
        else:
            turn = asyncio.create_task(self.sessions.take_turn(id, content, key, emit))
            self.running.add(turn)
            turn.add_done_callback(self.running.remove)
            turn.add_done_callback(lambda _: emit(*_outcome(turn)))
        return _until_the_last(events)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        await self.sessions.check_build()
        yield
        while self.running:
            await asyncio.wait(self.running)


async def _until_the_last(events: asyncio.Queue[_Event]) -> AsyncIterator[_Event]:
    name = ""
    while name not in ("done", "error"):
        name, data = await events.get()
        yield name, data


def _outcome(turn: asyncio.Task[str]) -> _Event:
    try:
        return "done", {"reply": turn.result()}
    except (Exception, asyncio.CancelledError) as error:
        status, detail = _status_and_detail(error)
        return "error", {"status": status, "detail": detail}


# ---- Errors ----


async def _answer_an_error(request: Request, error: Exception) -> JSONResponse:
    status, detail = _status_and_detail(error)
    return JSONResponse({"detail": detail}, status)


def _status_and_detail(error: Any) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        # FastAPI's own answer echoes the input, and fails on one that JSON cannot carry.
        place, *names = error.errors()[0]["loc"]
        if place == "body":
            return 422, 'Send JSON with some text: {"content": "Hello"}.'
        return 422, f"The {place} value {'.'.join(map(str, names))} is missing or wrong."
    if isinstance(error, StateError):
        return 500, f"The session was left as it was: {error}"
    if isinstance(error, _OUTAGES):
        log_failure("The database", getattr(error, "orig", error))
        return 503, "The database is not available. Try again, with the same Idempotency-Key."
    log_failure("The turn", error)
    return 500, "The turn failed. The server's log has the cause."


# ---- The command ----


class _Server(uvicorn.Server):
    """uvicorn's own shutdown waits forever for a client that has stopped reading."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        assert isinstance(self.config.app, FastAPI)
        stopping, idle_seconds = asyncio.create_task(super().shutdown(sockets)), 0
        while not stopping.done():
            await asyncio.wait([stopping], timeout=1)
            idle_seconds = 0 if self.config.app.state.turns.running else idle_seconds + 1
            if idle_seconds >= _SECONDS_FOR_READERS:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await stopping


async def _serve(sessions: Sessions, port: int) -> None:
    if sessions.engine.url.database == ":memory:":
        raise ValueError("DATABASE_URL must name a file: sessions in memory would be lost")
    await sessions.check_build()  # uvicorn would report it with a traceback.
    # No access log: every path holds a session's id.
    await _Server(uvicorn.Config(_create(sessions), "127.0.0.1", port, access_log=False)).serve()
    await asyncio.sleep(0)  # uvicorn passes Ctrl-C on. It must land here, not in the cleanup.


async def _main() -> None:
    parser = argparse.ArgumentParser(description="Serve saved chats over HTTP, on loopback.")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--build", metavar="MODULE:FUNCTION", help="what makes your agent or team")
    what.add_argument("--offline", action="store_true", help="use the stand-in model")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    _read_env()  # Before the user's module is imported, which may make its model.
    async with AsyncExitStack() as stack:
        if args.build is None:
            model = choose_model(args.offline, required=True)
            stack.push_async_callback(model.close)
            build = partial(build_agent, model)
        else:
            build = import_from_string(args.build)
        url = os.getenv("DATABASE_URL", "").strip() or "sqlite:///sessions.db"
        engine = await open_database(url)
        stack.push_async_callback(engine.dispose)
        await _serve(Sessions(build, engine, waits=args.build is not None), args.port)


if __name__ == "__main__":
    run_program(_main())
