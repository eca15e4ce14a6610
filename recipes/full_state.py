"""AutoGen's classes, with a state that holds what theirs leaves out.

Change one import, and nothing else:

    from state_persistence_recipes.full_state import AssistantAgent

Each class adds the key "full_state" to AutoGen's state. A state without that key loads too.
"""

import json
import warnings
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from autogen_agentchat import agents, teams
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.state import SocietyOfMindAgentState
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall
from autogen_core.models import CreateResult, LLMMessage, UserMessage
from autogen_core.tools import BaseTool, BaseToolWithState, StaticWorkbench, Workbench
from autogen_ext.memory.canvas import TextCanvas, TextCanvasMemory

from _state_persistence.autogen_internals.agents import memories_of, workbenches_of
from _state_persistence.autogen_internals.teams import fired_groups_of
from _state_persistence.autogen_internals.tools import (
    clear_canvas,
    revisions_of,
    runner_of,
    shown_name_of,
    stateful_tools_of,
)
from _state_persistence.losses import LostPartWarning, left_out
from _state_persistence.workbenches import schemas_of
from state_persistence import StandIn, ask, run_program, snapshot

from ._shared.loading import reload

_FIELD = "full_state"
_State = Mapping[str, Any]


class _Full:
    saves_full_state = True
    component_provider_override: Any = None  # Else load_component() gives AutoGen's class back.


class AssistantAgent(_Full, agents.AssistantAgent):
    """Also saves the agents and teams in its tools, other tools' states, and its canvases."""

    async def save_state(self) -> _State:
        parts = await _parts(self)
        states = {label: await part.save() for label, part in parts.items()}
        return {**await super().save_state(), _FIELD: states}

    async def load_state(self, state: _State) -> None:
        await super().load_state(state)
        if _FIELD in state:
            await _load_parts(self.name, await _parts(self), state[_FIELD])


class CodeExecutorAgent(_Full, agents.CodeExecutorAgent):
    """Also saves its model context."""

    async def save_state(self) -> _State:
        context = await self.model_context.save_state()
        return {**await super().save_state(), _FIELD: {"model_context": context}}

    async def load_state(self, state: _State) -> None:
        await super().load_state(state)
        if _FIELD in state:
            await self.model_context.load_state(state[_FIELD]["model_context"])


class SocietyOfMindAgent(_Full, agents.SocietyOfMindAgent):
    """Also saves its model context."""

    async def save_state(self) -> _State:
        # Not super().save_state(): a snapshot is the same state of the team, with its memories.
        state = SocietyOfMindAgentState(inner_team_state=await _save_inner(self._team))
        context = await self.model_context.save_state()
        return {**state.model_dump(), _FIELD: {"model_context": context}}

    async def load_state(self, state: _State) -> None:
        await _load_inner(self._team, state["inner_team_state"])
        if _FIELD in state:
            await self.model_context.load_state(state[_FIELD]["model_context"])


class MessageFilterAgent(_Full, agents.MessageFilterAgent):
    """Also saves the agent that it wraps."""

    async def save_state(self) -> _State:
        wrapped = await _save_inner(self._wrapped_agent)
        return {**await super().save_state(), _FIELD: {"wrapped_agent": wrapped}}

    async def load_state(self, state: _State) -> None:
        await super().load_state(state)
        if _FIELD in state:
            await _load_inner(self._wrapped_agent, state[_FIELD]["wrapped_agent"])


class GraphFlow(_Full, teams.GraphFlow):
    """Also saves which groups of edges have fired. Without them, a cycle ends early."""

    async def save_state(self) -> _State:
        state = await super().save_state()
        fired = await fired_groups_of(self)
        pairs = sorted([node, group] for node, groups in fired.items() for group in groups)
        return {**state, _FIELD: {"activation_groups": pairs}}

    async def load_state(self, state: _State) -> None:
        await super().load_state(state)
        fired = await fired_groups_of(self)
        fired.clear()
        if _FIELD in state:
            for node, group in state[_FIELD]["activation_groups"]:
                fired.setdefault(node, set()).add(group)


# ---- An agent or team within another ----


async def _save_inner(inner: ChatAgent | Team) -> Any:
    return json.loads(await snapshot(inner))


async def _load_inner(inner: ChatAgent | Team, state: _State) -> None:
    # load_state() has no way to pass allow_changes on, so an inner prompt or tool may change.
    await reload(inner, json.dumps(state).encode())


# ---- The parts of an AssistantAgent ----


class _Part(NamedTuple):
    """Something with a state. Its label is a kind and then tool names: "agent researcher"."""

    label: str
    save: Callable[[], Awaitable[Any]]
    load: Callable[[Any], Awaitable[None]]


