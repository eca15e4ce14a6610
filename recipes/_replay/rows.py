"""A log's rows: their types, and the texts, images and tool calls in those that are no dumps."""

import base64
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autogen_agentchat import messages as chat
from autogen_core import FunctionCall, Image
from autogen_core.models import FunctionExecutionResult
from pydantic import BaseModel

from _state_persistence.errors import StateError
from _state_persistence.images import mime_type_of, unchanged_image
from _state_persistence.saved_tree import Json

_UNREAD_KINDS = ("ModelClientStreamingChunkEvent", "SelectSpeakerEvent", "SelectorEvent")
_KIND = re.compile(r"\w+(Message|Event)(\[.*\])?")
Doubts = dict[str, str]  # For each cause, the name by which it is accepted.


@dataclass(slots=True)
class PlainText:
    """A TextMessage in small. A long log of the real ones makes garbage collection slow."""

    source: str
    content: str
    fields: Json | None = None  # The rest of its dump.

    def dump(self) -> Mapping[str, Any]:
        fields = self.fields or {"source": self.source, "content": self.content}
        return chat.TextMessage.load(fields).dump()


LogMessage = PlainText | chat.BaseChatMessage | chat.BaseAgentEvent


@dataclass(slots=True)
class LogEntry:
    number: int
    message: LogMessage
    is_dump: bool = False  # From message.dump(), as against a row of a role and a text.
    by_model: bool = False
    # The second step fills in the rest.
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
    classes: Mapping[str, type]  # Those of the dumps that it can read, by name.
    needs_approval: Collection[tuple[str, str]] = ()  # Each is an agent and one of its tools.


def as_table(rows: Iterable[object]) -> list[Json]:
    table = []
    for number, row in enumerate(rows, 1):
        try:
            table.append(_as_fields(row))
        except (TypeError, ValueError) as error:
            raise unusable(number, f"it is a {type(row).__name__}, not a dict") from error
    return table


def _as_fields(row: Any) -> Json:
    if isinstance(row, dict):
        return row
    if isinstance(row, chat.BaseMessage):
        return dict(row.dump())
    if isinstance(row, BaseModel):  # From a model context, or from OpenAI's SDK.
        return row.model_dump(warnings=False)
    return dict(row)


def is_dump(row: Json) -> bool:
    kind = str(row.get("type"))
    return "models_usage" in row or (kind != "TextMessage" and bool(_KIND.fullmatch(kind)))


def unusable(number: int, cause: object) -> StateError:
    if isinstance(cause, KeyError):
        cause = f"it has no {cause}"
    # The end of pydantic's text quotes the conversation.
    text = " ".join(str(cause).split()).partition(" [type=")[0]
    return StateError(f"Row {number} cannot be used: {text}.")


# ---- Contents ----
def calls_of(number: int, row: Json) -> list[FunctionCall]:
    listed = row.get("tool_calls") or []
    if not listed and row.get("function_call"):  # The API's older form.
        listed = [{"function": row["function_call"]}]
    return [_call(call, f"call_{number}_{place}") for place, call in enumerate(listed)]


def _call(call: Any, default_id: str) -> FunctionCall:
    if isinstance(call, FunctionCall):  # Of a reply that was joined.
        return call
    if isinstance(call, BaseModel):  # People put the SDK's tool_calls into a dict of their own.
        call = call.model_dump(warnings=False)
    if not isinstance(call, Mapping) or "function" not in call:
        raise ValueError("its tool_calls are not a list of function calls")
    name, arguments = call["function"]["name"], call["function"].get("arguments")
    if not isinstance(name, str):
        raise ValueError("its tool call has no name")
    if not isinstance(arguments, str):  # Some servers store them parsed.
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    return FunctionCall(str(call.get("id") or default_id), arguments, name)


def reply_of(row: Json) -> str:
    if row.get("content") is None and not ("content" in row and row.get("role")):
        raise ValueError("it needs a text as content")
    return text_of(row["content"])


def said_by_a_user(source: str, content: object) -> LogMessage:
    if isinstance(content, str):
        return PlainText(source, content)
    parts = _parts(content)
    if len(parts) == 1 and isinstance(parts[0], str):
        return PlainText(source, parts[0])
    return chat.MultiModalMessage(source=source, content=parts)


