"""Two more ways to restore a target."""

from collections.abc import Awaitable, Callable
from typing import Any

from autogen_agentchat.agents import SocietyOfMindAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat

from _state_persistence.autogen_internals.teams import (
    empty_thread,
    is_running,
    is_set_up,
)
from _state_persistence.errors import StateError
from _state_persistence.snapshots import restore
from _state_persistence.targets import everyone

Load = Callable[[Any, bytes], Awaitable[object]]  # It takes a fresh target and a snapshot.


async def restore_or_load(
    target: ChatAgent | Team, data: bytes, load: Load | None, *, allow_changes: bool
) -> None:
    """Restore the target and, if that is refused, give it, still fresh, to the user's `load`."""
    try:
        await restore(target, data, allow_changes=allow_changes)
    except StateError:
        if load is None:
            raise
        await load(target, data)


async def reload(target: ChatAgent | Team, data: bytes) -> None:
    """Restore a target that may hold a conversation, and accept a changed prompt or tool."""
    for each in everyone(
        target, lambda one: _is_idle_team(one) or isinstance(one, SocietyOfMindAgent)
    ):
        if _is_idle_team(each):
            await empty_thread(each)
    await restore(target, data, allow_changes=True)


def _is_idle_team(target: object) -> bool:
    return isinstance(target, BaseGroupChat) and is_set_up(target) and not is_running(target)
