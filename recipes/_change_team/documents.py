"""A snapshot as JSON, with its setups."""

from _state_persistence.documents import FORMAT, METADATA_FIELD, Json, parse
from _state_persistence.errors import StateError


def read_document(data: bytes) -> Json:
    state, setups = parse(data, "carry_over")
    if not setups:
        raise StateError(
            "this is no snapshot. A bare state does not show the order of its participants, "
            "so load it into the old team and take a snapshot of that."
        )
    return {**state, METADATA_FIELD: {"format": FORMAT, "setup": setups}}


def saved_names(document: Json) -> list[str]:
    """Return a team's participants, or a lone agent's own name."""
    setup = document[METADATA_FIELD]["setup"][0]
    return list(setup["participants"]) if "agent_states" in document else [setup["name"]]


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
