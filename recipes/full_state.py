"""AutoGen's classes, for a program that calls save_state() and load_state() itself.

    from state_persistence_recipes.full_state import AssistantAgent

Each adds to its state the key "full_state", with what AutoGen leaves out. session() and the other
stores save the same with AutoGen's own classes. A state without that key loads too.
"""

import json
from collections.abc import Collection
from copy import deepcopy
from typing import Any

from autogen_agentchat import agents, teams
from autogen_agentchat.state import SocietyOfMindAgentState
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall
from autogen_core.models import CreateResult, LLMMessage, UserMessage

from _state_persistence.autogen_internals.agents import inner_team_of
from _state_persistence.live_tree import Node, Target, tree_of
from _state_persistence.loading import load_extras_into
from _state_persistence.own_classes import check_savable
from _state_persistence.saved_tree import EXTRAS_FIELD, SavedState, State, to_json
from _state_persistence.snapshot import reload, save_extras, snapshot_of
from _state_persistence.tool_state import fill_in_extras, whole_tree_of
from state_persistence import StandIn, ask, run_program


class _Full:
    """The first base of each class below, so super() here finds AutoGen's class."""

    saves_full_state = True
    is_library_class = True
    component_provider_override: Any = None  # Else load_component() gives AutoGen's class back.

    async def save_state(self: Any) -> State:
        state = await self._save_own_state()
        node = await _with_only_extras(self)
        check_savable(node)
        return {**state, EXTRAS_FIELD: await save_extras(node)}

    async def load_state(self: Any, state: State) -> None:
        await self._load_own_state(state)
        if EXTRAS_FIELD in state:
            # There is no way to pass allow_changes in, so an inner prompt or tool may change.
            extras = SavedState({EXTRAS_FIELD: deepcopy(state[EXTRAS_FIELD])})
            node = await _with_only_extras(self)
            await load_extras_into(node, extras)

    async def _save_own_state(self) -> Any:
        return await super().save_state()  # type: ignore[misc]

    async def _load_own_state(self, state: State) -> None:
        await super().load_state(state)  # type: ignore[misc]


class AssistantAgent(_Full, agents.AssistantAgent):
    """Also saves the agents and teams in its tools, other tools' states, and its canvases."""


class CodeExecutorAgent(_Full, agents.CodeExecutorAgent):
    """Also saves its model context."""


class MessageFilterAgent(_Full, agents.MessageFilterAgent):
    """Also saves the agent that it wraps."""


class GraphFlow(_Full, teams.GraphFlow):
    """Also saves which groups of edges have fired. Without them, a cycle ends early."""


class SocietyOfMindAgent(_Full, agents.SocietyOfMindAgent):
    """Also saves its model context, and all that a snapshot of its team holds."""

    async def _save_own_state(self) -> State:
        tree = await whole_tree_of(inner_team_of(self))
        team = json.loads(await snapshot_of(tree))
        return SocietyOfMindAgentState(inner_team_state=team).model_dump()

    async def _load_own_state(self, state: State) -> None:
        team = inner_team_of(self)
        saved = SavedState(dict(state)).member(team.name)
        if saved.setups:
            await reload(team, to_json(saved.json))
        else:
            await super()._load_own_state(state)


async def _with_only_extras(target: Target) -> Node:
    """Return the target's node without its members, which save themselves."""
    node = tree_of(target)
    node.members = []
    await fill_in_extras(node, lists_tools=False)
    for _label, sub_agent in node.sub_agents:
        await fill_in_extras(sub_agent)
    return node


# ---- The demo ----


class _Delegator(StandIn):
    """Passes the user's last message on to its first tool."""

    async def create(self, messages: Collection[LLMMessage], **options: Any) -> CreateResult:
        result = await super().create(messages)
        *_, task = (message.content for message in messages if isinstance(message, UserMessage))
        arguments = json.dumps({"task": task})
        name = options["tools"][0]["name"]
        result.content = [FunctionCall(f"call_{len(messages)}", arguments, name)]
        return result


async def _main() -> None:
    print("Using an offline stand-in, not a real model.")
    model = StandIn([])
    delegator = _Delegator([])

    def build(kind: type[agents.AssistantAgent]) -> agents.AssistantAgent:
        return kind("boss", delegator, tools=[AgentTool(kind("notary", model))])

    for title, kind in [("AutoGen's class", agents.AssistantAgent), ("This class", AssistantAgent)]:
        first = build(kind)
        await ask(first, "My favorite color is vermilion.")
        text = json.dumps(await first.save_state())
        second = build(kind)
        await second.load_state(json.loads(text))
        print(f"\n--- {title}, after a resume ---")
        print("user: What is my favorite color?")
        print(await ask(second, "What is my favorite color?"))


if __name__ == "__main__":
    run_program(_main())
