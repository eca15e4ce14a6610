"""A chat's earlier states, from which edits start. Each is kept as a difference from the next."""

import asyncio
import sys
from typing import Any

import sqlalchemy as sql

from _state_persistence.packing import photo_hashes_in, with_photos

from .chat import Chat
from .connections import execute
from .photos import MissingPhotoError, read_photos
from .tables import SAVES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAX_WINDOW_BITS = 30  # Enough for two states of the largest size.


async def state_before(chat: Chat, revision: int, state: bytes) -> bytes | None:
    """Go back from the chat's present state to the state before this save, if that is kept."""
    differences = await _differences_since(chat, revision)
    if not differences or None in differences:
        return None
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_BITS}
    try:
        for each in differences:
            state = zstd.decompress(each, _as_prefix(state), options)
            await asyncio.sleep(0)  # Other chats go on between the steps.
    except zstd.ZstdError:  # The state was changed by hand.
        return None
    try:
        return with_photos(state, await read_photos(chat, set(photo_hashes_in(state))))
    except MissingPhotoError:
        if await _differences_since(chat, revision):
            raise
        return None  # The chat was deleted meanwhile.


async def _differences_since(chat: Chat, revision: int) -> list[Any]:
    query = sql.select(SAVES.c.earlier_state).order_by(SAVES.c.revision.desc())
    query = query.where(chat.owns(SAVES), SAVES.c.revision >= revision)
    return list((await execute(chat.engine, query)).scalars())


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
