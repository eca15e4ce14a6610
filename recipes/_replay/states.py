"""The last step of replay: fill a target's own empty state from the rows."""

from typing import Any

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import AssistantAgent
from autogen_core.memory import ListMemory
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import AssistantMessage, FunctionExecutionResultMessage

from _state_persistence.autogen_internals.agents import handoff_targets_of

from .rows import Cast, Fields, Message, Row, Text
from .turns import last_spoken, next_in_turn


def context_within(state: Fields, name: str) -> Any:
    if "agent_states" in state:
        state = state["agent_states"][name]["agent_state"]
    return state["llm_context"]


async def history_of(name: str, log: list[Row], doubts: list[str]) -> list[Fields]:
    """Return what an AssistantAgent would have added to its context as these rows went by."""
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


def _as_heard(message: Message) -> list[Fields]:
    if isinstance(message, Text):
        return [{"type": "UserMessage", "source": message.source, "content": message.content}]
    if not isinstance(message, chat.BaseChatMessage):
        return []
    handed = message.context if isinstance(message, chat.HandoffMessage) else []
    return [each.model_dump() for each in [*handed, message.to_model_message()]]


async def _as_own(row: Row, previous: Message | None, doubts: list[str]) -> list[Fields]:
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


async def fill_team(
    state: Fields, log: list[Row], cast: Cast, agents: dict[str, AssistantAgent], doubts: list[str]
) -> dict[str, list[Fields]]:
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
            histories[name] = await history_of(name, log[:read], doubts)
    return histories


def _whose_turn(log: list[Row], cast: Cast, agents: dict[str, AssistantAgent]) -> Fields:
    """Return the manager's note of who speaks next."""
    if cast.kind == "round robin":
        return {"next_speaker_index": cast.names.index(next_in_turn(log, cast.names))}
    if cast.kind == "selector":
        finished = [row.speaker for row in log if row.speaker and row.public]
        return {"previous_speaker": finished[-1] if finished else None}
    return {"current_speaker": _swarms_speaker(log, cast.names, agents)}


def _swarms_speaker(log: list[Row], names: list[str], agents: dict[str, AssistantAgent]) -> str:
    """Return the last speaker, or whom it handed off to. A handoff in the thread overrides it."""
    last = last_spoken(log)
    if last is None:
        return names[0]
    # Chat Completions rows show a handoff only as the result of its tool.
    if not last.is_dump and isinstance(last.message, chat.ToolCallExecutionEvent):
        targets = handoff_targets_of(agents[last.message.source])
        chosen = [targets[result.name] for result in last.message.content if result.name in targets]
        if chosen and chosen[0] in names:
            return chosen[0]
    return last.message.source
