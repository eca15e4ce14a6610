"""What each request to the web service does: build a fresh target, load, run and save."""

import secrets
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sql
from autogen_agentchat.base import ChatAgent, Team
from fastapi import HTTPException
from sqlalchemy.ext.asyncio import AsyncEngine

from state_persistence import StateError, _Build, _built, _call, restore, snapshot

from . import database
from ._web_agents import Emit, check_servable, check_unshared, public_messages, run_turn
from ._web_keys import hide_keys, log_failure
from .database import _SESSIONS, _conversation, _hash, _is

_CONFLICT = (
    "Another turn was stored first. Send your message again if it has an Idempotency-Key. "
    "If it has none, read the session first: that turn may be your own earlier try."
)
_REPLIES = sql.Table(  # One row for each turn that came with an Idempotency-Key.
    "agent_replies",
    sql.MetaData(),
    sql.Column("id_hash", sql.String(64), primary_key=True),
    sql.Column("key_hash", sql.String(64), primary_key=True),
    sql.Column("content_hash", sql.String(64), nullable=False),
    sql.Column("reply", sql.LargeBinary, nullable=False),  # PostgreSQL's text cannot hold a NUL.
)


@dataclass
class Sessions:
    build: _Build[ChatAgent | Team]
    engine: AsyncEngine
    waits: bool  # Whether racing turns wait for each other. If not, the first to save wins.

    async def take_turn(self, id: str, content: str, key: str | None, emit: Emit) -> str:
        async with database._holding(self.engine, id) if self.waits else nullcontext() as hold:
            # The row comes before the key, so a turn that is stored between them is seen.
            row = await self._fetch(id)
            if (reply := await self._earlier_reply(id, content, key)) is not None:
                return reply
            try:
                async with self._built(id) as target:
                    await restore(target, row.state, allow_changes=True)  # Prompts get edited.
                    reply = await _run(target, content, emit)
                    state = await snapshot(target)
                also = None if key is None else _insert_reply(id, content, key, reply)
                await database._store(self.engine, id, state, over=row, hold=hold, also=also)
                return reply
            except database._OvertakenError:
                await self._check_exists(id)  # It may have been deleted meanwhile.
                failure = HTTPException(409, _CONFLICT)
            except HTTPException as error:
                failure = error

        # This try stored nothing, but another with the same key may have.
        if (reply := await self._earlier_reply(id, content, key)) is not None:
            return reply
        raise failure

    async def check_request(self, id: str, content: str, key: str | None) -> str | None:
        """Refuse what can be refused with no wait. Return the reply of a key that has one."""
        await self._check_exists(id)
        if key is not None:  # On first use, whoever made the engine.
            await database._make_table(self.engine, _REPLIES)
        return await self._earlier_reply(id, content, key)

    async def check_build(self) -> None:
        check_servable(target := await _call(self.build))
        check_unshared(target, await _call(self.build))

    async def create(self) -> str:
        id = secrets.token_urlsafe(32)
        async with self._built(id, is_new=True) as target:
            check_servable(target)  # An app that is mounted within another has no start.
            await database._store(self.engine, id, await snapshot(target))
        return id

    async def read(self, id: str) -> list[dict[str, str]]:
        row = await self._fetch(id)
        async with self._built(id) as target:
            await restore(target, row.state, allow_changes=True)
            return await public_messages(target)

    async def delete(self, id: str) -> None:
        async with database._transaction(self.engine) as connection:
            if not (await connection.execute(_SESSIONS.delete().where(_is(id)))).rowcount:
                raise HTTPException(404, "No such session.")
            if await database._has_table(connection, _REPLIES):
                await connection.execute(_REPLIES.delete().where(_is(id, _REPLIES)))

    def _built(self, id: str, is_new: bool = False) -> Any:
        return _built(self._build_or_log, _conversation(self.engine, id), is_new)

    async def _build_or_log(self) -> ChatAgent | Team:
        try:
            return await _call(self.build)
        except Exception as error:  # Its traceback could hold a key.
            log_failure("build()", error)
            raise StateError("build() failed. The server's log has the cause.") from None

    async def _check_exists(self, id: str) -> None:
        await self._fetch(id, _SESSIONS.c.revision)  # Not the state, which can be large.

    async def _fetch(self, id: str, columns: Any = _SESSIONS) -> Any:
        if (row := await database._fetch(self.engine, id, columns)) is None:
            raise HTTPException(404, "No such session.")
        return row

    async def _earlier_reply(self, id: str, content: str, key: str | None) -> str | None:
        if key is None:
            return None
        select = _REPLIES.select().where(_is(id, _REPLIES), _REPLIES.c.key_hash == _hash(key))
        row = (await database._execute(self.engine, select)).first()
        if row is None:
            return None
        if row.content_hash != _hash(content):
            reuse = "This Idempotency-Key was used with other content. Use a new one."
            raise HTTPException(422, reuse)
        return str(row.reply.decode())


async def _run(target: ChatAgent | Team, content: str, emit: Emit) -> str:
    hide_keys(target)
    try:
        return await run_turn(target, content, emit)
    except Exception as error:
        log_failure("The model call", error)
        raise HTTPException(502, "The model call failed. Nothing was stored.") from None


def _insert_reply(id: str, content: str, key: str, reply: str) -> sql.Insert:
    hashes = {"id_hash": _hash(id), "key_hash": _hash(key), "content_hash": _hash(content)}
    return _REPLIES.insert().values(**hashes, reply=reply.encode())
