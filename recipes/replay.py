"""Put a freshly built agent or team where a log of its messages left off.

Passing old messages as the next task is no resume: each agent would read its own words as a
user's. This recipe fills the target's own empty state from the log, and restores that state.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, get_args

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_core.model_context import ChatCompletionContext, ChatCompletionContextState
from autogen_core.models import LLMMessage
from pydantic import BaseModel

from _state_persistence.autogen_internals import teams
from _state_persistence.autogen_internals.agents import handoff_targets_of, system_prompt_of
from _state_persistence.autogen_internals.classes import inherits
from _state_persistence.autogen_internals.contexts import holds_messages, model_context_of
from _state_persistence.autogen_internals.memories import memories_of
from _state_persistence.autogen_internals.workbenches import (
    runner_of,
    stateful_tools_of,
    workbenches_of,
)
from _state_persistence.images import keeping_images
from _state_persistence.live_tree import tree_of
from _state_persistence.repair import check_history
from _state_persistence.saved_tree import Json, SavedState, to_json
from _state_persistence.tool_state import stateful_tool_names
from state_persistence import StateError, restore

from . import approvals, full_state
from ._replay.columns import check_columns
from ._replay.histories import fill_team, history_of, is_a_context, read_context
from ._replay.order import check_order, without_repeats
from ._replay.plain_rows import plain_rows
from ._replay.reader import read_rows
from ._replay.roles import without_skipped_rows
from ._replay.rows import Doubts, LogRow, Participants
from ._replay.speakers import assign_turns

_KNOWN_CLASSES = (AssistantAgent, full_state.AssistantAgent, approvals.AssistantAgent)
_FACTORY = chat.MessageFactory()
_OTHER_CLASSES = {
    kind.__name__: kind for kind in (*get_args(get_args(LLMMessage)[0]), chat.StructuredMessage)
}
_TEAMS = {RoundRobinGroupChat: "round robin", SelectorGroupChat: "selector", Swarm: "swarm"}


async def replay(
    target: ChatAgent | Team,
    rows: Iterable[Mapping[str, Any] | BaseModel],
    *,
    ignore: Collection[str] = (),
    accept: Collection[str] = (),
) -> None:
    """Resume a fresh agent or team from a log, with no model call and no tool run.

    `rows` are AutoGen's messages, their dumps, or rows such as those of Chat Completions. Raise
    StateError, and leave the target as it was, if a row cannot be read rightly, if a column is
    unknown and not in `ignore`, or if the resume could differ for a cause that is not in `accept`.
    """
    if isinstance(ignore, str) or isinstance(accept, str):
        raise TypeError('ignore and accept must be lists of names, such as ["memory"]')
    participants, agents = await _participants_of(target)
    with keeping_images():
        table = plain_rows(rows, participants, ignore)
        doubts = await _doubts_about(target, agents) if table else {}
        table = _checked_rows(table, participants, ignore, doubts)
        state, histories = await _filled_state(target, table, participants, agents, doubts)
        _check_doubts(target.name, doubts, accept)
        await restore(target, to_json(state, fast=True))
        for name, history in histories.items():
            await _add_messages(agents[name], history)


def _checked_rows(
    rows: list[LogRow], participants: Participants, ignore: Collection[str], doubts: Doubts
) -> list[LogRow]:
    """Return the rows to read. Refuse an unknown column, and rows that are out of order."""
    if not is_a_context(rows):
        rows = without_repeats(without_skipped_rows(rows, participants, doubts))
    check_columns(rows, participants, ignore)
    check_order(rows, ignore)
    return rows


def _tools_that_need_approval(agents: dict[str, AssistantAgent]) -> set[tuple[str, str]]:
    return {
        (name, tool)
        for name, agent in agents.items()
        if isinstance(agent, approvals.AssistantAgent)
        for tool, rule in agent.rules.items()
        if rule is not False  # False is the rule of a runs_once tool.
    }


async def _filled_state(
    target: ChatAgent | Team,
    table: list[LogRow],
    participants: Participants,
    agents: dict[str, AssistantAgent],
    doubts: Doubts,
) -> tuple[Json, dict[str, list[Json]]]:
    """Return the target's state with the log filled in, and the histories that found no place."""
    state = SavedState(json.loads(json.dumps(await target.save_state())))
    contexts = {}
    for name in agents:
        agents_state = state.member(name) if state.is_team else state
        contexts[name] = agents_state.context or {}
    if is_a_context(table):
        histories = {target.name: read_context(table, participants)}
        # The rows include the initial_messages, which must not stand in the context twice.
        contexts[target.name].get("messages", []).clear()
    else:
        log = read_rows(table, participants, doubts)
        log = assign_turns(log, participants, doubts)
        if participants.kind == "agent":
            histories = {target.name: await history_of(target.name, log, doubts)}
        else:
            histories = await fill_team(state, log, participants, agents, doubts)
    for name, context in contexts.items():
        for tool in await _stateful_tools_called(agents[name], histories[name]):
            doubts[f"a log does not restore the state of {name}'s tool {tool}"] = "tool_state"
        if "messages" in context:
            context["messages"] += histories.pop(name)
    return state.json, histories


