"""Log each message to SQLite as it happens, and continue from the log.

python -m state_persistence_recipes.message_log chat.db "My favorite color is teal."
python -m state_persistence_recipes.message_log chat.db "What is my favorite color?"
"""

import argparse
import asyncio
import json
import os
import sqlite3
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from autogen_agentchat.base import TaskResult
from autogen_agentchat.messages import BaseMessage, ModelClientStreamingChunkEvent
from filelock import AsyncFileLock
from pydantic_core import from_json

from _state_persistence import files
from _state_persistence.replies import check_reply
from _state_persistence.saved_tree import to_json
from state_persistence import build_agent, choose_model, run_program

from .replay import replay

_Item = TypeVar("_Item")
_TIMEOUT_SECONDS = 30
_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS message_log (
    id INTEGER PRIMARY KEY,
    conversation TEXT NOT NULL,
    message TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS message_log_by_conversation ON message_log (conversation);
"""
# Each use of SQLite holds this lock, and a fork waits for it. A child that was forked during a use
# would believe that it has SQLite's file locks, and would lose rows.
_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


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
    """Return the conversation's messages in order, for replay(). A new conversation has none."""
    select = "SELECT message FROM message_log WHERE conversation = ? ORDER BY id"
    if not files.exists(db):
        return []
    with _LOCK, closing(sqlite3.connect(db, timeout=_TIMEOUT_SECONDS)) as connection:
        if not connection.execute("PRAGMA table_info(message_log)").fetchall():
            return []
        texts = [text for (text,) in connection.execute(select, [conversation])]
    return _from_json(f"[{','.join(texts)}]")  # One parse is faster than a parse for each row.


def _from_json(text: str) -> list[dict[str, Any]]:
    try:
        return list(from_json(text, cache_strings="keys"))  # Values, such as ids, rarely repeat.
    except ValueError:  # The faster parser rejects half an emoji.
        return list(json.loads(text))


def _append(path: Path, conversation: str, text: str) -> None:
    insert = "INSERT INTO message_log (conversation, message) VALUES (?, ?)"
    with _LOCK:
        if not files.exists(path):
            files.make_folder(path.parent)
            path.touch(mode=0o600)  # SQLite gives its side files the same mode.
        with closing(sqlite3.connect(path, timeout=_TIMEOUT_SECONDS)) as connection, connection:
            _set_up(connection)
            connection.execute(insert, [conversation, text])


def _set_up(connection: sqlite3.Connection) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        try:
            connection.executescript(_SETUP)
            return
        except sqlite3.Error as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)  # The switch to WAL does not wait for other processes by itself.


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
