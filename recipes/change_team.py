"""Carry a stored conversation into a team that has changed: python -m recipes.change_team

This rewrites the snapshot as the new team would have saved it, and restores that.
"""

import json
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.messages import BaseChatMessage
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm

from state_persistence import StandIn, StateError, restore, run_program, snapshot

_KEY = "state_persistence"
_MAX_BYTES = 256 * 2**20
_Json = dict[str, Any]


async def carry_over(
    target: ChatAgent | Team, data: bytes, *, renamed: Mapping[str, str] | None = None
) -> list[str]:
    """Load a snapshot into a fresh target with other participants. Return what changed."""
    try:
        document = _parse(data)
        old, new = _saved_names(document), await _names(target)
        renames = _renames(renamed or {}, old, new)
        kept = [renames.get(name, name) for name in old]
        changes = [f"{before} was renamed to {after}" for before, after in renames.items()]
        if isinstance(target, Team) and (renames or kept != new):
            _check_kind(document, target)
        if renames:
            _rename(document, renames)
        if kept != new and isinstance(target, Team):
            changes += _differences(kept, new)
            changes += await _reseat(document, target, kept, new)
        if changes:
            data = json.dumps(document, ensure_ascii=False).encode(errors="backslashreplace")
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise StateError(f"the state is malformed ({type(error).__name__}).") from error

    await restore(target, data, allow_changes=True)
    if set(kept) - set(new) and set(new) - set(kept):
        doubt = f"{target.name} both lost and gained participants ({', '.join(changes)})."
        warnings.warn(f"{doubt} If one was renamed, pass it in renamed.", stacklevel=2)
    return changes


def _parse(data: bytes) -> _Json:
    if not isinstance(data, bytes | bytearray | str):
        raise StateError(f"carry_over takes JSON as bytes, not a {type(data).__name__}.")
    if len(data) > _MAX_BYTES:
        raise StateError("the state is over the limit of 256 MiB.")
    try:
        document = json.loads(data)
    except ValueError as error:
        raise StateError(f"the state is empty, cut short or not JSON ({error}).") from error
    if not isinstance(document, dict) or _KEY not in document:
        raise StateError(
            "this is no snapshot. A bare state does not show the order of its participants, "
            "so load it into the old team and take a snapshot of that."
        )
    if document[_KEY]["format"] != 1:
        raise StateError(f"format {document[_KEY]['format']} is unknown to this recipe. Update it.")
    return document


def _saved_names(document: _Json) -> list[str]:
    """A team's participants, or a lone agent's own name."""
    setup = document[_KEY]["setup"][0]
    return list(setup["participants"]) if "agent_states" in document else [setup["name"]]


async def _names(target: ChatAgent | Team) -> list[str]:
    if not isinstance(target, Team):
        return [target.name]
    return list((await target.save_state())["agent_states"])[:-1]  # The last is the manager.


def _check_kind(document: _Json, team: Team) -> None:
    saved, kind = document[_KEY]["setup"][0]["kind"], type(team).__name__
    if not isinstance(team, RoundRobinGroupChat | SelectorGroupChat | Swarm):
        raise StateError(f"the participants of a {kind} cannot be changed.")
    if saved != kind:
        raise StateError(f"the state belongs to {saved}, not to {kind}.")


def _differences(old: list[str], new: list[str]) -> list[str]:
    changes = [f"{name} was removed" for name in old if name not in new]
    changes += [f"{name} was added" for name in new if name not in old]
    before, after = [name for name in old if name in new], [name for name in new if name in old]
    return changes + [f"{a} was moved" for a, b in zip(before, after, strict=True) if a != b]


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
    """What every participant was sent: no event, and nothing that a tool's sub-agent said."""
    factory = team._message_factory  # The one private read: only it knows the custom types.
    said: list[_Json] = []
    calls = defaultdict(list)  # For each agent's open calls, how much was said before them.
    for dump in thread:
        if dump["type"] == "ToolCallRequestEvent":
            calls[dump["source"]].append(len(said))
        elif dump["type"] == "ToolCallExecutionEvent" and calls[dump["source"]]:
            del said[calls[dump["source"]].pop() :]
        elif dump["type"] == "HandoffMessage":
            said.append({**dump, "context": []})
        elif isinstance(factory.create(dump), BaseChatMessage):
            said.append(dump)
    return said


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
