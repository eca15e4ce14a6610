"""Find saved data for which the target has no place. The next save would erase it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .autogen_internals.agents import model_context_of
from .autogen_internals.classes import is_autogens
from .documents import EXTRAS_FIELD, METADATA_FIELD, UNFINISHED_FIELD, Setup, State, setups_in
from .errors import RECIPES, StateError
from .extras import can_have_extras, in_words, kind_and_name, match_labels
from .memories import unpack_memories
from .pairs import Pair

# check_state() sees to these.
_USUAL_FIELDS = {
    "type",
    "version",
    "llm_context",
    "agent_states",
    "inner_team_state",
    METADATA_FIELD,
}


@dataclass(frozen=True)
class Place:
    """Where a conversation keeps some of its data, such as the memory "notes" of one agent."""

    kind: str
    name: str
    owner: str

    def __str__(self) -> str:
        return f"{in_words(self.kind, self.name)} of {self.owner}"


def refuse_losses(lost: list[Place], _new: list[Place]) -> None:
    if lost:
        raise StateError(
            f"this setup has no place for the saved {', '.join(map(str, lost))}, and a save would "
            f"erase that. Undo the edit, or move or drop the data with {RECIPES}.change_team."
        )


def lost_places(pair: Pair) -> Iterator[Place]:
    """Yield each saved memory and extra that holds data, and that the part does not have."""
    part = pair.part
    if pair.setup and pair.setup["memory"].keys() - part.memories.keys():
        for name, saved in unpack_memories(pair.setup).items():
            if name not in part.memories and saved.has_own_facts():
                yield Place("memory", name, part.name)
    placed = match_labels(pair.extras, part.extras).values()
    for label, state in pair.extras.items():
        if label not in placed and holds_data(state):
            yield Place(*kind_and_name(label), part.name)


def new_places(pair: Pair) -> Iterator[Place]:
    """Yield each memory and extra of the part for which nothing was saved."""
    part = pair.part
    for name in part.memories:
        if pair.setup and name not in pair.setup["memory"]:
            yield Place("memory", name, part.name)
    filled = match_labels(pair.extras, part.extras)
    for label in part.extras:
        if label not in filled:
            yield Place(*kind_and_name(label), part.name)


# ---- What a custom class had in its state ----


@dataclass
class Fields:
    """Saved fields that hold data, and that are missing from a fresh agent's or context's state."""

    holder: Any
    names: list[str]
    owner: str

    async def lost_places(self) -> list[Place]:
        """Ask the holder again once it is loaded, since it may leave out a field that is empty."""
        own = await self.holder.save_state()
        return [Place("field", name, self.owner) for name in self.names if name not in own]


async def doubtful_fields(pair: Pair) -> list[Fields]:
    """Return the fields that the part or its model context may have no place for."""
    part, target, found = pair.part, pair.part.target, []
    # A load_state() of the user's own may read a field under a name that it does not write.
    if pair.setup and is_autogens(target.load_state):
        known = {*_USUAL_FIELDS, EXTRAS_FIELD} if can_have_extras(target) else _USUAL_FIELDS
        found.append(await _fields(target, pair.state, known, part.name))
    if (context := model_context_of(target)) is not None and can_have_extras(target):
        turn = pair.state.get(UNFINISHED_FIELD) or pair.state
        saved = turn.get("llm_context") or pair.extras.get("model_context") or {}
        known = {"messages"} if is_autogens(context.save_state) else set()
        found.append(await _fields(context, saved, known, f"{part.name}'s model context"))
    return [fields for fields in found if fields.names]


async def _fields(holder: Any, saved: State, known: set[str], owner: str) -> Fields:
    names = [name for name in saved if name not in known and holds_data({name: saved[name]})]
    own = await holder.save_state() if names else {}
    return Fields(holder, [name for name in names if name not in own], owner)


# ---- Data ----


def holds_data(state: object) -> bool:
    """Return False for a state with only labels and empty values. A number is always data."""
    if not isinstance(state, Mapping):
        return state not in (None, "", [])
    if "message_thread" in state:  # A manager has a count and a speaker before anyone has spoken.
        return bool(state["message_thread"])
    if any(map(has_own_facts, setups_in(state))):
        return True
    has_labels = str(state.get("type")).endswith("State")
    skipped = (METADATA_FIELD, "type", "version") if has_labels else (METADATA_FIELD,)
    return any(
        holds_data(value)
        for name, value in state.items()
        if name not in skipped and not _is_a_summary(name, value)
    )


def has_own_facts(setup: Setup) -> bool:
    """Return whether a saved memory holds a fact that build() did not give."""
    return any(saved.has_own_facts() for saved in unpack_memories(setup).values())


def _is_a_summary(name: str, value: object) -> bool:
    """Return whether it is the summary of RecentTurns, which also keeps each message."""
    return name == "summary" and isinstance(value, Mapping) and value.keys() == {"text", "covers"}
