"""Two more ways to restore a target."""

from collections.abc import Awaitable, Callable
from typing import Any

from autogen_agentchat import agents, teams
from autogen_agentchat.base import ChatAgent, Team

from state_persistence import StateError, _manager, restore

Load = Callable[[Any, bytes], Awaitable[object]]  # It takes a fresh target and a snapshot.


async def restore_or_load(
    target: ChatAgent | Team, data: bytes, load: Load | None, *, allow_changes: bool
) -> None:
    """A refusal leaves the target fresh, so the user's own function can have a try."""
    try:
        await restore(target, data, allow_changes=allow_changes)
    except StateError:
        if load is None:
            raise
        await load(target, data)


async def reload(target: ChatAgent | Team, data: bytes) -> None:
    """Restore a target that may hold a conversation, and accept a changed prompt or tool."""
    await _empty_teams(target)
    await restore(target, data, allow_changes=True)


async def _empty_teams(target: object) -> None:
    """Let restore() replace a team's conversation, as the undo of a refused restore has to.

    reset() would also erase a selector's initial messages, and state that is never saved.
    """
    if isinstance(target, agents.SocietyOfMindAgent):
        await _empty_teams(target._team)
    if not isinstance(target, teams.BaseGroupChat):
        return
    if target._is_running or not target._initialized:
        return
    for member in target._participants:
        await _empty_teams(member)
    manager = await _manager(target)
    if manager._message_thread and isinstance(target, teams.SelectorGroupChat):
        context = manager._model_context
        await context.clear()
        context._messages = list(context._initial_messages or [])
    manager._message_thread = []
