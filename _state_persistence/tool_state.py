"""Find the extras: the tools' states and all else that AutoGen's own state leaves out.

Each has a label, under which it is stored: "agent researcher", "tool counter", "canvas", or a
workbench's class and the names of its tools. So a state finds its place after tools have moved.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import GraphFlow
from autogen_core.model_context import ChatCompletionContextState
from autogen_core.tools import BaseTool, BaseToolWithState, Workbench
from autogen_ext.memory.canvas import TextCanvas, TextCanvasMemory

from .autogen_internals import agents, surfers
from .autogen_internals.classes import (
    SURFERS,
    WITH_A_CONTEXT,
    has_save_and_load,
    inherits,
    is_autogens,
    kinds,
)
from .autogen_internals.memories import (
    clear_canvas,
    memories_of,
    revisions_of,
    session_tag_of,
    set_session_tag,
)
from .autogen_internals.teams import fired_groups_of
from .autogen_internals.workbenches import shown_name_of, stateful_tools_of, workbenches_of
from .errors import IF_STATELESS, StateError
from .live_tree import ExtraState, Node, Place, Target, awaited, tree_of
from .object_notes import notes_on
from .repair import without_surrogates
from .saved_tree import State
from .sharing import has_own_block


async def whole_tree_of(target: Target) -> Node:
    """Return the target's tree, with its extras and its tools' schemas."""
    return await fill_in_extras(tree_of(target))


async def fill_in_extras(tree: Node, *, lists_tools: bool = True) -> Node:
    """Fill in the extras and the tools' schemas at every depth, and return the tree."""
    found: list[tuple[str, ExtraState | Node]] = [*await _extra_states_of(tree.target)]
    for label, node in tree.sub_agents:
        if label == "wrapped_agent" or not has_own_block(node.target):
            found.append((label, await fill_in_extras(node, lists_tools=lists_tools)))
    tree.extras = _by_label(found)
    if lists_tools:
        await list_tools(tree)
    for member in tree.members:
        await fill_in_extras(member, lists_tools=lists_tools)
    return tree


async def list_tools(node: Node) -> None:
    """Fill in the schemas of this one agent's handoffs and tools."""
    if isinstance(node.target, AssistantAgent):
        node.schemas = agents.handoff_schemas_of(node.target) + await tool_schemas_of(node.target)
    elif "OpenAIAgent" in kinds(node.target):
        node.schemas = node.target.tools


async def _extra_states_of(target: Any) -> list[tuple[str, ExtraState]]:
    if isinstance(target, AssistantAgent):
        return [*await _in_workbenches(target), *_in_memories(target)]
    if isinstance(target, GraphFlow):
        return [("activation_groups", _extra(target, _save_groups, _load_groups))]
    if kinds(target) & WITH_A_CONTEXT:
        context = target.model_context
        return [("model_context", ExtraState(context, context.save_state, context.load_state))]
    if kinds(target) & SURFERS:
        found = [("chat_history", _extra(target, _save_history, _load_history))]
        if "FileSurfer" in kinds(target):
            browser = surfers.browser_of(target)
            open_page = _extra(browser, surfers.save_open_page, surfers.load_open_page)
            found.append(("open_page", open_page))
        return found
    return []


def _extra(holder: object, save: Callable[..., Any], load: Callable[..., Any]) -> ExtraState:
    return ExtraState(holder, partial(save, holder), partial(load, holder))


# ---- Labels ----


def match_labels(saved: Collection[str], own: Collection[str]) -> dict[str, str]:
    """Return a dict from the target's labels to the saved labels that they match.

    A workbench that gained or lost a tool is known by its class and the tools that it kept. If it
    kept none, it is known by its class, as long as only one of that class is left on each side.
    """
    matches = {label: label for label in own if label in saved}
    for label in own:
        for earlier in saved:
            is_free = label not in matches and earlier not in matches.values()
            if is_free and _is_same_workbench(earlier, label):
                matches[label] = earlier
    left = _workbenches_by_class(each for each in saved if each not in matches.values())
    for kind, labels in _workbenches_by_class(each for each in own if each not in matches).items():
        if len(labels) == len(left[kind]) == 1:
            matches[labels[0]] = left[kind][0]
    return matches


