"""A conversation in a file: session, save and load."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from . import files
from .block import Store, open_block
from .errors import with_prefix
from .live_tree import AnyTarget, Build, Target, build_tree
from .snapshot import restore, snapshot


@asynccontextmanager
async def session(
    build: Build[AnyTarget], path: str | Path, *, allow_changes: bool = False
) -> AsyncIterator[AnyTarget]:
    """Yield build() with the file loaded, and save it if the block ends without an error.

    The block also saves before each further run, and at an exit between runs, as with Ctrl-C.
    `build` makes a fresh agent or team. A file that does not exist starts a new conversation.
    Another block on the same file waits for this one. With `allow_changes`, a prompt or a tool may
    differ from the saved one. Raise StateError if the file cannot be resumed or saved exactly,
    or if this task already has a block on it.
    """
    path = Path(path).resolve()
    async with files.locked(path, Path(f"{path}.lock")):
        tree = await build_tree(build)
        async with open_block(
            tree, _FileStore(path), allow_changes=allow_changes, keeps_ended_runs=True
        ):
            yield tree.target


async def save(target: Target, path: str | Path) -> None:
    """Write a snapshot of the agent or team. A crash leaves one whole file, the old or the new.

    Raise StateError, and keep the old file, if the snapshot could not be resumed exactly.
    """
    with with_prefix(f"Cannot save {path}: "):
        data = await snapshot(target)
    await files.write_in_a_thread(Path(path).resolve(), data)


async def load(target: Target, path: str | Path, *, allow_changes: bool = False) -> None:
    """Restore a fresh agent or team from a file.

    Raise FileNotFoundError if there is no file, and StateError as restore() does.
    """
    with with_prefix(f"Cannot load {path}: "):
        await restore(target, files.read(path), allow_changes=allow_changes)


@dataclass
class _FileStore(Store):
    conversation: Path

    def read(self) -> bytes | None:
        return files.read(self.conversation) if files.exists(self.conversation) else None

    async def write(self, data: bytes, is_last: bool) -> None:
        await files.write_in_a_thread(self.conversation, data)

    def error_prefix(self, action: str) -> str:
        return f"Cannot {action} {self.conversation}: "
