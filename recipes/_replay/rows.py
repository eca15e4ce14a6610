"""The types that the steps of replay hand to each other."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autogen_agentchat import messages as chat
from autogen_core.models import FunctionExecutionResult

from _state_persistence.errors import StateError
from _state_persistence.saved_tree import Json

Doubts = dict[str, str]  # For each cause, the name by which it is accepted.
SHAPE = '{"role": "user" or "assistant", "content": "the words"}'  # For errors to show.


@dataclass(slots=True)
class LogRow:
    """A row as it came in, with plain values."""

    number: int  # From 1, as errors count.
    fields: Json  # This may be the caller's own dict, so never change it.
    is_dump: bool  # From message.dump(), as against a row of a role and a text.
    role: str = ""  # Also a participant's name. A dump has no role.
    source: str = ""  # Who speaks in a row that is no dump.


@dataclass(slots=True)
class PlainText:
    """Stands for a TextMessage. Thousands of real TextMessages make garbage collection slow."""

    source: str
    content: str
    fields: Json | None = None  # The other fields of the message's dump.

    def dump(self) -> Mapping[str, Any]:
        fields = self.fields or {"source": self.source, "content": self.content}
        return chat.TextMessage.load(fields).dump()


LogMessage = PlainText | chat.BaseChatMessage | chat.BaseAgentEvent


@dataclass(slots=True)
class LogEntry:
    """A message that was read from a row."""

    number: int
    message: LogMessage
    is_dump: bool = False
    by_model: bool = False
    # assign_turns() fills in the rest.
    speaker: str | None = None  # The participant whose turn this is part of. None for a task.
    results: Sequence[FunctionExecutionResult] = ()  # Of a row of calls.
    in_tool: bool = False  # Streamed by a running tool, so no participant read it.

    @property
    def public(self) -> bool:
        return isinstance(self.message, (PlainText, chat.BaseChatMessage)) and not self.in_tool


@dataclass
class Participants:
    """Who takes part in the target."""

    kind: str  # "agent", "round robin", "selector" or "swarm".
    names: list[str]
    # For each AssistantAgent, its tools, and for each tool, the agents within it.
    agents: dict[str, dict[str, list[str]]]
    parse: Callable[[Json], chat.BaseChatMessage | chat.BaseAgentEvent]
    classes: Mapping[str, type]  # The message classes that the target can read, by name.
    prompts: Collection[str]  # The agents' system messages, without the spaces around them.
    needs_approval: Collection[tuple[str, str]]  # Pairs of an agent and a tool.


def unusable(number: int, cause: object) -> StateError:
    """Return the error for a row that cannot be read."""
    if isinstance(cause, KeyError):
        cause = f"it has no {cause}"
    # The end of pydantic's text quotes the conversation.
    text = " ".join(str(cause).split()).partition(" [type=")[0]
    return StateError(f"Row {number} cannot be used: {text}.")
