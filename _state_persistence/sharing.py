"""The rule for sharing: an object whose state we save belongs to one conversation.

One that was made outside build() would carry one user's words into the next user's chat.
"""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from autogen_agentchat.agents import BaseChatAgent

from .autogen_internals.classes import inherits, is_autogens, is_the_users
from .autogen_internals.contexts import model_context_of
from .errors import BUILD_IT, IF_STATELESS, StateError
from .identity_dict import IdentityDict
from .live_tree import ExtraState, Node, Place, Target
from .own_classes import stop_comparing, users_objects_of

_MAKE_IT = "Make it inside build()."
_FOR_A_MEMORY = f"{_MAKE_IT} For facts that all chats get, use ListMemory(memory_contents=FACTS)."
_FOR_A_SUB_AGENT = "A sub-agent with a block of its own serves only one. Give each its own."


@dataclass
class _Claim:
    """A block's use of some objects for its conversation."""

    conversation: object
    is_open: bool = True


@dataclass
class OwnedObject:
    """An object that holds something of a conversation, so that no other may have it."""

    value: object
    name: str
    cure: str  # What to do if two conversations have it.
    save: Callable[[], Awaitable[object]] | None = None  # Returns what it holds.


@dataclass
class _OwnBlock:
    """The last block that had a target as its own.

    An outer conversation that has this target in a tool claims this note, and not the target.
    """

    claim: _Claim


_LAST_CLAIMS: IdentityDict[_Claim] = IdentityDict()
_OWN_BLOCKS: IdentityDict[_OwnBlock] = IdentityDict()
_STORED: IdentityDict[bool] = IdentityDict()  # Whether a block that had it has loaded or saved it.
_LOCK = threading.Lock()


@contextmanager
def claimed(tree: Node, conversation: object) -> Iterator[None]:
    """Mark the tree's objects as this conversation's. Refuse any that another one has."""
    new, objects = _Claim(conversation), owned_objects_in(tree)
    with _LOCK:
        for each in objects:
            last = _LAST_CLAIMS.get(each.value)
            if last and (last.is_open or last.conversation != conversation):
                raise StateError(f"{each.name} belongs to another conversation. {each.cure}")
        for each in objects:
            _LAST_CLAIMS.set(each.value, new)
        own = _OWN_BLOCKS.get(tree.target) or _OwnBlock(new)
        own.claim = new
        _OWN_BLOCKS.set(tree.target, own)
    try:
        yield
    finally:
        for value in stop_comparing(tree):  # It holds this conversation's words from now on.
            _LAST_CLAIMS.set(value, new)
        new.is_open = False


def note_use(tree: Node, is_stored: bool) -> None:
    """Note that a block has the tree's objects, and whether their data is in its store."""
    extras = [extra for node in tree.with_all_saved() for extra in node.extras.values()]
    values = [extra.holder for extra in extras if isinstance(extra, ExtraState)]
    for value in values + [each.value for each in owned_objects_in(tree)]:
        _STORED.set(value, is_stored or was_stored(value))


def was_in_a_block(value: object) -> bool:
    return _STORED.get(value) is not None


def was_stored(value: object) -> bool:
    return bool(_STORED.get(value))


def has_own_block(sub_agent: Target) -> bool:
    """Return whether another block saves this sub-agent."""
    if (own := _OWN_BLOCKS.get(sub_agent)) is None:
        return False
    outer = _LAST_CLAIMS.get(own)  # An outer block goes by how things were when it opened.
    return own.claim.is_open or (outer is not None and outer.is_open)


# ---- The objects ----


def owned_objects_in(tree: Node) -> list[OwnedObject]:
    """Return each object that two conversations may not share."""
    return [each for node in tree.with_all_saved() for each in _owned_by(node)]


def _owned_by(node: Node) -> Iterator[OwnedObject]:
    target, owner = node.target, f"{node.name}'s"
    if (context := model_context_of(target)) is not None:
        yield OwnedObject(context, f"{owner} model context", BUILD_IT)
    if not inherits(target, BaseChatAgent.save_state):
        is_custom = not is_autogens(target.save_state) and is_the_users(type(target))
        save = target.save_state if is_custom else None
        yield OwnedObject(target, f"{owner} state", BUILD_IT, save)
    for name, memory in node.memories.items():
        yield OwnedObject(memory, f"{owner} memory {name}", _FOR_A_MEMORY)
    for label, extra in node.extras.items():
        if isinstance(extra, ExtraState) and not extra.may_be_shared:
            place = Place.of(label, node.name)
            cure = f"{_MAKE_IT} {IF_STATELESS}" if place.kind == "workbench" else _MAKE_IT
            yield OwnedObject(extra.holder, f"{owner} {place.words}", cure, extra.save)
    for _label, inner in node.sub_agents:
        if inner not in node.extras.values():  # Its own block saves it.
            own_block = _OWN_BLOCKS.get(inner.target)
            yield OwnedObject(own_block, f"{owner} agent {inner.name}", _FOR_A_SUB_AGENT)
    for name, value in users_objects_of(node):
        if _LAST_CLAIMS.get(value):  # Its data was seen to change.
            yield OwnedObject(value, name, _MAKE_IT)
