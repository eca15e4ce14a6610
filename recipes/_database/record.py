"""Read a chat's record, which has the public messages and the ended calls of each save."""

import json
from typing import NamedTuple

import sqlalchemy as sql

from _state_persistence.packing import PackedJson
from _state_persistence.saved_tree import Json

from .chat import Chat
from .photos import Columns, select_with_photos
from .tables import SAVES

# A field of a stored message. A message that was read from a state lacks this field.
BEGINS_A_TURN = "begins_a_turn"


class Save(NamedTuple):
    revision: int
    messages: list[Json]
    calls: list[Json]  # The attempts and denials of guarded calls that have ended.
    message_count: int | None  # Up to and with this save. None in a migrated chat.
    tool_has_begun: bool  # Whether a guarded tool has begun in the turn of this save.


async def read_record(chat: Chat, revision: int, start: int = 0) -> list[Save] | None:
    """Return the saves up to the revision, or None if they were replaced meanwhile.

    Saves that hold only some of the first `start` messages may come without those.
    """
    rows = await select_with_photos(chat, _record_query(chat, revision, start), ["messages"])
    if not rows or rows[-1]["revision"] != revision:
        return None
    return [
        Save(row["revision"], messages, calls, row["message_count"], row["tool_has_begun"])
        for row, messages, calls in zip(
            rows, _parsed(rows, "messages"), _parsed(rows, "calls"), strict=True
        )
    ]


def messages_in(saves: list[Save]) -> list[Json]:
    return [message for save in saves for message in save.messages]


def _parsed(rows: list[Columns], column: str) -> list[list[Json]]:
    """Return the column's JSON list for each row."""
    texts = [row[column] or b"[]" for row in rows]
    lists = json.loads(b"[%s]" % b",".join(texts))  # One call is faster than one for each row.
    return [
        text.unpack() if isinstance(text, PackedJson) else parsed
        for text, parsed in zip(texts, lists, strict=True)
    ]


def _record_query(chat: Chat, revision: int, start: int) -> sql.Executable:
    record = SAVES.c
    earlier = SAVES.alias().c
    last_skipped = sql.select(sql.func.coalesce(sql.func.max(earlier.revision), -1)).where(
        earlier.id_hash == chat.id_hash,
        earlier.message_count <= start,
        earlier.revision <= revision,
    )
    messages = sql.case((record.revision > last_skipped.scalar_subquery(), record.messages))
    query = sql.select(
        messages.label("messages"), *record["revision", "calls", "message_count", "tool_has_begun"]
    )
    return query.where(chat.owns(SAVES), record.revision <= revision).order_by(record.revision)
