"""Store any text on a PostgreSQL whose encoding is not UTF8.

Each text that we send is ASCII, or is escaped as in JSON. So a character that the encoding lacks
can go as a JSON escape, and is read back as itself. All others stay, so that stored names match.
"""

import codecs
import json
from functools import partial
from typing import Any

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncConnection

from _state_persistence.errors import StateError

from .engine_state import state_of

_SQL_ASCII = (
    "The database's encoding is SQL_ASCII, in which psycopg reads no text. "
    "Create it with ENCODING 'UTF8', or add client_encoding=utf8 to the URL's query."
)


def refuse_sql_ascii(error: Exception) -> None:
    """Raise StateError if a first connection failed because psycopg gave bytes for a text."""
    if isinstance(error, TypeError) and "bytes-like" in str(error):
        raise StateError(_SQL_ASCII) from None


async def escape_what_the_encoding_lacks(connection: AsyncConnection) -> None:
    """Let each later statement on this connection send only text that the database can hold."""
    state = state_of(connection.engine)
    if state.codec is None:
        encoding = (await connection.exec_driver_sql("SHOW server_encoding")).scalar_one()
        await connection.rollback()
        state.codec = _python_codec(encoding)
    if state.codec != "utf-8":
        escape = partial(_escape_parameters, state.codec)
        sql.event.listen(connection.sync_connection, "before_cursor_execute", escape, retval=True)


def _python_codec(encoding: str) -> str:
    name = encoding.replace("WIN", "cp").replace("KOI8", "koi8-")
    try:
        return codecs.lookup(name).name
    except LookupError:  # Such as SQL_ASCII, which stores the bytes that a client sends.
        return "utf-8"


def _escape_parameters(
    codec: str, _connection: object, _cursor: object, statement: str, parameters: Any, *_: object
) -> tuple[str, Any]:
    return statement, _escaped(parameters, codec)


def _escaped(value: Any, codec: str) -> Any:
    if isinstance(value, dict):
        return {name: _escaped(each, codec) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_escaped(each, codec) for each in value)
    if isinstance(value, str) and not value.isascii():
        return "".join(each if _fits(each, codec) else json.dumps(each)[1:-1] for each in value)
    return value


def _fits(character: str, codec: str) -> bool:
    """Return whether the character comes back as itself. EUC_JP turns a yen into a backslash."""
    return character.encode(codec, "ignore").decode(codec, "ignore") == character
