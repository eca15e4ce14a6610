"""Find a chat, and read its row and its record.

The record has, for each save, its public messages and the way back to the state before it.
"""

import asyncio
import hashlib
import json
import sys
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cache, cached_property
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine

from _state_persistence.saved_tree import Json, to_json

from .connections import execute
from .dialects import NOW
from .migrations import prepare_tables
from .tables import HOLDS, IS_LIVE, RECORDS, REPLIES, SESSIONS, TURNS, KeyStatus

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAX_WINDOW_BITS = 30  # Enough for two states of the largest size.
_JSON_COLUMNS = ("pending", "error", "words", "request")
_NO_TEXT = b"\xff"  # No UTF-8 has this byte, so no text has the hash of bytes that begin with it.


@dataclass
class Chat:
    """The database, the id and the owner by which a chat is found."""

    engine: AsyncEngine
    id: str
    user: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.id, str):
            raise TypeError(f"id must be a string, not a {type(self.id).__name__}")
        if self.user is not None:
            check_user(self.user)

    @cached_property
    def id_hash(self) -> str:
        return hash_of(self.id if self.user is None else [self.user, self.id])

    @property
    def conversation(self) -> object:
        """Return what tells this conversation from others in the check for shared agents."""
        url, options = self.engine.url, self.engine.get_execution_options()
        # With async_creator, the URL may say nothing about where the engine leads.
        store = self.engine.sync_engine if url.database in (None, "", ":memory:") else url
        return store, options.get("schema_translate_map") or {}, self.id_hash

    def owns(self, table: sql.Table) -> sql.ColumnElement[bool]:
        """Match this chat's rows of the table."""
        return table.c.id_hash == self.id_hash


def check_user(user: object) -> None:
    if not isinstance(user, str):
        raise TypeError(f"user must be a string, not a {type(user).__name__}")
    if not user:
        raise ValueError("user must not be empty")


def hash_of(value: str | list[Any]) -> str:
    """Return the SHA-256 of a text or a list. An id can be a password, so only this is stored."""
    if isinstance(value, str):
        return hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()
    text = json.dumps(value, ensure_ascii=False)
    return hashlib.sha256(_NO_TEXT + text.encode(errors="surrogatepass")).hexdigest()


def escaped(text: str) -> str:
    """Escape the text as JSON does, since a column holds neither a NUL nor half an emoji."""
    return to_json(text)[1:-1].decode()


def _unescaped(text: str) -> str:
    return str(json.loads(f'"{text}"'))


def _title(stored: str | None) -> str | None:
    return stored and _unescaped(stored)


# ---- One chat ----


@dataclass
class ChatRow:
    """All that is known of a chat, and of one request to it, at one moment."""

    revision: int
    title: str | None
    is_recorded: bool  # Whether the record of public messages covers this state.
    message_count: int | None  # None unless the record has it.
    pending: list[Json] | None  # None unless a turn is unfinished.
    saved_by: str | None  # The holder that saved the unfinished turn.
    holder: str | None
    is_running: bool  # Whether there is a hold that has not expired.
    turn_count: int  # Of its rows in agent_turns.
    # These are of the request's idempotency key, if it is stored.
    key_status: KeyStatus | None
    content_hash: str | None
    reply: bytes | None
    is_cut_off: bool | None
    # These are of the request's row in agent_turns, if it has one.
    turn_id: str | None
    turn_holder: str | None
    turn_status: str | None
    is_live: bool | None
    position: int | None
    tool_has_begun: bool | None
    error: Json | None
    # These can be large, so they are read only if they are asked for.
    words: list[Json] = field(default_factory=list)
    request: Json = field(default_factory=dict)
    state: bytes = b""  # Also empty in a new chat whose first turn has not begun.

    @property
    def turn_is_running(self) -> bool:
        return bool(self.is_running) and self.holder == self.turn_holder

    @property
    def turn_has_ended(self) -> bool:
        return not (self.turn_is_running or self.is_live)

    @property
    def edit_position(self) -> int | None:
        """Return the position that its request replaces, if that is an edit with nothing saved."""
        return self.request["replaces"] if self.key_status is None else None


async def read_row(chat: Chat, *, with_state: bool = False, turn: str = "") -> ChatRow | None:
    """Return the chat's row, with what is stored of the request that has this id, or None."""
    return next(iter(await _read_rows(chat, _row_query(with_state, False), turn)), None)


async def read_turns(chat: Chat, *, with_state: bool = False) -> list[ChatRow]:
    """Return the chat's row once for each stored request, oldest first, or once if it has none."""
    return await _read_rows(chat, _row_query(with_state, True))


async def _read_rows(chat: Chat, query: sql.Executable, turn: str = "") -> list[ChatRow]:
    await prepare_tables(chat.engine)
    rows, result = [], await execute(chat.engine, query, {"id_hash": chat.id_hash, "turn": turn})
    for found in result.mappings():
        decoded = {name: json.loads(found[name]) for name in _JSON_COLUMNS if found.get(name)}
        rows.append(ChatRow(**{**found, **decoded, "title": _title(found["title"])}))
    return rows


