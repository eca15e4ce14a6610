"""The last step of replay: fill a target's own empty state from the log."""

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import AssistantAgent
from autogen_core import FunctionCall
from autogen_core.memory import ListMemory
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import AssistantMessage, FunctionExecutionResultMessage, LLMMessage
from pydantic import TypeAdapter

from _state_persistence.autogen_internals.agents import handoff_targets_of
from _state_persistence.saved_tree import Json, SavedState

from .._old_dumps import OldDumps
from .rows import Doubts, LogEntry, LogMessage, LogRow, Participants, PlainText, unusable
from .speakers import check_needs_no_approval, last_spoken, next_in_turn, with_interrupted


async def history_of(name: str, log: list[LogEntry], doubts: Doubts) -> list[Json]:
    """Return what an AssistantAgent would have added to its context as these rows went by."""
    history = []
    previous = None  # The message of the row before, if that row was the agent's own.
    for row in log:
        if row.speaker == name:
            history += await _as_own(row, previous, doubts)
            previous = row.message
        elif not row.in_tool:
            history += _as_heard(row.message)
            previous = None
    return history


def _as_heard(message: LogMessage) -> list[Json]:
    """Return what an agent adds to its context when it reads another speaker's message."""
    if isinstance(message, PlainText):
        return [{"type": "UserMessage", "source": message.source, "content": message.content}]
    if not isinstance(message, chat.BaseChatMessage):
        return []
    handed = message.context if isinstance(message, chat.HandoffMessage) else []
    return [each.model_dump() for each in [*handed, message.to_model_message()]]


async def _as_own(row: LogEntry, previous: LogMessage | None, doubts: Doubts) -> list[Json]:
    """Return what an agent adds to its context for a row of its own turn."""
    message = row.message
    name = message.source
    thought = previous.content if type(previous) is chat.ThoughtEvent else None
    if isinstance(message, PlainText):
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
            return []  # The message is for the others. The agent has the calls and results.
        doubts[f"the log lacks {name}'s tool events"] = "tool_events"
        text = message.content
    elif isinstance(message, chat.StructuredMessage):
        text = message.content.model_dump_json()
    elif isinstance(message, chat.BaseChatMessage):
        text = message.to_model_text()
    else:
        return []
    return [{"type": "AssistantMessage", "source": name, "content": text, "thought": thought}]


async def fill_team(
    state: SavedState,
    log: list[LogEntry],
    participants: Participants,
    agents: dict[str, AssistantAgent],
    doubts: Doubts,
) -> dict[str, list[Json]]:
    """Fill in the thread, the unread messages and the next speaker. Return the histories."""
    thread = state.thread
    thread[:] = [dict(row.message.dump()) for row in log]
    state.manager.json.update(_whose_turn(log, participants, agents))

    histories = {}
    last_row = {row.speaker: number for number, row in enumerate(log, 1)}
    for name in participants.names:
        # A participant reads what others said only when its next turn begins.
        read = last_row.get(name, 0)
        unread = [thread[index] for index in range(read, len(log)) if log[index].public]
        state.entries[name].unread[:] = unread
        if name in participants.agents:
            histories[name] = await history_of(name, log[:read], doubts)
    return histories


def _whose_turn(
    log: list[LogEntry], participants: Participants, agents: dict[str, AssistantAgent]
) -> Json:
    """Return the manager's note of who speaks next."""
    if participants.kind == "round robin":
        speaker = next_in_turn(log, participants.names)
        return {"next_speaker_index": participants.names.index(speaker)}
    if participants.kind == "selector":
        finished = [row.speaker for row in log if row.speaker and row.public]
        return {"previous_speaker": finished[-1] if finished else None}
    return {"current_speaker": _swarms_speaker(log, participants.names, agents)}


def _swarms_speaker(
    log: list[LogEntry], names: list[str], agents: dict[str, AssistantAgent]
) -> str:
    """Return the last speaker, or whom that speaker handed off to by a tool's result."""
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


# ---- Rows that a model context gave out are already an agent's history ----
_KINDS = ("SystemMessage", "UserMessage", "AssistantMessage", "FunctionExecutionResultMessage")
_MESSAGE: TypeAdapter[LLMMessage] = TypeAdapter(LLMMessage)


def is_a_context(rows: list[LogRow]) -> bool:
    return bool(rows) and rows[0].fields.get("type") in _KINDS


def read_context(rows: list[LogRow], participants: Participants) -> list[Json]:
    """Check the messages, and give each call its result."""
    if participants.kind != "agent":
        raise unusable(1, "it is from one agent's model context, which cannot describe a team")
    history: list[LLMMessage] = []
    waiting: list[FunctionCall] = []
    called_at = 0  # The number of the row that made the waiting calls.
    old_dumps = OldDumps()
    for row in rows:
        message = _parse(row, old_dumps)
        if isinstance(message, FunctionExecutionResultMessage):
            answered = {result.call_id for result in message.content}
            if not answered <= {call.id for call in waiting}:
                raise unusable(row.number, "its tool call is not logged")
            waiting = [call for call in waiting if call.id not in answered]
        else:
            history += _interrupted(waiting)
            calls = message.content if isinstance(message, AssistantMessage) else ""
            waiting = [] if isinstance(calls, str) else calls
            called_at = row.number
        history.append(message)
    open_tools = [call.name for call in waiting]
    check_needs_no_approval(called_at, open_tools, participants, participants.names[0])
    return [message.model_dump() for message in history + _interrupted(waiting)]


def _parse(row: LogRow, old_dumps: OldDumps) -> LLMMessage:
    if row.fields.get("type") not in _KINDS:
        raise unusable(row.number, "the first row is from a model context, and this one is not")
    try:
        return _MESSAGE.validate_python(old_dumps.complete(row.fields))
    except Exception as error:
        raise unusable(row.number, error) from error


def _interrupted(calls: list[FunctionCall]) -> list[LLMMessage]:
    return [FunctionExecutionResultMessage(content=with_interrupted(calls, []))] if calls else []
