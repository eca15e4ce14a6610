"""Put a freshly built agent or team where a log of its messages left off.

Passing old messages as the next task is no resume: each agent would read its own words as a
user's. This fills the target's own empty state from the log instead, and restores that.
"""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_core.memory import ListMemory
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import (
    AssistantMessage,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
)
from pydantic_core import to_json

from state_persistence import StateError, restore, snapshot

_CUT = "The tool call was interrupted, and its outcome is unknown."
_KIND = re.compile(r"\w+(Message|Event)(\[.*\])?")
_FACTORY = chat.MessageFactory()
_Parse = Callable[[Any], chat.BaseChatMessage | chat.BaseAgentEvent]


async def replay(target: ChatAgent | Team, rows: Iterable[Mapping[str, Any]]) -> None:
    """Resume from message dumps or speaker-and-text rows, with no model call and no tool run."""
    members, parse, doubts = _inspect(target)
    state = json.loads(await snapshot(target))
    log = _read(rows, members, parse)
    _match_results(log)

    sources = {row.message.source for row in log}
    if len(sources) > 1 and not any(row.speaker for row in log):
        doubts.append("no participant speaks in the log, so an agent may have been renamed")
    elif any(row.message.models_usage and not (row.speaker or row.in_tool) for row in log):
        doubts.append("a model speaks under an unknown name, so an agent may have been renamed")

    if isinstance(target, AssistantAgent):
        state["llm_context"]["messages"] += await _history(target.name, log, doubts)
    else:
        *seats, manager = state["agent_states"].values()
        thread = [row.message.dump() for row in log]
        last_row = {row.speaker: number for number, row in enumerate(log, 1)}
        for member, seat in zip(members, seats, strict=True):
            # A participant reads what others said only when its next turn begins.
            read = last_row.get(member.name, 0)
            seat["message_buffer"] = [thread[i] for i in range(read, len(log)) if log[i].public]
            if isinstance(member, AssistantAgent):
                history = await _history(member.name, log[:read], doubts)
                seat["agent_state"]["llm_context"]["messages"] += history
        manager["message_thread"] = thread
        manager.update(_whose_turn(target, [member.name for member in members], log))

    for doubt in dict.fromkeys(doubts):
        warnings.warn(f"The replay of {target.name} may not be exact: {doubt}.", stacklevel=2)
    await restore(target, json.dumps(state).encode())


# ---- From messages to a state ----


@dataclass
class _Row:
    number: int
    message: chat.BaseChatMessage | chat.BaseAgentEvent
    speaker: str | None  # The participant whose turn this is part of. None for a user's task.
    results: list[FunctionExecutionResult] = field(default_factory=list)  # Of a row of calls.
    in_tool: bool = False  # Streamed by a running tool, so no participant read it.

    @property
    def public(self) -> bool:
        return isinstance(self.message, chat.BaseChatMessage) and not self.in_tool


async def _history(name: str, log: list[_Row], doubts: list[str]) -> list[dict[str, Any]]:
    """What an AssistantAgent would have added to its model context as these rows went by."""
    context = UnboundedChatCompletionContext()
    previous = None  # The row before this one, if it was the agent's own.
    for row in log:
        message = row.message
        if row.speaker != name:
            if row.public and isinstance(message, chat.BaseChatMessage):
                handed = message.context if isinstance(message, chat.HandoffMessage) else []
                for each in [*handed, message.to_model_message()]:
                    await context.add_message(each)
            previous = None
            continue
        thought = previous.content if isinstance(previous, chat.ThoughtEvent) else None
        sums_up = isinstance(message, chat.ToolCallSummaryMessage | chat.HandoffMessage)
        if isinstance(message, chat.MemoryQueryEvent):
            await ListMemory(memory_contents=message.content).update_context(context)
        elif isinstance(message, chat.ToolCallRequestEvent):
            calls = AssistantMessage(content=message.content, source=name, thought=thought)
            await context.add_message(calls)
            await context.add_message(FunctionExecutionResultMessage(content=row.results))
        elif sums_up and isinstance(previous, chat.ToolCallExecutionEvent):
            pass  # Only the others read this. The agent has the calls and their results.
        elif isinstance(message, chat.BaseChatMessage):
            if sums_up:
                doubts.append(f"the log lacks {name}'s tool events")
            text = message.to_model_text()
            if isinstance(message, chat.StructuredMessage):
                text = message.content.model_dump_json()
            await context.add_message(AssistantMessage(content=text, source=name, thought=thought))
        previous = message
    return list((await context.save_state())["messages"])


def _whose_turn(team: object, names: list[str], log: list[_Row]) -> dict[str, Any]:
    """The manager's note of who speaks next. A turn that was cut short is taken again."""
    spoken = [(row.speaker, row.public) for row in log if row.speaker]
    if isinstance(team, SelectorGroupChat):
        return {"previous_speaker": next((name for name, done in spoken[::-1] if done), None)}
    last, done = spoken[-1] if spoken else (names[0], False)
    if isinstance(team, Swarm):
        return {"current_speaker": last}  # A handoff in the thread overrides this.
    return {"next_speaker_index": (names.index(last) + done) % len(names)}


