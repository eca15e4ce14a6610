"""Which of AutoGen's classes and methods an object has."""

from collections.abc import Callable
from typing import Any


def kinds(value: object) -> set[str]:
    """Return the AutoGen classes of a value, by name. Some need extra packages to be imported."""
    return {each.__name__ for each in type(value).__mro__ if each.__module__.startswith("autogen_")}


def inherits(value: object, method: Callable[..., Any]) -> bool:
    """Return whether the value's class uses this method of a base class, and none of its own."""
    return getattr(type(value), method.__name__) is method
