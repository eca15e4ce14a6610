"""Add, remove and move the participants in a team's snapshot."""

import json
from typing import Any

from autogen_agentchat.base import Team

from _state_persistence.autogen_internals.teams import message_factory_of
from _state_persistence.errors import StateError
from _state_persistence.live_tree import Place
from _state_persistence.public_messages import said_in_public
from _state_persistence.restore_plan import has_own_facts, holds_data
from _state_persistence.saved_tree import EXTRAS_FIELD, METADATA_FIELD, Json, SavedState
from _state_persistence.snapshot import snapshot

from .renames import by_participant


async def change_members(saved: SavedState, team: Any, old: list[str], new: list[str]) -> list[str]:
    """Give the snapshot the team's participants. Return what else changes, in words."""
    stayed = [name for name in new if name in old]
    if not stayed:
        raise StateError(f"the state shares no participant with {team.name}.")

    fresh = await _empty_snapshot(team)
    entries = saved.entries
    changes = _drop_turns(saved, left=[name for name in old if name not in new])
    if newcomers := set(new) - set(old):
        public = _public(saved, team)
        for name in newcomers:
            entries[name] = fresh.entries[name]
            entries[name].unread.extend(public)
    saved.entries = {name: entries[name] for name in fresh.entries}
    _set_setups(saved, fresh, new)

    speaker = _next_speaker(saved, old)
    has_left = speaker in old and speaker not in new
    _set_speaker(saved, stayed[0] if has_left else speaker, new)
    if has_left:
        changes.append(f"{stayed[0]} speaks next, in place of {speaker}")
    return changes


def leavers_with_data(saved: SavedState, team: Team, new: list[str]) -> list[Place]:
    """Return the participants that the team does not have, and that hold something."""
    leavers = []
    for setups in by_participant(saved.setups):
        name = setups[0]["name"]
        if name in new:
            continue
        if holds_data(saved.entries[name].json) or any(map(has_own_facts, setups)):
            leavers.append(Place("participant", name, team.name))
    return leavers


def _set_setups(saved: SavedState, fresh: SavedState, names: list[str]) -> None:
    """Keep the saved setups of each participant that stayed, and take a newcomer's from `fresh`."""
    groups = by_participant(fresh.setups) + by_participant(saved.setups)
    by_name = {group[0]["name"]: group for group in groups}  # A saved group replaces a fresh one.
    teams_own = {**saved.setups[0], "participants": names}
    saved.setups[:] = [teams_own, *(setup for name in names for setup in by_name[name])]


def _drop_turns(saved: SavedState, left: list[str]) -> list[str]:
    """Drop the unfinished turns of those who left, end their run, and say so."""
    paused = [name for name in left if saved.member(name).is_unfinished]
    if paused:
        saved.manager.json["current_turn"] = 0
    return [f"{name}'s unfinished turn was dropped" for name in paused]


async def _empty_snapshot(team: Team) -> SavedState:
    """Return the team's snapshot without memories and tools' states, which may be shared."""

    def without_extras(fields: Json) -> Json:
        fields.pop(EXTRAS_FIELD, None)
        if METADATA_FIELD in fields:  # The snapshot of the team, or of a team within an agent.
            for setup in fields[METADATA_FIELD]["setup"]:
                setup.update(memory={}, given={})
        return fields

    return SavedState(json.loads(await snapshot(team), object_hook=without_extras))


def _public(saved: SavedState, team: Any) -> list[Json]:
    said = said_in_public(saved, message_factory_of(team))
    return [{**dump, "context": []} if dump["type"] == "HandoffMessage" else dump for dump in said]


def _next_speaker(saved: SavedState, names: list[str]) -> Any:
    """Return who speaks next. A selector has not chosen yet, and a swarm can name the user."""
    manager = saved.manager.json
    if "next_speaker_index" in manager:
        return names[manager["next_speaker_index"]]
    if "current_speaker" in manager:
        handoff = _last_handoff(saved)
        return handoff["target"] if handoff else manager["current_speaker"]
    return None


def _set_speaker(saved: SavedState, speaker: Any, names: list[str]) -> None:
    manager = saved.manager.json
    if "next_speaker_index" in manager:
        manager["next_speaker_index"] = names.index(speaker)
    elif "current_speaker" in manager:
        if manager["current_speaker"] not in names:
            manager["current_speaker"] = speaker if speaker in names else names[0]
        if handoff := _last_handoff(saved):  # A swarm's last handoff overrides current_speaker.
            unread = [message for name in names for message in saved.entries[name].unread]
            for message in [handoff, *unread]:
                if message["id"] == handoff["id"]:
                    message["target"] = speaker
    elif manager["previous_speaker"] not in names:
        manager["previous_speaker"] = None


def _last_handoff(saved: SavedState) -> Json | None:
    handoffs = [each for each in saved.thread if each["type"] == "HandoffMessage"]
    return handoffs[-1] if handoffs else None
