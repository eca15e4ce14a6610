"""A chat's address in the database, and what can be read under it."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine

from _state_persistence.text import to_json

from .engines import execute, now
from .tables import CHATS, HOLDS, RECORDS, REPLIES, SESSIONS, UNFINISHED, make_tables

Json = dict[str, Any]
_NO_TEXT = b"\xff"  # No UTF-8 has this byte, so no text has the hash of bytes that begin with it.


@dataclass
class Chat:
    engine: AsyncEngine
    id: str
    user: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.id, str):
            raise TypeError(f"id must be a string, not a {type(self.id).__name__}")
        if self.user is not None:
            check_user(self.user)

    @cached_property
    def key(self) -> str:
        return hash_of(self.id if self.user is None else [self.user, self.id])

    @property
    def conversation(self) -> object:
        return self.engine.url, self.key

    def owns(self, table: sql.Table) -> sql.ColumnElement[bool]:
        return table.c.id_hash == self.key


def check_user(user: object) -> None:
    if not isinstance(user, str):
        raise TypeError(f"user must be a string, not a {type(user).__name__}")
    if not user:
        raise ValueError("user must not be empty")


def hash_of(value: str | list[Any]) -> str:
    """An id can be a credential, so the database finds a chat by its hash."""
    if isinstance(value, str):
        return hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()
    text = json.dumps(value, ensure_ascii=False)
    return hashlib.sha256(_NO_TEXT + text.encode(errors="surrogatepass")).hexdigest()


def escaped(text: str) -> str:
    """As within JSON's quotes, since a column of text holds neither a NUL nor half an emoji."""
    return to_json(text)[1:-1].decode()


def _unescaped(text: str) -> str:
    return str(json.loads(f'"{text}"'))


# ---- One chat ----


@dataclass
class Row:
    """All that is known of a chat at one moment."""

    revision: int
    state: bytes  # Empty unless it was asked for, since it can be large.
    is_recorded: bool  # Whether the record of public messages covers this state.
    pending: list[Json] | None  # None unless a turn is unfinished.
    saved_by: str | None  # The holder that saved the unfinished turn.
    holder: str | None
    is_running: bool  # Whether there is a hold that has not expired.
    content_hash: str | None  # These two are of the Idempotency-Key that was asked for.
    reply: bytes | None


async def read_row(chat: Chat, *, with_state: bool = False, key: str | None = None) -> Row | None:
    await make_tables(chat.engine)
    query = _row_query(str(now(chat.engine)), with_state)
    values = {"id_hash": chat.key, "key_hash": "" if key is None else hash_of(key)}
    if (found := (await execute(chat.engine, query, values)).mappings().first()) is None:
        return None
    fields = {"state": b"", **found}
    fields["pending"] = found["pending"] and json.loads(found["pending"])
    return Row(**fields)


@cache  # To build it takes longer than to run it.
def _row_query(clock: str, with_state: bool) -> sql.Executable:
    session = SESSIONS.c
    covers = RECORDS.c.state_size == sql.func.length(session.state)
    last_record = sql.select(covers & (RECORDS.c.revision == session.revision))
    last_record = last_record.where(RECORDS.c.id_hash == session.id_hash).correlate(SESSIONS)
    last_record = last_record.order_by(RECORDS.c.revision.desc()).limit(1)
    is_the_key = REPLIES.c.key_hash == sql.bindparam("key_hash")
    tables = (
        SESSIONS.outerjoin(UNFINISHED, is_current(UNFINISHED))
        .outerjoin(HOLDS, HOLDS.c.id_hash == session.id_hash)
        .outerjoin(REPLIES, (REPLIES.c.id_hash == session.id_hash) & is_the_key)
    )
    query = sql.select(
        session.revision,
        sql.func.coalesce(last_record.scalar_subquery(), False).label("is_recorded"),
        UNFINISHED.c.pending,
        UNFINISHED.c.holder.label("saved_by"),
        HOLDS.c.holder,
        sql.func.coalesce(HOLDS.c.expires > sql.literal_column(clock), False).label("is_running"),
        REPLIES.c.content_hash,
        REPLIES.c.reply,
        *([session.state] if with_state else []),
    )
    return query.select_from(tables).where(session.id_hash == sql.bindparam("id_hash"))


def is_current(table: sql.Table) -> sql.ColumnElement[bool]:
    """Whether the table's row describes a session as it is now."""
    return (table.c.id_hash == SESSIONS.c.id_hash) & (table.c.revision == SESSIONS.c.revision)


async def read_record(chat: Chat, revision: int) -> list[Json] | None:
    """The public messages up to the revision. None if the record was replaced meanwhile."""
    query = sql.select(RECORDS.c.revision, RECORDS.c.messages).order_by(RECORDS.c.revision)
    query = query.where(chat.owns(RECORDS), RECORDS.c.revision <= revision)
    rows = (await execute(chat.engine, query)).all()
    if not rows or rows[-1].revision != revision:
        return None
    turns = json.loads(b"[" + b",".join(messages for _, messages in rows) + b"]")
    return [message for turn in turns for message in turn]


# ---- Many chats ----


async def ids_of(engine: AsyncEngine, user: str) -> list[str]:
    await make_tables(engine)
    query = sql.select(CHATS.c.id).join(SESSIONS, SESSIONS.c.id_hash == CHATS.c.id_hash)
    query = query.where(CHATS.c.owner == escaped(user)).order_by(CHATS.c.used.desc())
    return [_unescaped(id) for id in (await execute(engine, query)).scalars()]


async def waiting_chats(engine: AsyncEngine) -> list[Json]:
    """The owned chats in which a call waits and no turn is running, oldest first."""
    await make_tables(engine)
    is_running = (HOLDS.c.id_hash == CHATS.c.id_hash) & (HOLDS.c.expires > now(engine))
    query = (
        sql.select(CHATS.c.owner, CHATS.c.id, UNFINISHED.c.pending)
        .join_from(UNFINISHED, SESSIONS, is_current(UNFINISHED))
        .join(CHATS, CHATS.c.id_hash == SESSIONS.c.id_hash)
        .where(CHATS.c.owner.is_not(None), ~sql.exists().where(is_running))
        .order_by(CHATS.c.used)
    )
    return [
        {"user": _unescaped(owner), "id": _unescaped(id), "pending": pending}
        for owner, id, calls in await execute(engine, query)
        if (pending := json.loads(calls))
    ]
