"""Put a freshly built agent or team where a log of its messages left off.

Passing old messages as the next task is no resume: each agent would read its own words as a
user's. This fills the target's own empty state from the log instead, and restores that.
"""

import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_core.memory import ListMemory
from autogen_core.model_context import (
    ChatCompletionContext,
    ChatCompletionContextState,
    UnboundedChatCompletionContext,
)
from autogen_core.models import AssistantMessage, FunctionExecutionResultMessage
from pydantic import BaseModel
from pydantic_core import to_json

from state_persistence import (
    StateError,
    _everyone,
    _has_tool_state,
    _holds_messages,
    _inherits,
    _left_out,
    _printable,
    _stateful_tools,
    restore,
)

from ._replay_context import is_a_context, read_context
from ._replay_rows import Cast, Message, Row, Text, as_table, read_rows
from ._replay_turns import assign_turns, last_spoken, next_in_turn

_FACTORY = chat.MessageFactory()
_TEAMS = {RoundRobinGroupChat: "round robin", SelectorGroupChat: "selector", Swarm: "swarm"}
_Dump = dict[str, Any]


async def replay(target: ChatAgent | Team, rows: Iterable[Mapping[str, Any] | BaseModel]) -> None:
    """Resume from messages, their dumps or plain rows, with no model call and no tool run."""
    cast, agents = await _inspect(target)
    doubts = await _doubts_about(target, agents)
    table = as_table(rows)

    state = json.loads(json.dumps(await target.save_state()))
    contexts = {name: _context_within(state, name) for name in agents}
    if is_a_context(table):
        histories = {target.name: read_context(table, cast)}
        contexts[target.name].get("messages", []).clear()  # The rows hold any initial_messages.
    else:
        log = assign_turns(read_rows(table, cast, doubts), cast, doubts)
        if cast.kind == "agent":
            histories = {target.name: await _history(target.name, log, doubts)}
        else:
            histories = await _fill_team(state, log, cast, agents, doubts)
    for name, context in contexts.items():
        if "messages" in context:
            context["messages"] += histories.pop(name)

    await _warn(target.name, agents, doubts)
    await restore(target, json.dumps(state, check_circular=False).encode())
    for name, history in histories.items():  # These contexts have a state of their own design.
        for message in ChatCompletionContextState.model_validate({"messages": history}).messages:
            await agents[name].model_context.add_message(message)


async def _warn(name: str, agents: dict[str, AssistantAgent], doubts: list[str]) -> None:
    for doubt in dict.fromkeys(doubts):
        warnings.warn(f"The replay of {name} may not be exact: {_printable(doubt)}.", stacklevel=3)
    for agent in agents.values():
        if await _has_tool_state(agent):
            cause = "A log does not restore the state of its tools."
            warnings.warn(f"{_left_out(agent.name)} {cause}", stacklevel=3)


# ---- From messages to a state ----


def _context_within(state: _Dump, name: str) -> Any:
    if "agent_states" in state:
        state = state["agent_states"][name]["agent_state"]
    return state["llm_context"]


async def _history(name: str, log: list[Row], doubts: list[str]) -> list[_Dump]:
    """What an AssistantAgent would have added to its model context as these rows went by."""
    history = []
    previous = None  # The row before this one, if it was the agent's own.
    for row in log:
        if row.speaker == name:
            history += await _as_own(row, previous, doubts)
            previous = row.message
        elif not row.in_tool:
            history += _as_heard(row.message)
            previous = None
    return history


def _as_heard(message: Message) -> list[_Dump]:
    if isinstance(message, Text):
        return [{"type": "UserMessage", "source": message.source, "content": message.content}]
    if not isinstance(message, chat.BaseChatMessage):
        return []
    handed = message.context if isinstance(message, chat.HandoffMessage) else []
    return [each.model_dump() for each in [*handed, message.to_model_message()]]


async def _as_own(row: Row, previous: Message | None, doubts: list[str]) -> list[_Dump]:
    message, name = row.message, row.message.source
    thought = previous.content if type(previous) is chat.ThoughtEvent else None
    if isinstance(message, Text):
        text = message.content
    elif isinstance(message, chat.ToolCallRequestEvent):
        calls = AssistantMessage(content=message.content, source=name, thought=thought)
        results = FunctionExecutionResultMessage(content=list(row.results))
        return [calls.model_dump(), results.model_dump()]
    elif isinstance(message, chat.MemoryQueryEvent):
        context = UnboundedChatCompletionContext()
        await ListMemory(memory_contents=message.content).update_context(context)
        return [each.model_dump() for each in await context.get_messages()]
    elif isinstance(message, chat.ToolCallSummaryMessage | chat.HandoffMessage):
        if isinstance(previous, chat.ToolCallExecutionEvent):
            return []  # Only the others read this. The agent has the calls and their results.
        doubts.append(f"the log lacks {name}'s tool events")
        text = message.content
    elif isinstance(message, chat.StructuredMessage):
        text = message.content.model_dump_json()
    elif isinstance(message, chat.BaseChatMessage):
        text = message.to_model_text()
    else:
        return []
    return [{"type": "AssistantMessage", "source": name, "content": text, "thought": thought}]


