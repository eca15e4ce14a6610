"""Lists of chats: those of one user, and those in which a call waits."""

import json
from dataclasses import dataclass
from datetime import datetime, timezone

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine

from _state_persistence.saved_tree import Json

from .connections import execute
from .dialects import NOW
from .migrations import prepare_tables
from .stored_text import escaped, unescaped
from .tables import HOLDS, SESSIONS


@dataclass(frozen=True)
class ChatSummary:
    """One line of a list of chats."""

    id: str
    title: str | None  # None if the chat has no text, or has had no turn since it was imported.
    used: datetime


async def summaries_of(
    engine: AsyncEngine, user: str, limit: int | None = None, offset: int = 0
) -> list[ChatSummary]:
    """Return a page of the user's chats, last used first."""
    await prepare_tables(engine)
    session = SESSIONS.c
    query = (
        sql.select(session.id, session.title, session.used)
        .where(session.owner == escaped(user))
        .order_by(session.used.desc(), session.id)
        .limit(limit)
        .offset(offset)
    )
    return [
        ChatSummary(
            id=unescaped(id),
            title=unescaped(title) if title else None,
            used=datetime.fromtimestamp(used, timezone.utc),
        )
        for id, title, used in await execute(engine, query)
    ]


async def waiting_chats(engine: AsyncEngine) -> list[Json]:
    """Return the owned chats in which a call waits, oldest first."""
    await prepare_tables(engine)
    session = SESSIONS.c
    # A call is saved as waiting before its tool starts. It runs while its saver holds the chat.
    is_held_by_the_saver = sql.exists().where(
        HOLDS.c.id_hash == session.id_hash,
        HOLDS.c.holder == session.saved_by,
        HOLDS.c.expires > NOW,
    )
    query = (
        sql.select(session.owner, session.id, session.pending)
        .where(session.pending.is_not(None), session.owner.is_not(None), ~is_held_by_the_saver)
        .order_by(session.used)
    )
    unfinished = [
        {"user": unescaped(owner), "id": unescaped(id), "pending": json.loads(pending)}
        for owner, id, pending in await execute(engine, query)
    ]
    return [chat for chat in unfinished if chat["pending"]]
