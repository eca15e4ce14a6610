"""What replay needs to know of its target."""

from collections.abc import Collection
from typing import Any

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_core.model_context import ChatCompletionContext
from pydantic_core import to_json

from _state_persistence.autogen_internals.agents import (
    handoff_targets_of,
    memories_of,
    model_context_of,
    workbenches_of,
)
from _state_persistence.autogen_internals.classes import inherits
from _state_persistence.autogen_internals.contexts import holds_messages
from _state_persistence.autogen_internals.teams import (
    has_selector_func,
    message_factory_of,
    participants_of,
    speaking_name_of,
)
from _state_persistence.autogen_internals.tools import runner_of, stateful_tools_of
from _state_persistence.errors import StateError
from _state_persistence.targets import everyone
from _state_persistence.workbenches import has_state

from .rows import Cast, Fields

_FACTORY = chat.MessageFactory()
_TEAMS = {RoundRobinGroupChat: "round robin", SelectorGroupChat: "selector", Swarm: "swarm"}


async def cast_of(target: Any) -> tuple[Cast, dict[str, AssistantAgent]]:
    kind = next((name for team, name in _TEAMS.items() if isinstance(target, team)), "agent")
    members = [target] if kind == "agent" else participants_of(target)
    agents = {}
    for member in members:
        if isinstance(member, UserProxyAgent) and kind != "agent":
            continue
        if not isinstance(member, AssistantAgent):
            what = f"{member.name}, a {type(member).__name__}"
            raise StateError(f"A log cannot describe {what}. Use a snapshot.")
        if holds_messages(member.model_context):
            raise StateError(f"{member.name} already holds a conversation. Build a new one.")
        agents[member.name] = member

    tools = {name: await _agents_by_tool(agent) for name, agent in agents.items()}
    parse = _parse_alone if kind == "agent" else message_factory_of(target).create
    return Cast(kind, [member.name for member in members], tools, parse), agents


async def doubts_about(
    target: Any, agents: dict[str, AssistantAgent], known: Collection[type]
) -> list[str]:
    """Say what the target keeps that no log shows. The `known` classes keep nothing more."""
    doubts = []
    if has_selector_func(target):
        doubts.append("a log does not say which speakers the selector_func chose")
    owners = {}
    if isinstance(target, SelectorGroupChat):
        owners[id(model_context_of(target))] = "the selector"
    for name, agent in agents.items():
        if memories_of(agent):
            doubts.append(f"a log does not restore {name}'s memory")
        if type(agent) not in known:
            doubts.append(f"{name} is a subclass, which may keep more than a log shows")
        if await _keeps_more_than_messages(agent.model_context):
            doubts.append(
                f"{name} has a custom model context, which may keep more than a log shows"
            )
        owner = owners.setdefault(id(agent.model_context), name)
        if owner != name:
            doubts.append(f"{name} shares a model context with {owner}")
    return doubts


async def _keeps_more_than_messages(context: ChatCompletionContext) -> bool:
    has_own_add = not inherits(context, ChatCompletionContext.add_message)
    return has_own_add or (await context.save_state()).keys() != {"messages"}


async def _agents_by_tool(agent: AssistantAgent) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {name: [] for name in handoff_targets_of(agent)}
    for workbench in workbenches_of(agent):
        names |= {schema["name"]: [] for schema in await workbench.list_tools()}
        for tool in stateful_tools_of(workbench):
            if runner := runner_of(tool):
                names[tool.name] = _names_within(runner)
    return names


def _names_within(target: ChatAgent | Team) -> list[str]:
    return list(dict.fromkeys(map(speaking_name_of, everyone(target))))


async def has_tool_state(agent: AssistantAgent) -> bool:
    return any([await has_state(workbench) for workbench in workbenches_of(agent)])


def _parse_alone(row: Fields) -> chat.BaseChatMessage | chat.BaseAgentEvent:
    """Read a dump for a lone agent. Of a structured message, it needs only the JSON."""
    if row["type"].startswith("StructuredMessage"):
        row = {**row, "type": "TextMessage", "content": to_json(row["content"]).decode()}
    return _FACTORY.create(row)
