"""How a chat is found: by its database, its id and its owner."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sqlalchemy as sql
from sqlalchemy.ext.asyncio import AsyncEngine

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
        url = self.engine.url
        # With async_creator, the URL may say nothing about where the engine leads.
        store = self.engine.sync_engine if url.database in (None, "", ":memory:") else url
        schemas = self.engine.get_execution_options().get("schema_translate_map") or {}
        return store, schemas, self.id_hash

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
