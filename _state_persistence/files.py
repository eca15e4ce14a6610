"""A conversation in a file: session, save and load."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from . import disk
from .blocks import open_block
from .errors import StateError
from .locks import locked
from .memories import update_facts
from .snapshots import restore, snapshot
from .targets import AnyTarget, Build, Target


@asynccontextmanager
async def session(
    build: Build[AnyTarget], path: str | Path, *, allow_changes: bool = False
) -> AsyncIterator[AnyTarget]:
    """Yield build() with the file loaded, and save it if the block ends without an error.

    `build` makes a fresh agent or team. A file that does not exist starts a new conversation.
    Another block on the same file waits for this one. With `allow_changes`, a prompt or a tool may
    differ from the saved one. Raise StateError if the file cannot be resumed or saved exactly,
    or if this task already has a block on it.
    """
    path = Path(path).resolve()
    async with locked(path, Path(f"{path}.lock")):
        is_new = not disk.exists(path)
        async with open_block(build, path, is_new, partial(disk.store, path)) as target:
            if not is_new:
                await load(target, path, allow_changes=allow_changes)
                update_facts(target, allow_changes=allow_changes)
            yield target
            await save(target, path)


async def save(target: Target, path: str | Path) -> None:
    """Write a snapshot of the agent or team. A crash leaves one whole file, the old or the new.

    Raise StateError, and keep the old file, if the snapshot could not be resumed exactly.
    """
    try:
        data = await snapshot(target)
    except StateError as error:
        raise StateError(f"Cannot save {path}: {error}") from error
    await disk.store(Path(path).resolve(), data)


async def load(target: Target, path: str | Path, *, allow_changes: bool = False) -> None:
    """Restore a fresh agent or team from a file.

    Raise FileNotFoundError if there is no file, and StateError as restore() does.
    """
    try:
        await restore(target, disk.read(path), allow_changes=allow_changes)
    except StateError as error:
        raise StateError(f"Cannot load {path}: {error}") from error
