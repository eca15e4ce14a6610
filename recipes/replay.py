"""Put a freshly built agent or team where a log of its messages left off.

Passing old messages as the next task is no resume: each agent would read its own words as a
user's. This fills the target's own empty state from the log instead, and restores that.
"""

import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_core.model_context import ChatCompletionContextState
from pydantic import BaseModel

from _state_persistence.history import check_history
from _state_persistence.images import keeping_images
from _state_persistence.text import printable, to_json
from state_persistence import restore

from . import approvals, full_state
from ._replay.contexts import is_a_context, read_context
from ._replay.reader import read_rows
from ._replay.rows import Cast, Fields, as_table
from ._replay.states import context_within, fill_team, history_of
from ._replay.targets import cast_of, doubts_about, has_tool_state
from ._replay.turns import assign_turns

_KNOWN_CLASSES = (AssistantAgent, full_state.AssistantAgent, approvals.AssistantAgent)


async def replay(target: ChatAgent | Team, rows: Iterable[Mapping[str, Any] | BaseModel]) -> None:
    """Resume a fresh agent or team from a log, with no model call and no tool run.

    `rows` are AutoGen's messages, their dumps, or rows such as those of Chat Completions. Raise
    StateError, and leave the target as it was, if a row cannot be read rightly.
    """
    cast, agents = await cast_of(target)
    cast.needs_approval = _tools_that_need_approval(agents)
    doubts = await doubts_about(target, agents, _KNOWN_CLASSES)
    with keeping_images():
        state, histories = await _filled_state(target, as_table(rows), cast, agents, doubts)
        await _warn(target.name, agents, doubts)
        await restore(target, to_json(state, fast=True))
        for name, history in histories.items():
            await _add_messages(agents[name], history)


def _tools_that_need_approval(agents: dict[str, AssistantAgent]) -> set[tuple[str, str]]:
    return {
        (name, tool)
        for name, agent in agents.items()
        if isinstance(agent, approvals.AssistantAgent)
        for tool, rule in agent.rules.items()
        if rule is not False  # That is the rule of a runs_once tool.
    }


async def _filled_state(
    target: ChatAgent | Team,
    table: list[Fields],
    cast: Cast,
    agents: dict[str, AssistantAgent],
    doubts: list[str],
) -> tuple[Fields, dict[str, list[Fields]]]:
    """Return the target's state with the log in it, and the histories that it has no place for."""
    state = json.loads(json.dumps(await target.save_state()))
    contexts = {name: context_within(state, name) for name in agents}
    if is_a_context(table):
        histories = {target.name: read_context(table, cast)}
        contexts[target.name].get("messages", []).clear()  # The rows hold any initial_messages.
    else:
        log = assign_turns(read_rows(table, cast, doubts), cast, doubts)
        if cast.kind == "agent":
            histories = {target.name: await history_of(target.name, log, doubts)}
        else:
            histories = await fill_team(state, log, cast, agents, doubts)
    for name, context in contexts.items():
        if "messages" in context:
            context["messages"] += histories.pop(name)
    return state, histories


async def _add_messages(agent: AssistantAgent, history: list[Fields]) -> None:
    """Fill a model context whose state is of its own design."""
    check_history(agent.name, history, mend=True)
    for message in ChatCompletionContextState.model_validate({"messages": history}).messages:
        await agent.model_context.add_message(message)


async def _warn(name: str, agents: dict[str, AssistantAgent], doubts: list[str]) -> None:
    causes = [(name, doubt) for doubt in dict.fromkeys(doubts)]
    for agent in agents.values():
        if await has_tool_state(agent):
            causes.append((agent.name, "a log does not restore the state of its tools"))
    for who, cause in causes:
        warnings.warn(f"The replay of {who} may not be exact: {printable(cause)}.", stacklevel=3)
