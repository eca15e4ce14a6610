"""A chat's record: for each save, its public messages and the way back to the state before it."""

import asyncio
import json
import sys
from typing import NamedTuple

import sqlalchemy as sql

from .chats import Chat, Json
from .engines import execute
from .tables import RECORDS

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAX_WINDOW_BITS = 30  # Enough for two states of the largest size.


class Save(NamedTuple):
    revision: int
    messages: list[Json]
    tool_has_begun: bool  # A guarded one, in the turn of this save.


async def read_record(chat: Chat, revision: int) -> list[Save] | None:
    """Return the saves up to the revision, or None if they were replaced meanwhile."""
    record = RECORDS.c
    query = sql.select(record.revision, record.messages, record.tool_has_begun)
    query = query.where(chat.owns(RECORDS), record.revision <= revision).order_by(record.revision)
    rows = (await execute(chat.engine, query)).all()
    if not rows or rows[-1].revision != revision:
        return None
    lists = json.loads(
        b"[" + b",".join(row.messages for row in rows) + b"]"
    )  # In one call: faster.
    return [Save(r.revision, each, r.tool_has_begun) for r, each in zip(rows, lists, strict=True)]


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
