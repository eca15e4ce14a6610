"""The facts of a ListMemory, which AutoGen's state leaves out.

A fact is either the conversation's own, or build() gave it. A snapshot notes the given ones by
their hashes, so that a later block can bring them up to date and leave the others alone.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_core.memory import ListMemory, MemoryContent, MemoryMimeType

from .autogen_internals.agents import memories_of
from .documents import Setup
from .errors import StateError, as_state_errors
from .history import without_surrogates
from .notes import Notes
from .targets import Target, everyone

_MIME_TYPES = {str(each): each for each in MemoryMimeType}


@dataclass
class SavedMemory:
    facts: list[MemoryContent]
    given: list[str]  # The hashes of what build() gave last. The conversation may have removed it.

    def has_own_facts(self) -> bool:
        return bool(Counter(_hashes(self.facts)) - Counter(self.given))


@dataclass
class _Offer:
    """What build() gave a memory, for the block of this target."""

    target: Target
    original: list[MemoryContent]  # The very list. Other conversations may have it too.
    hashes: list[str]


_GIVEN: Notes[list[str]] = Notes()  # For each memory that a block or a restore has filled.
_OFFERS: Notes[_Offer | None] = Notes()  # Only while the block is open.


def list_memories_of(target: Target) -> dict[str, ListMemory]:
    """Return an agent's list memories by name. Those with one name go by their position."""
    found: dict[str, ListMemory] = {}
    memories = memories_of(target) if isinstance(target, AssistantAgent) else []
    for place, memory in enumerate(memories, 1):
        if isinstance(memory, ListMemory):
            found[f"{memory.name} #{place}" if memory.name in found else memory.name] = memory
    return found


# ---- A save and a load ----


def pack_memories(owner: str, memories: dict[str, ListMemory]) -> Setup:
    """Return the fields of a setup that hold these memories."""
    facts, given = {}, {}
    for name, memory in memories.items():
        if (offer := _OFFERS.get(memory)) and _hashes(offer.original) != offer.hashes:
            raise StateError(
                f"the list that {owner}'s memory {name} was built with has changed during the "
                "block, but the memory has its own copy. Use memory.add, or make a new list."
            )
        facts[name] = list(map(_pack, memory.content))
        if hashes := _GIVEN.get(memory):
            given[name] = hashes
    return {"memory": facts, "given": given} if given else {"memory": facts}


def unpack_memories(setup: Setup) -> dict[str, SavedMemory]:
    given = setup.get("given", {})
    if not all(isinstance(each, list) and set(map(type, each)) <= {str} for each in given.values()):
        raise ValueError("the note of the given facts is no list of hashes")
    return {
        name: SavedMemory(list(map(_unpack, facts)), given.get(name, []))
        for name, facts in setup["memory"].items()
    }


def fill_memory(memory: ListMemory, saved: SavedMemory) -> None:
    memory.content = saved.facts  # Never in place: other conversations may have that list.
    _GIVEN.set(memory, saved.given)


# ---- Within a block ----


@contextmanager
def taking_facts(target: Target, memories: Iterable[ListMemory]) -> Iterator[None]:
    """Note what build() gave each memory, and give the memory its own copy of that.

    A memory that was filled before gives nothing, since it holds the conversation's own facts.
    """
    fresh = []
    try:
        for memory in memories:
            if _GIVEN.get(memory) is None:
                with as_state_errors(f"the memory {memory.name} would not come back"):
                    offer = _Offer(target, memory.content, _hashes(memory.content))
                fill_memory(memory, SavedMemory(list(map(_copy, offer.original)), offer.hashes))
                _OFFERS.set(memory, offer)
                fresh.append(memory)
        yield
    finally:
        for memory in fresh:
            _OFFERS.set(memory, None)


def update_facts(target: Target, *, allow_changes: bool) -> None:
    """Bring the given facts up to date. A store calls this once it has loaded its block's target.

    Some programs give facts only to a new chat, so to give none counts only with `allow_changes`.
    """
    for each in everyone(target):
        for memory in list_memories_of(each).values():
            offer = _OFFERS.get(memory)
            if offer and offer.target is target and (offer.hashes or allow_changes):
                _update(memory, _GIVEN.get(memory) or [], offer)


def _update(memory: ListMemory, earlier: list[str], offer: _Offer) -> None:
    if earlier == offer.hashes:
        return
    offered = dict(zip(offer.hashes, offer.original, strict=False))
    leaving = Counter(each for each in earlier if each not in offered)
    facts, known = [], set(earlier)
    for fact, its_hash in zip(memory.content, _hashes(memory.content), strict=True):
        known.add(its_hash)
        if leaving[its_hash]:  # A further copy is one that the conversation added.
            leaving[its_hash] -= 1
        else:
            facts.append(fact)
    facts += [_copy(fact) for its_hash, fact in offered.items() if its_hash not in known]
    fill_memory(memory, SavedMemory(facts, offer.hashes))


# ---- One fact ----


def _pack(fact: MemoryContent) -> dict[str, Any]:
    """Return the fact as JSON. With model_dump(), an image or an enum would come back changed."""
    return {**vars(fact), "mime_type": str(fact.mime_type)}


def _unpack(dump: dict[str, Any]) -> MemoryContent:
    mime_type = _MIME_TYPES.get(dump["mime_type"], dump["mime_type"])
    if isinstance(content := dump["content"], str):  # Each request holds it.
        content = without_surrogates(content)
    return MemoryContent.model_validate({**dump, "content": content, "mime_type": mime_type})


def _copy(fact: MemoryContent) -> MemoryContent:
    return fact.model_copy(deep=True)


def _hashes(facts: list[MemoryContent]) -> list[str]:
    texts = (json.dumps(_pack(fact), sort_keys=True) for fact in facts)
    return [hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts]
