"""Refuse an agent, a model context or a memory of the user's own class that would lose data.

If such an object has no save_state of its own, its plain data must not change during a block.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterator
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any
from uuid import UUID

from autogen_agentchat.agents import BaseChatAgent, UserProxyAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_core.memory import ListMemory
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import ChatCompletionClient
from pydantic import BaseModel

from .autogen_internals.classes import attributes_set_by, can_have_extras, inherits, is_the_users
from .autogen_internals.contexts import model_context_of
from .autogen_internals.memories import memories_of
from .errors import StateError
from .identity_dict import IdentityDict
from .live_tree import Node

_MAX_ITEMS = 1_000  # A larger container is compared by its length.
_VALUES = (str, bytes, bytearray, Number, date, time, timedelta, Enum, PurePath, UUID)
_RECORDS = (BaseModel, SimpleNamespace, ListMemory, ChatCompletionContext)
_SETTINGS = ("saves_full_state", "not_saved", "component_config_schema")
_AT_THE_START: IdentityDict[dict[str, object] | None] = IdentityDict()  # While a block is open.


def saves_full_state(value: object) -> bool:
    """Return whether its class says that its own state leaves nothing out."""
    return bool(getattr(value, "saves_full_state", False))


def users_objects_of(node: Node) -> Iterator[tuple[str, Any]]:
    """Yield the agent, its context and its memories, if the user's class has no save_state."""
    owner = f"{node.name}'s"
    found = [] if node.is_team else [(node.name, node.target)]
    # A selector's context is not saved, as AutoGen adds the team's messages to it again.
    context, memories = model_context_of(node.target), memories_of(node.target)
    if context is not None and can_have_extras(node.target):
        found.append((f"{owner} model context", context))
    found += [(f"{owner} memory {type(each).__name__}", each) for each in memories]
    for name, value in found:
        classes = type(value).__mro__
        saver = next((kind for kind in classes if "save_state" in vars(kind)), None)
        saves_itself = saver and is_the_users(saver) and hasattr(value, "load_state")
        if is_the_users(type(value)) and not saves_itself:
            yield name, value


def check_savable(tree: Node) -> None:
    """Refuse each such object whose data has changed, or that is made to remember something."""
    for node in tree.with_all_saved():
        for name, value in users_objects_of(node):
            if changed := _changed_attributes(value):
                fault = f"{name} has changed its {', '.join(changed)}, which would be lost."
                raise StateError(f"{fault} {_cure(value, changed)}")
            if _may_remember(value) and (attributes := _own_attributes(value)):
                raise StateError(
                    f"{name} has no save_state, so its attribute {attributes[0]} would be lost. "
                    f"Give the class {type(value).__name__} a save_state and a load_state. If it "
                    "remembers nothing, set saves_full_state = True on it."
                )


def start_comparing(tree: Node) -> None:
    """Note each such object's data. Refuse one that holds an agent or a team which nobody saves."""
    known = {id(node.target) for node in tree.walk()}
    for node in tree.with_all_saved():
        for name, value in users_objects_of(node):
            _AT_THE_START.set(value, _plain_data(value))
            for attribute in _own_attributes(value):
                within: dict[int, Any] = {}
                _comparable(getattr(value, attribute, None), within)
                for inner in within.values():
                    is_unknown = isinstance(inner, ChatAgent | Team) and id(inner) not in known
                    if is_unknown and not isinstance(inner, UserProxyAgent):
                        fault = f"{name} holds {inner.name} in {attribute}, and nothing saves that."
                        raise StateError(f"{fault} {_cure(value, [attribute])}")


def stop_comparing(tree: Node) -> list[object]:
    """Return the objects whose data has changed since start_comparing()."""
    values = [value for node in tree.with_all_saved() for _name, value in users_objects_of(node)]
    changed = list(filter(_changed_attributes, values))
    for value in values:
        _AT_THE_START.set(value, None)
    return changed


def _cure(value: object, attributes: list[str]) -> str:
    return (
        f"Give the class {type(value).__name__} a save_state and a load_state. If that may be "
        f"lost, set not_saved = {(*_not_saved(value), *attributes)} on the class."
    )


def _may_remember(value: object) -> bool:
    """Return whether it is an agent made from scratch, or a context that takes messages itself."""
    if saves_full_state(value):
        return False
    if isinstance(value, ChatCompletionContext):
        return not inherits(value, ChatCompletionContext.add_message)
    if can_have_extras(value) or isinstance(value, UserProxyAgent):
        return False
    return isinstance(value, BaseChatAgent) and inherits(value, BaseChatAgent.save_state)


def _changed_attributes(value: object) -> list[str]:
    if (before := _AT_THE_START.get(value)) is None:
        return []
    now = _plain_data(value)
    return [name for name in before | now if before.get(name) != now.get(name)]


def _plain_data(value: object) -> dict[str, object]:
    data = {name: getattr(value, name, None) for name in _own_attributes(value)}
    return {
        name: _comparable(each, {})
        for name, each in data.items()
        if not (name.startswith("_") and isinstance(each, bool))  # Such as _connected.
    }


def _comparable(value: Any, within: dict[int, Any]) -> object:
    """Return a copy of the plain data, with None for any other object. `within` gets each one."""
    if isinstance(value, _VALUES):
        return repr(value) if value != value else copy.copy(value)  # A NaN equals nothing.
    if id(value) in within:
        return None
    within[id(value)] = value
    if isinstance(value, _RECORDS) or dataclasses.is_dataclass(type(value)):
        names = vars(value) if hasattr(value, "__dict__") else value.__slots__
        value = {name: getattr(value, name) for name in names}
    if not isinstance(value, dict | list | tuple | set | frozenset | deque):
        return None
    if len(value) > _MAX_ITEMS:
        return len(value)
    items = value.items() if isinstance(value, dict) else value
    return [_comparable(each, within) for each in items]


def _own_attributes(value: object) -> list[str]:
    """Return the names of the attributes that could remember something.

    Those of its classes count too: after `count = 0` there, a turn can do `self.count += 1`.
    """
    names, skipped = list(getattr(value, "__dict__", ())), {*_SETTINGS, *_not_saved(value)}
    for kind in type(value).__mro__:
        if is_the_users(kind):
            names += [name for name, default in vars(kind).items() if _is_variable(name, default)]
        else:
            skipped |= attributes_set_by(kind)
    return [
        name
        for name in dict.fromkeys(names)
        if name not in skipped and not isinstance(getattr(value, name, None), ChatCompletionClient)
    ]


def _not_saved(value: object) -> tuple[str, ...]:
    names = getattr(value, "not_saved", ())
    return (names,) if isinstance(names, str) else tuple(names)  # People forget the comma.


def _is_variable(name: str, default: object) -> bool:
    """Return False for what a class body has as a constant, a method or a property."""
    if name.isupper() or name.startswith("__"):
        return False
    is_slot = isinstance(default, MemberDescriptorType)
    return is_slot or not (callable(default) or hasattr(default, "__get__"))
