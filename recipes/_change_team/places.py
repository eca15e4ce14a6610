"""Move the data of a renamed memory, sub-agent or tool, and refuse a rename that was forgotten."""

from collections.abc import Callable, Collection, Iterator, Mapping

from _state_persistence.documents import METADATA_FIELD, Json
from _state_persistence.errors import StateError
from _state_persistence.extras import kind_and_name
from _state_persistence.losses import Place
from _state_persistence.pairs import Pair
from _state_persistence.parts import Part

from .names import Renamed, rename


def move_data(pair: Pair, renamed: Renamed) -> Iterator[str]:
    """Store the part's memories and extras under their new names, and say which ones moved."""
    part = pair.part
    if pair.setup:
        facts, given = pair.setup["memory"], pair.setup.get("given", {})
        moves = _moves(facts, part.memories, lambda name: ("memory", name), part, renamed)
        for saved in (facts, given):
            _move(saved, moves)
        for old, new in moves.items():
            yield f"{Place('memory', old, part.name)} was renamed to {new}"
    moves = _moves(pair.extras, part.extras, kind_and_name, part, renamed)
    _move(pair.extras, moves)
    for old, new in moves.items():
        yield f"{Place(*kind_and_name(old), part.name)} was renamed to {kind_and_name(new)[1]}"


def rename_inner_agents(pair: Pair, renamed: Renamed, done: Collection[str]) -> None:
    """Give each agent among the extras its new name. The speakers in `done` have theirs already."""
    for label, inner in pair.part.extras.items():
        document = pair.extras.get(label)
        if isinstance(inner, Part) and document and "agent_states" not in document:
            setup = document[METADATA_FIELD]["setup"][0]
            old = setup["name"]
            if _entry_for(Place("agent", old, pair.part.name), renamed) == {inner.name}:
                if old not in done:
                    rename(document, {old: inner.name})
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
    describe: Callable[[str], tuple[str, str]],
    part: Part,
    renamed: Renamed,
) -> dict[str, str]:
    """Return the new key of each saved one that is renamed, unless another one keeps that key."""
    moves: dict[str, str] = {}
    for old in saved:
        kind, name = describe(old)
        entry = _entry_for(Place(kind, name, part.name), renamed)
        for new in own:
            is_meant = describe(new)[0] == kind and describe(new)[1] in entry
            if is_meant and new != old and old not in moves and new not in moves.values():
                moves[old] = new
    while blocked := [old for old, new in moves.items() if new in saved and new not in moves]:
        del moves[blocked[0]]
    return moves


def _move(saved: Json, moves: Mapping[str, str]) -> None:
    saved.update({new: saved.pop(old) for old, new in moves.items() if old in saved})
