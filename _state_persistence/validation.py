"""Check that a saved state fits its target. AutoGen's load_state() takes a wrong state silently.

A setup is what a snapshot notes about how an agent or a team was built.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import autogen_agentchat.state

from .autogen_internals.agents import PROMPT_ATTRIBUTE
from .autogen_internals.classes import WITH_A_HOSTED_THREAD
from .autogen_internals.contexts import initial_count_to_save
from .autogen_internals.memories import mem0_user_ids_of
from .autogen_internals.teams import is_running
from .errors import RECIPES, UNWRAP_IT, UPGRADE_IT, StateError
from .live_tree import Node
from .memory import pack_memories
from .object_notes import notes_on
from .plain_data import not_saved_of
from .public_messages import has_custom_agents
from .repair import check_history, mend_beside_the_history
from .saved_tree import EXTRAS_FIELD, UNFINISHED_FIELD, Json, SavedState, Setup


class OtherTeamError(StateError):
    """The state is of a team with other participants."""

    fault = ""  # The message without its advice, so that a recipe can give better advice.


# ---- Setups ----


def setup_of(node: Node) -> Setup:
    """Return what a snapshot notes about one agent or team."""
    setup = {
        "kind": node.kind,
        "name": node.name,
        "system_message": node.prompt,
        "tools": {_tool_name(schema): fingerprint(schema) for schema in node.schemas},
        "participants": [member.name for member in node.members],
        **pack_memories(node.memories),
    }
    if node.is_team and has_custom_agents(each.kind for each in node.with_members()):
        setup["answers"] = notes_on(node.target).answers
    if user_ids := mem0_user_ids_of(node.target):
        setup["user_ids"] = user_ids
    if initial_count := initial_count_to_save(node.target):
        setup["initial_messages"] = initial_count
    return setup


def check_owner(saved: Setup, node: Node) -> None:
    """Refuse the state of another agent or team. allow_changes does not cover this."""
    if (saved["kind"], saved["name"]) != (node.kind, node.name):
        owner = f"{saved['kind']} {saved['name']!r}"
        raise StateError(
            f"the state belongs to {owner}, not to {node.kind} {node.name!r}. "
            f"Start a new conversation, or carry this one over with {RECIPES}.change_team."
        )
    check_members(node.name, saved["participants"], [member.name for member in node.members])
    _check_user_ids(saved.get("user_ids", []), node)


def _check_user_ids(saved: list[str], node: Node) -> None:
    """Refuse a Mem0Memory whose user_id has changed, since it would not find its facts."""
    own = mem0_user_ids_of(node.target)
    gone = [user_id for user_id in saved if user_id not in own]
    new = [user_id for user_id in own if user_id not in saved]
    if gone and new:
        raise StateError(
            f"{node.name}'s Mem0Memory has another user_id than when it was saved, so it would "
            "forget its facts. With no user_id, it draws a new one each time. "
            f"Pass user_id={gone[0]!r}."
        )


def check_changes(setups: list[tuple[Setup, Node]]) -> None:
    """Refuse the edits that allow_changes accepts. Each saved setup comes with its node."""
    if changes := [change for saved, node in setups for change in _changes(saved, node)]:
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


def _changes(saved: Setup, node: Node) -> list[str]:
    """Return the differences that allow_changes can accept, in words."""
    tools = {_tool_name(schema): schema for schema in node.schemas}
    changes = differences(saved["memory"], node.memories, f"{node.name}'s memory ")
    changes += differences(saved["tools"], tools, f"{node.name}'s tool ")
    for name, schema in tools.items():
        # Older files hashed the description's white space too.
        same = (fingerprint(schema), _hash(schema))
        if name in saved["tools"] and saved["tools"][name] not in same:
            changes.append(f"{node.name}'s tool {name} changed")
    if len(saved.get("user_ids", [])) > len(mem0_user_ids_of(node.target)):
        changes.append(f"{node.name}'s Mem0Memory was removed")
    if _prompt_has_changed(saved["system_message"], node):
        changes.append(f"{node.name}'s system message changed")
    return changes


def _prompt_has_changed(saved: str | None, node: Node) -> bool:
    if saved is None:  # Older files lack the prompt of some classes.
        return False
    return saved != node.prompt and PROMPT_ATTRIBUTE not in not_saved_of(node.target)


def check_members(name: str, old: list[str], new: list[str]) -> None:
    """Refuse other participants, or another order of them."""
    if old != new:
        changes = differences(old, new, "participant ") or moves(old, new)
        advice = f" If you changed the team on purpose, see {RECIPES}.change_team."
        if any("/" in member for member in old):  # AutoGen before 0.4.9 wrote name/team_id.
            advice = UPGRADE_IT
        fault = f"the state is of another team than {name}: {', '.join(changes)}."
        error = OtherTeamError(fault + advice)
        error.fault = fault
        raise error


def differences(old: Collection[str], new: Collection[str], prefix: str = "") -> list[str]:
    """Say which names were removed, and which were added."""
    removed = [f"{prefix}{name} was removed" for name in old if name not in new]
    added = [f"{prefix}{name} was added" for name in new if name not in old]
    return removed + added


def moves(old: list[str], new: list[str]) -> list[str]:
    """Say which of the names that both lists have are in another order."""
    before = [name for name in old if name in new]
    after = [name for name in new if name in old]
    return [f"{a} was moved" for a, b in zip(before, after, strict=True) if a != b]


# ---- AutoGen's own state ----


def check_state(name: str, state: SavedState, like: SavedState, *, mend: bool = False) -> None:
    """Refuse a state that does not fit the target. `like` is the target's own state.

    With `mend`, also mend in place the messages that a provider would reject.
    """
    for member, own, saved in like.walk_beside(state, name):
        if saved.is_unfinished:
            if UNFINISHED_FIELD not in own.json:
                raise StateError(f"{member}'s turn is unfinished. Use {RECIPES}.approvals for it.")
        else:
            _check_type(member, str(saved.type), str(own.type))
            if own.is_built_in:  # A custom agent's load_state() is the judge of its own state.
                _check_fields(member, saved, own)
            for history in _histories(saved, own):
                check_history(member, history, mend=mend)
        if mend:
            mend_beside_the_history(saved)


def _check_type(name: str, kind: str, own_kind: str) -> None:
    # In a custom agent's state, "type" can mean anything. AutoGen's types all end in "State".
    if kind != own_kind and (kind.endswith("State") or own_kind.endswith("State")):
        hint = "" if kind.endswith("State") else UNWRAP_IT
        raise StateError(f"{name} needs a state of type {own_kind}, but its type is {kind}.{hint}")


def _check_fields(name: str, saved: SavedState, own: SavedState) -> None:
    kind = saved.type
    version = saved.json.get("version")
    if missing := getattr(autogen_agentchat.state, kind).model_fields.keys() - saved.json.keys():
        raise ValueError(f"{name}'s {kind} has no {min(missing)}")
    if version not in ("1.0.0", own.json["version"]):
        raise StateError(f"{name}'s state has the unknown version {version}.")
    if kind == "TeamState":
        # Sorted, since an editor or a database may have changed the order of the fields.
        check_members(name, sorted(saved.entries), sorted(own.entries))


def _histories(saved: SavedState, own: SavedState) -> Iterator[list[Json]]:
    """Yield the messages of each model context in this one state, and those of a surfer."""
    if own.is_built_in and "messages" in own.json.get("llm_context", ()):
        yield saved.json["llm_context"]["messages"]
    extras = saved.json.get(EXTRAS_FIELD)
    if isinstance(extras, Mapping):
        for label in ("model_context", "chat_history"):
            if "messages" in extras.get(label, ()):  # A custom context may have another design.
                yield extras[label]["messages"]


# ---- What cannot be saved, undone or copied ----


def check_idle(tree: Node) -> None:
    for node in tree.with_all_saved():
        if node.is_team and is_running(node.target):
            raise StateError(f"{node.name} is running. Wait until its run has ended.")


def check_can_be_copied(saved: SavedState) -> None:
    """Refuse a state that holds the address of a service's thread, at any depth."""
    types = [f"{kind}State" for kind in WITH_A_HOSTED_THREAD]
    waiting: list[object] = [saved.json]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            if value.get("type") in types and value.get("thread_id"):
                raise StateError(
                    f"the state of an {value['type'].removesuffix('State')} cannot be copied, as "
                    "its service keeps the messages in a thread that two chats would then share. "
                    "Go on in the chat that has it, or start anew."
                )
            waiting += value.values()


def check_can_go_back(tree: Node) -> None:
    """Refuse to start from an earlier state if a service keeps an agent's messages."""
    for node in tree.walk():
        if node.has_a_hosted_thread:
            raise StateError(
                f"{node.name} cannot go back to an earlier state, as its service keeps a thread "
                "that still has the later messages. Go on from the newest state, or start anew."
            )
