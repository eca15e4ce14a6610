"""Log each message to SQLite as it happens, and continue from the log.

python -m recipes.message_log chat.db "My favorite color is teal."
python -m recipes.message_log chat.db "What is my favorite color?"
"""

import argparse
import asyncio
import functools
import json
import os
import sqlite3
import threading
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from autogen_agentchat.base import TaskResult
from autogen_agentchat.messages import BaseMessage, ModelClientStreamingChunkEvent
from filelock import AsyncFileLock, FileLock

from recipes.replay import replay
from state_persistence import build_agent, choose_model, run_program

_Item = TypeVar("_Item")
_LOCK = threading.Lock()  # Threads share the connections.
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


async def record(
    stream: AsyncIterable[_Item], db: str | Path, conversation: str
) -> AsyncGenerator[_Item, None]:
    """Pass a run_stream() through, committing each message before it is yielded."""
    path = Path(db).absolute()
    async for item in stream:
        if isinstance(item, BaseMessage) and not isinstance(item, ModelClientStreamingChunkEvent):
            text = json.dumps(item.dump(), ensure_ascii=False)
            text = text.encode(errors="backslashreplace").decode()  # SQLite refuses half an emoji.
            await asyncio.to_thread(_append, path, conversation, text)
        yield item


def read_log(db: str | Path, conversation: str) -> list[dict[str, Any]]:
    """The conversation's messages in order, ready for replay(). A new conversation has none."""
    select = "SELECT message FROM message_log WHERE conversation = ? ORDER BY id"
    if not Path(db).exists():
        return []
    with closing(sqlite3.connect(db, timeout=30)) as connection:
        if not connection.execute("PRAGMA table_info(message_log)").fetchall():
            return []
        return [json.loads(text) for (text,) in connection.execute(select, [conversation])]


def _append(path: Path, conversation: str, text: str) -> None:
    insert = "INSERT INTO message_log (conversation, message) VALUES (?, ?)"
    with _LOCK:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)  # SQLite gives its side files the same mode.
        _connect(path, path.stat().st_ino).execute(insert, [conversation, text])


@functools.lru_cache(maxsize=16)
def _connect(path: Path, inode: int) -> sqlite3.Connection:
    """Kept open, as closing costs more than a turn. The inode tells if the file was replaced."""
    connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
    with FileLock(f"{path}.lock"):  # The switch to WAL does not wait for other processes.
        connection.executescript(_SETUP)
    return connection


if hasattr(os, "register_at_fork"):  # SQLite forbids carrying a connection across a fork.
    os.register_at_fork(before=_connect.cache_clear)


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
            stream = agent.run_stream(task=args.message)
            async for item in record(stream, args.db, args.conversation):
                if isinstance(item, TaskResult):
                    reply = item.messages[-1].to_text()
        if not reply.strip():
            raise ValueError("the model sent an empty reply")
        print(reply)
    finally:
        await model.close()


if __name__ == "__main__":
    run_program(_main())
