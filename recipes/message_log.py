"""Log each message to SQLite as it happens, and continue from the log.

python -m state_persistence_recipes.message_log chat.db "My favorite color is teal."
python -m state_persistence_recipes.message_log chat.db "What is my favorite color?"
"""

import argparse
import asyncio
import atexit
import json
import os
import sqlite3
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from autogen_agentchat.base import TaskResult
from autogen_agentchat.messages import BaseMessage, ModelClientStreamingChunkEvent
from filelock import AsyncFileLock
from pydantic_core import from_json

from _state_persistence import disk
from _state_persistence.text import to_json
from state_persistence import build_agent, check_reply, choose_model, run_program

from .replay import replay

_Item = TypeVar("_Item")
_TIMEOUT_SECONDS = 30
_MAX_OPEN_FILES = 8  # Each takes three file descriptors.
_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA wal_autocheckpoint = 1;  -- Else a killed process leaves its messages in the -wal file only.
CREATE TABLE IF NOT EXISTS message_log (
    id INTEGER PRIMARY KEY,
    conversation TEXT NOT NULL,
    message TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS message_log_by_conversation ON message_log (conversation);
"""


async def record(
    stream: AsyncIterable[_Item], db: str | Path, conversation: str
) -> AsyncGenerator[_Item, None]:
    """Yield each item of a run_stream(), and commit each message before it is yielded.

    `db` is the SQLite file, which is made if it is missing. `conversation` names the chat in it.
    """
    path = Path(db).absolute()
    async for item in stream:
        if isinstance(item, BaseMessage) and not isinstance(item, ModelClientStreamingChunkEvent):
            text = to_json(item.dump(), allow_nan=True).decode()
            await asyncio.to_thread(_append, path, conversation, text)
        yield item


def read_log(db: str | Path, conversation: str) -> list[dict[str, Any]]:
    """Return the conversation's messages in order, for replay(). A new one has none."""
    select = "SELECT message FROM message_log WHERE conversation = ? ORDER BY id"
    if not disk.exists(db):
        return []
    with _LOCK, closing(sqlite3.connect(db, timeout=_TIMEOUT_SECONDS)) as connection:
        if not connection.execute("PRAGMA table_info(message_log)").fetchall():
            return []
        texts = [text for (text,) in connection.execute(select, [conversation])]
    return _from_json(f"[{','.join(texts)}]")  # Faster than a call a row.


def _from_json(text: str) -> list[dict[str, Any]]:
    try:
        return list(from_json(text, cache_strings="keys"))  # Ids and times never repeat.
    except ValueError:  # The faster parser rejects half an emoji.
        return list(json.loads(text))


def _append(path: Path, conversation: str, text: str) -> None:
    insert = "INSERT INTO message_log (conversation, message) VALUES (?, ?)"
    with _LOCK:
        _connection(path).execute(insert, [conversation, text])


# ---- Connections stay open, because closing one costs more than logging a turn ----


class _OpenFile(NamedTuple):
    connection: sqlite3.Connection
    inode: int  # It tells whether the file was replaced.


_LOCK = threading.Lock()  # Held for every use of SQLite, so that a fork never lands within one.
_OPEN: dict[Path, _OpenFile] = {}  # The one that was used last is at the end.


def _connection(path: Path) -> sqlite3.Connection:
    if not disk.exists(path):
        disk.make_folder(path.parent)
        path.touch(mode=0o600)  # SQLite gives its side files the same mode.
    inode = path.stat().st_ino
    if path in _OPEN and _OPEN[path].inode != inode:
        _close(path)
    _OPEN[path] = _OPEN.pop(path) if path in _OPEN else _OpenFile(_connect(path), inode)
    if len(_OPEN) > _MAX_OPEN_FILES:
        _close(next(iter(_OPEN)))
    return _OPEN[path].connection


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(
        path, timeout=_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
    )
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        try:
            connection.executescript(_SETUP)
            return connection
        except sqlite3.Error as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                connection.close()
                raise
            time.sleep(0.01)  # The switch to WAL does not wait for other processes by itself.


def _close(path: Path) -> None:
    _OPEN.pop(path).connection.close()  # Dropping it would not close it on Python 3.11 to 3.13.


def _close_all() -> None:
    for path in list(_OPEN):
        _close(path)


def _before_fork() -> None:
    """Close each connection. A child would believe that it holds the locks, and lose rows."""
    _LOCK.acquire()
    _close_all()


@atexit.register
def _at_exit() -> None:
    with _LOCK:
        _close_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


# ---- The program ----


async def _refuse_broken(stream: AsyncIterable[_Item]) -> AsyncGenerator[_Item, None]:
    """Keep out of the log a message that would spoil every later turn."""
    async for item in stream:
        if isinstance(item, BaseMessage):
            check_reply([item], "a message")
        yield item


async def _main() -> None:
    parser = argparse.ArgumentParser(description="Run one turn of a chat that is logged to SQLite.")
    parser.add_argument("db", help="the SQLite file")
    parser.add_argument("message", help="what to say")
    parser.add_argument("--conversation", default="default", help="which chat in the file")
    parser.add_argument("--offline", action="store_true", help="use the stand-in model")
    args = parser.parse_args()
    if not args.message.strip():
        parser.error("the message is empty")

    model = choose_model(args.offline)
    try:
        # Two turns at once would mix their messages in the log.
        async with AsyncFileLock(f"{args.db}.turn.lock", run_in_executor=False):
            agent = build_agent(model)
            await replay(agent, read_log(args.db, args.conversation))
            stream = _refuse_broken(agent.run_stream(task=args.message))
            async for item in record(stream, args.db, args.conversation):
                if isinstance(item, TaskResult):
                    reply = item.messages[-1].to_text()
        print(reply)
    finally:
        await model.close()


if __name__ == "__main__":
    run_program(_main())
