"""Add, remove and move participants."""

import json
from typing import Any

from autogen_agentchat.base import Team

from _state_persistence.autogen_internals.teams import message_factory_of
from _state_persistence.documents import EXTRAS_FIELD, METADATA_FIELD, UNFINISHED_FIELD, Json
from _state_persistence.errors import StateError
from _state_persistence.losses import Place, has_own_facts, holds_data
from _state_persistence.snapshots import snapshot

from .._shared.speakers import said_in_public
from .documents import by_participant


async def reseat(document: Json, team: Team, old: list[str], new: list[str]) -> list[str]:
    """Give the document the team's participants. Say so if another one now speaks next."""
    stayed = [name for name in new if name in old]
    if not stayed:
        raise StateError(f"the state shares no participant with {team.name}.")

    fresh = await _empty_snapshot(team)
    states, manager_name = document["agent_states"], list(fresh["agent_states"])[-1]
    manager = states[manager_name]
    changes = _drop_turns(states, manager, left=[name for name in old if name not in new])
    if newcomers := set(new) - set(old):
        public = _public(manager["message_thread"], team)
        for name in newcomers:
            states[name] = {**fresh["agent_states"][name], "message_buffer": public}
    document["agent_states"] = {name: states[name] for name in [*new, manager_name]}

    everyone = by_participant(fresh[METADATA_FIELD]["setup"]) + by_participant(
        document[METADATA_FIELD]["setup"]
    )
    groups = {group[0]["name"]: group for group in everyone}  # The saved ones come last, and win.
    document[METADATA_FIELD]["setup"] = [
        {**document[METADATA_FIELD]["setup"][0], "participants": new}
    ]
    for name in new:
        document[METADATA_FIELD]["setup"] += groups[name]

    speaker = _next_speaker(manager, old)
    has_left = speaker in old and speaker not in new
    _set_speaker(document["agent_states"], manager, stayed[0] if has_left else speaker, new)
    if has_left:
        changes.append(f"{stayed[0]} speaks next, in place of {speaker}")
    return changes


def leavers_with_data(document: Json, team: Team, new: list[str]) -> list[Place]:
    """Return the participants that the team does not have, and whose seats hold something."""
    leavers = []
    for setups in by_participant(document[METADATA_FIELD]["setup"]):
        name = setups[0]["name"]
        if name in new:
            continue
        if holds_data(document["agent_states"][name]) or any(map(has_own_facts, setups)):
            leavers.append(Place("participant", name, team.name))
    return leavers


def _drop_turns(states: Json, manager: Json, left: list[str]) -> list[str]:
    """Drop the unfinished turns of those who left, end their run, and say so."""
    paused = [name for name in left if states[name]["agent_state"].get(UNFINISHED_FIELD)]
    if paused:
        manager["current_turn"] = 0
    return [f"{name}'s unfinished turn was dropped" for name in paused]


async def _empty_snapshot(team: Team) -> Any:
    """Return the team's snapshot without memories and tools' states, which it may share."""

    def without_extras(fields: Json) -> Json:
        fields.pop(EXTRAS_FIELD, None)
        if METADATA_FIELD in fields:  # The team's own snapshot, or that of a team within an agent.
            for setup in fields[METADATA_FIELD]["setup"]:
                setup.update(memory={}, given={})
        return fields

    return json.loads(await snapshot(team), object_hook=without_extras)


def _public(thread: list[Json], team: Any) -> list[Json]:
    said = said_in_public(thread, message_factory_of(team))
    return [{**dump, "context": []} if dump["type"] == "HandoffMessage" else dump for dump in said]


def _next_speaker(manager: Json, names: list[str]) -> Any:
    """Return who speaks next. A selector has not chosen yet, and a swarm can name the user."""
    if "next_speaker_index" in manager:
        return names[manager["next_speaker_index"]]
    if "current_speaker" in manager:
        handoff = _last_handoff(manager)
        return handoff["target"] if handoff else manager["current_speaker"]
    return None


def _set_speaker(states: Json, manager: Json, speaker: Any, names: list[str]) -> None:
    if "next_speaker_index" in manager:
        manager["next_speaker_index"] = names.index(speaker)
    elif "current_speaker" in manager:
        if manager["current_speaker"] not in names:
            manager["current_speaker"] = speaker if speaker in names else names[0]
        if handoff := _last_handoff(manager):  # It overrides current_speaker.
            unread = [message for name in names for message in states[name]["message_buffer"]]
            for message in [handoff, *unread]:
                if message["id"] == handoff["id"]:
                    message["target"] = speaker
    elif manager["previous_speaker"] not in names:
        manager["previous_speaker"] = None


def _last_handoff(manager: Json) -> Json | None:
    handoffs = [each for each in manager["message_thread"] if each["type"] == "HandoffMessage"]
    return handoffs[-1] if handoffs else None
