"""Two more ways to restore a target."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from _state_persistence.documents import parse
from _state_persistence.errors import RECIPES, StateError
from _state_persistence.loading import load_document
from _state_persistence.memories import update_facts
from _state_persistence.parts import part_of
from _state_persistence.snapshots import restore
from _state_persistence.targets import Target
from _state_persistence.text import printable

Load = Callable[[Any, bytes], Awaitable[object]]  # It takes a fresh target and a snapshot.


async def restore_or_load(
    target: Target, data: bytes, load: Load | None, *, allow_changes: bool
) -> None:
    """Restore a block's target and, if that is refused, give it, still fresh, to the user's `load`.

    If that returns a list of changes, as carry_over does, the list goes to the log.
    """
    try:
        await restore(target, data, allow_changes=allow_changes)
    except StateError:
        if load is None:
            raise
        changes = await load(target, data)
        if changes and isinstance(changes, list):
            text = printable("; ".join(map(str, changes)))
            logging.getLogger(RECIPES).warning("load= changed a chat of %s: %s", target.name, text)
    update_facts(target, allow_changes=allow_changes)


async def reload(target: Target, data: bytes) -> None:
    """Restore a target that may hold a conversation, and accept a changed prompt or tool."""
    state, setups = parse(data)
    await load_document(await part_of(target), state, setups, allow_changes=True)
