"""What can be read from a state with no agent."""

from typing import Any

from _state_persistence.documents import NO_STATE, UNFINISHED_TYPE, Setup
from _state_persistence.errors import REPLAY_IT, UNWRAP_IT, StateError


def check_is_autogens(state: dict[str, Any], setups: list[Setup]) -> None:
    """Refuse JSON that is no state. With no target to ask, a bare one is known by its version."""
    if not setups and "version" not in state:
        is_a_log = state.keys() & {"messages", "content"}
        raise StateError(NO_STATE + (REPLAY_IT if is_a_log else UNWRAP_IT))


def unfinished_states(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state of each participant that has paused, by name. A lone agent's name is ""."""
    seats = state.get("agent_states", {})
    states = {"": state} | {name: seat.get("agent_state", {}) for name, seat in seats.items()}
    return {name: each for name, each in states.items() if each.get("type") == UNFINISHED_TYPE}
