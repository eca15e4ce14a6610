"""Accept another class for an agent or a team, and another name for a team."""

from collections.abc import Iterator, Mapping
from typing import Any

from autogen_agentchat.base import ChatAgent, Team

from _state_persistence.documents import METADATA_FIELD, UNFINISHED_FIELD, UNFINISHED_TYPE
from _state_persistence.parts import parts_of
from _state_persistence.setups import setup_of
from _state_persistence.states import side_by_side

from .documents import Json


async def adopt(document: Json, target: ChatAgent | Team) -> list[str]:
    """Note the target's classes and its teams' names in the document, wherever the states fit."""
    own = dict(await target.save_state())  # First, as it sets up a team for parts_of().
    own[METADATA_FIELD] = {"setup": [setup_of(part) for part in await parts_of(target)]}
    changes = [change for pair in _snapshots(document, own) for change in _adopt_owners(*pair)]
    return list(dict.fromkeys(changes))


def _snapshots(saved: Json, own: Json) -> Iterator[tuple[Json, Json]]:
    """Each snapshot that both have, such as those of sub-agents that full_state saved."""
    if METADATA_FIELD in saved and METADATA_FIELD in own:
        yield saved, own
    for key in own:
        if isinstance(own[key], dict) and isinstance(saved.get(key), dict):
            yield from _snapshots(saved[key], own[key])


def _adopt_owners(saved: Json, own: Json) -> Iterator[str]:
    states = (
        (old, new)
        for _, old, new in side_by_side("", saved, own)
        if not new.keys() & {"message_buffer", "message_thread"}  # These have no setup.
    )
    setups = zip(saved[METADATA_FIELD]["setup"], own[METADATA_FIELD]["setup"], strict=False)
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
    # restore() has its own words for these keys.
    has_each_key = saved.keys() - {METADATA_FIELD, "full_state", UNFINISHED_FIELD} <= own.keys()
    is_same_type = saved.get("type") in (own.get("type"), UNFINISHED_TYPE)
    same_seats = set(saved.get("agent_states", ())) == set(own.get("agent_states", ()))
    return is_same_type and has_each_key and same_seats