def _inspect(target: Any) -> tuple[list[ChatAgent], _Parse, list[str]]:
    """The members, a team's message types, and reasons for doubt. All private reads are here."""
    is_team = isinstance(target, RoundRobinGroupChat | SelectorGroupChat | Swarm)
    members = target._participants if is_team else [target]
    doubts = []
    if getattr(target, "_selector_func", None):
        doubts.append("a log does not say which speakers the selector_func chose")
    for member in members:
        if is_team and isinstance(member, UserProxyAgent):
            continue
        if not isinstance(member, AssistantAgent):
            kind = type(member).__name__
            raise StateError(f"A log cannot describe {member.name}, a {kind}. Use a snapshot.")
        context = member.model_context
        if context._messages not in ([], context._initial_messages):
            raise StateError(f"{member.name} already holds a conversation. Build a new one.")
        if member._memory:
            doubts.append(f"a log does not restore {member.name}'s memory")
        if type(member) is not AssistantAgent:
            doubts.append(f"{member.name} is a subclass, which may keep more than a log shows")
    return members, target._message_factory.create if is_team else _parse_alone, doubts


# ---- From rows to messages ----


def _read(rows: Iterable[Mapping[str, Any]], members: list[ChatAgent], parse: _Parse) -> list[_Row]:
    """Turn rows into messages, and work out whose turn each is part of."""
    agents = [member.name for member in members if isinstance(member, AssistantAgent)]
    names = [member.name for member in members]
    log: list[_Row] = []
    asked = None
    for number, raw in enumerate(rows, 1):
        try:
            row = dict(raw)
            kind = str(row.get("type"))
            if kind in ("ModelClientStreamingChunkEvent", "SelectSpeakerEvent", "SelectorEvent"):
                continue
            dumped = "models_usage" in row or (kind != "TextMessage" and _KIND.fullmatch(kind))
            message = parse(row) if dumped else _plain(row, names, agents)
            if isinstance(message, chat.StructuredMessage) and (
                message.dump()["content"] != row["content"]  # A field with an alias can do this.
            ):
                raise ValueError(f"its {kind} does not read back equal")
        except Exception as error:
            cause = " ".join(str(error).split()).partition(" [type=")[0]
            raise StateError(f"Row {number} cannot be used: {cause}.") from error
        if isinstance(message, chat.UserInputRequestedEvent):
            asked = message.source
        elif message is not None:
            # A UserProxyAgent can share its name with the tasks. It speaks only when asked to.
            turn = message.source in (*agents, asked) or (not dumped and log)
            speaker = message.source if turn and message.source in names else None
            log.append(_Row(number, message, speaker))
            asked = None
    return log


def _plain(row: dict[str, Any], names: list[str], agents: list[str]) -> chat.TextMessage | None:
    """A row of a speaker and a text, or None for a system row."""
    role = str(row.get("role") or "").lower()
    source = str((role and row.get("name")) or row.get("source") or role)
    if role in ("system", "developer") or (not role and source == "system" and source not in names):
        return None
    if role in ("tool", "function") or not source or not isinstance(row.get("content"), str):
        raise ValueError("it needs a text as content, and a source or a speaker's role")
    if role == "assistant" and not row.get("name") and source not in agents:
        if len(agents) != 1:
            raise ValueError("its role is assistant, but it has no name to say which one")
        source = agents[0]
    if role == "user" and names == [source]:  # A user who goes by a lone agent's name.
        source = role
    if source not in names and not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", source):
        # The checksum keeps apart names that differ only in what the API does not accept.
        source = f"{re.sub(r'[^a-zA-Z0-9_-]', '_', source)[:55]}_{crc32(source.encode()):08x}"
    return chat.TextMessage(source=source, content=row["content"])


def _match_results(log: list[_Row]) -> None:
    """Give each tool call its logged result, or one that says that it was interrupted."""
    waiting: dict[str, int] = {}
    for index, row in enumerate(log):
        if not row.speaker:
            continue
        start = waiting.pop(row.speaker, None)
        if isinstance(row.message, chat.ToolCallRequestEvent):
            waiting[row.speaker] = index
            row.results = [
                FunctionExecutionResult(content=_CUT, call_id=c.id, name=c.name, is_error=True)
                for c in row.message.content
            ]
        elif isinstance(row.message, chat.ToolCallExecutionEvent):
            logged = row.message.content
            ids = {result.call_id for result in logged}
            if start is None or not ids <= {result.call_id for result in log[start].results}:
                raise StateError(f"Row {row.number} cannot be used: its tool call is not logged.")
            log[start].results = logged + [r for r in log[start].results if r.call_id not in ids]
            for inner in log[start + 1 : index]:
                inner.speaker, inner.in_tool = None, True


def _parse_alone(row: dict[str, Any]) -> chat.BaseChatMessage | chat.BaseAgentEvent:
    """A lone agent has no list of structured types, and needs only the JSON that its model saw."""
    if row["type"].startswith("StructuredMessage"):
        row = {**row, "type": "TextMessage", "content": to_json(row["content"]).decode()}
    return _FACTORY.create(row)
