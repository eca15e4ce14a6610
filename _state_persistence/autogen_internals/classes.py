"""Which of AutoGen's classes and methods an object has."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

_PACKAGES = ("autogen_core.", "autogen_agentchat.", "autogen_ext.")
# What the constructors of BaseChatAgent and of AutoGen's model contexts set.
ATTRIBUTES_OF_BASES = (
    "_name",
    "_description",
    "_messages",
    "_initial_messages",
    "_buffer_size",
    "_head_size",
    "_tail_size",
    "_token_limit",
    "_tool_schema",
)


def is_autogens(class_or_method: object) -> bool:
    return getattr(class_or_method, "__module__", "").startswith(_PACKAGES)


def kinds(value: object) -> frozenset[str]:
    """Return the AutoGen classes of a value, by name. Some need extra packages to be imported."""
    return _kinds_in(type(value).__mro__)


@lru_cache
def _kinds_in(classes: tuple[type, ...]) -> frozenset[str]:
    return frozenset(each.__name__ for each in classes if is_autogens(each))


def inherits(value: object, method: Callable[..., Any]) -> bool:
    """Return whether the value's class uses this method of a base class, and none of its own."""
    return getattr(type(value), method.__name__) is method
