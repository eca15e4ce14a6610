"""Accept another class for an agent or a team, and another name for a team."""

from _state_persistence.documents import (
    EXTRAS_FIELD,
    METADATA_FIELD,
    UNFINISHED_FIELD,
    UNFINISHED_TYPE,
    State,
)
from _state_persistence.extras import can_have_extras
from _state_persistence.losses import holds_data
from _state_persistence.pairs import Pair


async def adopt(pair: Pair) -> list[str]:
    """Note the part's class, and a team's name, in its setup if they fit. Say what changed."""
    part, setup = pair.part, pair.setup
    if setup is None or not _fits(pair, own := await part.target.save_state()):
        return []  # The restore says what differs.
    changes = []
    if "agent_states" in own and setup["name"] != part.name:
        changes.append(f"{setup['name']} was renamed to {part.name}")
        setup["name"] = part.name
    if "inner_team_state" in own:  # A society's one participant is its team.
        setup["participants"] = [member.name for member in part.members]
    if setup["kind"] != part.kind:
        changes.append(f"{part.name}'s class changed from {setup['kind']} to {part.kind}")
        setup["kind"] = part.kind
    return changes


def _fits(pair: Pair, own: State) -> bool:
    """Return whether both states are of one type, and the part has a place for each saved field."""
    saved = pair.state
    judged_later = {METADATA_FIELD, UNFINISHED_FIELD}
    if can_have_extras(pair.part.target) or not holds_data(saved.get(EXTRAS_FIELD)):
        judged_later.add(EXTRAS_FIELD)
    is_same_type = saved.get("type") in (own.get("type"), UNFINISHED_TYPE)
    same_seats = set(saved.get("agent_states", ())) == set(own.get("agent_states", ()))
    return is_same_type and same_seats and saved.keys() - judged_later <= own.keys()
