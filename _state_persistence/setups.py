"""A setup is what a snapshot notes about how an agent or a team was built. This compares two."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from .documents import Setup
from .errors import StateError
from .memories import pack_memories
from .parts import Part
from .states import check_members, differences


def setup_of(part: Part) -> Setup:
    return {
        "kind": part.kind,
        "name": part.name,
        "system_message": part.prompt,
        "tools": {_tool_name(schema): fingerprint(schema) for schema in part.schemas},
        "participants": [member.name for member in part.members],
        **pack_memories(part.name, part.memories),
    }


def check_owner(saved: Setup, part: Part) -> None:
    """Refuse the state of another agent or team. allow_changes does not cover this."""
    if (saved["kind"], saved["name"]) != (part.kind, part.name):
        owner = f"{saved['kind']} {saved['name']!r}"
        raise StateError(f"the state belongs to {owner}, not to {part.kind} {part.name!r}.")
    check_members(part.name, saved["participants"], [member.name for member in part.members])


def check_changes(setups: list[tuple[Setup, Part]]) -> None:
    """Refuse the edits that allow_changes accepts. Each saved setup comes with its part."""
    if changes := [change for saved, part in setups for change in _changes(saved, part)]:
        raise StateError(
            f"the state was saved by a different setup: {', '.join(changes)}. "
            "Pass allow_changes=True to go on anyway."
        )


def fingerprint(schema: Mapping[str, Any]) -> str:
    """Return a hash of a tool's schema, in which the spacing of its description does not count.

    Python 3.13 strips a docstring's indentation, and earlier versions do not.
    """
    if description := schema.get("description"):
        schema = {**schema, "description": " ".join(description.split())}
    return _hash(schema)


def _hash(schema: Mapping[str, Any]) -> str:
    """Hash the schema, since it can hold an API key in a default value or a URL."""
    lasting = {k: v for k, v in schema.items() if k not in ("headers", "authorization")}
    return hashlib.sha256(json.dumps(lasting, sort_keys=True).encode()).hexdigest()


def _tool_name(schema: Mapping[str, Any]) -> str:
    return str(schema.get("name") or schema.get("server_label") or schema["type"])


def _changes(saved: Setup, part: Part) -> list[str]:
    """Return the differences that allow_changes can accept, in words."""
    tools = {_tool_name(schema): schema for schema in part.schemas}
    changes = differences(saved["memory"], part.memories, f"{part.name}'s memory ")
    changes += differences(saved["tools"], tools, f"{part.name}'s tool ")
    for name, schema in tools.items():
        same = (fingerprint(schema), _hash(schema))  # Older files hashed the schema as it was.
        if name in saved["tools"] and saved["tools"][name] not in same:
            changes.append(f"{part.name}'s tool {name} changed")
    if saved["system_message"] != part.prompt:
        changes.append(f"{part.name}'s system message changed")
    return changes
