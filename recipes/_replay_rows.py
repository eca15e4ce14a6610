"""The first step of replay: read rows, in the forms that people store, as AutoGen's messages."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from zlib import crc32

from autogen_agentchat import messages as chat
from autogen_core import FunctionCall, Image
from autogen_core.models import FunctionExecutionResult
from pydantic import BaseModel

from state_persistence import StateError

from .upgrade_state import _OldDumps

_KIND = re.compile(r"\w+(Message|Event)(\[.*\])?")
_UNREAD_KINDS = ("ModelClientStreamingChunkEvent", "SelectSpeakerEvent", "SelectorEvent")
_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "bot": "assistant"}
_RESULT_ROLES = ("tool", "function")
_Fields = dict[str, Any]


@dataclass(slots=True)
class Text:
    """A TextMessage in small. A long log of the real ones makes garbage collection slow."""

    source: str
    content: str
    fields: _Fields | None = None  # The rest of its dump.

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
    parse: Callable[[_Fields], chat.BaseChatMessage | chat.BaseAgentEvent]


def as_table(rows: Iterable[object]) -> list[_Fields]:
    table = []
    for number, row in enumerate(rows, 1):
        try:
            table.append(_as_fields(row))
        except (TypeError, ValueError) as error:
            raise unusable(number, f"it is a {type(row).__name__}, not a dict") from error
    return table


def _as_fields(row: Any) -> _Fields:
    if isinstance(row, dict):
        return row
    if isinstance(row, chat.BaseMessage):
        return dict(row.dump())
    if isinstance(row, BaseModel):  # From a model context, or from OpenAI's SDK.
        return row.model_dump(warnings=False)
    return dict(row)


def read_rows(table: list[_Fields], cast: Cast, doubts: list[str]) -> list[Row]:
    speakers = _speakers(table, cast)
    namesakes = _namesakes(speakers, cast, doubts)
    from_proxys_side = any(("user", name) in speakers for name in cast.agents)
    if _is_unnamed_autogen_0_2(table, speakers):
        doubts.append("the log is from AutoGen 0.2 and has no names, so its roles may be swapped")
    reader = _Reader(cast, namesakes, from_proxys_side)
    for number, row in _with_whole_replies(table, cast):
        try:
            reader.read(number, row)
        except Exception as error:
            raise unusable(number, error) from error
    return reader.log


def unusable(number: int, cause: object) -> StateError:
    if isinstance(cause, KeyError):
        cause = f"it has no {cause}"
    # The end of pydantic's text quotes the conversation.
    text = " ".join(str(cause).split()).partition(" [type=")[0]
    return StateError(f"Row {number} cannot be used: {text}.")


class _Reader:
    def __init__(self, cast: Cast, namesakes: set[str], from_proxys_side: bool) -> None:
        self.cast = cast
        self.namesakes = namesakes
        self.from_proxys_side = from_proxys_side  # Then the role assistant may be a person's.
        self.log: list[Row] = []
        self.old_dumps = _OldDumps()
        # The last row of calls that was no dump: who made them, and how far they are answered.
        self.caller = ""
        self.unanswered: list[FunctionCall] = []
        self.answers: chat.ToolCallExecutionEvent | None = None

    def read(self, number: int, row: _Fields) -> None:
        is_studio_trace = row.get("source") == "llm_call_event"
        if is_studio_trace or row.get("type") in _UNREAD_KINDS:
            return
        if _is_dump(row):
            self._read_dump(number, row)
        else:
            self._read_plain(number, row)

    # ---- Rows from message.dump() ----

    def _read_dump(self, number: int, row: _Fields) -> None:
        message = self.cast.parse(self.old_dumps.complete(row))
        by_model = message.models_usage is not None
        if type(message) is chat.TextMessage:
            self.log.append(Row(number, Text(message.source, message.content, row), True, by_model))
            return
        is_structured = isinstance(message, chat.StructuredMessage)
        if is_structured and _unordered(message.dump()["content"]) != _unordered(row["content"]):
            raise ValueError(f"its {row['type']} does not read back equal")  # As with an alias.
        self.log.append(Row(number, message, True, by_model))

    # ---- Rows of a speaker and a text, such as those of Chat Completions ----

    def _read_plain(self, number: int, row: _Fields) -> None:
        role, source = _role_and_source(row, self.cast)
        is_system = source == "system" and not role and source not in self.cast.names
        if is_system or role in ("system", "developer"):
            return
        for response in row.get("tool_responses") or []:  # AutoGen 0.2 puts them in one row.
            self._read_result(number, response)
        if role in _RESULT_ROLES:
            if not row.get("tool_responses"):
                self._read_result(number, row)
            return

        source = self._speaker(row, role, source)
        if calls := _calls(number, row):
            self._read_calls(number, row, source, calls)
        elif source in self.cast.agents:
            self.log.append(Row(number, Text(source, _reply(row))))
        else:
            is_reply = role == "assistant" and not self.from_proxys_side
            by_model = is_reply and source not in self.cast.names
            message = _said_by_a_user(source, row.get("content"))
            self.log.append(Row(number, message, by_model=by_model))

    def _speaker(self, row: _Fields, role: str, source: str) -> str:
        if not source:
            raise ValueError("it needs a text as content, and a source or a speaker's role")
        if _is_unnamed_reply(row, role, source, self.cast):
            if len(self.cast.agents) != 1:
                raise ValueError("its role is assistant, but it has no name to say which one")
            return next(iter(self.cast.agents))
        if role == "user" and source in self.namesakes:
            return "user"
        if source in self.cast.names or re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", source):
            return source
        # The checksum keeps apart names that differ only in what the API does not accept.
        return f"{re.sub(r'[^a-zA-Z0-9_-]', '_', source)[:55]}_{crc32(source.encode()):08x}"

    def _read_calls(
        self, number: int, row: _Fields, source: str, calls: list[FunctionCall]
    ) -> None:
        if thought := _text(row.get("content")):
            self.log.append(Row(number, chat.ThoughtEvent(source=source, content=thought)))
        event = chat.ToolCallRequestEvent(source=source, content=calls)
        self.log.append(Row(number, event, by_model=True))
        self.caller, self.unanswered, self.answers = source, list(calls), None

    def _read_result(self, number: int, row: _Fields) -> None:
        """Each result has a row of its own, whose name is the tool's. AutoGen has one event."""
        call = next((call for call in self.unanswered if _answers(row, call)), None)
        if call is None:
            raise ValueError("its tool call is not logged")
        self.unanswered.remove(call)
        if self.answers is None:
            self.answers = chat.ToolCallExecutionEvent(source=self.caller, content=[])
            self.log.append(Row(number, self.answers))
        result = FunctionExecutionResult(
            content=_text(row["content"]), name=call.name, call_id=call.id
        )
        self.answers.content.append(result)


