"""A workbench's tools, and whether it keeps a state."""

from collections.abc import Mapping
from typing import Any

from autogen_core.tools import Workbench

from .autogen_internals.tools import stateful_tools_of
from .notes import Notes
from .states import holds_data

_LAST_SCHEMAS: Notes[list[Mapping[str, Any]]] = Notes()


async def schemas_of(workbench: Workbench) -> list[Mapping[str, Any]]:
    """Return the schemas of its tools or, if its server has died, those that it listed last."""
    try:
        schemas: list[Mapping[str, Any]] = list(await workbench.list_tools())
    except Exception:
        if (last := _LAST_SCHEMAS.get(workbench)) is None:
            raise
        return last
    _LAST_SCHEMAS.set(workbench, schemas)
    return schemas


async def has_state(workbench: Workbench) -> bool:
    """Return whether it has a state, or holds a tool that has one, such as an AgentTool."""
    if stateful_tools_of(workbench):
        return True
    try:
        return holds_data(await workbench.save_state())
    except Exception:
        return True  # It cannot tell us, which is no reason to lose the turn.
