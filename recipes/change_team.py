"""Carry a stored conversation into a team that has changed: python -m recipes.change_team

This rewrites the snapshot as the new team would have saved it, and restores that.
"""

import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm

from state_persistence import (
    _FORMAT,
    _KEY,
    StandIn,
    StateError,
    _differences,
    _inspect,
    _moves,
    _OtherTeamError,
    _parse,
    _printable,
    _refusing,
    _setup,
    _side_by_side,
    _to_json,
    restore,
    run_program,
    snapshot,
)

if not __package__:  # This file is run by its path. The import below needs a package.
    __package__, __path__ = __name__, [str(Path(__file__).parent)]

from .transcript import _said_in_public

_INNER_TEAM = (
    " An inner team's participants cannot change. Give a new name to the tool or the participant"
    " that holds it: the inner team then starts afresh, and the rest is carried over."
)
_Json = dict[str, Any]


async def carry_over(
    target: ChatAgent | Team, data: bytes, *, renamed: Mapping[str, str] | None = None
) -> list[str]:
    """Load a snapshot into a fresh target with other participants. Return what changed."""
    document = _document(data)
    with _refusing("the state is malformed"):
        old, new = _saved_names(document), await _names(target)
        renames = _renames(renamed or {}, old, new)
        kept = [renames.get(name, name) for name in old]
        changes = [f"{before} was renamed to {after}" for before, after in renames.items()]
        if isinstance(target, Team) and (renames or kept != new):
            await _check_kind(document, target)
        if renames:
            _rename(document, renames)
        if kept != new and isinstance(target, Team):
            changes += _differences(kept, new) + _moves(kept, new)
            changes += await _reseat(document, target, kept, new)
        changes += await _adopt(document, target)
        if changes:
            data = _to_json(document)

    try:
        await restore(target, data, allow_changes=True)
    except _OtherTeamError as error:  # Its own advice is to use this recipe.
        raise StateError(error.args[0] + _INNER_TEAM) from error
    if set(kept) - set(new) and set(new) - set(kept):
        doubt = f"{target.name} both lost and gained participants ({', '.join(changes)})."
        warnings.warn(f"{_printable(doubt)} If one was renamed, pass it in renamed.", stacklevel=2)
    return changes


def _document(data: bytes) -> _Json:
    state, setups = _parse(data, "carry_over")
    if not setups:
        raise StateError(
            "this is no snapshot. A bare state does not show the order of its participants, "
            "so load it into the old team and take a snapshot of that."
        )
    return {**state, _KEY: {"format": _FORMAT, "setup": setups}}


def _saved_names(document: _Json) -> list[str]:
    """A team's participants, or a lone agent's own name."""
    setup = document[_KEY]["setup"][0]
    return list(setup["participants"]) if "agent_states" in document else [setup["name"]]


async def _names(target: ChatAgent | Team) -> list[str]:
    if not isinstance(target, Team):
        return [target.name]
    return list((await target.save_state())["agent_states"])[:-1]  # The last is the manager.


async def _check_kind(document: _Json, team: Team) -> None:
    saved, kind = document[_KEY]["setup"][0]["kind"], type(team).__name__
    if not isinstance(team, RoundRobinGroupChat | SelectorGroupChat | Swarm):
        raise StateError(f"the participants of a {kind} cannot be changed.")
    *_, manager = (await team.save_state())["agent_states"]
    if manager not in document.get("agent_states", ()):
        raise StateError(f"the state belongs to {saved}, not to {kind}.")


# ---- Another class, or another name for a team ----


async def _adopt(document: _Json, target: ChatAgent | Team) -> list[str]:
    """Note the target's classes and its teams' names in the document, wherever the states fit."""
    own = dict(await target.save_state())  # First, as it sets up a team for _inspect().
    own[_KEY] = {"setup": [_setup(part) for part in await _inspect(target)]}
    changes = [change for pair in _snapshots(document, own) for change in _adopt_owners(*pair)]
    return list(dict.fromkeys(changes))


def _snapshots(saved: _Json, own: _Json) -> Iterator[tuple[_Json, _Json]]:
    """Each snapshot that both have, such as those of sub-agents that full_state saved."""
    if _KEY in saved and _KEY in own:
        yield saved, own
    for key in own:
        if isinstance(own[key], dict) and isinstance(saved.get(key), dict):
            yield from _snapshots(saved[key], own[key])


def _adopt_owners(saved: _Json, own: _Json) -> Iterator[str]:
    states = (
        (old, new)
        for _, old, new in _side_by_side("", saved, own)
        if not new.keys() & {"message_buffer", "message_thread"}  # These have no setup.
    )
    setups = zip(saved[_KEY]["setup"], own[_KEY]["setup"], strict=False)
    for (old, new), (old_state, new_state) in zip(setups, states, strict=False):
        if not _fits(old_state, new_state):
            return  # restore() says what differs.
        if "agent_states" in new_state and old["name"] != new["name"]:
            yield f"{old['name']} was renamed to {new['name']}"
            old["name"] = new["name"]
        if "inner_team_state" in new_state:
            old["participants"] = new["participants"]  # The name of a society's team.
        if old["kind"] != new["kind"]:
            yield f"{new['name']}'s class changed from {old['kind']} to {new['kind']}"
            old["kind"] = new["kind"]