def _with_whole_replies(table: list[_Fields], cast: Cast) -> list[tuple[int, _Fields]]:
    """Number the rows. Some apps store one reply as several rows, and those are joined."""

    def is_result(numbered: tuple[int, _Fields]) -> bool:
        return str(numbered[1].get("role")).lower() in _RESULT_ROLES

    rows: list[tuple[int, _Fields]] = []
    for are_results, group in groupby(enumerate(table, 1), is_result):
        run = list(group)
        if are_results and rows:
            with suppress(AttributeError, LookupError, TypeError, ValueError):  # _Reader names it.
                _join_last_reply(rows, [row for _, row in run], cast)
        rows += run
    return rows


def _join_last_reply(rows: list[tuple[int, _Fields]], results: list[_Fields], cast: Cast) -> None:
    """Join an agent's last rows, back to the earliest that one of the results answers."""
    role, source = _role_and_source(rows[-1][1], cast)
    if not (source in cast.agents or _is_unnamed_reply(rows[-1][1], role, source, cast)):
        return
    results = [each for row in results for each in row.get("tool_responses") or [row]]
    first = len(rows) - 1
    for place in reversed(range(len(rows))):
        number, row = rows[place]
        if _is_dump(row) or _role_and_source(row, cast) != (role, source):
            break
        for call in _calls(number, row):
            if answer := next((each for each in results if _answers(each, call)), None):
                results.remove(answer)
                first = place
    if first < len(rows) - 1:
        text = "\n".join(filter(None, [_text(row.get("content")) for _, row in rows[first:]]))
        calls = [call for number, row in rows[first:] for call in _calls(number, row)]
        number, row = rows[first]
        rows[first:] = [(number, {**row, "content": text, "tool_calls": calls})]


