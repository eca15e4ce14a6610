"""Decide what a load puts where, and find what it would lose."""

from dataclasses import dataclass, field
from typing import Any

from .extras import kind_and_name, match_labels
from .losses import Place, holds_data, lost_places, new_places
from .memories import SavedMemory, unpack_memories
from .pairs import Pair
from .parts import Part


@dataclass
class Step:
    into: Any  # A Part, an Extra or a ListMemory.
    saved: Any
    place: Place

    def has_data(self) -> bool:
        saved = self.saved
        return saved.has_own_facts() if isinstance(saved, SavedMemory) else holds_data(saved)


@dataclass
class Plan:
    """The steps that load the extras and the memories, each by the id() of its object."""

    extras: dict[int, Step] = field(default_factory=dict)
    inner_parts: dict[int, Step] = field(default_factory=dict)
    memories: dict[int, Step] = field(default_factory=dict)
    lost: list[Place] = field(default_factory=list)
    new: list[Place] = field(default_factory=list)

    def add(self, pair: Pair) -> None:
        """Find a place for each extra and each memory that was saved for this one part."""
        part = pair.part
        self.lost += lost_places(pair)
        self.new += new_places(pair)
        for label, earlier in match_labels(pair.extras, part.extras).items():
            extra, saved = part.extras[label], pair.extras[earlier]
            step = Step(extra, saved, Place(*kind_and_name(earlier), part.name))
            if isinstance(extra, Part):
                self._put(self.inner_parts, extra.target, step)
            elif saved is not None:  # The note of a workbench whose save_state raised.
                self._put(self.extras, extra.holder, step)
        for name, saved in unpack_memories(pair.setup).items() if pair.setup else []:
            if (memory := part.memories.get(name)) is not None:
                place = Place("memory", name, part.name)
                self._put(self.memories, memory, Step(memory, saved, place))

    def _put(self, steps: dict[int, Step], holder: object, step: Step) -> None:
        """Add the step. If an edit has made one object of two, that can hold only one state."""
        first = steps.setdefault(id(holder), step)
        if step is first or step.saved == first.saved or not step.has_data():
            return
        if first.has_data():
            self.lost.append(step.place)
        else:
            steps[id(holder)] = step