def _fits(saved: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    """Whether both are of one type, and the target has a place for all that was saved."""
    has_each_key = saved.keys() - {_KEY, "full_state"} <= own.keys()  # restore() warns of that one.
    same_seats = set(saved.get("agent_states", ())) == set(own.get("agent_states", ()))
    return saved.get("type") == own.get("type") and has_each_key and same_seats


# ---- Renaming ----


def _renames(renamed: Mapping[str, str], old: list[str], new: list[str]) -> dict[str, str]:
    """The entries that apply to this snapshot. One that it lacks may be from an earlier change."""
    renames = {name: renamed[name] for name in old if renamed.get(name, name) != name}
    kept = [renames.get(name, name) for name in old]
    for before, after in renames.items():
        if after not in new:
            raise StateError(f"{before} cannot become {after}: the target has no such participant.")
        if kept.count(after) > 1:
            raise StateError(f"{before} cannot become {after}: two would have that name.")
    return renames


def _rename(document: _Json, renames: dict[str, str]) -> None:
    setups = document[_KEY]["setup"]
    if "agent_states" in document:
        states = document["agent_states"]
        document["agent_states"] = {renames.get(name, name): states[name] for name in states}
        for manager in (state for state in states.values() if "message_thread" in state):
            for key in manager.keys() & {"previous_speaker", "current_speaker"}:
                manager[key] = renames.get(manager[key], manager[key])
        setups[0]["participants"] = [renames.get(name, name) for name in setups[0]["participants"]]
        owners = [group[0] for group in _by_participant(setups)]
    else:
        states, owners = {key: document[key] for key in document if key != _KEY}, setups[:1]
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
        _rename_speakers([value[key] for key in value if key != _KEY], outer)


def _is_message(value: _Json) -> bool:
    return "models_usage" in value or value.get("type") in ("UserMessage", "AssistantMessage")


# ---- Adding, removing and moving ----


async def _reseat(document: _Json, team: Team, old: list[str], new: list[str]) -> list[str]:
    """Give the document the team's participants. Say so if another one now speaks next."""
    stayed = [name for name in new if name in old]
    if not stayed:
        raise StateError(f"the state shares no participant with {team.name}.")

    fresh = await _empty_snapshot(team)
    states, manager_name = document["agent_states"], list(fresh["agent_states"])[-1]
    manager = states[manager_name]
    if newcomers := set(new) - set(old):
        public = _public(manager["message_thread"], team)
        for name in newcomers:
            states[name] = {**fresh["agent_states"][name], "message_buffer": public}
    document["agent_states"] = {name: states[name] for name in [*new, manager_name]}

    everyone = _by_participant(fresh[_KEY]["setup"]) + _by_participant(document[_KEY]["setup"])
    groups = {group[0]["name"]: group for group in everyone}  # The saved ones come last, and win.
    document[_KEY]["setup"] = [{**document[_KEY]["setup"][0], "participants": new}]
    for name in new:
        document[_KEY]["setup"] += groups[name]

    speaker = _next_speaker(manager, old)
    has_left = speaker in old and speaker not in new
    _set_speaker(document["agent_states"], manager, stayed[0] if has_left else speaker, new)
    return [f"{stayed[0]} speaks next, in place of {speaker}"] if has_left else []


async def _empty_snapshot(team: Team) -> Any:
    """Without memories and tools' states, as a newcomer may share those with the others."""

    def without_extras(fields: _Json) -> _Json:
        fields.pop("full_state", None)
        if _KEY in fields:  # The team's own snapshot, or that of a team within an agent.
            for setup in fields[_KEY]["setup"]:
                setup["memory"] = {}
        return fields

    return json.loads(await snapshot(team), object_hook=without_extras)


def _by_participant(setups: list[_Json]) -> list[list[_Json]]:
    """Split a team's setups, which are depth first, into those of each participant."""
    groups: list[list[_Json]] = []
    inner_left = 0
    for setup in setups[1:]:
        if inner_left:
            inner_left -= 1
        else:
            groups.append([])
        groups[-1].append(setup)
        inner_left += len(setup["participants"])
    return groups


def _public(thread: list[_Json], team: Any) -> list[_Json]:
    factory = team._message_factory  # The one private read: only it knows the custom types.
    said = _said_in_public(thread, factory)
    return [{**dump, "context": []} if dump["type"] == "HandoffMessage" else dump for dump in said]


def _next_speaker(manager: _Json, names: list[str]) -> Any:
    """None under a selector, which has not chosen yet. For a swarm, it can be the user."""
    if "next_speaker_index" in manager:
        return names[manager["next_speaker_index"]]
    if "current_speaker" in manager:
        handoff = _last_handoff(manager)
        return handoff["target"] if handoff else manager["current_speaker"]
    return None


def _set_speaker(states: _Json, manager: _Json, speaker: Any, names: list[str]) -> None:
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


def _last_handoff(manager: _Json) -> _Json | None:
    handoffs = [each for each in manager["message_thread"] if each["type"] == "HandoffMessage"]
    return handoffs[-1] if handoffs else None


# ---- The demo ----


async def _main() -> None:
    def build(*names: str) -> RoundRobinGroupChat:
        return RoundRobinGroupChat([AssistantAgent(n, StandIn([])) for n in names], max_turns=3)

    print("Using an offline stand-in, not a real model.")
    await (old := build("writer", "critic")).run(task="My favorite color is vermilion.")
    print("A writer and a critic were told a color, and were saved before the critic's turn.")

    print("\n--- The code changes ---")
    new = build("author", "critic", "editor")
    print(*await carry_over(new, await snapshot(old), renamed={"writer": "author"}), sep="\n")

    print("\n--- The new team goes on, and the newcomer knows what was said ---")
    for message in (await new.run()).messages:
        print(f"{message.source}: {message.to_text()}")


if __name__ == "__main__":
    run_program(_main())
