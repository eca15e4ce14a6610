"""Serve your agent or team over HTTP.

python -m state_persistence_recipes.web_service --build my_module:build

Any worker can serve any turn, because each request builds a fresh target, restores it from a
database row, runs it, and stores it again. Without --build, it serves the demo's agent.
"""

import argparse
import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import uvicorn
from autogen_core.models import ChatCompletionClient
from fastapi import FastAPI, params
from sqlalchemy.ext.asyncio import AsyncEngine
from uvicorn.importer import import_from_string

from _state_persistence.block import Load
from state_persistence import build_agent, choose_model, read_env, run_program

from ._chats.builder import ServedBuild
from ._web.service_app import make_app
from ._web.web_chats import WebChats
from .database import open_database as open_database

# At a shutdown, clients get this long to read the rest, once the last turn has ended.
_SECONDS_FOR_READERS = 3


def create_service(
    build: ServedBuild,
    engine: AsyncEngine | str,
    *,
    dependencies: Sequence[params.Depends] = (),
    user: Callable[..., Any] | None = None,
    approvers: Sequence[params.Depends] = (),
    load: Load | None = None,
) -> FastAPI:
    """Return the FastAPI app that serves what build() makes, from an engine or a database's URL.

    `dependencies` guard each route, and `approvers` guard the decisions too. `user` is a dependency
    that names a session's owner. `load(target, data)` gets a state that does not fit the target.
    The app's start raises StateError for a build() that cannot be served.
    """
    # Accept Depends(login) too, which is how `dependencies` and `approvers` are written.
    if isinstance(user, params.Depends):
        user = user.dependency
    return make_app(WebChats(build, engine, load), dependencies, user, approvers)


def create_app(model: ChatCompletionClient, engine: AsyncEngine) -> FastAPI:
    """Return create_service() for the demo's agent on this model."""
    return create_service(partial(build_agent, model), engine)


# ---- The command ----


async def _main() -> None:
    args = _arguments()
    read_env()  # Before the user's module is imported, which may make its model.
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
        if engine.url.database == ":memory:":
            raise ValueError("DATABASE_URL must name a file: sessions in memory would be lost")
        chats = WebChats(build, engine)
        await chats.check()  # At uvicorn's start, a refusal would come with a traceback.
        config = uvicorn.Config(make_app(chats), args.host, args.port, access_log=False)
        await _Server(config).serve()
        # uvicorn passes Ctrl-C on as a cancel, which must arrive here and not in the cleanup.
        await asyncio.sleep(0)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Serve saved chats over HTTP.")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--build", metavar="MODULE:FUNCTION", help="what makes your agent or team")
    what.add_argument("--offline", action="store_true", help="use the stand-in model")
    parser.add_argument("--host", default="127.0.0.1", help="in a container, pass 0.0.0.0")
    parser.add_argument("--port", type=int, default=8000)
    return parser.parse_args()


class _Server(uvicorn.Server):
    """Hangs up at a shutdown. uvicorn would wait forever for a client that has stopped reading."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        assert isinstance(self.config.app, FastAPI)
        chats = self.config.app.state.chats
        stopping = asyncio.create_task(super().shutdown(sockets))
        idle_seconds = 0
        while not stopping.done():
            await asyncio.wait([stopping], timeout=1)
            idle_seconds = 0 if chats.has_running_turns else idle_seconds + 1
            if idle_seconds >= _SECONDS_FOR_READERS:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await stopping


if __name__ == "__main__":
    run_program(_main())
