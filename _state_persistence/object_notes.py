"""What the library remembers about an object of the user's, for as long as that object lives.

Data that lasts for only one block is on that Block. A note must not refer to its own object, or
that object would never be freed.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Claim:
    """A block's use of some objects for its conversation."""

    conversation: object
    is_open: bool = True


@dataclass
class OwnBlock:
    """The last block that was opened on a target.

    An outer conversation that has this target in a tool claims this object, and not the target.
    """

    claim: Claim


@dataclass
class BrokenRun:
    """A team's thread, and the length which it had when a run raised or was cancelled."""

    thread: list[Any]
    length: int


@dataclass
class RestoredContext:
    """What a model context held when it was restored."""

    initial_messages: list[Any]  # From the snapshot, since build() may now give others.
    message_count: int


@dataclass
class ObjectNotes:
    """The notes on one object. Each group of fields is for one kind of object."""

    # An object whose state is saved. See sharing.py.
    last_claim: Claim | None = None
    own_block: OwnBlock | None = None
    was_in_a_block: bool = False
    was_stored: bool = False  # A block has loaded or saved its data.
    # An object of the user's own class, which several blocks can have at once. See own_classes.py.
    open_blocks: int = 0
    # The object's data before any run, by attribute.
    baseline: dict[str, list[object]] | None = None
    # A ListMemory that a block or a restore has filled. See memory.py.
    given_facts: list[str] | None = None  # The hashes of the facts from build().
    # A model context. See autogen_internals/contexts.py.
    restored: RestoredContext | None = None
    # A workbench. See tool_state.py.
    last_schemas: list[Mapping[str, Any]] | None = None
    # A team. See autogen_internals/runs.py.
    broken_run: BrokenRun | None = None
    waits_for_the_person: bool = False
    answers: dict[str, bool] = field(default_factory=dict)  # Whether a message is public, by id.


_NOTES: dict[int, ObjectNotes] = {}  # By id(), since an object may have no hash.


def notes_on(value: object) -> ObjectNotes:
    """Return the notes on the object. The first call makes them."""
    if id(value) not in _NOTES:
        weakref.finalize(value, _NOTES.pop, id(value), None)
        _NOTES.setdefault(id(value), ObjectNotes())
    return _NOTES[id(value)]


def is_saved_by_an_open_block(value: object) -> bool:
    """Return whether an open block has claimed the value, which may be any Python object."""
    notes = _NOTES.get(id(value))
    return bool(notes and notes.last_claim and notes.last_claim.is_open)
