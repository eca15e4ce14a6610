"""AutoGen's classes, with a state that holds what theirs leaves out: python -m recipes.full_state

Change one import, and nothing else:

    from recipes.full_state import AssistantAgent

Each class adds the key "full_state" to AutoGen's state. A state without that key loads too.
AutoGen keeps these parts private, so each class reads private attributes of its base class.
"""

import json
import warnings
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from autogen_agentchat import agents, teams
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.state import SocietyOfMindAgentState
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import FunctionCall
from autogen_core.models import CreateResult, LLMMessage, UserMessage
from autogen_core.tools import BaseTool, BaseToolWithState, StaticWorkbench, Workbench
from autogen_ext.memory.canvas import TextCanvas, TextCanvasMemory

from state_persistence import (
    StandIn,
    _left_out,
    _LostPartWarning,
    _manager,
    _stateful_tools,
    _tools,
    ask,
    run_program,
    snapshot,
)

if not __package__:  # This file is run by its path. The import below needs a package.
    __package__, __path__ = __name__, [str(Path(__file__).parent)]

from ._shared.loading import reload

_KEY = "full_state"
_State = Mapping[str, Any]


class _Full:
    saves_full_state = True
    component_provider_override: Any = None  # Else load_component() gives AutoGen's class back.


class AssistantAgent(_Full, agents.AssistantAgent):
    """Also saves the agents and teams in its tools, other tools' states, and its canvases."""

    async def save_state(self) -> _State:
        parts = await _parts(self)
        states = {label: await part.save() for label, part in parts.items()}
        return {**await super().save_state(), _KEY: states}

    async def load_state(self, state: _State) -> None:
        await super().load_state(state)
        if _KEY in state:
            await _load_parts(self.name, await _parts(self), state[_KEY])


class CodeExecutorAgent(_Full, agents.CodeExecutorAgent):
    """Also saves its model context."""

    async def save_state(self) -> _State:
        context = await self.model_context.save_state()
        return {**await super().save_state(), _KEY: {"model_context": context}}

    async def load_state(self, state: _State) -> None:
        await super().load_state(state)
        if _KEY in state:
            await self.model_context.load_state(state[_KEY]["model_context"])


class SocietyOfMindAgent(_Full, agents.SocietyOfMindAgent):
    """Also saves its model context."""

    async def save_state(self) -> _State:
        # Not super().save_state(): a snapshot is the same state of the team, with its memories.
        state = SocietyOfMindAgentState(inner_team_state=await _save_inner(self._team))
        context = await self.model_context.save_state()
        return {**state.model_dump(), _KEY: {"model_context": context}}

    async def load_state(self, state: _State) -> None:
        await _load_inner(self._team, state["inner_team_state"])
        if _KEY in state:
            await self.model_context.load_state(state[_KEY]["model_context"])


class MessageFilterAgent(_Full, agents.MessageFilterAgent):
    """Also saves the agent that it wraps."""

    async def save_state(self) -> _State:
        wrapped = await _save_inner(self._wrapped_agent)
        return {**await super().save_state(), _KEY: {"wrapped_agent": wrapped}}

    async def load_state(self, state: _State) -> None:
        await super().load_state(state)
        if _KEY in state:
            await _load_inner(self._wrapped_agent, state[_KEY]["wrapped_agent"])


class GraphFlow(_Full, teams.GraphFlow):
    """Also saves which groups of edges have fired. Without them, a cycle ends early."""

    async def save_state(self) -> _State:
        state = await super().save_state()
        fired = (await _manager(self))._triggered_activation_groups
        pairs = sorted([node, group] for node, groups in fired.items() for group in groups)
        return {**state, _KEY: {"activation_groups": pairs}}

    async def load_state(self, state: _State) -> None:
        await super().load_state(state)
        fired = (await _manager(self))._triggered_activation_groups
        fired.clear()
        if _KEY in state:
            for node, group in state[_KEY]["activation_groups"]:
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
    for workbench in agent._workbench:
        if type(workbench).save_state is not StaticWorkbench.save_state:
            found.append(await _workbench_part(workbench))
        if isinstance(workbench, StaticWorkbench):
            found += _tool_parts(workbench)
    for memory in agent._memory or []:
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
    for tool in _stateful_tools(workbench):
        override = workbench._tool_overrides.get(tool.name)
        name = override.name if override and override.name else tool.name
        if isinstance(tool, AgentTool | TeamTool):
            inner = tool._task_runner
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
            warnings.warn(f"{_left_out(kind)} {cause}", stacklevel=2)
            return None

    names = sorted(tool["name"] for tool in await _tools(workbench))
    return _Part(" ".join([kind, *names]), save, workbench.load_state)


async def _save_canvas(canvas: TextCanvas) -> list[Any]:
    """A list, because the model sees the files in their order."""
    return [[name, [each.content for each in texts]] for name, texts in canvas._files.items()]


async def _load_canvas(canvas: TextCanvas, files: list[Any]) -> None:
    canvas._files.clear()  # The canvas itself stays, since its tools hold it.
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
            warnings.warn(_LostPartWarning(f"{label} of {owner}"), stacklevel=2)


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
