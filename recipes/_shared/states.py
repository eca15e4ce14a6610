"""What can be read from a state with no agent."""

from typing import Any

from _state_persistence.documents import NO_STATE, UNFINISHED_TYPE, Setup
from _state_persistence.errors import REPLAY_IT, UNWRAP_IT, StateError


def check_is_autogens(state: dict[str, Any], setups: list[Setup]) -> None:
    """Refuse JSON that is no state. With no target to ask, a bare one is known by its version."""
    if not setups and "version" not in state:
        is_a_log = state.keys() & {"messages", "content"}
        raise StateError(NO_STATE + (REPLAY_IT if is_a_log else UNWRAP_IT))


def has_an_unfinished_turn(state: dict[str, Any]) -> bool:
    """Return whether a lone agent or a direct participant has paused. No other can."""
    members = [seat.get("agent_state", {}) for seat in state.get("agent_states", {}).values()]
    return any(each.get("type") == UNFINISHED_TYPE for each in [state, *members])
