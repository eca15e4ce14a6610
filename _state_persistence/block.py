"""A block is one `async with` on a stored conversation: build, load, yield, save."""

import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal

from .errors import RECIPES, StateError, printable, with_prefix
from .live_tree import Node
from .memory import copying_given_facts, update_facts
from .own_classes import check_savable
from .saved_tree import parse
from .sharing import claimed
from .snapshot import check_unused, load_into, snapshot, whole_state_of
from .tool_state import with_extras

Load = Callable[[Any, bytes], Awaitable[object]]  # It takes a fresh target and a snapshot.


class Store(ABC):
    """Where one conversation is kept. Its caller locks it, and then opens a block on it."""

    conversation: object  # Tells this conversation from others, as a path does.
    is_read_only = False

    @abstractmethod
    def read(self) -> bytes | None:
        """Return the snapshot, or None for a new conversation."""

    @abstractmethod
    async def write(self, data: bytes, is_last: bool) -> None:
        """Keep the snapshot. An agent with guarded tools also writes before the block's end."""

    def error_prefix(self, action: Literal["load", "save"]) -> str:
        """Return the words with which an error names this store."""
        return ""


@dataclass
class Block:
    """An open block. `is_open` is False once it has ended."""

    tree: Node
    store: Store
    is_open: bool = True


class SavesWithinBlock:
    """A base for an agent that saves before its block ends. open_block() tells it the block."""

    block: Block | None = None

    def enter_block(self, block: Block) -> None:
        """Note the block. A subclass may refuse it here, before any turn."""
        self.block = block


@asynccontextmanager
async def open_block(
    tree: Node, store: Store, *, allow_changes: bool, load: Load | None = None
) -> AsyncIterator[None]:
    """Load the stored conversation into a fresh target, and save it if the block raises no error.

    Refuse a target that cannot be saved, or that shares an object with another conversation.
    `load` gets a snapshot that does not fit the target.
    """
    with with_prefix(store.error_prefix("load")):
        data = store.read()
    await with_extras(tree)
    block = Block(tree, store)
    memories = [memory for node in tree.with_all_saved() for memory in node.memories.values()]
    with claimed(tree, store.conversation), ExitStack() as stack:
        stack.callback(setattr, block, "is_open", False)
        check_savable(tree)
        for agent in tree.instances(SavesWithinBlock):
            agent.enter_block(block)
        from_build = stack.enter_context(copying_given_facts(memories))
        if data is None:
            await whole_state_of(tree)  # What would fail in each save fails here, before the turn.
        else:
            with with_prefix(store.error_prefix("load")):
                await _restore_or_load(tree, data, allow_changes, load)
            for memory in from_build:
                update_facts(memory, allow_changes=allow_changes)
        yield
        if not store.is_read_only:
            with with_prefix(store.error_prefix("save")):
                data = await snapshot(tree.target)
            await store.write(data, is_last=True)


async def _restore_or_load(tree: Node, data: bytes, allow_changes: bool, load: Load | None) -> None:
    """Restore the target and, if that is refused, give it, still fresh, to the user's `load`.

    If that returns a list of changes, as carry_over does, the list goes to the log.
    """
    try:
        saved = parse(data)
        await check_unused(tree)
        await load_into(tree, saved, allow_changes=allow_changes)
    except StateError:
        if load is None:
            raise
        changes = await load(tree.target, data)
        if changes and isinstance(changes, list):
            text = printable("; ".join(map(str, changes)))
            logging.getLogger(RECIPES).warning("load= changed a chat of %s: %s", tree.name, text)
