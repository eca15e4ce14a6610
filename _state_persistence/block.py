"""A block is one `async with` on a stored conversation: load, yield, save."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from .ended_runs import saving_ended_runs
from .errors import LOG, StateError, printable, with_prefix
from .live_tree import Node
from .loading import check_unused, load_into
from .memory import (
    FactsFromBuild,
    check_original_lists,
    copy_given_facts,
    facts_of,
    remove_from_events,
    remove_from_history,
    update_facts,
)
from .own_classes import check_unchanged, note_baselines, watching_own_classes
from .packing import Packer
from .restore_plan import pairs_of
from .run_rules import with_run_rules
from .saved_tree import parse, unpacked
from .sharing import claimed, note_use, was_in_a_block
from .snapshot import snapshot_of
from .stale_objects import check_holds_no_deleted_conversation
from .tool_state import fill_in_extras, whole_tree_of

Load = Callable[[Any, bytes], Awaitable[object]]  # The user's load(fresh target, snapshot).


class Store(ABC):
    """Where one conversation is kept. Its caller locks it, and then opens a block on it."""

    conversation: object  # Tells this conversation from others, as a path does.
    is_read_only = False
    packer: Packer | None = None  # With a packer, the photos are beside a snapshot's bytes.
    is_an_undo = False  # read() gives another state than the conversation's present one.

    @abstractmethod
    def read(self) -> bytes | None:
        """Return the snapshot, or None for a new conversation."""

    @abstractmethod
    async def write(self, data: bytes, is_last: bool) -> None:
        """Keep the snapshot. A block also writes between two runs, and around a guarded tool."""

    def error_prefix(self, action: Literal["load", "save"]) -> str:
        """Return the words with which an error names this store."""
        return ""


@asynccontextmanager
async def open_block(
    tree: Node,
    store: Store,
    *,
    allow_changes: bool,
    load: Load | None = None,
    keeps_ended_runs: bool = False,
) -> AsyncIterator[None]:
    """Load the stored conversation into a fresh target, and save it if the block raises no error.

    Refuse a target that cannot be saved, or that shares an object with another conversation.
    If the restore is refused, call `load(target, data)` in its place. With `keeps_ended_runs`,
    also save before each further run, and when the block is left on purpose.
    """
    with with_prefix(store.error_prefix("load")):
        data = store.read()
    await fill_in_extras(tree)
    async with AsyncExitStack() as stack:
        stack.enter_context(claimed(tree, store.conversation))  # Refuses another chat's objects.
        stack.enter_context(watching_own_classes(tree))  # Notices data that no save would hold.
        block = stack.enter_context(_opened(tree, store))
        await block.load_or_start(data, allow_changes, load)
        await stack.enter_async_context(with_run_rules(tree))
        if keeps_ended_runs:
            saving = saving_ended_runs(tree.target, block.save, is_an_undo=store.is_an_undo)
        else:
            saving = _saving_at_the_end(block)
        async with saving:
            yield


@dataclass
class Block:
    """An open block, and the data that lasts only as long."""

    tree: Node
    store: Store
    is_open: bool = True
    facts_from_build: list[FactsFromBuild] = field(default_factory=list)

    # ---- The start ----

    async def load_or_start(
        self, data: bytes | None, allow_changes: bool, load: Load | None
    ) -> None:
        """Put the stored conversation into the target. With no data, start a new conversation."""
        self.facts_from_build = copy_given_facts(self.tree)
        if data is None:
            await check_holds_no_deleted_conversation(self.tree)
            await snapshot_of(self.tree)  # Refuse now what would make each save fail.
        else:
            with with_prefix(self.store.error_prefix("load")):
                await self._restore_or_load(data, allow_changes, load)
                await self._update_facts(allow_changes)
        note_use(self.tree, is_stored=data is not None)
        note_baselines(self.tree)

    async def _restore_or_load(self, data: bytes, allow_changes: bool, load: Load | None) -> None:
        """Restore the target. If that is refused, give the target to the user's `load`.

        If `load` returns a list of changes, as carry_over does, the list goes to the log.
        """
        try:
            saved = parse(data)
            # A team that is used again for the same conversation may hold messages.
            await check_unused(self.tree, unless=was_in_a_block)
            await load_into(self.tree, saved, allow_changes=allow_changes)
        except StateError:
            if load is None:
                raise
            changes = await load(self.tree.target, unpacked(data))
            if changes and isinstance(changes, list):
                text = printable("; ".join(map(str, changes)))
                LOG.warning("load= changed a chat of %s: %s", self.tree.name, text)

    async def _update_facts(self, allow_changes: bool) -> None:
        """Bring build()'s facts up to date, and take the removed ones out of AutoGen's copies."""
        earlier = {node: facts_of(node) for node in self.tree.with_all_saved()}
        for from_build in self.facts_from_build:
            update_facts(from_build, allow_changes=allow_changes)
        removed = {node: facts - facts_of(node) for node, facts in earlier.items()}
        if not any(removed.values()):
            return
        saved = parse(await snapshot_of(self.tree))
        by_agent = {node.name: facts for node, facts in removed.items() if facts}
        for pair in pairs_of(self.tree, saved):
            remove_from_history(pair.saved, earlier[pair.node], removed[pair.node])
            remove_from_events(pair.saved, by_agent)
        await load_into(self.tree, saved, allow_changes=True)

    # ---- A save ----

    async def save(self, is_last: bool) -> None:
        """Write the target's present state to the store."""
        await self.write(await self.snapshot(), is_last)

    async def snapshot(self, *, only_logs_losses: bool = False) -> bytes:
        """Return the target's snapshot. Refuse changed data that it would not hold, or log that."""
        with with_prefix(self.store.error_prefix("save")):
            tree = await whole_tree_of(self.tree.target)  # A run can add a tool or a memory.
            try:
                check_unchanged(tree)
                check_original_lists(self.facts_from_build)
            except StateError as error:
                if not only_logs_losses:
                    raise
                LOG.warning("A tool's result is saved, although %s", error)
            return await snapshot_of(tree, self.store.packer)

    async def write(self, data: bytes, is_last: bool) -> None:
        """Write a snapshot of the target to the store."""
        await self.store.write(data, is_last)
        note_use(self.tree, is_stored=True)


class SavesWithinBlock:
    """A base for an agent that saves during its run. open_block() tells it the block."""

    is_library_class = True
    block: Block | None = None

    def enter_block(self, block: Block) -> None:
        """Note the block. A subclass may refuse it here, before any run."""
        self.block = block


@contextmanager
def _opened(tree: Node, store: Store) -> Iterator[Block]:
    block = Block(tree, store)
    try:
        for agent in tree.instances(SavesWithinBlock):
            agent.enter_block(block)
        yield block
    finally:
        block.is_open = False
        # An agent keeps its ended block, to refuse a later run. These fields lead back to the
        # agent, and the cycle would keep it in memory.
        del block.tree, block.store, block.facts_from_build


@asynccontextmanager
async def _saving_at_the_end(block: Block) -> AsyncIterator[None]:
    yield
    if not block.store.is_read_only:
        await block.save(is_last=True)
