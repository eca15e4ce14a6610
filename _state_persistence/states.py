"""The checks of AutoGen's own state, whose load_state() takes a wrong one without a word."""

from collections.abc import Collection, Iterator, Mapping

import autogen_agentchat.state

from .documents import EXTRAS_FIELD, UNFINISHED_FIELD, UNFINISHED_TYPE, Json, State
from .errors import RECIPES, UNWRAP_IT, UPGRADE_IT, StateError
from .history import check_history, mend_beside_the_history


class OtherTeamError(StateError):
    """The state is of a team with other participants."""

    fault = ""  # The message without its advice, so that a recipe can give better advice.


def check_state(name: str, state: State, like: State, *, mend: bool = False) -> None:
    """Refuse a state that does not fit the target. `like` is the target's own state.

    With `mend`, also mend in place the messages that a provider would reject.
    """
    for member, saved, own in side_by_side(name, state, like):
        if saved.get("type") == UNFINISHED_TYPE:
            if UNFINISHED_FIELD not in own:
                raise StateError(f"{member}'s turn is unfinished. Use {RECIPES}.approvals for it.")
        else:
            _check_type(member, saved, own)
            if _is_built_in(own):  # A custom agent's load_state() is the judge of its own state.
                _check_fields(member, saved, own)
            for history in _histories(saved, own):
                check_history(member, history, mend=mend)
        if mend:
            mend_beside_the_history(saved)


def side_by_side(name: str, state: State, like: State) -> Iterator[tuple[str, State, State]]:
    """Yield two states of a target, and then the two states of each agent or team within it."""
    yield name, state, like
    if like.get("type") == "TeamState":
        for member, inner in like["agent_states"].items():
            yield from side_by_side(member, state["agent_states"][member], inner)
    elif _is_built_in(like):
        for field in like.keys() & {"agent_state", "inner_team_state"}:
            yield from side_by_side(name, state[field], like[field])


def check_members(name: str, old: list[str], new: list[str]) -> None:
    """Refuse other participants, and the same ones in another order."""
    if old != new:
        changes = differences(old, new, "participant ") or moves(old, new)
        advice = f" If you changed the team on purpose, see {RECIPES}.change_team."
        if any("/" in member for member in old):  # AutoGen before 0.4.9 wrote name/team_id.
            advice = UPGRADE_IT
        fault = f"the state is of another team than {name}: {', '.join(changes)}."
        error = OtherTeamError(fault + advice)
        error.fault = fault
        raise error


def differences(old: Collection[str], new: Collection[str], prefix: str = "") -> list[str]:
    """Say which names were removed, and which were added."""
    removed = [f"{prefix}{name} was removed" for name in old if name not in new]
    added = [f"{prefix}{name} was added" for name in new if name not in old]
    return removed + added


def moves(old: list[str], new: list[str]) -> list[str]:
    """Say which of the names that both lists have are in another order."""
    before, after = [name for name in old if name in new], [name for name in new if name in old]
    return [f"{a} was moved" for a, b in zip(before, after, strict=True) if a != b]


def _is_built_in(state: State) -> bool:
    return state.get("type") in autogen_agentchat.state.__all__


def _check_type(name: str, saved: State, own: State) -> None:
    kind, own_kind = str(saved.get("type")), str(own.get("type"))
    # In a custom agent's state, "type" can mean anything. AutoGen's types all end in "State".
    if kind != own_kind and (kind.endswith("State") or own_kind.endswith("State")):
        hint = "" if kind.endswith("State") else UNWRAP_IT
        raise StateError(f"{name} needs a state of type {own_kind}, but its type is {kind}.{hint}")


def _check_fields(name: str, saved: State, own: State) -> None:
    kind = saved["type"]
    if missing := getattr(autogen_agentchat.state, kind).model_fields.keys() - saved.keys():
        raise ValueError(f"{name}'s {kind} has no {min(missing)}")
    if saved["version"] not in ("1.0.0", own["version"]):
        raise StateError(f"{name}'s state has the unknown version {saved['version']}.")
    if kind == "TeamState":
        # Sorted, since an editor or a database may have changed the order of the fields.
        check_members(name, sorted(saved["agent_states"]), sorted(own["agent_states"]))


def _histories(saved: State, own: State) -> Iterator[list[Json]]:
    """Yield the messages of each model context in this one state, and those of a surfer."""
    if _is_built_in(own) and "messages" in own.get("llm_context", ()):
        yield saved["llm_context"]["messages"]
    if isinstance(extras := saved.get(EXTRAS_FIELD), Mapping):
        for label in ("model_context", "chat_history"):
            if "messages" in extras.get(label, ()):  # A custom context may have another design.
                yield extras[label]["messages"]
