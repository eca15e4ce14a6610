"""The facts of a ListMemory, which AutoGen's state leaves out."""

from typing import Any

from autogen_core.memory import ListMemory, MemoryContent, MemoryMimeType

from .documents import Setup
from .parts import Part

_Facts = dict[str, list[MemoryContent]]  # By the name of their memory.


def pack_memory(memory: ListMemory) -> list[dict[str, Any]]:
    """Return the facts as JSON. With model_dump(), an image or an enum would come back changed."""
    return [{**dict(item), "mime_type": str(item.mime_type)} for item in memory.content]


def unpack_memories(setup: Setup) -> _Facts:
    return {name: [_unpack(item) for item in items] for name, items in setup["memory"].items()}


def fill_memories(parts: list[Part], saved: list[_Facts]) -> list[str]:
    """Put the saved facts into the memories, and return the memories that have no place."""
    unplaced = []
    for part, memories in zip(parts, saved, strict=False):  # A bare state has saved none.
        for name, contents in memories.items():
            if name in part.memories:
                part.memories[name].content[:] = contents  # In place: a tool may hold the list.
            elif contents:
                unplaced.append(f"memory {name}")
    return unplaced


def _unpack(item: dict[str, Any]) -> MemoryContent:
    known = {str(each): each for each in MemoryMimeType}
    mime_type = known.get(item["mime_type"], item["mime_type"])
    return MemoryContent.model_validate({**item, "mime_type": mime_type})