@cache  # To build it takes longer than to run it.
def _row_query(with_state: bool, with_each_turn: bool) -> sql.Executable:
    session, record, turn, others = SESSIONS.c, RECORDS.c, TURNS.c, TURNS.alias()
    id: Any = turn.id if with_each_turn else sql.bindparam("turn")
    covers_the_state = (record.revision == session.revision) & (
        record.state_size == sql.func.length(session.state)
    )
    tables = (
        SESSIONS.outerjoin(HOLDS, HOLDS.c.id_hash == session.id_hash)
        .outerjoin(RECORDS, (record.id_hash == session.id_hash) & covers_the_state)
        .outerjoin(TURNS, (turn.id_hash == session.id_hash) & (turn.id == id))
        .outerjoin(REPLIES, (REPLIES.c.id_hash == session.id_hash) & (REPLIES.c.key_hash == id))
    )
    turn_count = sql.select(sql.func.count()).where(others.c.id_hash == session.id_hash)
    query = sql.select(
        *session["revision", "title", "pending", "saved_by"],
        record.revision.is_not(None).label("is_recorded"),
        record.message_count,
        HOLDS.c.holder,
        sql.func.coalesce(HOLDS.c.expires > NOW, False).label("is_running"),
        turn_count.scalar_subquery().label("turn_count"),
        REPLIES.c.status.label("key_status"),
        *REPLIES.c["content_hash", "reply", "is_cut_off"],
        *(turn[name].label(f"turn_{name}") for name in ("id", "holder", "status")),
        IS_LIVE.label("is_live"),
        *turn["position", "tool_has_begun", "error"],
        *([turn.words, turn.request] if with_each_turn else []),
        *([session.state] if with_state else []),
    )
    query = query.select_from(tables).where(session.id_hash == sql.bindparam("id_hash"))
    return query.order_by(turn.number, turn.id) if with_each_turn else query


# ---- Many chats ----


@dataclass(frozen=True)
class ChatSummary:
    """One line of a list of chats."""

    id: str
    title: str | None  # None if the chat is empty, or has had no turn since it was imported.
    used: datetime


async def summaries_of(
    engine: AsyncEngine, user: str, limit: int | None = None, offset: int = 0
) -> list[ChatSummary]:
    """Return a page of the user's chats, last used first."""
    await prepare_tables(engine)
    session = SESSIONS.c
    query = sql.select(session.id, session.title, session.used).limit(limit).offset(offset)
    query = query.where(session.owner == escaped(user)).order_by(session.used.desc(), session.id)
    return [
        ChatSummary(_unescaped(id), _title(title), datetime.fromtimestamp(used, timezone.utc))
        for id, title, used in await execute(engine, query)
    ]


async def waiting_chats(engine: AsyncEngine) -> list[Json]:
    """Return the owned chats in which a call waits and no turn is running, oldest first."""
    await prepare_tables(engine)
    session = SESSIONS.c
    is_running = sql.exists().where(HOLDS.c.id_hash == session.id_hash, HOLDS.c.expires > NOW)
    query = (
        sql.select(session.owner, session.id, session.pending)
        .where(session.pending.is_not(None), session.owner.is_not(None), ~is_running)
        .order_by(session.used)
    )
    return [
        {"user": _unescaped(owner), "id": _unescaped(id), "pending": pending}
        for owner, id, calls in await execute(engine, query)
        if (pending := json.loads(calls))
    ]


# ---- The record ----


class Save(NamedTuple):
    revision: int
    messages: list[Json]
    calls: list[Json]  # Of the tools that need approval, those that have ended.
    message_count: int | None
    tool_has_begun: bool  # A guarded one, in the turn of this save.


async def read_record(chat: Chat, revision: int, start: int = 0) -> list[Save] | None:
    """Return the saves up to the revision, or None if they were replaced meanwhile.

    Saves that hold only some of the first `start` messages may come without those.
    """
    record, earlier = RECORDS.c, RECORDS.alias()
    last_skipped = sql.select(sql.func.coalesce(sql.func.max(earlier.c.revision), -1))
    last_skipped = last_skipped.where(
        earlier.c.id_hash == chat.id_hash,
        earlier.c.message_count <= start,
        earlier.c.revision <= revision,
    )
    messages = sql.case((record.revision > last_skipped.scalar_subquery(), record.messages))
    details = record["calls", "message_count", "tool_has_begun"]
    query = sql.select(record.revision, messages, *details)
    query = query.where(chat.owns(RECORDS), record.revision <= revision).order_by(record.revision)
    rows = (await execute(chat.engine, query)).all()
    if not rows or rows[-1].revision != revision:
        return None
    texts = (b"[%s,%s]" % (row[1] or b"[]", row.calls or b"[]") for row in rows)
    lists = json.loads(b"[%s]" % b",".join(texts))  # One call is faster.
    return [Save(row[0], *each, *row[3:]) for row, each in zip(rows, lists, strict=True)]


async def state_before(chat: Chat, revision: int, state: bytes) -> bytes | None:
    """Go back from the chat's present state to the one before this save. None if it is not kept."""
    query = sql.select(RECORDS.c.earlier_state).order_by(RECORDS.c.revision.desc())
    query = query.where(chat.owns(RECORDS), RECORDS.c.revision >= revision)
    differences = (await execute(chat.engine, query)).scalars().all()
    if not differences or None in differences:
        return None
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_BITS}
    try:
        for each in differences:
            state = zstd.decompress(each, _as_prefix(state), options)
            await asyncio.sleep(0)  # Other chats go on between the steps.
    except zstd.ZstdError:  # The state was changed by hand.
        return None
    return state


def difference(earlier: bytes, newer: bytes) -> bytes:
    """Return what state_before() needs to get the earlier state back from the newer one."""
    options: dict[int, int] = {
        zstd.CompressionParameter.compression_level: 1,
        zstd.CompressionParameter.enable_long_distance_matching: True,
        zstd.CompressionParameter.window_log: max(10, (len(earlier) + len(newer)).bit_length()),
        zstd.CompressionParameter.checksum_flag: True,
    }
    return zstd.compress(earlier, options=options, zstd_dict=_as_prefix(newer))


def _as_prefix(state: bytes) -> tuple[zstd.ZstdDict, int]:
    return zstd.ZstdDict(state, is_raw=True).as_prefix
