"""What is refused before any guarded tool runs."""

from typing import Any

from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat, RoundRobinGroupChat, SelectorGroupChat, Swarm

from _state_persistence.autogen_internals.agents import handoff_targets_of
from _state_persistence.autogen_internals.teams import unread_by
from _state_persistence.blocks import Store
from _state_persistence.errors import StateError
from _state_persistence.setups import fingerprint
from _state_persistence.targets import directly_within
from _state_persistence.workbenches import tool_schemas_of

from .steps import pausing_agents, unfinished_agents


class ChangedToolError(StateError):
    """The tool is no longer the one whose call a person approved."""


class RemovedHandoffError(StateError):
    """The reply that paused also hands off, and the agent has lost that handoff."""


def check_places(target: ChatAgent | Team) -> None:
    """Refuse a pausing agent in a place where nothing can go on in the middle of its turn."""
    is_simple = isinstance(target, RoundRobinGroupChat | SelectorGroupChat | Swarm)
    for outer in directly_within(target) if is_simple else [target]:
        for inner in directly_within(outer):
            for agent in pausing_agents(inner):
                raise StateError(
                    f"{agent.name} cannot pause within {outer.name}. It works alone, or directly "
                    "in an outermost round robin, selector or swarm."
                )


def check_idle(target: ChatAgent | Team) -> None:
    if any(agent.current_run for agent in pausing_agents(target)):
        raise StateError(f"{target.name} is running. Wait until its run has ended.")


async def check_unmoved(team: BaseGroupChat) -> None:
    """Refuse a team whose own run() went on, and ended before the agent that paused spoke."""
    for agent in unfinished_agents(team):
        if len(await unread_by(team, agent.name)) != agent.step.heard:
            fault = f"{team.name}'s own run() took it further during {agent.name}'s unfinished turn"
            raise StateError(f"{fault}, so that cannot go on. Abandon it.")


def store_of(target: ChatAgent | Team) -> Store | None:
    """Return what saves the target within its store's block. None if no store has built it."""
    store = None
    for agent in pausing_agents(target):
        if (block := agent.block) is None:
            continue
        if block.target is None:
            raise StateError(f"{agent.name}'s block has ended, so nothing would save this turn.")
        if block.target is not target:
            raise StateError(f"the block saves {block.target.name}. Pass that, not {target.name}.")
        store = block.store
    return store


async def checked_tools(target: ChatAgent | Team) -> dict[str, dict[str, str]]:
    """Refuse a guard without its tool. Return the hash of each tool, by agent and name."""
    return {agent.name: await _checked_tools(agent) for agent in pausing_agents(target)}


async def _checked_tools(agent: Any) -> dict[str, str]:
    if not (agent.rules or agent.step):
        return {}
    schemas = await tool_schemas_of(agent)
    # Of two tools with one name, AutoGen calls the first.
    hashes = {schema["name"]: fingerprint(schema) for schema in reversed(schemas)}
    for name in agent.rules:
        if name not in hashes:
            raise StateError(f"{agent.name} guards {name!r}, but its tools are {sorted(hashes)}.")
    for call in agent.step.with_status("approved") if agent.step else []:
        if hashes.get(call.request.name) != call.tool_hash:
            change = f"{agent.name}'s tool {call.request.name} has changed since it was called."
            raise ChangedToolError(f"{change} Deny the call, or abandon the turn.")
    for call in agent.step.with_status("done") if agent.step else []:
        if call.is_handoff and call.request.name not in handoff_targets_of(agent):
            change = f"{agent.name}'s handoff {call.request.name} was removed after it was called."
            raise RemovedHandoffError(f"{change} Abandon the turn.")
    return hashes
