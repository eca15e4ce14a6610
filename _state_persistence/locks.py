"""Let the blocks of a conversation on disk take turns."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from filelock import AsyncFileLock

from . import disk
from .errors import NESTED, StateError

_HOLDERS: dict[Path, object] = {}  # The task that has each conversation's lock.


@asynccontextmanager
async def locked(conversation: Path, lock_file: Path) -> AsyncIterator[None]:
    """Hold the lock from the load to the save. An atomic write alone would lose a racing turn."""
    check_not_nested(conversation)
    disk.make_folder(lock_file.parent)
    async with AsyncFileLock(lock_file, run_in_executor=False):
        _HOLDERS[conversation] = asyncio.current_task()
        try:
            yield
        finally:
            del _HOLDERS[conversation]


def check_not_nested(conversation: Path) -> None:
    """Refuse a block that would wait forever for the one that its own task has open."""
    if _HOLDERS.get(conversation) is asyncio.current_task():
        raise StateError(NESTED.format(conversation))
