"""What can be read from a state with no agent."""

from typing import Any

from state_persistence import _NO_STATE, _REPLAY, _UNWRAP, StateError, _Setup

# The script's _check_state() knows these two as well.
UNFINISHED_TYPE = "UnfinishedTurnState"
UNFINISHED_KEY = "unfinished_turn"


def check_is_autogens(state: dict[str, Any], setups: list[_Setup]) -> None:
    """With no target to ask, a bare state is known by its version."""
    if not setups and "version" not in state:
        is_a_log = state.keys() & {"messages", "content"}
        raise StateError(_NO_STATE + (_REPLAY if is_a_log else _UNWRAP))


def has_an_unfinished_turn(state: dict[str, Any]) -> bool:
    """Only a lone agent or a direct participant can have one."""
    members = [seat.get("agent_state", {}) for seat in state.get("agent_states", {}).values()]
    return any(each.get("type") == UNFINISHED_TYPE for each in [state, *members])