async def _parts(agent: agents.AssistantAgent) -> dict[str, _Part]:
    """The agent's parts by label, so that a state finds its part after tools have moved."""
    found = []
    for workbench in workbenches_of(agent):
        if type(workbench).save_state is not StaticWorkbench.save_state:
            found.append(await _workbench_part(workbench))
        if isinstance(workbench, StaticWorkbench):
            found += _tool_parts(workbench)
    for memory in memories_of(agent):
        if isinstance(memory, TextCanvasMemory):
            save, load = partial(_save_canvas, memory.canvas), partial(_load_canvas, memory.canvas)
            found.append(_Part("canvas", save, load))

    parts: dict[str, _Part] = {}
    for part in found:
        label = part.label
        while label in parts:  # Parts with one label go by their order.
            label += "'"
        parts[label] = part
    return parts


def _tool_parts(workbench: StaticWorkbench) -> list[_Part]:
    parts = []
    for tool in stateful_tools_of(workbench):
        name = shown_name_of(tool, workbench)
        if inner := runner_of(tool):
            save, load = partial(_save_inner, inner), partial(_load_inner, inner)
            parts.append(_Part(f"agent {name}", save, load))
        else:
            parts.append(_Part(f"tool {name}", partial(_save_tool, tool), tool.load_state_json))
    return parts


async def _save_tool(tool: BaseTool[Any, Any]) -> _State:
    """AutoGen leaves a date or a set in a typed state. As JSON, the type reads it back."""
    if type(tool).save_state_json is BaseToolWithState.save_state_json:
        assert isinstance(tool, BaseToolWithState)
        state = tool.save_state()
        with suppress(ValueError):  # Then it is saved as AutoGen would save it.
            as_json: _State = state.model_dump(mode="json", by_alias=True)
            if state.model_validate(as_json) == state:
                return as_json
    return await tool.save_state_json()


async def _workbench_part(workbench: Workbench) -> _Part:
    kind = type(workbench).__name__

    async def save() -> _State | None:
        try:
            return await workbench.save_state()
        except Exception as error:  # As in the script, this is no reason to lose the turn.
            cause = f"Its save_state raised {type(error).__name__}."
            warnings.warn(f"{left_out(kind)} {cause}", stacklevel=2)
            return None

    names = sorted(tool["name"] for tool in await schemas_of(workbench))
    return _Part(" ".join([kind, *names]), save, workbench.load_state)


async def _save_canvas(canvas: TextCanvas) -> list[Any]:
    """A list, because the model sees the files in their order."""
    return [[name, texts] for name, texts in revisions_of(canvas).items()]


async def _load_canvas(canvas: TextCanvas, files: list[Any]) -> None:
    clear_canvas(canvas)  # The canvas itself stays, since its tools hold it.
    for name, texts in files:
        for text in texts:
            canvas.add_or_update_file(name, text)


async def _load_parts(owner: str, parts: dict[str, _Part], saved: _State) -> None:
    unclaimed = [label for label in saved if label not in parts]
    for label, part in parts.items():
        source = label if label in saved else _earlier_label(label, unclaimed)
        if source in unclaimed:
            unclaimed.remove(source)
        if source and saved[source] is not None:
            await part.load(saved[source])
    for label in unclaimed:
        if saved[label] and list(saved[label]) != ["type"]:  # An McpWorkbench saves only that.
            warnings.warn(LostPartWarning(f"{label} of {owner}"), stacklevel=2)


def _earlier_label(label: str, candidates: list[str]) -> str | None:
    """A workbench that gained or lost a tool is known by its class and the tools that it kept."""
    kind, *tools = label.split()
    for candidate in candidates:
        saved_kind, *saved_tools = candidate.split()
        if saved_kind == kind and set(saved_tools) & set(tools):
            return candidate
    return None


# ---- The demo ----


class _Delegator(StandIn):
    """Passes the user's last message on to its first tool."""

    async def create(self, messages: Collection[LLMMessage], **options: Any) -> CreateResult:
        result = await super().create(messages)
        *_, task = (message.content for message in messages if isinstance(message, UserMessage))
        arguments, name = json.dumps({"task": task}), options["tools"][0]["name"]
        result.content = [FunctionCall(f"call_{len(messages)}", arguments, name)]
        return result


async def _main() -> None:
    print("Using an offline stand-in, not a real model.")
    model, delegator = StandIn([]), _Delegator([])

    def build(kind: type[agents.AssistantAgent]) -> agents.AssistantAgent:
        return kind("boss", delegator, tools=[AgentTool(kind("notary", model))])

    for title, kind in [("AutoGen's class", agents.AssistantAgent), ("This class", AssistantAgent)]:
        first, second = build(kind), build(kind)
        await ask(first, "My favorite color is vermilion.")
        await second.load_state(json.loads(json.dumps(await first.save_state())))
        print(f"\n--- {title}, after a resume ---")
        print("user: What is my favorite color?")
        print(await ask(second, "What is my favorite color?"))


if __name__ == "__main__":
    run_program(_main())
