"""The stored format, and a view of a saved state.

A snapshot is AutoGen's own state as JSON. It also has our setups, and the extras that AutoGen
leaves out. Other files reach the states within a state of this format through SavedState.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import autogen_agentchat.state
import pydantic_core

from .errors import REPLAY_IT, UNWRAP_IT, StateError, as_state_errors
from .packing import PackedJson, Packer, size_with_photos

METADATA_FIELD = "state_persistence"
EXTRAS_FIELD = "full_state"  # In an agent's or a graph's state. See tool_state.py.
FORMAT = 1
MAX_BYTES = 256 * 2**20
UNFINISHED_FIELD = "unfinished_turn"  # In the state of an agent that can pause at a tool call.
_UNFINISHED_TYPE = "UnfinishedTurnState"
# AutoGen's load_state() ignores a state's type, but it fails on a context that is no mapping.
_NO_CONTEXT = "This turn is unfinished. Only the AssistantAgent of the approvals recipe loads it."
_NO_STATE = "this is JSON, but not the state of an agent or a team."
_USUAL_FIELDS = {"type", "version", "llm_context", "agent_states", "inner_team_state"}
_ALWAYS_PLAIN = {str, bool, type(None)}

State = Mapping[str, Any]
Json = dict[str, Any]
Setup = Json  # What a snapshot notes about one agent or team. See validation.py.


@dataclass
class SavedState:
    """A view of one state. It copies nothing, so to change what it returns changes the state."""

    json: Json

    @property
    def type(self) -> Any:
        return self.json.get("type")

    @property
    def is_built_in(self) -> bool:
        return self.type in autogen_agentchat.state.__all__

    @property
    def unusual_fields(self) -> list[str]:
        """Return the names of the fields that are not in AutoGen's own states, nor our setups."""
        return [name for name in self.json if name not in (*_USUAL_FIELDS, METADATA_FIELD)]

    @property
    def setups(self) -> list[Setup]:
        """Return a snapshot's setups, depth first. A bare state has none."""
        if METADATA_FIELD not in self.json:
            return []
        with as_state_errors(f"the state's {METADATA_FIELD} key is malformed"):
            metadata = self.json[METADATA_FIELD]
            number = metadata["format"]
            if number > FORMAT:
                raise StateError(f"format {number} is newer than this library. Update it.")
            if number != FORMAT or not metadata["setup"]:
                raise ValueError("it has no known format, or no setup")
            return cast(list[Setup], metadata["setup"])

    # ---- A team ----

    @property
    def is_team(self) -> bool:
        return "agent_states" in self.json

    @property
    def is_manager(self) -> bool:
        return "message_thread" in self.json

    @property
    def entries(self) -> dict[str, "SavedState"]:
        """Return a team's entries by name: a container for each participant, and the manager."""
        return {name: SavedState(each) for name, each in self.json.get("agent_states", {}).items()}

    @entries.setter
    def entries(self, entries: dict[str, "SavedState"]) -> None:
        self.json["agent_states"] = {name: entry.json for name, entry in entries.items()}

    @property
    def participants(self) -> list[str]:
        return [name for name, entry in self.entries.items() if not entry.is_manager]

    @property
    def manager(self) -> "SavedState":
        [manager] = [entry for entry in self.entries.values() if entry.is_manager]
        return manager

    @property
    def thread(self) -> list[Json]:
        """Return the dumps of all messages and events of a team or its manager."""
        return self.manager.thread if self.is_team else self.json["message_thread"]

    @property
    def unread(self) -> list[Json]:
        """Return the messages that a container has not yet handed to its participant."""
        return cast(list[Json], self.json["message_buffer"])

    def member(self, name: str) -> "SavedState":
        """Return the state of a participant or of a society's team. A missing state is empty."""
        entry = self.json.get("agent_states", {}).get(name, {})
        inner = self.json.get("inner_team_state") or entry.get("agent_state")
        return SavedState(inner if isinstance(inner, dict) else {})

    def walk_beside(
        self, other: "SavedState", name: str
    ) -> Iterator[tuple[str, "SavedState", "SavedState"]]:
        """Yield this state and each one within it, with its name and its counterpart in `other`."""
        yield name, self, other
        if self.type == "TeamState":
            others = other.json["agent_states"]
            for member, entry in self.entries.items():
                yield from entry.walk_beside(SavedState(others[member]), member)
        elif self.is_built_in:
            for key in self.json.keys() & {"agent_state", "inner_team_state"}:
                yield from SavedState(self.json[key]).walk_beside(SavedState(other.json[key]), name)

    # ---- An agent ----

    @property
    def context(self) -> Json | None:
        """Return the state of an agent's model context, if it has one."""
        context = (self.json.get(UNFINISHED_FIELD) or self.json).get("llm_context")
        extras = self.json.get(EXTRAS_FIELD)
        if context is None and isinstance(extras, Mapping):
            context = extras.get("model_context")  # Such as a CodeExecutorAgent's.
        return cast(Json | None, context)

    # ---- An unfinished turn. Its step is the reply at whose tool calls the agent has paused. ----

    @property
    def is_unfinished(self) -> bool:
        return bool(self.type == _UNFINISHED_TYPE)

    @property
    def step(self) -> Any:
        return self.json[UNFINISHED_FIELD]["step"] if self.is_unfinished else None

    def set_step(self, step: Json | None) -> None:
        """Mark the agent as paused at this step. With None, mark it as not paused."""
        context = self.context
        if step is None:
            kind = "AssistantAgentState" if self.is_unfinished else self.type
            self.json.update({"type": kind, "llm_context": context, UNFINISHED_FIELD: None})
        else:
            self.json.update(type=_UNFINISHED_TYPE, llm_context=_NO_CONTEXT)
            self.json[UNFINISHED_FIELD] = {"llm_context": context, "step": step}

    @property
    def unfinished_results(self) -> list[Json]:
        return [call["result"] for call in self.step["calls"] if call.get("result")]

    @property
    def unfinished_events(self) -> list[Json]:
        return list(self.step["events"]) if self.is_unfinished else []

    @property
    def paused_agents(self) -> dict[str, "SavedState"]:
        """Return each participant that has paused, by name. A lone agent's name is ""."""
        states = {"": self} | {name: self.member(name) for name in self.entries}
        return {name: state for name, state in states.items() if state.is_unfinished}


