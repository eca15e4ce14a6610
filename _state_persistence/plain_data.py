"""Copy the data in the attributes of an object of the user's own class, to compare it later.

This looks into containers, dataclasses, pydantic models, SimpleNamespace, ListMemory, model
contexts and objects of the user's own classes. It does not look into any other object, since a
connection or a lock changes in every honest program.
"""

import copy
import dataclasses
import inspect
import sys
from collections import deque
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from enum import Enum
from functools import lru_cache
from numbers import Number
from pathlib import PurePath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any
from uuid import UUID

from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_core.memory import ListMemory, Memory
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import ChatCompletionClient
from autogen_core.tools import BaseTool, Workbench
from pydantic import BaseModel

from .autogen_internals.agents import PROMPT_ATTRIBUTE
from .autogen_internals.classes import EMPTY_BASES, attributes_set_by, can_have_extras, is_the_users
from .autogen_internals.contexts import model_context_of
from .object_notes import is_saved_by_an_open_block

_MAX_ITEMS = 1_000  # A larger container is compared by its length.
_VALUES = (str, bytes, bytearray, Number, date, time, timedelta, Enum, PurePath, UUID)
_SCALARS = {str, int, float, bool}
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_SETTINGS = ("saves_full_state", "not_saved", "component_config_schema")
_NO_DATA = [None]


@dataclass
class PlainData:
    """The data within one attribute."""

    values: list[object] = field(default_factory=list)  # Flat, so that == needs no recursion.
    # The agents and teams that the attribute holds.
    agents: list[ChatAgent | Team] = field(default_factory=list)


def plain_data_of(owner: object) -> dict[str, PlainData]:
    """Return the data of each of the object's own attributes that holds some."""
    found = {name: _walk(getattr(owner, name, None), owner) for name in own_attributes_of(owner)}
    return {name: data for name, data in found.items() if data.values != _NO_DATA}


def _walk(start: object, owner: object) -> PlainData:
    data = PlainData()
    waiting = [start]
    places = {id(owner): -1}  # Where each object first stands in the values. Data can have cycles.
    while waiting:
        value: Any = waiting.pop()
        if isinstance(value, _VALUES):
            is_nan = value != value  # A NaN equals nothing, not even its copy.
            data.values.append(repr(value) if is_nan else copy.copy(value))
        elif _is_an_agent_or_a_team(value):
            data.values.append(("agent", value.name))
            data.agents.append(value)
        elif id(value) in places:
            data.values.append(("as at", places[id(value)]))
        elif not _holds_data(value, owner):
            data.values.append(None)
        else:
            if not isinstance(value, tuple):  # Python may or may not share two equal tuples.
                places[id(value)] = len(data.values)
            size, parts = _parts_of(value, owner)
            data.values.append(("size", size))
            # A shortcut for a list of numbers, such as an embedding.
            if set(map(type, parts)) <= _SCALARS:
                data.values += parts
            else:
                waiting += parts
    return data


def _is_an_agent_or_a_team(value: object) -> bool:
    return isinstance(value, ChatAgent | Team) and not isinstance(value, UserProxyAgent)


def _holds_data(value: object, owner: object) -> bool:
    """Return whether the walk takes the value in, or looks into it."""
    if isinstance(value, _VALUES + _CONTAINERS) or _is_an_agent_or_a_team(value):
        return True
    # A block also claims the context of an agent that is made from scratch, but cannot save it.
    is_an_unsaved_context = value is model_context_of(owner) and not can_have_extras(owner)
    if is_saved_by_an_open_block(value) and not is_an_unsaved_context:
        return False
    return _is_a_record(value) or _is_of_an_own_class(value, owner)


def _parts_of(value: object, owner: object) -> tuple[int, list[object]]:
    """Return how many items or attributes the value has, and what has to be compared of them."""
    if not isinstance(value, _CONTAINERS):
        # An object may open a connection on first use, so an attribute with no data is left out.
        attributes = _attributes_of(value).items()
        value = {name: each for name, each in attributes if _holds_data(each, owner)}
    if len(value) > _MAX_ITEMS:
        return len(value), []
    if isinstance(value, dict):
        return len(value), [*value, *value.values()]
    return len(value), list(value)


# ---- Which objects ----


def _is_a_record(value: object) -> bool:
    """Return whether all of its attributes are data, whoever wrote its class."""
    records = (BaseModel, SimpleNamespace, ListMemory, ChatCompletionContext)
    return isinstance(value, records) or dataclasses.is_dataclass(type(value))


def _is_of_an_own_class(value: object, owner: object) -> bool:
    """Return whether its class and bases are in the owner's package, or in no installed one."""
    classes = [kind for kind in type(value).__mro__ if kind not in EMPTY_BASES]
    # These classes always inherit from AutoGen's, so their bases do not count.
    if isinstance(value, Memory | BaseTool | Workbench):
        classes = classes[:1]
    package = _package_of(type(owner).__module__)
    return bool(classes) and all(_is_an_own_module(kind.__module__, package) for kind in classes)


@lru_cache
def _is_an_own_module(module: str, owners_package: str) -> bool:
    if _package_of(module) in sys.stdlib_module_names:
        return False
    path = PurePath(getattr(sys.modules.get(module), "__file__", None) or "")
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return _package_of(module) == owners_package or not is_installed


def _package_of(module: str) -> str:
    return module.partition(".")[0]


# ---- Which attributes ----


def _attributes_of(value: Any) -> dict[str, object]:
    if not _is_a_record(value):
        return {name: getattr(value, name, None) for name in own_attributes_of(value)}
    found = dict(getattr(value, "__dict__", {}))
    if isinstance(value, BaseModel):
        found |= value.model_extra or {}
        found |= value.__pydantic_private__ or {}
    elif dataclasses.is_dataclass(value):  # A dataclass with slots has no __dict__.
        found |= {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    skipped = not_saved_of(value)
    return {name: each for name, each in found.items() if name not in skipped}


def own_attributes_of(value: object) -> list[str]:
    """Return the names of the attributes that could remember something, and are not AutoGen's.

    A class's attributes count too: after `count = 0` there, a run can do `self.count += 1`.
    """
    names = list(getattr(value, "__dict__", ()))
    skipped = set(_SETTINGS)
    for kind in type(value).__mro__:
        if is_the_users(kind):
            names += [name for name, default in vars(kind).items() if _is_variable(name, default)]
        else:
            skipped |= attributes_set_by(kind)
    skipped.discard(PROMPT_ATTRIBUTE)
    skipped.update(not_saved_of(value))
    return [
        name
        for name in dict.fromkeys(names)
        if name not in skipped and not isinstance(getattr(value, name, None), ChatCompletionClient)
    ]


def not_saved_of(value: object) -> tuple[str, ...]:
    """Return the attributes that the object's class names as free to be lost."""
    names = inspect.getattr_static(value, "not_saved", ())  # A __getattr__ could answer anything.
    if isinstance(names, str):  # People forget the comma.
        return (names,)
    return tuple(names) if isinstance(names, _CONTAINERS) else ()


def _is_variable(name: str, default: object) -> bool:
    """Return False for what a class body has as a constant, a method or a property."""
    if name.isupper() or name.startswith("__"):
        return False
    is_slot = isinstance(default, MemberDescriptorType)
    return is_slot or not (callable(default) or hasattr(type(default), "__get__"))
