"""An extra is a piece of a conversation that AutoGen's own state leaves out. This finds them.

Each has a label, under which it is stored: "agent researcher", "tool counter", "canvas", or a
workbench's class and the names of its tools. So a state finds its place after tools have moved.
"""

from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from autogen_agentchat.agents import AssistantAgent, MessageFilterAgent
from autogen_agentchat.teams import GraphFlow
from autogen_core.model_context import ChatCompletionContextState
from autogen_core.tools import BaseTool, BaseToolWithState
from autogen_ext.memory.canvas import TextCanvas, TextCanvasMemory

from .autogen_internals import agents, tools
from .autogen_internals.classes import inherits, kinds
from .autogen_internals.teams import fired_groups_of
from .documents import State
from .history import without_surrogates
from .targets import Target
from .workbenches import keeps_a_state, schemas_of

_WITH_A_CONTEXT = {"CodeExecutorAgent", "SocietyOfMindAgent"}
_SURFERS = {"FileSurfer", "MultimodalWebSurfer"}
_WITH_EXTRAS = {"AssistantAgent", "MessageFilterAgent", "GraphFlow", *_WITH_A_CONTEXT, *_SURFERS}
_FIXED_LABELS = ("canvas", "model_context", "chat_history", "wrapped_agent", "activation_groups")


@dataclass
class Extra:
    """The object that holds an extra, and how to save it as JSON and load it again."""

    holder: object
    save: Callable[[], Awaitable[Any]]
    load: Callable[[Any], Awaitable[None]]


def can_have_extras(target: Target) -> bool:
    """Return whether it is, or derives from, one of AutoGen's classes that leave something out."""
    return bool(kinds(target) & _WITH_EXTRAS)


async def extras_of(target: Any) -> dict[str, Extra | Target]:
    """Return the target's extras by label. An agent or a team among them is returned as it is."""
    if isinstance(target, AssistantAgent):
        return _by_label([*await _in_workbenches(target), *_canvases(target)])
    if isinstance(target, MessageFilterAgent):
        return {"wrapped_agent": agents.wrapped_agent_of(target)}
    if isinstance(target, GraphFlow):
        return {"activation_groups": _extra(target, _save_groups, _load_groups)}
    if kinds(target) & _WITH_A_CONTEXT:
        context = target.model_context
        return {"model_context": Extra(context, context.save_state, context.load_state)}
    if kinds(target) & _SURFERS:
        return {"chat_history": _extra(target, _save_history, _load_history)}
    return {}


def _extra(holder: object, save: Callable[..., Any], load: Callable[..., Any]) -> Extra:
    return Extra(holder, partial(save, holder), partial(load, holder))


# ---- Labels ----


def kind_and_name(label: str) -> tuple[str, str]:
    """Return what kind of extra has this label, and what a person would call it."""
    first, _, rest = label.partition(" ")
    if first in ("agent", "tool"):
        return first, rest
    if first.rstrip("'") in _FIXED_LABELS:
        return first.rstrip("'"), first
    return "workbench", first


def in_words(kind: str, name: str) -> str:
    """Return words such as "tool counter", or only "canvas" if that has no name of its own."""
    return name.replace("_", " ") if kind in _FIXED_LABELS else f"{kind} {name}"


def match_labels(saved: Collection[str], own: Collection[str]) -> dict[str, str]:
    """Return the saved label for each own label that has one.

    A workbench that gained or lost a tool is known by its class and the tools that it kept.
    """
    matches = {label: label for label in own if label in saved}
    for label in own:
        for earlier in saved:
            is_free = label not in matches and earlier not in matches.values()
            if is_free and _is_same_workbench(earlier, label):
                matches[label] = earlier
    return matches


def _is_same_workbench(one: str, other: str) -> bool:
    (kind, *names), (other_kind, *other_names) = one.split(" "), other.split(" ")
    return kind == other_kind and bool(set(names) & set(other_names))


def _by_label(found: list[tuple[str, Extra | Target]]) -> dict[str, Extra | Target]:
    extras: dict[str, Extra | Target] = {}
    for label, extra in found:
        while label in extras:  # Those with one label go by their order.
            label += "'"
        extras[label] = extra
    return extras


# ---- Workbenches and tools ----


async def _in_workbenches(agent: AssistantAgent) -> list[tuple[str, Extra | Target]]:
    found: list[tuple[str, Extra | Target]] = []
    for workbench in agents.workbenches_of(agent):
        kind = type(workbench).__name__
        if await keeps_a_state(f"{agent.name}'s workbench {kind}", workbench.save_state):
            names = sorted(tool["name"] for tool in await schemas_of(workbench))
            extra = Extra(workbench, workbench.save_state, workbench.load_state)
            found.append((" ".join([kind, *names]), extra))
        for tool in tools.stateful_tools_of(workbench):
            name = tools.shown_name_of(tool, workbench)
            is_typed = inherits(tool, BaseToolWithState.save_state_json)
            if is_typed or await keeps_a_state(f"{agent.name}'s tool {name}", tool.save_state_json):
                save = partial(_save_typed, tool) if is_typed else tool.save_state_json
                found.append((f"tool {name}", Extra(tool, save, tool.load_state_json)))
            if (runner := tools.runner_of(tool)) is not None:
                found.append((f"agent {name}", runner))
    return found


async def _save_typed(tool: BaseTool[Any, Any]) -> State:
    """Return a typed state as JSON. AutoGen's dump would leave a date or a set in it."""
    assert isinstance(tool, BaseToolWithState)
    state = tool.save_state()
    with suppress(ValueError):  # Then it is saved as AutoGen would save it.
        as_json: State = state.model_dump(mode="json", by_alias=True)
        if state.model_validate(as_json) == state:
            return as_json
    return await tool.save_state_json()


# ---- Canvases, graphs and surfers ----


def _canvases(agent: AssistantAgent) -> Iterator[tuple[str, Extra]]:
    for memory in agents.memories_of(agent):
        if isinstance(memory, TextCanvasMemory) and isinstance(memory.canvas, TextCanvas):
            yield "canvas", _extra(memory.canvas, _save_canvas, _load_canvas)


async def _save_canvas(canvas: TextCanvas) -> list[Any]:
    """Return the files as a list, because the model sees them in their order."""
    return [[name, texts] for name, texts in tools.revisions_of(canvas).items()]


async def _load_canvas(canvas: TextCanvas, files: list[Any]) -> None:
    tools.clear_canvas(canvas)  # The canvas itself stays, since its tools hold it.
    for name, texts in files:
        for text in texts:
            canvas.add_or_update_file(without_surrogates(name), without_surrogates(text))


async def _save_groups(graph: GraphFlow) -> list[list[str]]:
    """Return the groups of edges that have fired. Without them, a cycle ends early."""
    fired = await fired_groups_of(graph)
    return sorted([node, group] for node, groups in fired.items() for group in groups)


async def _load_groups(graph: GraphFlow, pairs: list[list[str]]) -> None:
    fired = await fired_groups_of(graph)
    fired.clear()
    for node, group in pairs:
        fired.setdefault(node, set()).add(group)


async def _save_history(surfer: Target) -> State:
    return ChatCompletionContextState(messages=agents.chat_history_of(surfer)).model_dump()


async def _load_history(surfer: Target, state: State) -> None:
    agents.chat_history_of(surfer)[:] = ChatCompletionContextState.model_validate(state).messages