def text_of(content: object) -> str:
    """Return the content of a reply or a tool's result, which AutoGen keeps as one string."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = _parts(content)
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("its image_url part cannot be carried, as only a user can send an image")
    return "\n".join(map(str, parts))


def _parts(content: object) -> list[str | Image]:
    if not isinstance(content, list):
        raise ValueError("it needs a text as content, or a list of parts")
    return [_part(part) for part in content]


def _part(part: object) -> str | Image:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return _image(url)
        case {"type": kind}:
            raise ValueError(f"its {kind} part cannot be carried")
    raise ValueError("a part of its content has no type")


def _image(url: str) -> Image:
    head, _, data = url.partition(";base64,")
    if not head.startswith("data:image/"):
        raise ValueError("its image_url part is no data: URL, and replay fetches nothing")
    try:
        if mime_type_of(data.lstrip()):
            return unchanged_image(base64.b64decode(data))
        return Image.from_base64(data)  # Few providers take another format, so it becomes a PNG.
    except (OSError, ValueError) as error:
        raise ValueError("its image_url part holds no readable image") from error


# ---- Roles ----
RESULT_ROLES = ("tool", "function")
_ROLES = ("user", "assistant", "system", "developer", *RESULT_ROLES)
_OTHER_SPELLINGS = {"human": "user", "ai": "assistant", "model": "assistant", "bot": "assistant"}


def role_and_source(row: Json, participants: Participants) -> tuple[str, str]:
    """Return the row's role, which may be a participant's name or empty, and who speaks in it."""
    spelled = str(row.get("role") or "")
    role = spelled.strip().lower()
    if role not in _ROLES:
        for participant in (spelled, role):
            if participant in participants.names:  # So a participant named bot is that participant.
                return participant, participant
        role = _OTHER_SPELLINGS.get(role, role)
    name = row.get("name") if role else None  # With no role, "name" may be the chat's.
    return role, str(name or row.get("source") or role)


def is_skipped(row: Json, participants: Participants) -> bool:
    """Return whether the row is a system message, a chunk or a trace, which no history holds."""
    if row.get("source") == "llm_call_event" or row.get("type") in _UNREAD_KINDS:
        return True
    if is_dump(row):
        return False
    role, source = role_and_source(row, participants)
    if role:
        return role in ("system", "developer")
    return source == "system" and source not in participants.names


def check_role(role: str, participants: Participants) -> None:
    """Refuse a role such as reasoning or error, whose text would pass for a user's words."""
    if role and role not in _ROLES and role not in participants.names:
        raise ValueError(
            f"its role {role!r} is not known. Use user, assistant, tool or a participant's name, "
            "or drop the row. Put the name of another speaker into source, with no role"
        )


def is_unnamed_reply(row: Json, role: str, source: str, participants: Participants) -> bool:
    return role == "assistant" and not row.get("name") and source not in participants.agents


def speakers_of(table: list[Json], participants: Participants) -> list[tuple[str, str]]:
    """Return the role and the name of each row of text that has the role user or assistant."""
    speakers = []  # A row of calls says nothing: its role is assistant from either side.
    for row in table:
        if row.get("role") and not (row.get("tool_calls") or row.get("function_call")):
            role, source = role_and_source(row, participants)
            if role in ("user", "assistant"):
                unnamed = is_unnamed_reply(row, role, source, participants)
                speakers.append((role, next(iter(participants.agents), "") if unnamed else source))
    return speakers


def is_unnamed_autogen_0_2(table: list[Json], speakers: list[tuple[str, str]]) -> bool:
    if not speakers or speakers[0][0] != "assistant":  # From its own side, the proxy begins.
        return False
    has_names = any(row.get("name") for row in table)
    return not has_names and any("tool_responses" in row for row in table)


def namesakes_of(
    speakers: list[tuple[str, str]], participants: Participants, doubts: Doubts
) -> set[str]:
    """Return the agents whose name, on a row with the role user, stands for a user."""
    if participants.kind != "agent":
        return {
            name for role, name in speakers if role == "assistant" and name in participants.agents
        }
    [agent] = participants.names
    return set() if _has_swapped_roles(speakers, agent, doubts) else {agent}


def _has_swapped_roles(speakers: list[tuple[str, str]], agent: str, doubts: Doubts) -> bool:
    """Return whether the agent has the role user and its proxy assistant, as in AutoGen 0.2."""
    assistants = {name for role, name in speakers if role == "assistant"}
    is_never_a_user = ("user", agent) not in speakers
    is_the_only_assistant = assistants == {agent}
    is_the_only_name = {name for _, name in speakers} == {agent}
    if is_never_a_user or is_the_only_assistant or is_the_only_name:
        return False

    looks_swapped = speakers[0][1] != agent and agent not in assistants
    is_certain = looks_swapped and bool(assistants)
    if not is_certain:
        reading = "the agent's" if looks_swapped else "a user's"
        cause = f"rows with the role user and the name {agent} are taken to be {reading}"
        doubts[cause] = "swapped_roles"
    return looks_swapped
