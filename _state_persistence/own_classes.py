"""Refuse a custom agent or model context that may remember what its state does not hold."""

from types import MemberDescriptorType

from autogen_agentchat.agents import BaseChatAgent
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import ChatCompletionClient

from .autogen_internals.agents import (
    ATTRIBUTES_OF_BASES,
    inherits,
    is_autogens,
    kinds,
    model_context_of,
)
from .errors import StateError
from .live_tree import Node
from .tool_state import can_have_extras


def saves_full_state(value: object) -> bool:
    """Return whether its class says that its own state leaves nothing out."""
    return bool(getattr(value, "saves_full_state", False))


def check_savable(tree: Node) -> None:
    """Refuse each custom agent and context that has attributes of its own, and no save_state."""
    for node in tree.with_all_saved():
        target, context = node.target, model_context_of(node.target)
        is_known = can_have_extras(target) or "UserProxyAgent" in kinds(target)
        if not is_known and inherits(target, BaseChatAgent.save_state):
            _check_attributes(node.name, target)
        # A selector's context is not saved, as AutoGen adds the team's messages to it again.
        if context is not None and can_have_extras(target):
            keeps_more = not inherits(context, ChatCompletionContext.add_message)
            if keeps_more and inherits(context, ChatCompletionContext.save_state):
                _check_attributes(f"{node.name}'s model context", context)


def _check_attributes(name: str, value: object) -> None:
    if not saves_full_state(value) and (attributes := _own_attributes(value)):
        raise StateError(
            f"{name} has no save_state, so its attribute {attributes[0]} would be lost. Give the "
            f"class {type(value).__name__} a save_state and a load_state. If it remembers nothing, "
            "set saves_full_state = True on it."
        )


def _own_attributes(value: object) -> list[str]:
    """Return the names of the attributes that could remember something.

    Those of its classes count too: after `count = 0` there, a turn can do `self.count += 1`.
    """
    bases = [kind for kind in type(value).__mro__ if is_autogens(kind)]
    names = list(vars(value))
    for kind in type(value).__mro__:
        for name, default in vars(kind).items():
            if _is_variable(name, default) and not any(hasattr(base, name) for base in bases):
                names.append(name)
    return [
        name
        for name in names
        if name not in (*ATTRIBUTES_OF_BASES, "saves_full_state", "component_config_schema")
        and not isinstance(getattr(value, name, None), ChatCompletionClient)
    ]


def _is_variable(name: str, default: object) -> bool:
    """Return False for what a class body has as a constant, a method or a property."""
    if name.isupper() or name.startswith("__"):
        return False
    is_slot = isinstance(default, MemberDescriptorType)
    return is_slot or not (callable(default) or hasattr(default, "__get__"))
