"""Refuse an object of the user's own class that would lose data.

A block watches each such agent, model context, memory, tool and workbench, unless its class saves
itself. Its data must not change during the block. plain_data.py says what counts as data.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from autogen_agentchat.agents import BaseChatAgent, UserProxyAgent
from autogen_core.model_context import ChatCompletionContext

from .autogen_internals.classes import can_have_extras, inherits, is_the_users, is_written_by_user
from .autogen_internals.contexts import model_context_of
from .autogen_internals.memories import memories_of
from .autogen_internals.workbenches import shown_name_of, tools_of, workbenches_of
from .errors import StateError
from .live_tree import ExtraState, Node
from .object_notes import is_saved_by_an_open_block, notes_on
from .plain_data import PlainData, not_saved_of, own_attributes_of, plain_data_of

# Blocks in several threads can share an object. The garbage collector can end a block at any time.
_LOCK = threading.RLock()


@dataclass
class _Watched:
    """An object of the user's own class that nothing saves."""

    name: str
    value: object

    def changed_attributes(self) -> list[str]:
        before = notes_on(self.value).baseline
        if before is None:
            return []
        now = _values_in(plain_data_of(self.value))
        names = [name for name in before | now if name not in not_saved_of(self.value)]
        return [name for name in names if before.get(name) != now.get(name)]

    def cure(self, attributes: list[str]) -> str:
        not_saved = (*not_saved_of(self.value), *attributes)
        return (
            f"Give the class {type(self.value).__name__} a save_state and a load_state. If that "
            f"may be lost, set not_saved = {not_saved} on the class."
        )


# ---- Within a block ----


@contextmanager
def watching_own_classes(tree: Node) -> Iterator[None]:
    """Count this block for each watched object. Refuse one that another block has changed.

    An object has one baseline for all of its open blocks. If it has changed, it keeps that baseline
    afterwards, since it may hold a person's words.
    """
    watched = _watched_in(tree)
    with _LOCK:
        for each in watched:
            _check_is_unused(each)
        for each in watched:
            notes_on(each.value).open_blocks += 1
    try:
        yield
    finally:
        with _LOCK:
            for each in watched:
                notes = notes_on(each.value)
                notes.open_blocks -= 1
                if not notes.open_blocks and not each.changed_attributes():
                    notes.baseline = None  # The program may change the object between blocks.


def note_baselines(tree: Node) -> None:
    """Note the data of each watched object. Refuse an agent within it that nothing saves."""
    for each in _watched_in(tree):
        data = plain_data_of(each.value)
        _check_holds_no_unsaved_agent(each, data, tree)
        with _LOCK:
            notes = notes_on(each.value)
            if notes.open_blocks and notes.baseline is None:
                notes.baseline = _values_in(data)


def check_unchanged(tree: Node) -> None:
    """Refuse a watched object whose data differs from its baseline."""
    for each in _watched_in(tree):
        if changed := each.changed_attributes():
            fault = f"{each.name} has changed its {', '.join(changed)}, which would be lost."
            raise StateError(f"{fault} {each.cure(changed)}")


def _check_is_unused(watched: _Watched) -> None:
    if changed := watched.changed_attributes():
        raise StateError(
            f"{watched.name} belongs to another conversation, or to a run that was not saved: "
            f"its {', '.join(changed)} changed there. Make it inside build(). "
            f"{watched.cure(changed)}"
        )


def _check_holds_no_unsaved_agent(
    watched: _Watched, data: dict[str, PlainData], tree: Node
) -> None:
    in_the_tree = {id(node.target) for node in tree.walk()}
    for attribute, within in data.items():
        for agent in within.agents:
            if id(agent) not in in_the_tree and not is_saved_by_an_open_block(agent):
                fault = f"{watched.name} holds {agent.name} in {attribute}, and nothing saves that."
                raise StateError(f"{fault} {watched.cure([attribute])}")


def _values_in(data: dict[str, PlainData]) -> dict[str, list[object]]:
    return {attribute: within.values for attribute, within in data.items()}


# ---- Outside a block, where there is no baseline ----


def check_savable(tree: Node) -> None:
    """Refuse an object that no block watches, if it has attributes and is made to remember."""
    for each in _watched_in(tree):
        if notes_on(each.value).open_blocks or not _may_remember(each.value):
            continue
        if attributes := own_attributes_of(each.value):
            raise StateError(
                f"{each.name} has no save_state, so its attribute {attributes[0]} would be lost. "
                f"Give the class {type(each.value).__name__} a save_state and a load_state. If it "
                "remembers nothing, set saves_full_state = True on it."
            )


def saves_full_state(value: object) -> bool:
    """Return whether its class says that its own state leaves nothing out."""
    return bool(getattr(value, "saves_full_state", False))


def _may_remember(value: object) -> bool:
    """Return whether it is an agent made from scratch, or a context that takes messages itself."""
    if saves_full_state(value):
        return False
    if isinstance(value, ChatCompletionContext):
        return not inherits(value, ChatCompletionContext.add_message)
    if can_have_extras(value) or isinstance(value, UserProxyAgent):
        return False
    return isinstance(value, BaseChatAgent) and inherits(value, BaseChatAgent.save_state)


# ---- Which objects are watched ----


def _watched_in(tree: Node) -> list[_Watched]:
    found = []
    for node in tree.with_all_saved():
        found += _agent_and_its_memories(node)
        found += _unsaved_tools(node)
    return found


def _agent_and_its_memories(node: Node) -> list[_Watched]:
    """Return those of the agent, its context and its memories that need a watch."""
    found = []
    if _needs_a_watch(node.target) and not node.is_team:
        found.append(_Watched(node.name, node.target))
    context = model_context_of(node.target)
    # A selector's context is not saved, as AutoGen adds the team's messages to it again.
    if context is not None and _needs_a_watch(context) and can_have_extras(node.target):
        found.append(_Watched(f"{node.name}'s model context", context))
    for memory in filter(_needs_a_watch, memories_of(node.target)):
        found.append(_Watched(f"{node.name}'s memory {type(memory).__name__}", memory))
    return found


def _unsaved_tools(node: Node) -> list[_Watched]:
    """Return the agent's workbenches and tools of the user's classes, unless they are saved."""
    agent = node.target
    says_so_itself = saves_full_state(agent) and is_written_by_user(agent, "saves_full_state")
    if says_so_itself and _saves_itself(agent):
        return []
    saved = {id(each.holder) for each in node.extras.values() if isinstance(each, ExtraState)}
    found = []
    for workbench in workbenches_of(agent):
        if id(workbench) in saved:
            continue
        if is_the_users(type(workbench)):
            found.append(_Watched(f"{node.name}'s workbench {type(workbench).__name__}", workbench))
        for tool in tools_of(workbench):
            if is_the_users(type(tool)) and id(tool) not in saved:
                found.append(_Watched(f"{node.name}'s tool {shown_name_of(tool, workbench)}", tool))
    return found


def _needs_a_watch(value: object) -> bool:
    return is_the_users(type(value)) and not _saves_itself(value)


def _saves_itself(value: object) -> bool:
    return is_written_by_user(value, "save_state") and hasattr(value, "load_state")
