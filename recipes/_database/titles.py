"""A chat's title. Unless the chat was renamed, it is the start of the first text that it has.

No column says whether a chat was renamed. So a title changes only if it is missing, or if it is
the start of a text that leaves its place.
"""

import math
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import sqlalchemy as sql

from _state_persistence.saved_tree import Json

from .chat import Chat
from .connections import execute
from .migrations import prepare_tables
from .outages import OUTAGES
from .reads import read_turns
from .record import messages_in, read_record
from .request_state import ListedRequest
from .stored_text import escaped
from .tables import SESSIONS

_TITLE_CHARACTERS = 80


def title_of(text: str) -> str | None:
    """Return the title that the text gives, or None if it is blank, as a photo's caption can be."""
    title = text[:_TITLE_CHARACTERS]
    return title if title.strip() else None


def title_of_messages(messages: Iterable[Json]) -> str | None:
    return _first_title(message["content"] for message in messages)


def title_in_place_of(old: str | None, new: str | None) -> sql.ColumnElement[str]:
    """Return a value for the column: `new` if the title is `old` or missing, and else no change."""
    unless_old = sql.func.nullif(SESSIONS.c.title, old and escaped(old))
    return sql.func.coalesce(unless_old, new and escaped(new))


async def replace_title(chat: Chat, old: str | None, new: str | None) -> None:
    change = SESSIONS.update().values(title=title_in_place_of(old, new))
    await execute(chat.engine, change.where(chat.owns(SESSIONS)))


async def rename(chat: Chat, title: str) -> bool:
    """Store the title, and return whether there is such a chat."""
    await prepare_tables(chat.engine)
    change = SESSIONS.update().where(chat.owns(SESSIONS)).values(title=escaped(title))
    return bool((await execute(chat.engine, change)).rowcount)


@asynccontextmanager
async def updating_the_title(chat: Chat) -> AsyncIterator[None]:
    """Keep the title right while the block removes or moves stored turns."""
    title = await _title_from_a_stored_turn(chat)
    yield
    if title is not None:
        with suppress(*OUTAGES):  # The block's change is stored, so its caller has to go on.
            await replace_title(chat, title, await _title_of_the_first_text(chat))


async def _title_from_a_stored_turn(chat: Chat) -> str | None:
    """Return the chat's title if the message of a stored turn gave it."""
    if (found := await read_turns(chat)) is None:
        return None
    row, requests = found
    titles = [title_of(text) for _position, text in _unsaved_texts(requests)]
    return row.title if row.title in titles else None


async def _title_of_the_first_text(chat: Chat) -> str | None:
    """Go through the chat's messages and stored turns in the order in which a page draws them."""
    if (found := await read_turns(chat)) is None:
        return None
    row, requests = found
    saves = await read_record(chat, row.revision) if row.is_recorded else None
    saved_texts = enumerate(message["content"] for message in messages_in(saves or []))
    # The sort is stable, so a turn stands before the message that has its position.
    texts = sorted([*_unsaved_texts(requests), *saved_texts], key=lambda placed: placed[0])
    return _first_title(text for _position, text in texts)


def _unsaved_texts(requests: list[ListedRequest]) -> list[tuple[float, str]]:
    """Return the position and the text of each new message that only its stored turn has."""
    texts = []
    for stored in requests:
        if stored.is_shown and not stored.is_saved and stored.edit_position is None:
            position = math.inf if stored.turn.position is None else stored.turn.position
            texts.append((position, stored.turn.request["message"]))
    return texts


def _first_title(texts: Iterable[str]) -> str | None:
    return next(filter(None, map(title_of, texts)), None)