async def _add_messages(agent: AssistantAgent, history: list[Json]) -> None:
    """Fill a model context whose state is of its own design."""
    check_history(agent.name, history, mend=True)
    for message in ChatCompletionContextState.model_validate({"messages": history}).messages:
        await agent.model_context.add_message(message)


def _check_doubts(name: str, doubts: Doubts, accept: Collection[str]) -> None:
    refused = {cause: kind for cause, kind in doubts.items() if kind not in accept}
    if refused:
        causes = "; ".join(f"{cause} ({kind})" for cause, kind in refused.items())
        kinds = list(dict.fromkeys([*accept, *refused.values()]))
        raise StateError(
            f"the replay of {name} may not be exact: {causes}. To go on, pass accept={kinds}"
        )


async def _stateful_tools_called(agent: AssistantAgent, history: list[Json]) -> list[str]:
    stateful = await stateful_tool_names(agent)
    if not stateful:
        return []
    called = set()
    for message in history:
        if message["type"] == "AssistantMessage" and isinstance(message["content"], list):
            called |= {call["name"] for call in message["content"]}
    return sorted(called & stateful)


# ---- What replay needs to know of its target ----


async def _participants_of(target: Any) -> tuple[Participants, dict[str, AssistantAgent]]:
    kind = next((name for team, name in _TEAMS.items() if isinstance(target, team)), "agent")
    members = [target] if kind == "agent" else teams.participants_of(target)
    agents = _fresh_agents_among(members, is_a_team=kind != "agent")
    factory = _FACTORY if kind == "agent" else teams.message_factory_of(target)
    participants = Participants(
        kind=kind,
        names=[member.name for member in members],
        agents={name: await _agents_by_tool(agent) for name, agent in agents.items()},
        parse=_parse_alone if kind == "agent" else factory.create,
        classes={**_OTHER_CLASSES, **teams.message_classes_of(factory)},
        prompts={system_prompt_of(agent).strip() for agent in agents.values()},
        needs_approval=_tools_that_need_approval(agents),
    )
    return participants, agents


def _fresh_agents_among(
    members: Iterable[ChatAgent | Team], is_a_team: bool
) -> dict[str, AssistantAgent]:
    """Return the AssistantAgents by name. Refuse a member that a log cannot fill."""
    agents = {}
    for member in members:
        if is_a_team and isinstance(member, UserProxyAgent):
            continue
        if not isinstance(member, AssistantAgent):
            what = f"{member.name}, a {type(member).__name__}"
            raise StateError(f"A log cannot describe {what}. Use a snapshot.")
        if holds_messages(member.model_context):
            raise StateError(f"{member.name} already holds a conversation. Build a new one.")
        agents[member.name] = member
    return agents


async def _doubts_about(target: Any, agents: dict[str, AssistantAgent]) -> Doubts:
    """Say what the target keeps that no log shows."""
    doubts: Doubts = {}
    if teams.has_selector_func(target):
        doubts["a log does not say which speakers the selector_func chose"] = "selector_func"
    owners = {}  # The first user of each model context, by the context's id().
    if isinstance(target, SelectorGroupChat):
        owners[id(model_context_of(target))] = "the selector"
    for name, agent in agents.items():
        if memories_of(agent):
            doubts[f"a log does not restore {name}'s memory"] = "memory"
        if type(agent) not in _KNOWN_CLASSES:
            doubts[f"{name} is a subclass, which may keep more than a log shows"] = "subclass"
        if await _keeps_more_than_messages(agent.model_context):
            cause = f"{name} has a custom model context, which may keep more than a log shows"
            doubts[cause] = "context"
        owner = owners.setdefault(id(agent.model_context), name)
        if owner != name:
            doubts[f"{name} shares a model context with {owner}"] = "context"
    return doubts


async def _keeps_more_than_messages(context: ChatCompletionContext) -> bool:
    has_own_add = not inherits(context, ChatCompletionContext.add_message)
    return has_own_add or (await context.save_state()).keys() != {"messages"}


async def _agents_by_tool(agent: AssistantAgent) -> dict[str, list[str]]:
    """Return each of the agent's tools, with the names of the agents within that tool."""
    names: dict[str, list[str]] = {name: [] for name in handoff_targets_of(agent)}
    for workbench in workbenches_of(agent):
        names |= {schema["name"]: [] for schema in await workbench.list_tools()}
        for tool in stateful_tools_of(workbench):
            if runner := runner_of(tool):
                within = [teams.speaking_name_of(node.target) for node in tree_of(runner).walk()]
                names[tool.name] = list(dict.fromkeys(within))
    return names


def _parse_alone(row: Json) -> chat.BaseChatMessage | chat.BaseAgentEvent:
    """Read a dump for a lone agent, which needs only the JSON of a structured message."""
    if row["type"].startswith("StructuredMessage"):
        row = {**row, "type": "TextMessage", "content": to_json(row["content"], fast=True).decode()}
    return _FACTORY.create(row)
