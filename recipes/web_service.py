"""A stateless chat service: python -m recipes.web_service [--offline] [--port N]

Any worker can serve any turn, because each request builds a fresh agent, restores it from a
database row, runs it, and stores it again.
"""

import argparse
import asyncio
import hashlib
import logging
import os
import secrets
from pathlib import Path
from typing import Annotated, Any

import sqlalchemy as sql
import uvicorn
from autogen_core.models import ChatCompletionClient
from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from state_persistence import (
    StateError,
    ask,
    build_agent,
    choose_model,
    explain,
    restore,
    run_program,
    snapshot,
)

_MAX_BODY_BYTES = 2**20
_SESSIONS = sql.Table(
    "agent_sessions",
    sql.MetaData(),
    sql.Column("id_hash", sql.String(64), primary_key=True),
    sql.Column("revision", sql.Integer, nullable=False),
    sql.Column("state", sql.LargeBinary, nullable=False),
)


def create_app(model: ChatCompletionClient, engine: AsyncEngine) -> FastAPI:
    app = FastAPI()
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_MAX_BODY_BYTES)

    @app.post("/sessions/{id}/messages")
    async def take_turn(id: str, content: Annotated[str, Body(embed=True, pattern=r"\S")]) -> Any:
        # Load. Sessions outlive edits to the system message, so changes are allowed.
        row = await _fetch(engine, id)
        agent = build_agent(model)
        await restore(agent, row.state, allow_changes=True)

        # Run, with no database connection held.
        try:
            reply = await ask(agent, content)
        except Exception as error:
            logging.error("The model call failed: %s", explain(error))
            raise HTTPException(502, "The model call failed. Nothing was stored.") from None

        # Save, unless another turn was saved since the load.
        update = _SESSIONS.update().where(_is(id), _SESSIONS.c.revision == row.revision)
        update = update.values(state=await snapshot(agent), revision=row.revision + 1)
        if not await _commit(engine, update):
            await _fetch(engine, id)  # A 404 if the session was deleted meanwhile.
            raise HTTPException(409, "Another turn was stored first. Send your message again.")
        return {"reply": reply}

    @app.post("/sessions", status_code=201)
    async def create_session() -> Any:
        id, state = secrets.token_urlsafe(32), await snapshot(build_agent(model))
        await _commit(engine, _SESSIONS.insert().values(id_hash=_hash(id), revision=0, state=state))
        return {"id": id}

    @app.get("/sessions/{id}")
    async def read_session(id: str) -> Any:
        agent = build_agent(model)
        await restore(agent, (await _fetch(engine, id)).state, allow_changes=True)
        history = (await agent.model_context.save_state())["messages"]
        said = [m for m in history if "source" in m and isinstance(m["content"], str)]
        return {"messages": [{"source": m["source"], "content": m["content"]} for m in said]}

    @app.delete("/sessions/{id}", status_code=204)
    async def delete_session(id: str) -> None:
        if not await _commit(engine, _SESSIONS.delete().where(_is(id))):
            raise HTTPException(404, "No such session.")

    @app.exception_handler(RequestValidationError)
    async def refuse(request: Request, error: RequestValidationError) -> JSONResponse:
        # FastAPI's own answer echoes the input, and fails on one that JSON cannot carry.
        return JSONResponse({"detail": 'Send JSON with some text: {"content": "Hello"}.'}, 422)

    @app.exception_handler(StateError)
    async def report(request: Request, error: StateError) -> JSONResponse:
        return JSONResponse({"detail": f"The session was left as it was: {error}"}, 500)

    return app


def _hash(id: str) -> str:
    """The id is a credential, so the database holds only its hash."""
    return hashlib.sha256(id.encode()).hexdigest()


def _is(id: str) -> sql.ColumnElement[bool]:
    return _SESSIONS.c.id_hash == _hash(id)


async def _fetch(engine: AsyncEngine, id: str) -> Any:
    async with engine.connect() as connection:
        row = (await connection.execute(_SESSIONS.select().where(_is(id)))).first()
    if row is None:
        raise HTTPException(404, "No such session.")
    return row


async def _commit(engine: AsyncEngine, statement: sql.Executable) -> int:
    """Run one statement in a transaction, and return how many rows it changed."""
    async with engine.begin() as connection:
        return (await connection.execute(statement)).rowcount


async def open_database(url: str) -> AsyncEngine:
    """Connect to postgresql://, postgres:// or sqlite:///FILE, and make the table."""
    scheme, _, rest = url.partition("://")
    if scheme in ("postgresql", "postgres"):
        url = f"postgresql+psycopg://{rest}"
    elif scheme == "sqlite" and len(rest) > 1 and "?" not in rest:
        Path(rest[1:]).touch(mode=0o600)
        url = f"sqlite+aiosqlite://{rest}?timeout=30"
    else:
        raise ValueError("DATABASE_URL must be postgresql://..., postgres://... or sqlite:///FILE")
    engine = create_async_engine(url, pool_pre_ping=True, hide_parameters=True)
    async with engine.begin() as connection:
        if scheme != "sqlite":  # There, IF NOT EXISTS can still fail when workers start at once.
            await connection.execute(sql.text("SELECT pg_advisory_xact_lock(hashtext('agents'))"))
        await connection.execute(sql.schema.CreateTable(_SESSIONS, if_not_exists=True))
    return engine


async def _main() -> None:
    parser = argparse.ArgumentParser(description="Serve saved chats over HTTP, on loopback.")
    parser.add_argument("--offline", action="store_true", help="use the stand-in model")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    model = choose_model(args.offline, required=True)  # This reads .env too.
    engine = await open_database(os.getenv("DATABASE_URL", "").strip() or "sqlite:///sessions.db")
    try:
        # No access log: every path holds a session's id.
        config = uvicorn.Config(create_app(model, engine), "127.0.0.1", args.port, access_log=False)
        await uvicorn.Server(config).serve()
        await asyncio.sleep(0)  # uvicorn passes Ctrl-C on. It must land here, not in the cleanup.
    finally:
        await engine.dispose()
        await model.close()


if __name__ == "__main__":
    run_program(_main())