async def _fill_team(
    state: _Dump, log: list[Row], cast: Cast, agents: dict[str, AssistantAgent], doubts: list[str]
) -> dict[str, list[_Dump]]:
    """Fill in the thread, the unread messages and the next speaker. Return the histories."""
    *_, manager = state["agent_states"].values()
    manager["message_thread"] = thread = [row.message.dump() for row in log]
    manager.update(_whose_turn(log, cast, agents))

    histories = {}
    last_row = {row.speaker: number for number, row in enumerate(log, 1)}
    for name in cast.names:
        # A participant reads what others said only when its next turn begins.
        read = last_row.get(name, 0)
        unread = [thread[index] for index in range(read, len(log)) if log[index].public]
        state["agent_states"][name]["message_buffer"] = unread
        if name in cast.agents:
            histories[name] = await _history(name, log[:read], doubts)
    return histories


def _whose_turn(log: list[Row], cast: Cast, agents: dict[str, AssistantAgent]) -> _Dump:
    """The manager's note of who speaks next."""
    if cast.kind == "round robin":
        return {"next_speaker_index": cast.names.index(next_in_turn(log, cast.names))}
    if cast.kind == "selector":
        finished = [row.speaker for row in log if row.speaker and row.public]
        return {"previous_speaker": finished[-1] if finished else None}
    return {"current_speaker": _swarms_speaker(log, cast.names, agents)}


def _swarms_speaker(log: list[Row], names: list[str], agents: dict[str, AssistantAgent]) -> str:
    """The last speaker, or whom it handed off to. A handoff in the thread overrides this."""
    last = last_spoken(log)
    if last is None:
        return names[0]
    # Chat Completions rows show a handoff only as the result of its tool.
    if not last.is_dump and isinstance(last.message, chat.ToolCallExecutionEvent):
        targets = _handoff_targets(agents[last.message.source])
        chosen = [targets[result.name] for result in last.message.content if result.name in targets]
        if chosen and chosen[0] in names:
            return chosen[0]
    return last.message.source


def _parse_alone(row: _Dump) -> chat.BaseChatMessage | chat.BaseAgentEvent:
    """A lone agent has no list of structured types, and needs only the JSON that its model saw."""
    if row["type"].startswith("StructuredMessage"):
        row = {**row, "type": "TextMessage", "content": to_json(row["content"]).decode()}
    return _FACTORY.create(row)


# ---- The target. AutoGen has no public way to ask: all private reads are here. ----


async def _inspect(target: Any) -> tuple[Cast, dict[str, AssistantAgent]]:
    kind = next((name for team, name in _TEAMS.items() if isinstance(target, team)), "agent")
    members = [target] if kind == "agent" else target._participants
    agents = {}
    for member in members:
        if isinstance(member, UserProxyAgent) and kind != "agent":
            continue
        if not isinstance(member, AssistantAgent):
            what = f"{member.name}, a {type(member).__name__}"
            raise StateError(f"A log cannot describe {what}. Use a snapshot.")
        if _holds_messages(member.model_context):
            raise StateError(f"{member.name} already holds a conversation. Build a new one.")
        agents[member.name] = member

    tools = {name: await _agents_by_tool(agent) for name, agent in agents.items()}
    parse = _parse_alone if kind == "agent" else target._message_factory.create
    return Cast(kind, [member.name for member in members], tools, parse), agents


async def _doubts_about(target: Any, agents: dict[str, AssistantAgent]) -> list[str]:
    """What the target keeps that no log shows."""
    doubts = []
    if getattr(target, "_selector_func", None):
        doubts.append("a log does not say which speakers the selector_func chose")
    owners = {}
    if isinstance(target, SelectorGroupChat):
        owners[id(target._model_context)] = "the selector"
    for name, agent in agents.items():
        if agent._memory:
            doubts.append(f"a log does not restore {name}'s memory")
        is_full_state = type(agent).__module__.rpartition(".")[2] == "full_state"
        if type(agent) is not AssistantAgent and not is_full_state:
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
    has_own_add = not _inherits(context, ChatCompletionContext.add_message)
    return has_own_add or (await context.save_state()).keys() != {"messages"}


async def _agents_by_tool(agent: AssistantAgent) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {name: [] for name in _handoff_targets(agent)}
    for workbench in agent._workbench:
        names |= {schema["name"]: [] for schema in await workbench.list_tools()}
        for tool in _stateful_tools(workbench):
            if hasattr(tool, "_task_runner"):
                names[tool.name] = _names_within(tool._task_runner)
    return names


def _names_within(target: ChatAgent | Team) -> list[str]:
    return list(dict.fromkeys(map(_speaking_name, _everyone(target))))


def _speaking_name(target: ChatAgent | Team) -> str:
    """A team speaks under its manager's name, as Magentic-One's orchestrator does."""
    return getattr(target, "_group_chat_manager_name", target.name)


def _handoff_targets(agent: AssistantAgent) -> dict[str, str]:
    return {name: handoff.target for name, handoff in agent._handoffs.items()}
