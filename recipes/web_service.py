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
from fastapi import Body, FastAPI, Header, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine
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
_MAX_KEY_LENGTH = 255
_CONFLICT = (
    "Another turn was stored first. Send your message again if it has an Idempotency-Key. "
    "If it has none, read the session first: that turn may be your own earlier try."
)
_SESSIONS = sql.Table(
    "agent_sessions",
    sql.MetaData(),
    sql.Column("id_hash", sql.String(64), primary_key=True),
    sql.Column("revision", sql.Integer, nullable=False),
    sql.Column("state", sql.LargeBinary, nullable=False),
)
_REPLIES = sql.Table(  # One row for each turn that came with an Idempotency-Key.
    "agent_replies",
    sql.MetaData(),
    sql.Column("id_hash", sql.String(64), primary_key=True),
    sql.Column("key_hash", sql.String(64), primary_key=True),
    sql.Column("content_hash", sql.String(64), nullable=False),
    sql.Column("reply", sql.LargeBinary, nullable=False),  # PostgreSQL's text cannot hold a NUL.
)


def create_app(model: ChatCompletionClient, engine: AsyncEngine) -> FastAPI:
    app = FastAPI()
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_MAX_BODY_BYTES)

    @app.post("/sessions/{id}/messages")
    async def take_turn(
        id: str,
        content: Annotated[str, Body(embed=True, pattern=r"\S")],
        key: Annotated[str | None, Header(alias="Idempotency-Key")] = None,
    ) -> Any:
        if key is not None and not 0 < len(key) <= _MAX_KEY_LENGTH:
            raise HTTPException(422, f"An Idempotency-Key has 1 to {_MAX_KEY_LENGTH} characters.")

        # Load. The row comes before the key, so a turn that is stored between them is seen.
        row = await _fetch(engine, id)
        if answer := await _earlier_answer(engine, id, key, content):
            return answer
        agent = build_agent(model)
        await restore(agent, row.state, allow_changes=True)  # Sessions outlive edits to the prompt.

        # Run, with no database connection held.
        try:
            reply = await ask(agent, content)
        except Exception as error:
            logging.error("The model call failed: %s", explain(error))
            failure = HTTPException(502, "The model call failed. Nothing was stored.")
        else:
            # Save, unless another turn was saved since the load.
            state = await snapshot(agent)
            async with engine.begin() as connection:
                if await _store_state(connection, id, row.revision, state):
                    await _store_reply(connection, id, key, content, reply)
                    return {"reply": reply}
            await _fetch(engine, id)  # A 404 if the session was deleted meanwhile.
            failure = HTTPException(409, _CONFLICT)

        # This try stored nothing, but another with the same key may have.
        if answer := await _earlier_answer(engine, id, key, content):
            return answer
        raise failure

    @app.post("/sessions", status_code=201)
    async def create_session() -> Any:
        id, state = secrets.token_urlsafe(32), await snapshot(build_agent(model))
        async with engine.begin() as connection:
            row = {"id_hash": _hash(id), "revision": 0, "state": state}
            await connection.execute(_SESSIONS.insert().values(row))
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
        async with engine.begin() as connection:
            if not (await connection.execute(_SESSIONS.delete().where(_is(id)))).rowcount:
                raise HTTPException(404, "No such session.")
            if await _exists(connection, _REPLIES):
                await connection.execute(_REPLIES.delete().where(_is(id, _REPLIES)))

    @app.exception_handler(RequestValidationError)
    async def refuse(request: Request, error: RequestValidationError) -> JSONResponse:
        # FastAPI's own answer echoes the input, and fails on one that JSON cannot carry.
        return JSONResponse({"detail": 'Send JSON with some text: {"content": "Hello"}.'}, 422)

    @app.exception_handler(StateError)
    async def report(request: Request, error: StateError) -> JSONResponse:
        return JSONResponse({"detail": f"The session was left as it was: {error}"}, 500)

    @app.exception_handler(sql.exc.OperationalError)
    @app.exception_handler(sql.exc.InterfaceError)
    @app.exception_handler(sql.exc.TimeoutError)  # No connection of the pool came free.
    async def apologize(request: Request, error: Exception) -> JSONResponse:
        logging.error("The database failed: %s", explain(getattr(error, "orig", error)))
        detail = "The database is not available. Try again, with the same Idempotency-Key."
        return JSONResponse({"detail": detail}, 503)

    return app


# ---- The database ----


