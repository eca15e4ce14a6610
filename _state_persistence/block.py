"""A block is one `async with` on a stored conversation: build, load, yield, save."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal

from autogen_agentchat.teams import BaseGroupChat
from autogen_core.memory import ListMemory
from autogen_core.model_context import ChatCompletionContext

from .autogen_internals.classes import can_have_extras
from .autogen_internals.contexts import holds_messages
from .autogen_internals.model_clients import (
    model_client_of,
    using_model_client,
    with_own_last_tools,
)
from .autogen_internals.teams import thread_of
from .errors import LOG, StateError, printable, with_prefix
from .live_tree import Node
from .memory import (
    copying_given_facts,
    facts_of,
    remove_from_events,
    remove_from_history,
    saved_memory_of,
    update_facts,
)
from .own_classes import check_savable, start_comparing
from .restore_plan import holds_data, pairs_of
from .run_rules import with_run_rules
from .saved_tree import parse
from .sharing import OwnedObject, claimed, note_use, owned_objects_in, was_in_a_block, was_stored
from .snapshot import check_unused, load_into, snapshot, snapshot_of
from .tool_state import fill_in_extras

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
    """An open block."""

    tree: Node
    store: Store
    is_open: bool = True

    def close(self) -> None:
        self.is_open = False
        del self.tree, self.store  # An agent refers to its block, so they would be in a cycle.

    async def write(self, data: bytes, is_last: bool) -> None:
        await self.store.write(data, is_last)
        note_use(self.tree, is_stored=True)


class SavesWithinBlock:
    """A base for an agent that saves before its block ends. open_block() tells it the block."""

    is_library_class = True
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
    If the restore is refused, call `load(target, data)` in its place.
    """
    with with_prefix(store.error_prefix("load")):
        data = store.read()
    await fill_in_extras(tree)
    block = Block(tree, store)
    async with AsyncExitStack() as stack:
        stack.callback(block.close)
        stack.enter_context(claimed(tree, store.conversation))
        check_savable(tree)
        for agent in tree.instances(SavesWithinBlock):
            agent.enter_block(block)
        from_build = stack.enter_context(copying_given_facts(tree))
        if data is None:
            await _check_is_new(tree)
        else:
            with with_prefix(store.error_prefix("load")):
                await _restore_or_load(tree, data, allow_changes, load)
                await _update_facts(tree, from_build, allow_changes)
        note_use(tree, is_stored=data is not None)
        start_comparing(tree)
        await _prepare_runs(tree, stack)
        yield
        if not store.is_read_only:
            with with_prefix(store.error_prefix("save")):
                data = await snapshot(tree.target)
            await block.write(data, is_last=True)


async def _check_is_new(tree: Node) -> None:
    """Refuse the words of a deleted conversation, and whatever would make each save fail."""
    for each in owned_objects_in(tree):
        if was_stored(each.value) and await _holds_data(each):
            raise StateError(
                f"{each.name} still holds a conversation that is no longer stored, and a save "
                f"would write it again. {each.cure}"
            )
    await snapshot_of(tree)


async def _holds_data(owned: OwnedObject) -> bool:
    if isinstance(owned.value, ChatCompletionContext):
        return holds_messages(owned.value)
    if isinstance(owned.value, ListMemory):
        return saved_memory_of(owned.value).has_own_facts()
    if isinstance(owned.value, BaseGroupChat):
        return bool(await thread_of(owned.value))
    return owned.save is not None and holds_data(await owned.save())


async def _update_facts(tree: Node, memories: list[ListMemory], allow_changes: bool) -> None:
    """Bring the given facts up to date, and take the removed ones out of AutoGen's copies."""
    earlier = {node: facts_of(node) for node in tree.with_all_saved()}
    for memory in memories:
        update_facts(memory, allow_changes=allow_changes)
    removed = {node: facts - facts_of(node) for node, facts in earlier.items()}
    if any(removed.values()):
        saved = parse(await snapshot_of(tree))
        by_agent = {node.name: facts for node, facts in removed.items() if facts}
        for pair in pairs_of(tree, saved):
            remove_from_history(pair.saved, earlier[pair.node], removed[pair.node])
            remove_from_events(pair.saved, by_agent)
        await load_into(tree, saved, allow_changes=True)


async def _prepare_runs(tree: Node, stack: AsyncExitStack) -> None:
    for node in tree.with_all_saved():
        model = model_client_of(node.target) if can_have_extras(node.target) else None
        if (own := with_own_last_tools(model)) is not model:
            stack.enter_context(using_model_client(node.target, own))
    if tree.children:
        await stack.enter_async_context(with_run_rules(tree))


async def _restore_or_load(tree: Node, data: bytes, allow_changes: bool, load: Load | None) -> None:
    """Restore the target and, if that is refused, give it, still fresh, to the user's `load`.

    If that returns a list of changes, as carry_over does, the list goes to the log.
    """
    try:
        saved = parse(data)
        await check_unused(tree, unless=was_in_a_block)  # Then it was this conversation's.
        await load_into(tree, saved, allow_changes=allow_changes)
    except StateError:
        if load is None:
            raise
        changes = await load(tree.target, data)
        if changes and isinstance(changes, list):
            text = printable("; ".join(map(str, changes)))
            LOG.warning("load= changed a chat of %s: %s", tree.name, text)
