"""Convert a bare state from AutoGen 0.4.2 or later.

python -m state_persistence_recipes.upgrade_state OLD NEW

Each step goes by the state's shape, since every release writes "version": "1.0.0".
"""

import argparse
import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from _state_persistence import files
from _state_persistence.errors import as_state_errors, with_prefix
from _state_persistence.saved_tree import METADATA_FIELD, check_is_state, to_json
from state_persistence import StateError, run_program

from ._old_dumps import OldDumps, with_text_metadata

_MANAGERS = {
    "RoundRobinManagerState": "RoundRobinGroupChatManager",
    "SelectorManagerState": "SelectorGroupChatManager",
    "SwarmManagerState": "SwarmGroupChatManager",
    "MagenticOneOrchestratorState": "MagenticOneOrchestrator",
}


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a bare state that AutoGen 0.7 loads. A current state comes back equal.

    Raise StateError if the state is malformed, or lacks what a resume needs.
    """
    check_is_state(state)
    with as_state_errors("the state is malformed"):
        state = copy.deepcopy(state)
        _upgrade(state)
    return state


def _upgrade(state: dict[str, Any]) -> None:
    match state.get("type"):
        case "AssistantAgentState":
            _complete(state["llm_context"].get("messages", []))
        case "SocietyOfMindAgentState":
            _upgrade(state["inner_team_state"])
        case "TeamState":
            _rename_members(state)
            members = state["agent_states"].values()
            [manager] = [member for member in members if "message_thread" in member]
            _upgrade_graph(manager)
            _complete(manager["message_thread"])
            for member in members:
                if member is not manager:
                    _upgrade(member["agent_state"])
                    _upgrade_buffer(member["message_buffer"], manager["message_thread"])


def _rename_members(team: dict[str, Any]) -> None:
    """Key each member by its name. Before 0.4.9, the keys were name/team_id."""
    team.pop("team_id", None)
    members = {}
    for key, member in team["agent_states"].items():
        name = key.partition("/")[0]
        if name == "group_chat_manager" and "message_thread" in member:
            name = _MANAGERS[member["type"]]
        # AutoGen no longer has these two helper agents.
        if name not in ("collect_output_messages", "DiGraphStopAgent"):
            members[name] = member
    team["agent_states"] = members


def _upgrade_graph(manager: dict[str, Any]) -> None:
    """Give a GraphFlow one value for each group of edges, in place of a value for each node."""
    if "active_nodes" in manager:
        raise StateError("a GraphFlow state from before 0.6 does not say which node runs next.")
    for table in (manager.get("remaining", {}), manager.get("enqueued_any", {})):
        for node, value in table.items():
            if not isinstance(value, dict):
                table[node] = {node: value}


def _complete(dumps: list[dict[str, Any]]) -> None:
    dumps[:] = map(OldDumps().complete, dumps)


def _upgrade_buffer(buffer: list[dict[str, Any]], thread: list[dict[str, Any]]) -> None:
    """Complete a buffer's tool summaries from their copies at the end of the thread."""
    # Upgrade the buffer's messages as the thread's were, or the copies would not match.
    buffer[:] = map(with_text_metadata, buffer)
    earlier = reversed(thread)
    for message in reversed(buffer):
        if message["type"] == "ToolCallSummaryMessage":
            copies = (each for each in earlier if message.items() <= each.items())
            message.update(next(copies, {}))
    _complete(buffer)


def _unwrap(document: Any) -> tuple[Any, str]:
    """Return the state within an app's document, and its place. With none, return the document.

    upgrade() does not do this, since a custom agent's state can look like an envelope.
    """
    found = _states_within(document, [])
    if len(found) > 1:
        places = " and ".join(place for _, place in found[:3])
        raise StateError(f"it holds several states, such as in {places}. Save one on its own.")
    return found[0] if found else (document, "")


def _states_within(value: Any, steps: list[str]) -> list[tuple[Any, str]]:
    if isinstance(value, str):
        with suppress(ValueError):
            return _states_within(json.loads(value), ["a JSON string", *steps])
    if not isinstance(value, dict):
        return []
    if str(value.get("type")).endswith("State") or METADATA_FIELD in value:
        return [(value, " in ".join(steps))]
    found = []
    for key, inner in value.items():
        found += _states_within(inner, [f"the key {key!r}", *steps])
    return found


async def _main() -> None:
    parser = argparse.ArgumentParser(description="Convert a state that an older AutoGen saved.")
    parser.add_argument("old", type=Path, help="the file to read, which is never modified")
    parser.add_argument("new", type=Path, help="the file to write, which must not exist yet")
    args = parser.parse_args()
    with with_prefix(f"Cannot upgrade {args.old}: "):
        data = files.read(args.old)
        with as_state_errors("it is not JSON"):
            old, place = _unwrap(json.loads(data))
        new = upgrade(old)
    data = to_json(new, allow_nan=True)  # A custom state may hold a NaN.
    try:
        files.write(args.new.resolve(), data, replace=False)
    except FileExistsError:  # NEW may be OLD under another name, or a chat that has moved on.
        raise StateError(f"Cannot write {args.new}: it exists. Choose another name.") from None
    if place:
        print(f"Unwrapped the state from {place}.")
    elif new == old:
        print(f"Found nothing to convert in {args.old}, so the new file holds the same state.")
    print(f"Wrote {args.new}.")


if __name__ == "__main__":
    run_program(_main())
