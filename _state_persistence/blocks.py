"""A block is one `async with` of a store, from the load to the save. This opens one."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from .claims import Claim, claim
from .custom import check_savable
from .memories import taking_facts
from .parts import part_of
from .saving import whole_state_of
from .sharing import holders_within
from .targets import AnyTarget, Build, Target, call_build, everyone

Store = Callable[[bytes], Awaitable[None]]  # It keeps a snapshot.


@dataclass
class Block:
    """What an agent needs to save within a block. Both are None once the block has ended."""

    target: Target | None
    store: Store | None


class SavesWithinBlock:
    """A base for an agent that saves before its block ends. open_block() tells it the block."""

    block: Block | None = None

    def enter_block(self, block: Block) -> None:
        """Note the block. A subclass may refuse it here, before any turn."""
        self.block = block


@asynccontextmanager
async def open_block(
    build: Build[AnyTarget], conversation: object, is_new: bool, store: Store | None = None
) -> AsyncIterator[AnyTarget]:
    """Yield build(), and refuse it if it cannot be saved, or shares an object with another chat.

    `conversation` tells one conversation from another, as a path does. A store that loads the
    target then calls update_facts().
    """
    target = await call_build(build)
    block, own_claim = Block(target, store), Claim(conversation)
    try:
        # A new chat lists its tools, as a restore does, in case their server dies before the save.
        part = await part_of(target, lists_tools=is_new)
        claim(target, holders_within(part), own_claim)
        check_savable(part)
        for each in everyone(target):
            if isinstance(each, SavesWithinBlock):
                each.enter_block(block)
        if is_new:  # What would fail in each save fails here, before the turn.
            await whole_state_of(part)
        memories = [memory for each in part.with_all_within() for memory in each.memories.values()]
        with taking_facts(target, memories):
            yield target
    finally:
        block.target = block.store = None
        own_claim.is_open = False
