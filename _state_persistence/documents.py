"""The stored format: AutoGen's own state as JSON, with our metadata and what it leaves out."""

import json
from collections.abc import Mapping
from typing import Any

from .errors import REPLAY_IT, UNWRAP_IT, StateError, as_state_errors
from .text import to_json

METADATA_FIELD = "state_persistence"
EXTRAS_FIELD = "full_state"  # In an agent's or a graph's state. See extras.py.
FORMAT = 1
MAX_BYTES = 256 * 2**20
NO_STATE = "this is JSON, but not the state of an agent or a team."
# The state of an agent that has paused at a tool call has this type, and its step in this field.
UNFINISHED_TYPE = "UnfinishedTurnState"
UNFINISHED_FIELD = "unfinished_turn"

State = Mapping[str, Any]
Json = dict[str, Any]  # A state or a document that we may change.
Setup = dict[str, Any]  # What a snapshot notes about one agent or team. See setups.py.


def with_metadata(state: State, setups: list[Setup]) -> Json:
    """Return the document of this state."""
    if METADATA_FIELD in state:
        raise ValueError(f"its own key {METADATA_FIELD} is reserved")
    return {**state, METADATA_FIELD: {"format": FORMAT, "setup": setups}}


def serialize(document: State, *, fast: bool) -> bytes:
    """Return the document as bytes. Raise ValueError if it would not read back equal."""
    if document.get("type") == "AssistantAgentState":  # To save time: check_history() saw these.
        _checked_json({**document, "llm_context": {**document["llm_context"], "messages": []}})
        data = to_json(document, fast=fast)
    else:
        data = _checked_json(document)
    check_size(len(data))
    return data


def parse(data: bytes, caller: str = "restore") -> tuple[Json, list[Setup]]:
    """Split the data into AutoGen's state and our setups, of which a bare state has none."""
    if not isinstance(data, bytes | bytearray | str):
        kind = type(data).__name__
        cure = f"Pass what snapshot() returned, not a {kind}."
        raise StateError(f"{caller} takes JSON as bytes, but it was given a {kind}. {cure}")
    check_size(len(data))
    with as_state_errors("the state is empty, cut short or not JSON"):
        state = json.loads(data)  # On bytes, this also reads a byte-order mark and UTF-16.
    check_is_state(state)
    setups = setups_in(state)
    state.pop(METADATA_FIELD, None)
    return state, setups


def setups_in(document: State) -> list[Setup]:
    """Return the document's own list of setups. A bare state has none."""
    if METADATA_FIELD not in document:
        return []
    with as_state_errors(f"the state's {METADATA_FIELD} key is malformed"):
        metadata = document[METADATA_FIELD]
        if metadata["format"] > FORMAT:
            raise StateError(f"format {metadata['format']} is newer than this library. Update it.")
        if metadata["format"] != FORMAT or not metadata["setup"]:
            raise ValueError("it has no known format, or no setup")
        setups: list[Setup] = metadata["setup"]
        return setups


def check_is_state(value: object) -> None:
    """Refuse JSON that is no object, or an empty one."""
    if not isinstance(value, dict) or not value:
        hints: dict[type, str] = {str: UNWRAP_IT, list: REPLAY_IT}
        raise StateError(NO_STATE + hints.get(type(value), ""))


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise StateError(f"the state has {size:,} bytes, which is over the limit of 256 MiB.")


def _checked_json(document: State) -> bytes:
    """Return the document as JSON. Refuse a value that would come back from that as another."""
    data = to_json(document)
    if json.loads(data) != document:
        raise ValueError("JSON cannot carry a tuple, or a key that is not a string")
    return data
