"""The facts of a ListMemory, which AutoGen's state leaves out.

A fact is either the conversation's own, or build() gave it. A snapshot notes the given facts by
their hashes, so that a later block can bring them up to date and leave the others alone.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autogen_core.memory import ListMemory, MemoryContent, MemoryMimeType

from .errors import StateError, as_state_errors
from .live_tree import Node
from .object_notes import notes_on
from .repair import without_surrogates
from .saved_tree import SavedState, Setup
from .unsavable_values import naming_the_unsavable_value

_HEADING = "\nRelevant memory content (in chronological order):\n"  # As ListMemory writes it.
_MIME_TYPES = {str(each): each for each in MemoryMimeType}


@dataclass
class SavedMemory:
    facts: list[MemoryContent]
    given: list[str]  # The hashes of build()'s last facts, also of those that were removed since.

    def has_own_facts(self) -> bool:
        return bool(Counter(_hashes(self.facts)) - Counter(self.given))


@dataclass
class FactsFromBuild:
    """The facts that a memory had when build() returned."""

    owner: str  # The agent's name.
    memory: ListMemory
    original: list[MemoryContent]  # The list object itself. Other conversations may have it too.
    hashes: list[str]


# ---- A save and a load ----


def pack_memories(memories: dict[str, ListMemory]) -> Setup:
    """Return the fields of a setup that hold these memories."""
    facts = {}
    given = {}
    for name, memory in memories.items():
        facts[name] = list(map(_pack, memory.content))
        if hashes := notes_on(memory).given_facts:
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


def saved_memory_of(memory: ListMemory) -> SavedMemory:
    return SavedMemory(memory.content, notes_on(memory).given_facts or [])


def fill_memory(memory: ListMemory, saved: SavedMemory) -> None:
    memory.content = saved.facts  # A new list, since other conversations may have the old list.
    notes_on(memory).given_facts = saved.given


# ---- Within a block ----


def copy_given_facts(tree: Node) -> list[FactsFromBuild]:
    """Give each memory its own copy of what build() gave it, and return those facts.

    A memory that was filled before is left out, since it holds the conversation's own facts.
    """
    found = []
    for node in tree.with_all_saved():
        for memory in node.memories.values():
            if notes_on(memory).given_facts is None:
                found.append(_copy_facts(node.name, memory))
    return found


def _copy_facts(owner: str, memory: ListMemory) -> FactsFromBuild:
    name = f"{owner}'s memory {memory.name}"
    original = memory.content
    with (
        as_state_errors(f"{name} would not come back"),
        naming_the_unsavable_value(lambda: [(name, list(map(_pack, original)))]),
    ):
        hashes = _hashes(original)
    fill_memory(memory, SavedMemory(list(map(_copy, original)), hashes))
    return FactsFromBuild(owner, memory, original, hashes)


def check_original_lists(facts_from_build: list[FactsFromBuild]) -> None:
    """Refuse a change to the list that a memory was built with, since no save would hold it."""
    for given in facts_from_build:
        with as_state_errors(f"the memory {given.memory.name} would not come back"):
            has_changed = _hashes(given.original) != given.hashes
        if has_changed:
            raise StateError(
                f"the list that {given.owner}'s memory {given.memory.name} was built with has "
                "changed during the block, but the memory has its own copy. Use memory.add, or "
                "make a new list."
            )


def update_facts(given: FactsFromBuild, *, allow_changes: bool) -> None:
    """Bring the given facts of a loaded memory up to date.

    Some programs give facts only to a new chat, so to give none counts only with `allow_changes`.
    """
    memory = given.memory
    earlier = notes_on(memory).given_facts or []
    if earlier == given.hashes or not (given.hashes or allow_changes):
        return
    offered = dict(zip(given.hashes, given.original, strict=False))
    leaving = Counter(each for each in earlier if each not in offered)
    facts = []
    known = set(earlier)
    for fact, its_hash in zip(memory.content, _hashes(memory.content), strict=True):
        known.add(its_hash)
        if leaving[its_hash]:  # Counted, so that an equal fact of the conversation stays.
            leaving[its_hash] -= 1
        else:
            facts.append(fact)
    facts += [_copy(fact) for its_hash, fact in offered.items() if its_hash not in known]
    fill_memory(memory, SavedMemory(facts, given.hashes))


# ---- The copies that AutoGen makes at each turn ----


def facts_of(node: Node) -> set[str]:
    """Return the facts in an agent's list memories, as its model reads them."""
    return {str(fact.content) for memory in node.memories.values() for fact in memory.content}


def remove_from_history(agent: SavedState, known: set[str], removed: set[str]) -> None:
    """Take the facts out of each numbered list in the agent's model context."""
    context = agent.context
    if not (removed and context and "messages" in context):
        return
    for message in context["messages"]:
        if message["type"] == "SystemMessage" and message["content"].startswith(_HEADING):
            kept = [fact for fact in _listed(message["content"], known) if fact not in removed]
            lines = [f"{number}. {fact}\n" for number, fact in enumerate(kept, 1)]
            message["content"] = _HEADING + "".join(lines)
    # Drop an emptied list, unless another field may count the messages, as a summary does.
    if context.keys() == {"messages"}:
        context["messages"][:] = [m for m in context["messages"] if m["content"] != _HEADING]


def remove_from_events(saved: SavedState, removed: dict[str, set[str]]) -> None:
    """Take each agent's removed facts out of a team's thread, or out of an unfinished turn."""
    for event in saved.thread if saved.is_team else saved.unfinished_events:
        if event["type"] == "MemoryQueryEvent" and event["source"] in removed:
            facts = removed[event["source"]]
            event["content"] = [f for f in event["content"] if str(f["content"]) not in facts]


def _listed(text: str, known: set[str]) -> Iterator[str]:
    """Yield the facts of a numbered list. A known fact may have numbered lines of its own."""
    with_lines = sorted((fact for fact in known if "\n" in fact), key=len, reverse=True)
    start = len(_HEADING)
    number = 1
    while start < len(text):
        start += len(f"{number}. ")
        number += 1
        whole = next((fact for fact in with_lines if text.startswith(f"{fact}\n", start)), "")
        following = text.find(f"\n{number}. ", start + len(whole))
        end = len(text) - 1 if following == -1 else following
        yield text[start:end]
        start = end + 1


# ---- One fact ----


def _pack(fact: MemoryContent) -> dict[str, Any]:
    """Return the fact as JSON. With model_dump(), an image or an enum would come back changed."""
    return {**vars(fact), "mime_type": str(fact.mime_type)}


def _unpack(dump: dict[str, Any]) -> MemoryContent:
    mime_type = _MIME_TYPES.get(dump["mime_type"], dump["mime_type"])
    content = dump["content"]
    if isinstance(content, str):  # Half an emoji in a fact would fail each later request.
        content = without_surrogates(content)
    return MemoryContent.model_validate({**dump, "content": content, "mime_type": mime_type})


def _copy(fact: MemoryContent) -> MemoryContent:
    return fact.model_copy(deep=True)


def _hashes(facts: list[MemoryContent]) -> list[str]:
    texts = (json.dumps(_pack(fact), sort_keys=True) for fact in facts)
    return [hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts]
