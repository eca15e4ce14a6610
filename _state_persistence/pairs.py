"""Go through a target and a saved document side by side."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autogen_agentchat.agents import SocietyOfMindAgent

from .documents import EXTRAS_FIELD, Json, Setup, setups_in
from .extras import can_have_extras, match_labels
from .parts import Part
from .setups import check_owner


@dataclass
class Pair:
    """A part, and what was saved for it. To change `state` or `setup` changes the document."""

    part: Part
    state: Json  # Empty, if its team is a subclass whose state has a shape of its own.
    setup: Setup | None  # A bare state has none.

    @property
    def extras(self) -> dict[str, Any]:
        """Return the saved extras by label. In a custom agent's state, that field is its own."""
        return self.state.get(EXTRAS_FIELD, {}) if can_have_extras(self.part.target) else {}


def pairs_of(part: Part, state: Json, setups: list[Setup]) -> Iterator[Pair]:
    """Yield the part and each one within it that was saved. Refuse those of another target.

    A pair is checked only after it was yielded, so the caller can still make it fit.
    """
    waiting = list(setups)
    yield from _pairs(part, state, waiting if setups else None)
    if waiting:
        raise ValueError("it has more setups than agents and teams")


def state_of(member: Part, outer: Part, state: Json) -> Json:
    """Return the member's state within that of its team or society, or an empty one."""
    if isinstance(outer.target, SocietyOfMindAgent):
        inner = state.get("inner_team_state")
    else:
        inner = state.get("agent_states", {}).get(member.name, {}).get("agent_state")
    return inner if isinstance(inner, dict) else {}


def _pairs(part: Part, state: Json, setups: list[Setup] | None) -> Iterator[Pair]:
    if setups is None:  # Within a bare state, full_state's society keeps its team as a snapshot.
        setups = list(setups_in(state)) or None
    pair = Pair(part, state, None if setups is None else setups.pop(0))
    yield pair
    if pair.setup is not None:
        check_owner(pair.setup, part)
    for member in part.members:
        yield from _pairs(member, state_of(member, part, state), setups)
    for label, earlier in match_labels(pair.extras, part.extras).items():
        if isinstance(inner := part.extras[label], Part):
            document = pair.extras[earlier]
            yield from pairs_of(inner, document, setups_in(document))
