"""A chat's state as the store of a block."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from _state_persistence.block import Store
from _state_persistence.packing import Packer

from .chat import Chat


@dataclass
class ChatStore(Store):
    """Gives a block the state that was read. Without `on_write`, the block saves nothing."""

    chat: Chat
    state: bytes | None
    on_write: Callable[[bytes, bool], Awaitable[None]] | None = None

    def __post_init__(self) -> None:
        self.conversation = self.chat.conversation
        self.is_read_only = self.on_write is None
        self.packer = Packer(earlier=self.state)

    def read(self) -> bytes | None:
        return self.state

    async def write(self, data: bytes, is_last: bool) -> None:
        assert self.on_write
        await self.on_write(data, is_last)
