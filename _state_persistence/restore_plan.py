"""Decide what a restore puts where, and find the saved data for which the target has no place."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .autogen_internals.classes import can_have_extras, is_autogens
from .autogen_internals.contexts import model_context_of
from .errors import RECIPES, StateError
from .live_tree import Node, Place
from .memory import SavedMemory, unpack_memories
from .saved_tree import EXTRAS_FIELD, METADATA_FIELD, Json, SavedState, Setup, State
from .tool_state import match_labels
from .validation import check_owner


@dataclass
class Pair:
    """A node, and what was saved for it. To change `saved` or `setup` changes the snapshot."""

    node: Node
    saved: SavedState  # Empty within a team whose class gives its state another shape.
    setup: Setup | None  # None for a plain save_state().

    @property
    def extras(self) -> Json:
        """Return the saved extras by label. A custom agent may use that field for anything."""
        return self.saved.json.get(EXTRAS_FIELD, {}) if can_have_extras(self.node.target) else {}


def pairs_of(node: Node, saved: SavedState) -> Iterator[Pair]:
    """Yield a pair for each node that was saved. Refuse the state of another target.

    A pair is checked only after it was yielded, so the caller can still make it fit.
    """
    waiting = list(saved.setups)
    yield from _pairs(node, saved, waiting or None)
    if waiting:
        raise ValueError("it has more setups than agents and teams")


def _pairs(node: Node, saved: SavedState, setups: list[Setup] | None) -> Iterator[Pair]:
    if setups is None:  # Within a bare state, full_state's society keeps its team as a snapshot.
        setups = list(saved.setups) or None
    pair = Pair(node, saved, None if setups is None else setups.pop(0))
    yield pair
    if pair.setup is not None:
        check_owner(pair.setup, node)
    for member in node.members:
        yield from _pairs(member, saved.member(member.name), setups)
    for label, earlier in match_labels(pair.extras, node.extras).items():
        inner = node.extras[label]
        if isinstance(inner, Node):
            yield from pairs_of(inner, SavedState(pair.extras[earlier]))


# ---- The plan ----


@dataclass
class Placement:
    """Saved data, and the object that gets it."""

    into: Any  # A Node, an ExtraState or a ListMemory.
    saved: Any
    place: Place

    def has_data(self) -> bool:
        saved = self.saved
        return saved.has_own_facts() if isinstance(saved, SavedMemory) else holds_data(saved)


@dataclass
class Plan:
    """Where the extras and the memories go, each by the id() of its object."""

    extras: dict[int, Placement] = field(default_factory=dict)
    sub_agents: dict[int, Placement] = field(default_factory=dict)
    memories: dict[int, Placement] = field(default_factory=dict)
    # Saved data with no place in the target. The next save would erase it.
    lost: list[Place] = field(default_factory=list)
    new: list[Place] = field(default_factory=list)  # Places for which nothing was saved.

    @classmethod
    def of(cls, pairs: list[Pair]) -> "Plan":
        """Find a place for each memory and each extra that was saved."""
        plan = cls()
        for pair in pairs:
            if pair.setup:
                plan.add_memories(pair.node, unpack_memories(pair.setup))
            plan.add_extras(pair.node, pair.extras)
        return plan

    def states(self) -> dict[int, Any]:
        """Return the saved state of each extra and sub-agent, by the id() of what loads it."""
        placements = [*self.extras.values(), *self.sub_agents.values()]
        return {id(each.into): each.saved for each in placements}

    def add_memories(self, node: Node, memories: dict[str, SavedMemory]) -> None:
        for name, saved in memories.items():
            placement = Placement(node.memories.get(name), saved, Place("memory", name, node.name))
            if name in node.memories:
                self._put(self.memories, placement.into, placement)
            elif placement.has_data():
                self.lost.append(placement.place)
        self.new += [Place("memory", n, node.name) for n in node.memories if n not in memories]

    def add_extras(self, node: Node, states: Json) -> None:
        matches = match_labels(states, node.extras)
        for label, state in states.items():
            if label not in matches.values() and holds_data(state):
                self.lost.append(Place.of(label, node.name))
        self.new += [Place.of(label, node.name) for label in node.extras if label not in matches]
        for label, earlier in matches.items():
            extra = node.extras[label]
            saved = states[earlier]
            placement = Placement(extra, saved, Place.of(earlier, node.name))
            if isinstance(extra, Node):
                self._put(self.sub_agents, extra.target, placement)
            elif saved is not None:  # Older files have None for a workbench with no state.
                self._put(self.extras, extra.holder, placement)

    def _put(self, placements: dict[int, Placement], holder: object, new: Placement) -> None:
        """Add the placement. If the code now has one object in place of two, one state is lost."""
        first = placements.setdefault(id(holder), new)
        if new is first or new.saved == first.saved or not new.has_data():
            return
        if first.has_data():
            self.lost.append(new.place)
        else:
            placements[id(holder)] = new


def refuse_losses(lost: list[Place], _new: list[Place]) -> None:
    if lost:
        raise StateError(
            f"this setup has no place for the saved {', '.join(map(str, lost))}, and a save would "
            f"erase that. Undo the edit, or move or drop the data with {RECIPES}.change_team."
        )


# ---- What a custom class had in its state ----


@dataclass
class UnknownFields:
    """Saved fields that hold data, and that are missing from a fresh agent's or context's state."""

    holder: Any
    names: list[str]
    owner: str

    async def lost_places(self) -> list[Place]:
        """Return the fields that are still missing after the load. An empty field may be absent."""
        own = await self.holder.save_state()
        return [Place("field", name, self.owner) for name in self.names if name not in own]


async def unknown_fields(pairs: list[Pair]) -> list[UnknownFields]:
    """Return the fields that a node or its model context may have no place for."""
    return [fields for pair in pairs for fields in await _unknown_fields_of(pair)]


async def _unknown_fields_of(pair: Pair) -> list[UnknownFields]:
    node = pair.node
    target = node.target
    found = []
    # A load_state() of the user's own may read a field under a name that it does not write.
    if pair.setup and is_autogens(target.load_state):
        unusual = {name: pair.saved.json[name] for name in pair.saved.unusual_fields}
        known = {EXTRAS_FIELD} if can_have_extras(target) else set()
        found.append(await _fields(target, unusual, known, node.name))
    context = model_context_of(target)
    if context is not None and can_have_extras(target):
        saved = pair.saved.context or {}
        known = {"messages"} if is_autogens(context.save_state) else set()
        found.append(await _fields(context, saved, known, f"{node.name}'s model context"))
    return [fields for fields in found if fields.names]


async def _fields(holder: Any, saved: State, known: set[str], owner: str) -> UnknownFields:
    names = [name for name in saved if name not in known and holds_data({name: saved[name]})]
    own = await holder.save_state() if names else {}
    return UnknownFields(holder, [name for name in names if name not in own], owner)


# ---- Data ----


def holds_data(state: object) -> bool:
    """Return False for a state with only labels and empty values. A number is always data."""
    if not isinstance(state, Mapping):
        return state not in (None, "", [])
    saved = SavedState(dict(state))
    if saved.is_manager:  # Even a new manager has a count and a speaker.
        return bool(saved.thread)
    if any(map(has_own_facts, saved.setups)):
        return True
    has_labels = str(saved.type).endswith("State")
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
    """Return whether the field is RecentTurns' summary, which can be written again."""
    return name == "summary" and isinstance(value, Mapping) and value.keys() == {"text", "covers"}
