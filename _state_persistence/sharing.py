"""Find an object that was made outside build(). It would carry one conversation into another."""

import sys
import threading
import warnings
from dataclasses import dataclass

from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_core.memory import ListMemory, Memory, MemoryContent
from autogen_core.model_context import ChatCompletionContext

from .autogen_internals.agents import memories_of, model_context_of, workbenches_of
from .autogen_internals.classes import inherits, kinds
from .autogen_internals.contexts import holds_messages
from .autogen_internals.tools import stateful_tools_of
from .errors import BUILD_IT, StateError
from .losses import saves_full_state
from .notes import Notes
from .targets import Target, everyone
from .workbenches import has_state

_Holders = list[tuple[str, object]]  # Objects that hold a conversation, each with a name.


@dataclass
class Claim:
    """A block's use of some objects for its conversation."""

    conversation: object
    is_open: bool = True


@dataclass
class _Loan:
    """A list that a ListMemory was given. It keeps that very list, and a restore writes into it."""

    items: list[MemoryContent]
    defaults: list[MemoryContent]
    claim: Claim


_LAST_CLAIMS: Notes[Claim] = Notes()
_LOANS: dict[int, _Loan] = {}  # By the list's id().
_LOCK = threading.RLock()  # A garbage collection within it can end a block.


async def claim(target: Target, new: Claim, is_new: bool) -> None:
    """Mark the objects that hold the target's conversation, unless they hold another one."""
    holders = [
        pair for each in everyone(target, _saves_all_within) for pair in await _holders(each)
    ]
    with _LOCK:
        _check_unshared(holders, new.conversation, is_new)
        for name, holder in holders:
            if isinstance(holder, ListMemory) and _LAST_CLAIMS.get(holder) is None:
                _borrow_list(name, holder, new)
            _LAST_CLAIMS.set(holder, new)


def release(ended: Claim) -> None:
    """Note that the block has ended, and forget the lists that need no more watching."""
    ended.is_open = False
    with _LOCK:
        for number, loan in list(_LOANS.items()):
            # A list takes no weak reference. A count of 2 tells that only its loan still holds it.
            is_unused = sys.getrefcount(loan.items) == 2
            if not loan.claim.is_open and (is_unused or loan.items == loan.defaults):
                _LOANS.pop(number, None)


def _saves_all_within(target: Target) -> bool:
    """AutoGen's AssistantAgent does not save its sub-agents, so they may have their own block."""
    return saves_full_state(target) or not isinstance(target, AssistantAgent)


async def _holders(target: Target) -> _Holders:
    own: _Holders = []
    if (context := model_context_of(target)) is not None:
        own.append(("model context", context))
    elif not inherits(target, BaseChatAgent.save_state):
        own.append(("state", target))
    if isinstance(target, AssistantAgent):
        for memory in memories_of(target):
            if "TextCanvasMemory" in kinds(memory):
                own.append(("canvas", vars(memory)["canvas"]))
            elif isinstance(memory, Memory):
                own.append(("memory", memory))
        for workbench in workbenches_of(target) if saves_full_state(target) else []:
            if tools := stateful_tools_of(workbench):
                own += [(f"tool {tool.name}", tool) for tool in tools]
            elif await has_state(workbench):
                own.append(("workbench", workbench))
    return [(f"{target.name}'s {what}", holder) for what, holder in own]


def _check_unshared(holders: _Holders, conversation: object, is_new: bool) -> None:
    """Refuse a leak that is certain, and warn of one that is possible."""
    doubts = []
    for name, holder in holders:
        last = _LAST_CLAIMS.get(holder)
        if last is None or (last.conversation == conversation and not last.is_open):
            continue
        if isinstance(holder, ChatCompletionContext) and (
            last.is_open or (is_new and holds_messages(holder))
        ):
            raise StateError(f"{name} belongs to another conversation. {BUILD_IT}")
        doubts.append(name)
    if doubts:
        shared = f"Another conversation has used {', '.join(dict.fromkeys(doubts))}"
        warnings.warn(f"{shared}, so its words may reach this one. {BUILD_IT}", stacklevel=7)


def _borrow_list(name: str, memory: ListMemory, new: Claim) -> None:
    items = memory.content
    last = _LOANS.setdefault(id(items), _Loan(items, list(items), new))
    if last.claim.conversation != new.conversation and items != last.defaults:
        cure = "Copy the list inside build(): ListMemory(memory_contents=list(defaults))."
        raise StateError(f"{name} has a list that another conversation has changed. {cure}")
    if last.claim is new or not last.claim.is_open:
        last.claim = new
    else:
        memory.content = list(items)  # An open block reads that list.