def _workbenches_by_class(labels: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for label in labels:
        place = Place.of(label, "")
        if place.kind == "workbench":
            found[place.name].append(label)
    return found


def _is_same_workbench(one: str, other: str) -> bool:
    kind, *names = one.split(" ")
    other_kind, *other_names = other.split(" ")
    return kind == other_kind and bool(set(names) & set(other_names))


def _by_label(found: list[tuple[str, ExtraState | Node]]) -> dict[str, ExtraState | Node]:
    extras: dict[str, ExtraState | Node] = {}
    for label, extra in found:
        while label in extras:  # Extras with the same label are told apart by their order.
            label += "'"
        extras[label] = extra
    return extras


# ---- Workbenches and tools ----


async def tool_schemas_of(agent: object) -> list[Mapping[str, Any]]:
    """Return the schemas of the tools in all of the agent's workbenches, in their order."""
    return [schema for each in workbenches_of(agent) for schema in await schemas_of(each)]


async def schemas_of(workbench: Workbench) -> list[Mapping[str, Any]]:
    """Return the schemas of the workbench's tools. If its server has died, return the last ones."""
    notes = notes_on(workbench)
    try:
        schemas: list[Mapping[str, Any]] = list(await workbench.list_tools())
    except Exception:
        if notes.last_schemas is None:
            raise
        return notes.last_schemas
    notes.last_schemas = schemas
    return schemas


async def stateful_tool_names(agent: AssistantAgent) -> set[str]:
    """Return the tools that have a state, such as an AgentTool, or whose workbench has one."""
    names: set[str] = set()
    for workbench in workbenches_of(agent):
        names.update(shown_name_of(tool, workbench) for tool in stateful_tools_of(workbench))
        if await _keeps_a_state(f"the workbench {type(workbench).__name__}", workbench.save_state):
            names.update(schema["name"] for schema in await schemas_of(workbench))
    return names


async def _keeps_a_state(name: str, save: Callable[[], Awaitable[object]]) -> bool:
    """Return whether the workbench or the tool that has this method keeps a state of its own.

    An empty state counts, since it can fill later. Raise StateError if the method fails.
    """
    if is_autogens(save):  # AutoGen's methods return only a label, or their tools' states.
        return False
    try:
        await save()
    except NotImplementedError:
        return False
    except Exception as error:
        fault = f"{name} cannot be saved, as its save_state raised {type(error).__name__}."
        raise StateError(f"{fault} Mend that method. {IF_STATELESS}") from error
    return True


async def _in_workbenches(agent: AssistantAgent) -> list[tuple[str, ExtraState]]:
    found = []
    for workbench in workbenches_of(agent):
        kind = type(workbench).__name__
        if await _keeps_a_state(f"{agent.name}'s workbench {kind}", workbench.save_state):
            names = sorted(tool["name"] for tool in await schemas_of(workbench))
            extra = ExtraState(workbench, workbench.save_state, workbench.load_state)
            found.append((" ".join([kind, *names]), extra))
        for tool in stateful_tools_of(workbench):
            name = shown_name_of(tool, workbench)
            if extra_of_tool := await _state_of_a_tool(tool, f"{agent.name}'s tool {name}"):
                found.append((f"tool {name}", extra_of_tool))
    return found


async def _state_of_a_tool(tool: BaseTool[Any, Any], name: str) -> ExtraState | None:
    """Return how to save a tool that has methods for that, or None if they keep nothing."""
    if inherits(tool, BaseToolWithState.save_state_json):
        return ExtraState(tool, partial(_save_typed, tool), tool.load_state_json)
    if inherits(tool, BaseTool.save_state_json):
        extra = _by_its_own_methods(tool)
    else:
        extra = ExtraState(tool, tool.save_state_json, tool.load_state_json)
    return extra if await _keeps_a_state(name, extra.save) else None


def _by_its_own_methods(holder: Any) -> ExtraState:
    """Return the extra of an object whose save_state and load_state may or may not be async."""
    save = partial(awaited, holder.save_state)
    load = partial(awaited, holder.load_state)
    return ExtraState(holder, save, load)


async def _save_typed(tool: BaseTool[Any, Any]) -> State:
    """Return a typed state as JSON. AutoGen's dump would leave a date or a set in it."""
    assert isinstance(tool, BaseToolWithState)
    state = tool.save_state()
    with suppress(ValueError):  # A state that JSON changes gets AutoGen's dump, below.
        as_json: State = state.model_dump(mode="json", by_alias=True)
        if state.model_validate(as_json) == state:
            return as_json
    return await tool.save_state_json()


# ---- Memories, graphs and surfers ----


def _in_memories(agent: AssistantAgent) -> Iterator[tuple[str, ExtraState]]:
    for memory in memories_of(agent):
        label = f"memory {type(memory).__name__}"
        if has_save_and_load(memory):
            yield label, _by_its_own_methods(memory)
        elif "RedisMemory" in kinds(memory):
            yield label, _extra(memory, _save_tag, _load_tag)
        if isinstance(memory, TextCanvasMemory) and isinstance(memory.canvas, TextCanvas):
            yield "canvas", _extra(memory.canvas, _save_canvas, _load_canvas)


async def _save_tag(redis_memory: object) -> State:
    """Return the random tag under which a RedisMemory stores its facts."""
    return {"session_tag": session_tag_of(redis_memory)}


async def _load_tag(redis_memory: object, state: State) -> None:
    set_session_tag(redis_memory, state["session_tag"])


async def _save_canvas(canvas: TextCanvas) -> list[Any]:
    """Return the files as a list, because the model sees them in their order."""
    return [[name, texts] for name, texts in revisions_of(canvas).items()]


async def _load_canvas(canvas: TextCanvas, files: list[Any]) -> None:
    clear_canvas(canvas)  # The canvas itself stays, since its tools hold it.
    for name, texts in files:
        for text in texts:
            canvas.add_or_update_file(without_surrogates(name), without_surrogates(text))


async def _save_groups(graph: GraphFlow) -> list[list[str]]:
    """Return the groups of edges that have fired. A resumed cycle would end early without them."""
    fired = await fired_groups_of(graph)
    return sorted([node, group] for node, groups in fired.items() for group in groups)


async def _load_groups(graph: GraphFlow, pairs: list[list[str]]) -> None:
    fired = await fired_groups_of(graph)
    fired.clear()
    for node, group in pairs:
        fired.setdefault(node, set()).add(group)


async def _save_history(surfer: Target) -> State:
    return ChatCompletionContextState(messages=surfers.chat_history_of(surfer)).model_dump()


async def _load_history(surfer: Target, state: State) -> None:
    surfers.chat_history_of(surfer)[:] = ChatCompletionContextState.model_validate(state).messages