def _hash(text: str) -> str:
    """The id is a credential, so the database holds only its hash."""
    return hashlib.sha256(text.encode()).hexdigest()


def _is(id: str, table: sql.Table = _SESSIONS) -> sql.ColumnElement[bool]:
    return table.c.id_hash == _hash(id)


async def _fetch(engine: AsyncEngine, id: str) -> Any:
    async with engine.connect() as connection:
        row = (await connection.execute(_SESSIONS.select().where(_is(id)))).first()
    if row is None:
        raise HTTPException(404, "No such session.")
    return row


async def _store_state(connection: AsyncConnection, id: str, revision: int, state: bytes) -> bool:
    update = _SESSIONS.update().where(_is(id), _SESSIONS.c.revision == revision)
    result = await connection.execute(update.values(state=state, revision=revision + 1))
    return bool(result.rowcount)


async def _store_reply(
    connection: AsyncConnection, id: str, key: str | None, content: str, reply: str
) -> None:
    if key is not None:
        hashes = {"id_hash": _hash(id), "key_hash": _hash(key), "content_hash": _hash(content)}
        await connection.execute(_REPLIES.insert().values(**hashes, reply=reply.encode()))


async def _earlier_answer(
    engine: AsyncEngine, id: str, key: str | None, content: str
) -> dict[str, str] | None:
    if key is None:
        return None
    select = _REPLIES.select().where(_is(id, _REPLIES), _REPLIES.c.key_hash == _hash(key))
    async with engine.begin() as connection:
        await _make_table(connection, _REPLIES)  # On first use, whoever made the engine.
        row = (await connection.execute(select)).first()
    if row is None:
        return None
    if row.content_hash != _hash(content):
        raise HTTPException(422, "This Idempotency-Key was used with other content. Use a new one.")
    return {"reply": row.reply.decode()}


async def _exists(connection: AsyncConnection, table: sql.Table) -> bool:
    return await connection.run_sync(lambda sync: sql.inspect(sync).has_table(table.name))


async def _make_table(connection: AsyncConnection, table: sql.Table) -> None:
    if await _exists(connection, table):
        return
    if connection.dialect.name == "postgresql":  # Its IF NOT EXISTS can fail when workers race.
        await connection.execute(sql.text("SELECT pg_advisory_xact_lock(hashtext('agents'))"))
    await connection.execute(sql.schema.CreateTable(table, if_not_exists=True))


async def open_database(url: str) -> AsyncEngine:
    """Connect to postgresql://, postgres:// or sqlite:///FILE, and make the table of sessions."""
    scheme, _, rest = url.partition("://")
    options: dict[str, Any] = {"pool_pre_ping": True, "hide_parameters": True}
    if scheme in ("postgresql", "postgres"):
        address = sql.make_url(f"postgresql+psycopg://{rest}")
        options["connect_args"] = {"prepare_threshold": None}  # For transaction poolers.
    elif scheme == "sqlite" and len(rest) > 1 and "?" not in rest:
        address = sql.make_url(f"sqlite+aiosqlite://{rest}?timeout=30")
        if address.database == ":memory:":  # It lives in one connection, so requests take turns.
            options |= {"poolclass": sql.AsyncAdaptedQueuePool, "pool_size": 1, "max_overflow": 0}
        else:
            Path(str(address.database)).touch(mode=0o600)  # The name as SQLAlchemy reads it.
    else:
        raise ValueError("DATABASE_URL must be postgresql://..., postgres://... or sqlite:///FILE")
    engine = create_async_engine(address, **options)
    async with engine.begin() as connection:
        await _make_table(connection, _SESSIONS)
    return engine


async def _main() -> None:
    parser = argparse.ArgumentParser(description="Serve saved chats over HTTP, on loopback.")
    parser.add_argument("--offline", action="store_true", help="use the stand-in model")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    model = choose_model(args.offline, required=True)  # This reads .env too.
    engine = await open_database(os.getenv("DATABASE_URL", "").strip() or "sqlite:///sessions.db")
    try:
        if engine.url.database == ":memory:":
            raise ValueError("DATABASE_URL must name a file: sessions in memory would be lost")
        # No access log: every path holds a session's id.
        config = uvicorn.Config(create_app(model, engine), "127.0.0.1", args.port, access_log=False)
        await uvicorn.Server(config).serve()
        await asyncio.sleep(0)  # uvicorn passes Ctrl-C on. It must land here, not in the cleanup.
    finally:
        await engine.dispose()
        await model.close()


if __name__ == "__main__":
    run_program(_main())
