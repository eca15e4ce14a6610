"""A log, as the steps of replay pass it on."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autogen_agentchat import messages as chat
from autogen_core.models import FunctionExecutionResult
from pydantic import BaseModel

from _state_persistence.errors import StateError

_KIND = re.compile(r"\w+(Message|Event)(\[.*\])?")
Fields = dict[str, Any]


@dataclass(slots=True)
class Text:
    """A TextMessage in small. A long log of the real ones makes garbage collection slow."""

    source: str
    content: str
    fields: Fields | None = None  # The rest of its dump.

    def dump(self) -> Mapping[str, Any]:
        fields = self.fields or {"source": self.source, "content": self.content}
        return chat.TextMessage.load(fields).dump()


Message = Text | chat.BaseChatMessage | chat.BaseAgentEvent


@dataclass(slots=True)
class Row:
    number: int
    message: Message
    is_dump: bool = False  # From message.dump(), as against a row of a role and a text.
    by_model: bool = False
    # The second step fills in the rest.
    speaker: str | None = None  # The participant whose turn this is part of. None for a task.
    results: Sequence[FunctionExecutionResult] = ()  # Of a row of calls.
    in_tool: bool = False  # Streamed by a running tool, so no participant read it.

    @property
    def public(self) -> bool:
        return isinstance(self.message, (Text, chat.BaseChatMessage)) and not self.in_tool


@dataclass
class Cast:
    """Who takes part in the target."""

    kind: str  # "agent", "round robin", "selector" or "swarm".
    names: list[str]
    # For each AssistantAgent, its tools, and for each tool, the agents within it.
    agents: dict[str, dict[str, list[str]]]
    parse: Callable[[Fields], chat.BaseChatMessage | chat.BaseAgentEvent]
    needs_approval: Collection[tuple[str, str]] = ()  # Each is an agent and one of its tools.


def as_table(rows: Iterable[object]) -> list[Fields]:
    table = []
    for number, row in enumerate(rows, 1):
        try:
            table.append(_as_fields(row))
        except (TypeError, ValueError) as error:
            raise unusable(number, f"it is a {type(row).__name__}, not a dict") from error
    return table


def _as_fields(row: Any) -> Fields:
    if isinstance(row, dict):
        return row
    if isinstance(row, chat.BaseMessage):
        return dict(row.dump())
    if isinstance(row, BaseModel):  # From a model context, or from OpenAI's SDK.
        return row.model_dump(warnings=False)
    return dict(row)


def is_dump(row: Fields) -> bool:
    kind = str(row.get("type"))
    return "models_usage" in row or (kind != "TextMessage" and bool(_KIND.fullmatch(kind)))


def unusable(number: int, cause: object) -> StateError:
    if isinstance(cause, KeyError):
        cause = f"it has no {cause}"
    # The end of pydantic's text quotes the conversation.
    text = " ".join(str(cause).split()).partition(" [type=")[0]
    return StateError(f"Row {number} cannot be used: {text}.")
