"""A chat's rows in agent_photos. Its states, messages and requests only refer to them."""

import base64
from collections.abc import Mapping, Set
from typing import Any

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection

from _state_persistence.errors import StateError
from _state_persistence.packing import Photos, photo_hashes_in, with_photos

from .chat import Chat
from .connections import execute
from .tables import PHOTOS, SAVES, TURNS

_NO_TURN = ""  # The turn_id of a photo that the chat's saves have.
_BATCH = 10  # Photos in one query. Between two queries, the driver's copies are freed.
_MISSING = "agent_photos lacks a photo of this chat. Restore that table, or delete the chat."
IS_OF_A_REQUEST = PHOTOS.c.turn_id != _NO_TURN

Columns = dict[str, Any]  # One row, by the names of its columns.


class MissingPhotoError(StateError):
    """The chat refers to a photo that has no row."""


# ---- Reading ----


async def select_with_photos(
    chat: Chat, query: sql.Executable, names: list[str], values: Mapping[str, Any] | None = None
) -> list[Columns]:
    """Return the query's rows. The JSON in a column of these names comes with its photos.

    An edit or a delete can take a photo away between the two reads. The rows have then changed
    too, so a photo only counts as missing if the query gives the same rows again.
    """
    previous_rows = None
    while True:
        result = await execute(chat.engine, query, values)
        all_names = list(result.keys())
        rows = [dict(zip(all_names, row, strict=True)) for row in result.all()]
        try:
            await _attach_photos(chat, rows, names)
        except MissingPhotoError:
            if rows == previous_rows:
                raise
            previous_rows = rows
        else:
            return rows


async def _attach_photos(chat: Chat, rows: list[Columns], names: list[str]) -> None:
    packed = [(row, name) for row in rows for name in names if photo_hashes_in(row.get(name))]
    hashes = {photo_hash for row, name in packed for photo_hash in photo_hashes_in(row[name])}
    photos = await read_photos(chat, hashes)
    for row, name in packed:
        row[name] = with_photos(row[name], photos)


async def read_photos(chat: Chat, hashes: Set[str]) -> Photos:
    """Return these photos of the chat, or raise MissingPhotoError."""
    photos: dict[str, str] = {}
    for batch in _batches(hashes):
        photos.update(await _read_files(chat, batch))
    if photos.keys() != hashes:
        raise MissingPhotoError(_MISSING)
    return photos


async def _read_files(chat: Chat, hashes: list[str]) -> Photos:
    query = sql.select(PHOTOS.c.sha256, PHOTOS.c.file)
    query = query.where(chat.owns(PHOTOS), PHOTOS.c.sha256.in_(hashes))
    rows = await execute(chat.engine, query)
    return {photo_hash: base64.b64encode(file).decode() for photo_hash, file in rows}


# ---- The photos of the saves. These functions run within a save's transaction. ----


async def add_photos(
    connection: AsyncConnection, chat: Chat, photos: Photos, revision: int
) -> None:
    """Insert those of a save's photos that no earlier save has stored."""
    if photos:
        stored = await _saved_hashes(connection, chat)
        new = {photo_hash: text for photo_hash, text in photos.items() if photo_hash not in stored}
        await _insert(connection, chat, new, turn_id=_NO_TURN, revision=revision)


def deleting_saved_photos(chat: Chat) -> sql.Executable:
    return PHOTOS.delete().where(_is_saved(chat))


def deleting_photos_since(chat: Chat, revision: int) -> sql.Executable:
    """Return the statement that deletes each photo which no save before this revision had."""
    return PHOTOS.delete().where(_is_saved(chat), PHOTOS.c.revision >= revision)


async def delete_unused_photos(connection: AsyncConnection, chat: Chat, of_state: Photos) -> None:
    """Delete the photos that neither the state nor a message has, once no earlier state is kept."""
    unused = await _saved_hashes(connection, chat) - of_state.keys()
    if unused:
        query = sql.select(SAVES.c.messages).where(chat.owns(SAVES))
        for messages in await connection.scalars(query):
            unused.difference_update(photo_hashes_in(messages))
    for batch in _batches(unused):
        await connection.execute(PHOTOS.delete().where(_is_saved(chat), PHOTOS.c.sha256.in_(batch)))


async def _saved_hashes(connection: AsyncConnection, chat: Chat) -> set[str]:
    return set(await connection.scalars(sql.select(PHOTOS.c.sha256).where(_is_saved(chat))))


def _is_saved(chat: Chat) -> sql.ColumnElement[bool]:
    return chat.owns(PHOTOS) & (PHOTOS.c.turn_id == _NO_TURN)


# ---- The photos of a request. They have rows of their own, which outlast an edit. ----


async def set_request_photos(
    connection: AsyncConnection, chat: Chat, turn_id: str, photos: Photos
) -> None:
    """Store a request's photos in place of those of its earlier try."""
    await connection.execute(PHOTOS.delete().where(chat.owns(PHOTOS), PHOTOS.c.turn_id == turn_id))
    await _insert(connection, chat, photos, turn_id=turn_id, revision=None)


def deleting_photos_of_removed_turns(chat: Chat) -> sql.Executable:
    turn_ids = sql.select(TURNS.c.id).where(chat.owns(TURNS))
    return PHOTOS.delete().where(
        chat.owns(PHOTOS), IS_OF_A_REQUEST, PHOTOS.c.turn_id.not_in(turn_ids)
    )


# ---- Helpers ----


async def _insert(
    connection: AsyncConnection, chat: Chat, photos: Photos, *, turn_id: str, revision: int | None
) -> None:
    shared = {"id_hash": chat.id_hash, "turn_id": turn_id, "revision": revision}
    for photo_hash, text in photos.items():
        row = {**shared, "sha256": photo_hash, "file": base64.b64decode(text)}
        await connection.execute(PHOTOS.insert(), row)


def _batches(hashes: Set[str]) -> list[list[str]]:
    listed = sorted(hashes)
    return [listed[start : start + _BATCH] for start in range(0, len(listed), _BATCH)]