def _is_dump(row: _Fields) -> bool:
    kind = str(row.get("type"))
    return "models_usage" in row or (kind != "TextMessage" and bool(_KIND.fullmatch(kind)))


def _unordered(value: Any) -> Any:
    """The value with its lists sorted, because a set is dumped in any order."""
    if isinstance(value, Mapping):
        return {key: _unordered(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return sorted(map(_unordered, value), key=repr)
    return value


def _role_and_source(row: _Fields, cast: Cast) -> tuple[str, str]:
    spelled = str(row.get("role") or "")
    role = spelled.lower()
    if role in _ROLES and spelled in cast.names:  # A participant named bot is that participant.
        role = spelled
    elif role not in cast.names:
        role = _ROLES.get(role, role)
    name = row.get("name") if role else None  # With no role, "name" may be the chat's.
    return role, str(name or row.get("source") or role)


def _is_unnamed_reply(row: _Fields, role: str, source: str, cast: Cast) -> bool:
    return role == "assistant" and not row.get("name") and source not in cast.agents


def _speakers(table: list[_Fields], cast: Cast) -> list[tuple[str, str]]:
    """The role and the name of each row of text that has the role user or assistant."""
    speakers = []  # A row of calls says nothing: its role is assistant from either side.
    for row in table:
        if row.get("role") and not (row.get("tool_calls") or row.get("function_call")):
            role, source = _role_and_source(row, cast)
            if role in ("user", "assistant"):
                unnamed = _is_unnamed_reply(row, role, source, cast)
                speakers.append((role, next(iter(cast.agents), "") if unnamed else source))
    return speakers


def _is_unnamed_autogen_0_2(table: list[_Fields], speakers: list[tuple[str, str]]) -> bool:
    if not speakers or speakers[0][0] != "assistant":  # From its own side, the proxy begins.
        return False
    has_names = any(row.get("name") for row in table)
    return not has_names and any("tool_responses" in row for row in table)


def _namesakes(speakers: list[tuple[str, str]], cast: Cast, doubts: list[str]) -> set[str]:
    """The agents whose name, on a row with the role user, stands for a user of the same name."""
    if cast.kind != "agent":
        return {name for role, name in speakers if role == "assistant" and name in cast.agents}
    [agent] = cast.names
    return set() if _has_swapped_roles(speakers, agent, doubts) else {agent}


def _has_swapped_roles(speakers: list[tuple[str, str]], agent: str, doubts: list[str]) -> bool:
    """In AutoGen 0.2's history, the proxy has the role assistant and the agent the role user."""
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
        doubts.append(f"rows with the role user and the name {agent} are taken to be {reading}")
    return looks_swapped


def _calls(number: int, row: _Fields) -> list[FunctionCall]:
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


def _answers(result: _Fields, call: FunctionCall) -> bool:
    if result.get("tool_call_id"):
        return str(result["tool_call_id"]) == call.id
    return result.get("name") in (None, call.name)


def _reply(row: _Fields) -> str:
    if row.get("content") is None:
        for key in ("refusal", "audio"):
            if row.get(key):
                raise ValueError(f"its {key} cannot be carried")
        if "content" not in row or not row.get("role"):
            raise ValueError("it needs a text as content")
    return _text(row["content"])


def _said_by_a_user(source: str, content: object) -> Message:
    if isinstance(content, str):
        return Text(source, content)
    parts = _parts(content)
    if len(parts) == 1 and isinstance(parts[0], str):
        return Text(source, parts[0])
    return chat.MultiModalMessage(source=source, content=parts)


def _text(content: object) -> str:
    """The content of a reply or of a tool's result, which AutoGen keeps as one string."""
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
        return Image.from_base64(data)
    except (OSError, ValueError) as error:
        raise ValueError("its image_url part holds no readable image") from error
