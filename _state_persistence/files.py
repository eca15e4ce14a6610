"""Lock, read and write files, so that neither a race nor a crash loses a conversation."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from filelock import AsyncFileLock

from .errors import NESTED, StateError
from .saved_tree import check_size

_HOLDERS: dict[Path, object] = {}  # The task that has each conversation's lock.


@asynccontextmanager
async def locked(conversation: Path, lock_file: Path) -> AsyncIterator[None]:
    """Hold the lock from the load to the save. An atomic write alone would lose a racing turn."""
    check_not_nested(conversation)
    make_folder(lock_file.parent)
    async with AsyncFileLock(lock_file, run_in_executor=False):
        _HOLDERS[conversation] = asyncio.current_task()
        try:
            yield
        finally:
            del _HOLDERS[conversation]


def check_not_nested(conversation: Path) -> None:
    """Refuse a second block of one task on one conversation, which would wait forever."""
    if _HOLDERS.get(conversation) is asyncio.current_task():
        raise StateError(NESTED.format(conversation))


def exists(path: str | Path) -> bool:
    """Return whether the path exists. Path.exists() can take an error for a missing file."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    return True


def read(path: str | Path) -> bytes:
    """Return the file's bytes. A file that is over the size limit is refused unread."""
    check_size(os.path.getsize(path))
    return Path(path).read_bytes()


async def write_in_a_thread(path: Path, data: bytes) -> None:
    """Call write() without blocking the event loop."""
    # If the task is cancelled, `with` waits for the write, so the write ends before the lock does.
    with ThreadPoolExecutor(1) as pool:
        await asyncio.wrap_future(pool.submit(write, path, data))


def write(path: Path, data: bytes, *, replace: bool = True) -> None:
    """Write the file in one step, and flush it. Without `replace`, the file must be new."""
    make_folder(path.parent)
    # mkstemp gives each writer a file of its own, which only the owner can read.
    prefix = f".{path.name[:50]}."  # With the whole name, the temporary name could be too long.
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=prefix, suffix=".tmp")
    try:
        with open(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(handle)
        if replace:
            os.replace(temporary, path)
        else:
            os.link(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    _flush_folder(path.parent)


def make_folder(folder: Path) -> None:
    """Make the folder and its parents, and flush each new name to the disk."""
    if exists(folder):
        return
    for each in [*reversed(folder.parents), folder]:
        if not exists(each):
            each.mkdir(exist_ok=True)
            _flush_folder(each.parent)


def _flush_folder(folder: Path) -> None:
    """Make a new name in the folder survive a power cut. Windows has no such call."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
