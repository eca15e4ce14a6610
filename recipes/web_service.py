"""Serve your agent or team over HTTP.

python -m state_persistence_recipes.web_service --build my_module:build

Any worker can serve any turn, because each request builds a fresh target, restores it from a
database row, runs it, and stores it again. Without --build, it serves the demo's agent.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from autogen_core.models import ChatCompletionClient
from fastapi import FastAPI, params
from sqlalchemy.ext.asyncio import AsyncEngine
from uvicorn.importer import import_from_string

from state_persistence import build_agent, choose_model, read_env, run_program

from ._chats.service import Build, Service
from ._shared.loading import Load
from ._web.command import arguments, serve
from ._web.routes import make_app
from .database import open_database as open_database


def create_service(
    build: Build,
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
    if isinstance(user, params.Depends):  # As people write the other two.
        user = user.dependency
    service = Service(build, engine, has_approvers=bool(approvers), load=load)
    return make_app(service, dependencies, user, approvers)


def create_app(model: ChatCompletionClient, engine: AsyncEngine) -> FastAPI:
    """Return create_service() for the demo's agent on this model."""
    return create_service(partial(build_agent, model), engine)


async def _main() -> None:
    args = arguments()
    read_env()  # Before the user's module is imported, which may make its model.
    async with AsyncExitStack() as stack:
        if args.build is None:
            model = choose_model(args.offline, required=True)
            stack.push_async_callback(model.close)
            build = partial(build_agent, model)
        else:
            build = import_from_string(args.build)
        engine = await open_database(
            os.getenv("DATABASE_URL", "").strip() or "sqlite:///sessions.db"
        )
        stack.push_async_callback(engine.dispose)
        await serve(Service(build, engine), args.host, args.port)


if __name__ == "__main__":
    run_program(_main())
