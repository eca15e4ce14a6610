"""Read a chat's row, alone or with its requests. Each read shows one moment."""

from functools import cache
from typing import Any

import sqlalchemy as sql

from _state_persistence.saved_tree import from_json

from .chat import Chat
from .dialects import NOW
from .migrations import prepare_tables
from .photos import IS_OF_A_REQUEST, Columns, select_with_photos
from .request_state import ChatRow, ListedRequest, ReplyRow, StoredRequest, TurnRow
from .stored_text import unescaped
from .tables import HOLDS, IS_LIVE, PHOTOS, REPLIES, SAVES, SESSIONS, TURNS

_PACKED_COLUMNS = ["state", "request"]


async def read_row(chat: Chat, *, with_state: bool = False) -> ChatRow | None:
    """Return the chat's row, or None if there is no such chat."""
    stored = await read_request(chat, "", with_state=with_state)
    return stored.row if stored else None


async def read_request(
    chat: Chat, request_id: str, *, with_state: bool = False
) -> StoredRequest | None:
    """Return what is stored of the request, or None if there is no such chat."""
    results = await _select(chat, _query(with_state, with_each_turn=False), request_id)
    if not results:
        return None
    [found] = results
    turn = _turn_row(found) if found["turn_id"] else None
    return StoredRequest(_chat_row(found), _reply_row(found), turn)


async def read_turns(
    chat: Chat, *, with_state: bool = False
) -> tuple[ChatRow, list[ListedRequest]] | None:
    """Return the chat's row and the requests that have a stored turn, oldest first, or None."""
    results = await _select(chat, _query(with_state, with_each_turn=True))
    if not results:
        return None
    row = _chat_row(results[0])
    with_a_turn = [found for found in results if found["turn_id"]]
    return row, [ListedRequest(row, _reply_row(found), _turn_row(found)) for found in with_a_turn]


async def _select(chat: Chat, query: sql.Executable, request_id: str = "") -> list[Columns]:
    await prepare_tables(chat.engine)
    values = {"id_hash": chat.id_hash, "request_id": request_id}
    return await select_with_photos(chat, query, _PACKED_COLUMNS, values)


def _chat_row(found: Columns) -> ChatRow:
    return ChatRow(
        revision=found["revision"],
        title=found["title"] and unescaped(found["title"]),
        is_recorded=bool(found["is_recorded"]),
        message_count=found["message_count"],
        pending=_parsed(found["pending"]),
        saved_by=found["saved_by"],
        holder=found["holder"],
        is_held=bool(found["is_held"]),
        stored_turn_count=found["stored_turn_count"],
        has_request_photos=bool(found["has_request_photos"]),
        state=found.get("state", b""),
    )


def _reply_row(found: Columns) -> ReplyRow | None:
    if found["reply_status"] is None:
        return None
    return ReplyRow(
        status=found["reply_status"],
        content_hash=found["content_hash"],
        text=found["reply"].decode(),
        is_cut_off=bool(found["is_cut_off"]),
    )


def _turn_row(found: Columns) -> TurnRow:
    return TurnRow(
        id=found["turn_id"],
        holder=found["turn_holder"],
        status=found["turn_status"],
        is_live=bool(found["is_live"]),
        position=found["position"],
        tool_has_begun=bool(found["tool_has_begun"]),
        error=_parsed(found["error"]),
        words=_parsed(found.get("words")) or [],
        request=_parsed(found.get("request")) or {},
    )


def _parsed(column: bytes | None) -> Any:
    return from_json(column) if column else None


@cache  # To build the query takes longer than to run it.
def _query(with_state: bool, with_each_turn: bool) -> sql.Executable:
    session = SESSIONS.c
    record = SAVES.c
    reply = REPLIES.c
    turn = TURNS.c
    request_id: Any = turn.id if with_each_turn else sql.bindparam("request_id")
    covers_the_state = sql.and_(
        record.id_hash == session.id_hash,
        record.revision == session.revision,
        record.state_size == sql.func.length(session.state),
    )
    tables = (
        SESSIONS.outerjoin(HOLDS, HOLDS.c.id_hash == session.id_hash)
        .outerjoin(SAVES, covers_the_state)
        .outerjoin(TURNS, (turn.id_hash == session.id_hash) & (turn.id == request_id))
        .outerjoin(REPLIES, (reply.id_hash == session.id_hash) & (reply.key_hash == request_id))
    )
    is_a_turn_of_the_chat = TURNS.alias().c.id_hash == session.id_hash
    stored_turn_count = sql.select(sql.func.count()).where(is_a_turn_of_the_chat)
    has_request_photos = sql.exists().where(PHOTOS.c.id_hash == session.id_hash, IS_OF_A_REQUEST)
    query = sql.select(
        *session["revision", "title", "pending", "saved_by"],
        record.revision.is_not(None).label("is_recorded"),
        record.message_count,
        HOLDS.c.holder,
        (HOLDS.c.expires > NOW).label("is_held"),
        stored_turn_count.scalar_subquery().label("stored_turn_count"),
        has_request_photos.label("has_request_photos"),
        reply.status.label("reply_status"),
        *reply["content_hash", "reply", "is_cut_off"],
        *(turn[name].label(f"turn_{name}") for name in ("id", "holder", "status")),
        IS_LIVE.label("is_live"),
        *turn["position", "tool_has_begun", "error"],
    )
    if with_state:
        query = query.add_columns(session.state)
    if with_each_turn:
        query = query.add_columns(turn.words, turn.request).order_by(turn.number, turn.id)
    return query.select_from(tables).where(session.id_hash == sql.bindparam("id_hash"))
