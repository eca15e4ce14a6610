"""The rule for sharing: an object whose state we save belongs to one conversation.

One that was made outside build() would carry one user's words into the next user's chat.
"""

from collections.abc import Iterator

from autogen_agentchat import conditions
from autogen_agentchat.agents import BaseChatAgent
from autogen_agentchat.base import AndTerminationCondition, OrTerminationCondition

from .autogen_internals.agents import model_context_of
from .autogen_internals.classes import inherits
from .autogen_internals.teams import conditions_within, termination_of
from .claims import Holder, own_block_of
from .errors import BUILD_IT, IF_STATELESS
from .extras import Extra, in_words, kind_and_name
from .parts import Part

_MAKE_IT = "Make it inside build()."
_FOR_A_MEMORY = f"{_MAKE_IT} For facts that all chats get, use ListMemory(memory_contents=FACTS)."
_FOR_A_GUEST = "A sub-agent with a block of its own serves only one. Give each its own sub-agent."
_COUNTING = (
    conditions.MaxMessageTermination,
    conditions.TimeoutTermination,
    conditions.TokenUsageTermination,
)


def holders_within(outermost: Part) -> list[Holder]:
    """Return each object that two conversations may not share."""
    return [holder for part in outermost.with_all_within() for holder in _holders(part)]


def counting_conditions(condition: object) -> list[object]:
    """Return each part of a termination condition that counts messages, tokens or time."""
    if isinstance(condition, AndTerminationCondition | OrTerminationCondition):
        return [part for each in conditions_within(condition) for part in counting_conditions(each)]
    return [condition] if isinstance(condition, _COUNTING) else []


def _holders(part: Part) -> Iterator[Holder]:
    target, owner = part.target, f"{part.name}'s"
    if (context := model_context_of(target)) is not None:
        yield Holder(context, f"{owner} model context", BUILD_IT)
    if not inherits(target, BaseChatAgent.save_state):
        yield Holder(target, f"{owner} state", BUILD_IT)
    for name, memory in part.memories.items():
        yield Holder(memory, f"{owner} memory {name}", _FOR_A_MEMORY)
    for label, extra in part.extras.items():
        if isinstance(extra, Extra):
            kind, name = kind_and_name(label)
            cure = f"{_MAKE_IT} {IF_STATELESS}" if kind == "workbench" else _MAKE_IT
            yield Holder(extra.holder, f"{owner} {in_words(kind, name)}", cure)
    for guest in part.guests:
        yield Holder(own_block_of(guest), f"{owner} agent {guest.name}", _FOR_A_GUEST)
    for condition in counting_conditions(termination_of(target)):
        yield Holder(condition, f"{owner} {type(condition).__name__}", _MAKE_IT, forgets=True)
