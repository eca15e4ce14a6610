"""Follow the new names and classes of agents, teams, memories and tools in a snapshot."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from _state_persistence import saved_tree
from _state_persistence.autogen_internals.classes import can_have_extras
from _state_persistence.errors import StateError
from _state_persistence.live_tree import Node, Place
from _state_persistence.restore_plan import Pair, holds_data
from _state_persistence.saved_tree import EXTRAS_FIELD, METADATA_FIELD, Json, SavedState

Renamed = Mapping[str, str | None]  # From an old name to its new name, or to None if it is gone.


# ---- Participants ----


def renames_that_apply(renamed: Renamed, old: list[str], new: list[str]) -> dict[str, str]:
    """Return the renames of these participants. Other entries may be from an earlier change."""
    renames = {}
    for name in old:
        after = renamed.get(name)
        if after and after != name:
            renames[name] = after
    kept = [renames.get(name, name) for name in old]
    for before, after in renames.items():
        if after not in new:
            raise StateError(f"{before} cannot become {after}: the target has no such participant.")
        if kept.count(after) > 1:
            raise StateError(f"{before} cannot become {after}: two would have that name.")
    return renames


def rename(saved: SavedState, renames: dict[str, str]) -> None:
    """Rename a team's participants, or a lone agent, in the states and in the setups."""
    setups = saved.setups
    owners = setups[:1]  # The setups that hold a name to change.
    states: list[Any] = [saved.json]
    if saved.is_team:
        saved.entries = {renames.get(name, name): each for name, each in saved.entries.items()}
        states = [entry.json for entry in saved.entries.values()]
        manager = saved.manager.json
        for key in manager.keys() & {"previous_speaker", "current_speaker"}:
            manager[key] = renames.get(manager[key], manager[key])
        setups[0]["participants"] = [renames.get(name, name) for name in setups[0]["participants"]]
        owners = [group[0] for group in by_participant(setups)]
    _rename_speakers(states, renames)
    for setup in owners:
        setup["name"] = renames.get(setup["name"], setup["name"])


def by_participant(setups: list[Json]) -> list[list[Json]]:
    """Split a team's setups, which are depth first, into those of each participant."""
    groups: list[list[Json]] = []
    inner_left = 0
    for setup in setups[1:]:
        if inner_left:
            inner_left -= 1
        else:
            groups.append([])
        groups[-1].append(setup)
        inner_left += len(setup["participants"])
    return groups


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
        outer = {old: new for old, new in renames.items() if old not in SavedState(value).entries}
        _rename_speakers([value[key] for key in value if key != METADATA_FIELD], outer)


def _is_message(value: Json) -> bool:
    return "models_usage" in value or value.get("type") in ("UserMessage", "AssistantMessage")


# ---- Classes ----
async def accept_class(pair: Pair) -> list[str]:
    """Note the node's class, and a team's name, in its setup if they fit. Say what changed."""
    node = pair.node
    setup = pair.setup
    if setup is None:
        return []
    own = SavedState(await node.target.save_state())
    if not _fits(pair, own):
        return []  # The restore will refuse this state, and say what differs.
    changes = []
    if own.is_team and setup["name"] != node.name:
        changes.append(f"{setup['name']} was renamed to {node.name}")
        setup["name"] = node.name
    if node.members and not node.is_team:  # A society's one participant is its team.
        setup["participants"] = [member.name for member in node.members]
    if setup["kind"] != node.kind:
        changes.append(f"{node.name}'s class changed from {setup['kind']} to {node.kind}")
        setup["kind"] = node.kind
    return changes


def _fits(pair: Pair, own: SavedState) -> bool:
    """Return whether both states are of one type, and the node has a place for each saved field."""
    saved = pair.saved
    judged_later = {METADATA_FIELD, saved_tree.UNFINISHED_FIELD}
    if can_have_extras(pair.node.target) or not holds_data(saved.json.get(EXTRAS_FIELD)):
        judged_later.add(EXTRAS_FIELD)
    is_same_type = saved.type == own.type or saved.is_unfinished
    same_members = saved.entries.keys() == own.entries.keys()
    has_each_field = saved.json.keys() - judged_later <= own.json.keys()
    return is_same_type and same_members and has_each_field


# ---- Memories, sub-agents and tools ----
def move_data(pair: Pair, renamed: Renamed) -> Iterator[str]:
    """Store the node's memories and extras under their new names, and say what moved."""
    node = pair.node
    if pair.setup:
        facts = pair.setup["memory"]
        moves = _moves(facts, node.memories, partial(Place, "memory"), node, renamed)
        _move(facts, moves)
        _move(pair.setup.get("given", {}), moves)
        for old, new in moves.items():
            yield f"{Place('memory', old, node.name)} was renamed to {new}"
    moves = _moves(pair.extras, node.extras, Place.of, node, renamed)
    _move(pair.extras, moves)
    for old, new in moves.items():
        yield f"{Place.of(old, node.name)} was renamed to {Place.of(new, node.name).name}"


def rename_inner_agents(pair: Pair, renamed: Renamed, done: Collection[str]) -> None:
    """Give each agent among the extras its new name. The speakers in `done` are renamed already."""
    for label, inner in pair.node.extras.items():
        saved = SavedState(pair.extras.get(label, {}))
        if isinstance(inner, Node) and saved.json and not saved.is_team:
            setup = saved.json[METADATA_FIELD]["setup"][0]
            old = setup["name"]
            if _entry_for(Place("agent", old, pair.node.name), renamed) == {inner.name}:
                if old not in done:
                    rename(saved, {old: inner.name})
                setup["name"] = inner.name


def check_given_up(lost: list[Place], new: list[Place], renamed: Renamed) -> None:
    """Refuse to drop data that may only have a new name."""
    for place in lost:
        entry = _entry_for(place, renamed)
        for name in entry - {None}:
            fault = f"{place.owner} has no free {place.kind} of that name"
            raise StateError(f"{place} cannot become {name}: {fault}.")
        for other in new:
            if other.kind == place.kind and not entry:
                raise StateError(
                    f"{place} holds data and is gone, while {other} is new. If it was renamed, "
                    f"pass renamed={ {place.name: other.name} }. To drop its data, pass "
                    f"renamed={ {place.name: None} }."
                )


def _entry_for(place: Place, renamed: Renamed) -> set[str | None]:
    """Return what `renamed` maps the place to, or an empty set if it does not name the place."""
    for key in (f"{place.owner}.{place.name}", place.name):
        if key in renamed:
            return {renamed[key]}
    return set()


def _moves(
    saved: Collection[str],
    own: Collection[str],
    place_of: Callable[[str, str], Place],
    node: Node,
    renamed: Renamed,
) -> dict[str, str]:
    """Return the new label for each saved label that is renamed, if the new label is free."""
    moves: dict[str, str] = {}
    for old in saved:
        place = place_of(old, node.name)
        entry = _entry_for(place, renamed)
        for new in own:
            new_place = place_of(new, node.name)
            is_meant = new_place.kind == place.kind and new_place.name in entry
            if is_meant and new != old and new not in moves.values():
                moves[old] = new
                break
    # Drop each move to a label that keeps its own saved data. A dropped move leaves its old label
    # taken, so this can block further moves.
    while blocked := [old for old, new in moves.items() if new in saved and new not in moves]:
        del moves[blocked[0]]
    return moves


def _move(saved: Json, moves: Mapping[str, str]) -> None:
    # All are taken out first, since two labels may swap.
    moved = {new: saved.pop(old) for old, new in moves.items() if old in saved}
    saved.update(moved)
