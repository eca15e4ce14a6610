"""Which conversation has used an object last, and which block has a target as its own."""

import threading
from dataclasses import dataclass

from .errors import StateError
from .notes import Notes
from .targets import Target


@dataclass
class Claim:
    """A block's use of some objects for its conversation."""

    conversation: object
    is_open: bool = True


@dataclass
class Holder:
    """An object that holds something of a conversation."""

    value: object
    name: str
    cure: str  # What to do if two conversations have it.
    forgets: bool = False  # It holds nothing once a run has ended, so blocks may take turns.


@dataclass
class OwnBlock:
    """The last block that had a target as its own.

    An outer conversation that has this target in a tool claims this note, and not the target.
    """

    claim: Claim


_LAST_CLAIMS: Notes[Claim] = Notes()
_OWN_BLOCKS: Notes[OwnBlock] = Notes()
_LOCK = threading.Lock()


def claim(target: Target, holders: list[Holder], new: Claim) -> None:
    """Mark the target and its holders as the block's. Refuse any that another conversation has."""
    with _LOCK:
        for holder in holders:
            last = _LAST_CLAIMS.get(holder.value)
            if last and not _may_follow(last, new, holder):
                raise StateError(f"{holder.name} belongs to another conversation. {holder.cure}")
        for holder in holders:
            _LAST_CLAIMS.set(holder.value, new)
        own = _OWN_BLOCKS.get(target) or OwnBlock(new)
        own.claim = new
        _OWN_BLOCKS.set(target, own)


def own_block_of(target: Target) -> OwnBlock | None:
    return _OWN_BLOCKS.get(target)


def has_own_block(sub_agent: Target) -> bool:
    """Return whether its own block is open, or was when an outer block that is still open began."""
    if (own := own_block_of(sub_agent)) is None:
        return False
    outer = _LAST_CLAIMS.get(own)
    return own.claim.is_open or (outer is not None and outer.is_open)


def _may_follow(last: Claim, new: Claim, holder: Holder) -> bool:
    return not last.is_open and (holder.forgets or last.conversation == new.conversation)
