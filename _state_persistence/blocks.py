"""A block is one `async with` of a store, from the load to the save. This opens one."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from .parts import parts_of
from .sharing import Claim, claim, release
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
    """Yield build(), and refuse it if another conversation has used its objects.

    `conversation` tells one conversation from another, as a path does.
    """
    target = await call_build(build)
    block, own_claim = Block(target, store), Claim(conversation)
    try:
        await claim(target, own_claim, is_new)
        for each in everyone(target):
            if isinstance(each, SavesWithinBlock):
                each.enter_block(block)
        if is_new:  # List its tools, as restore() does, in case their server dies before the save.
            await target.save_state()
            await parts_of(target)
        yield target
    finally:
        block.target = block.store = None
        release(own_claim)
