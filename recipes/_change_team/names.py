"""Rename participants."""

from collections.abc import Mapping
from typing import Any

from _state_persistence.documents import METADATA_FIELD, Json
from _state_persistence.errors import StateError

from .documents import by_participant

Renamed = Mapping[str, str | None]  # From an old name to its new one, or to None if it is gone.


def renames_that_apply(renamed: Renamed, old: list[str], new: list[str]) -> dict[str, str]:
    """Return the entries for these participants. Any other may be from an earlier change."""
    renames = {name: after for name in old if (after := renamed.get(name)) and after != name}
    kept = [renames.get(name, name) for name in old]
    for before, after in renames.items():
        if after not in new:
            raise StateError(f"{before} cannot become {after}: the target has no such participant.")
        if kept.count(after) > 1:
            raise StateError(f"{before} cannot become {after}: two would have that name.")
    return renames


def rename(document: Json, renames: dict[str, str]) -> None:
    setups = document[METADATA_FIELD]["setup"]
    if "agent_states" in document:
        states = document["agent_states"]
        document["agent_states"] = {renames.get(name, name): states[name] for name in states}
        for manager in (state for state in states.values() if "message_thread" in state):
            for key in manager.keys() & {"previous_speaker", "current_speaker"}:
                manager[key] = renames.get(manager[key], manager[key])
        setups[0]["participants"] = [renames.get(name, name) for name in setups[0]["participants"]]
        owners = [group[0] for group in by_participant(setups)]
    else:
        states, owners = (
            {key: document[key] for key in document if key != METADATA_FIELD},
            setups[:1],
        )
    _rename_speakers(list(states.values()), renames)
    for setup in owners:
        setup["name"] = renames.get(setup["name"], setup["name"])


def _rename_speakers(value: Any, renames: dict[str, str]) -> None:
    """Rename in every message within the value, but never in what a message or a memory says."""
    if isinstance(value, list):
        for each in value:
            _rename_speakers(each, renames)
    elif isinstance(value, dict) and _is_message(value):
        for key in value.keys() & {"source", "target"}:
            value[key] = renames.get(value[key], value[key])
        _rename_speakers(value.get("context"), renames)
    elif isinstance(value, dict):
        # Within an inner team, the name of one of its own members means that member.
        outer = {k: v for k, v in renames.items() if k not in value.get("agent_states", ())}
        _rename_speakers([value[key] for key in value if key != METADATA_FIELD], outer)


def _is_message(value: Json) -> bool:
    return "models_usage" in value or value.get("type") in ("UserMessage", "AssistantMessage")
