"""What is refused before any guarded tool runs."""

from typing import Any

from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm

from state_persistence import (
    _LAST_BLOCKS,
    StateError,
    _directly_within,
    _fingerprint,
    _Store,
    _tools,
)

from .steps import pausing_agents


class ChangedToolError(StateError):
    """The tool is no longer the one whose call a person approved."""


def check_places(target: ChatAgent | Team) -> None:
    """Only these teams can go on in the middle of a speaker's turn."""
    is_simple = isinstance(target, RoundRobinGroupChat | SelectorGroupChat | Swarm)
    for outer in _directly_within(target) if is_simple else [target]:
        for inner in _directly_within(outer):
            for agent in pausing_agents(inner):
                raise StateError(
                    f"{agent.name} cannot pause within {outer.name}. It works alone, or directly "
                    "in an outermost round robin, selector or swarm."
                )


def check_idle(target: ChatAgent | Team) -> None:
    if any(agent.turn for agent in pausing_agents(target)):
        raise StateError(f"{target.name} is running. Wait until its run has ended.")


def block_of(target: ChatAgent | Team) -> _Store | None:
    """What saves the target within its store's block. None if no store has built it."""
    store = None
    for agent in pausing_agents(target):
        if (block := _LAST_BLOCKS.get(id(agent.model_context))) is None:
            continue
        if block.target is None:
            raise StateError(f"{agent.name}'s block has ended, so nothing would save this turn.")
        if block.target is not target:
            raise StateError(f"the block saves {block.target.name}. Pass that, not {target.name}.")
        store = block.store
    return store


async def checked_tools(target: ChatAgent | Team) -> dict[str, dict[str, str]]:
    """The hash of each tool's schema, by agent and tool."""
    return {agent.name: await _checked_tools(agent) for agent in pausing_agents(target)}


async def _checked_tools(agent: Any) -> dict[str, str]:
    if not (agent.rules or agent.step):
        return {}
    schemas = [schema for workbench in agent._workbench for schema in await _tools(workbench)]
    # Of two tools with one name, AutoGen calls the first.
    hashes = {schema["name"]: _fingerprint(schema) for schema in reversed(schemas)}
    for name in agent.rules:
        if name not in hashes:
            raise StateError(f"{agent.name} guards {name!r}, but its tools are {sorted(hashes)}.")
    for call in agent.step.with_status("approved") if agent.step else []:
        if hashes.get(call.request.name) != call.tool_hash:
            change = f"{agent.name}'s tool {call.request.name} has changed since it was called."
            raise ChangedToolError(f"{change} Deny the call, or abandon the turn.")
    return hashes