# ---- To bytes and back ----


def with_metadata(state: State, setups: list[Setup]) -> Json:
    """Return the document of this state."""
    if METADATA_FIELD in state:
        raise ValueError(f"its own key {METADATA_FIELD} is reserved")
    return {**state, METADATA_FIELD: {"format": FORMAT, "setup": setups}}


def serialize(document: State, *, fast: bool, packer: Packer | None = None) -> bytes:
    """Return the document as bytes. Raise ValueError if it would not read back equal.

    With a `packer`, the photos are beside the bytes. They still count for the size limit.
    """
    encode = partial(_document_as_json, fast=fast)
    data = packer.pack(document, encode) if packer else encode(document)
    check_size(size_with_photos(data))
    return data


def parse(data: bytes, caller: str = "restore") -> SavedState:
    """Read a snapshot or a bare state. `caller` is the function that an error names."""
    if not isinstance(data, bytes | bytearray | str):
        kind = type(data).__name__
        cure = f"Pass what snapshot() returned, not a {kind}."
        raise StateError(f"{caller} takes JSON as bytes, but it was given a {kind}. {cure}")
    check_size(len(data))
    with as_state_errors("the state is empty, cut short or not JSON"):
        state = from_json(data)
    check_is_state(state)
    return SavedState(state)


def packed(data: bytes) -> bytes:
    """Return the same state in compact JSON, with its photos beside the bytes."""
    result = Packer(earlier=data).pack(parse(data).json, _parsed_as_json)
    check_size(size_with_photos(result))
    return result


def unpacked(data: bytes) -> bytes:
    """Return the same state with its photos within the bytes, as a user's code takes it."""
    return _parsed_as_json(parse(data).json) if isinstance(data, PackedJson) else data


def check_is_state(value: object) -> None:
    """Refuse all JSON but an object with some fields."""
    if not isinstance(value, dict) or not value:
        hints: dict[type, str] = {str: UNWRAP_IT, list: REPLAY_IT}
        raise StateError(_NO_STATE + hints.get(type(value), ""))


def check_is_autogens(saved: SavedState) -> None:
    """Refuse JSON that is no state. With no target to ask, a bare state is known by its version."""
    if not saved.setups and "version" not in saved.json:
        is_a_log = saved.json.keys() & {"messages", "content"}
        raise StateError(_NO_STATE + (REPLAY_IT if is_a_log else UNWRAP_IT))


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise StateError(f"the state has {size:,} bytes, which is over the limit of 256 MiB.")


def to_json(value: object, *, fast: bool = False, allow_nan: bool = False) -> bytes:
    """Return the value as JSON in UTF-8, with each lone surrogate as an escape.

    The `fast` encoder also takes a date, a set or a NaN, so it is only for values without them.
    """
    if fast:
        with suppress(pydantic_core.PydanticSerializationError):  # Raised for a lone surrogate.
            return pydantic_core.to_json(value)
    text = json.dumps(value, ensure_ascii=False, allow_nan=allow_nan, check_circular=False)
    return text.encode(errors="backslashreplace")


def from_json(data: bytes) -> Any:
    """Parse JSON, packed or not. This also reads a byte-order mark and UTF-16."""
    return data.unpack() if isinstance(data, PackedJson) else json.loads(data)


def _parsed_as_json(value: object) -> bytes:
    return to_json(value, fast=True, allow_nan=True)  # A custom agent's bare state may hold a NaN.


def _document_as_json(document: State, fast: bool) -> bytes:
    if document.get("type") != "AssistantAgentState":
        return _checked_json(document)
    # To save time, this skips the messages, which check_history() has seen.
    _checked_json({**document, "llm_context": {**document["llm_context"], "messages": []}})
    return to_json(document, fast=fast)


def _checked_json(document: State) -> bytes:
    """Return the document as JSON. Refuse a value that would come back as another value."""
    if _is_plain(document):
        with suppress(pydantic_core.PydanticSerializationError):  # Raised for a lone surrogate.
            return pydantic_core.to_json(document)
    data = to_json(document)
    if json.loads(data) != document:
        raise ValueError("JSON cannot carry a tuple, or a key that is not a string")
    return data


def _is_plain(value: Any) -> bool:
    """Return whether the value has only JSON's own types, and so is sure to come back equal."""
    if type(value) is dict and {str}.issuperset(map(type, value)):
        items: Iterable[Any] = value.values()
    elif type(value) is list:
        items = value
    else:
        return type(value) in (int, float) and abs(value) < 2**63  # A NaN fails this too.
    for item in items:  # noqa: SIM110, as all() takes half as long again.
        if type(item) not in _ALWAYS_PLAIN and not _is_plain(item):
            return False
    return True
