"""Tell AutoGen's classes from the user's."""

import dis
import inspect
from abc import ABC
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, Protocol

WITH_A_CONTEXT = {"CodeExecutorAgent", "SocietyOfMindAgent"}
SURFERS = {"FileSurfer", "MultimodalWebSurfer"}
_WITH_EXTRAS = {"AssistantAgent", "MessageFilterAgent", "GraphFlow", *WITH_A_CONTEXT, *SURFERS}
WITH_A_HOSTED_THREAD = {"AzureAIAgent", "OpenAIAssistantAgent"}
HOSTED = {"OpenAIAgent", *WITH_A_HOSTED_THREAD}
EMPTY_BASES = (object, ABC, Generic, Protocol)
AUTOGENS_PACKAGES = ("autogen_core.", "autogen_agentchat.", "autogen_ext.")


def is_autogens(class_or_method: object) -> bool:
    return str(getattr(class_or_method, "__module__", "")).startswith(AUTOGENS_PACKAGES)


def kinds(value: object) -> frozenset[str]:
    """Return the AutoGen classes of a value, by name. Some need extra packages to be imported."""
    return _kinds_in(type(value).__mro__)


@lru_cache
def _kinds_in(classes: tuple[type, ...]) -> frozenset[str]:
    return frozenset(each.__name__ for each in classes if is_autogens(each))


def can_have_extras(target: object) -> bool:
    """Return whether it is, or derives from, one of AutoGen's classes that leave something out."""
    return bool(kinds(target) & _WITH_EXTRAS)


def is_the_users(kind: type) -> bool:
    """Return whether the class is neither Python's, nor AutoGen's, nor marked as ours."""
    return not (kind in EMPTY_BASES or is_autogens(kind) or vars(kind).get("is_library_class"))


def is_written_by_user(value: object, name: str) -> bool:
    """Return whether the value has this method or class attribute from a class of the user's."""
    definers = [kind for kind in type(value).__mro__ if name in vars(kind)]
    return bool(definers) and is_the_users(definers[0])


@lru_cache
def attributes_set_by(kind: type) -> frozenset[str]:
    """Return the names in the class's body, and the attributes that its own methods assign."""
    methods = filter(inspect.isfunction, vars(kind).values())
    steps = [step for method in methods for step in dis.get_instructions(method)]
    return frozenset([*vars(kind), *(step.argval for step in steps if step.opname == "STORE_ATTR")])


def inherits(value: object, method: Callable[..., Any]) -> bool:
    """Return whether the value's class uses this method of a base class, and none of its own."""
    return getattr(type(value), method.__name__) is method


def has_save_and_load(value: object) -> bool:
    return hasattr(value, "save_state") and hasattr(value, "load_state")
