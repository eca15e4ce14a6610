"""The rule for sharing: an object whose state we save belongs to one conversation.

An object that was made outside build() would carry one user's words into the next user's chat.
"""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from autogen_agentchat.agents import BaseChatAgent

from .autogen_internals.classes import inherits, is_autogens, is_the_users, kinds
from .autogen_internals.contexts import model_context_of
from .errors import BUILD_IT, IF_STATELESS, StateError
from .live_tree import ExtraState, Node, Place, Target
from .object_notes import Claim, OwnBlock, is_saved_by_an_open_block, notes_on

_MAKE_IT = "Make it inside build()."
_FOR_A_MEMORY = f"{_MAKE_IT} For facts that all chats get, use ListMemory(memory_contents=FACTS)."
_FOR_REDIS = f"{_MAKE_IT} For facts that all chats share, wrap it in a Memory class of your own."
_FOR_A_SUB_AGENT = "A sub-agent with a block of its own serves only one. Give each its own."
_LOCK = threading.Lock()  # Blocks in several threads can get the same object.


@dataclass
class OwnedObject:
    """An object that holds something of a conversation, so that no other may have it."""

    value: object
    name: str
    cure: str  # What to do if two conversations have the object.
    save: Callable[[], Awaitable[object]] | None = None  # Returns the object's state.


@contextmanager
def claimed(tree: Node, conversation: object) -> Iterator[None]:
    """Mark the tree's objects as this conversation's. Refuse an object of another conversation."""
    claim = Claim(conversation)
    objects = owned_objects_in(tree)
    with _LOCK:
        for each in objects:
            last = notes_on(each.value).last_claim
            if last and (last.is_open or last.conversation != conversation):
                raise StateError(f"{each.name} belongs to another conversation. {each.cure}")
        for each in objects:
            notes_on(each.value).last_claim = claim
        notes = notes_on(tree.target)
        notes.own_block = notes.own_block or OwnBlock(claim)
        notes.own_block.claim = claim
    try:
        yield
    finally:
        claim.is_open = False


def note_use(tree: Node, is_stored: bool) -> None:
    """Note that a block has the tree's objects, and whether their data is in its store."""
    for each in owned_objects_in(tree):
        notes = notes_on(each.value)
        notes.was_in_a_block = True
        notes.was_stored |= is_stored


def was_in_a_block(value: object) -> bool:
    return notes_on(value).was_in_a_block


def has_own_block(sub_agent: Target) -> bool:
    """Return whether another block saves this sub-agent."""
    own_block = notes_on(sub_agent).own_block
    if own_block is None:
        return False
    # If the sub-agent had its own block when an outer block opened, that stays so until the outer
    # block ends.
    return own_block.claim.is_open or is_saved_by_an_open_block(own_block)


# ---- The objects ----


def owned_objects_in(tree: Node) -> list[OwnedObject]:
    """Return each object that two conversations may not share."""
    return [each for node in tree.with_all_saved() for each in _owned_by(node)]


def _owned_by(node: Node) -> Iterator[OwnedObject]:
    target = node.target
    owner = f"{node.name}'s"
    context = model_context_of(target)
    if context is not None:
        yield OwnedObject(context, f"{owner} model context", BUILD_IT)
    if not inherits(target, BaseChatAgent.save_state):
        is_custom = not is_autogens(target.save_state) and is_the_users(type(target))
        save = target.save_state if is_custom else None
        yield OwnedObject(target, f"{owner} state", BUILD_IT, save)
    for name, memory in node.memories.items():
        yield OwnedObject(memory, f"{owner} memory {name}", _FOR_A_MEMORY)
    for label, extra in node.extras.items():
        if isinstance(extra, ExtraState):
            place = Place.of(label, node.name)
            cure = _cure_for(place, extra)
            yield OwnedObject(extra.holder, f"{owner} {place.words}", cure, extra.save)
    for _label, inner in node.sub_agents:
        if inner not in node.extras.values():  # The sub-agent's own block saves it.
            own_block = notes_on(inner.target).own_block
            yield OwnedObject(own_block, f"{owner} agent {inner.name}", _FOR_A_SUB_AGENT)


def _cure_for(place: Place, extra: ExtraState) -> str:
    if place.kind == "workbench":
        return f"{_MAKE_IT} {IF_STATELESS}"
    return _FOR_REDIS if "RedisMemory" in kinds(extra.holder) else _MAKE_IT
