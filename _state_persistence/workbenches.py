"""A workbench's tools, and whether it keeps a state."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from autogen_core.tools import Workbench

from .autogen_internals.agents import workbenches_of
from .autogen_internals.classes import is_autogens
from .autogen_internals.tools import stateful_tools_of
from .errors import IF_STATELESS, StateError
from .notes import Notes

_LAST_SCHEMAS: Notes[list[Mapping[str, Any]]] = Notes()


async def tool_schemas_of(agent: object) -> list[Mapping[str, Any]]:
    """Return the schemas of the tools in all of the agent's workbenches, in their order."""
    return [schema for each in workbenches_of(agent) for schema in await schemas_of(each)]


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
    name = f"the workbench {type(workbench).__name__}"
    return bool(stateful_tools_of(workbench)) or await keeps_a_state(name, workbench.save_state)


async def keeps_a_state(name: str, save: Callable[[], Awaitable[object]]) -> bool:
    """Return whether the workbench or the tool that has this method keeps a state of its own.

    An empty state counts, since it can fill later. Raise StateError if the method fails.
    """
    if is_autogens(save):  # These return only a label, or the states of what is within.
        return False
    try:
        await save()
    except NotImplementedError:
        return False
    except Exception as error:
        fault = f"{name} cannot be saved, as its save_state raised {type(error).__name__}."
        raise StateError(f"{fault} Mend that method. {IF_STATELESS}") from error
    return True
