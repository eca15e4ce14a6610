"""A conversation as bytes, for any store: snapshot and restore. loading.py has a load's steps."""

from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import MultiModalMessage, TextMessage
from autogen_agentchat.teams import BaseGroupChat
from autogen_core.model_context import ChatCompletionContext

from . import saved_tree
from .autogen_internals.classes import inherits
from .autogen_internals.runs import has_broken_off, waits_for_the_person
from .autogen_internals.teams import is_running, message_factory_of, thread_of
from .errors import RECIPES, StateError, as_state_errors
from .images import keeping_images
from .live_tree import Node, Target
from .loading import answers_in, check_unused, load_into
from .own_classes import check_savable, check_unchanged, saves_full_state
from .packing import Packer
from .restore_plan import pairs_of
from .saved_tree import EXTRAS_FIELD, METADATA_FIELD, Json, SavedState, parse
from .tool_state import whole_tree_of
from .unsavable_values import naming_the_unsavable_value
from .validation import check_idle, check_state, setup_of

_WOULD_NOT_COME_BACK = "the state would not come back"


async def snapshot(target: Target) -> bytes:
    """Return the agent's or team's whole conversation as JSON, with a note of its setup.

    Raise StateError if it could not be resumed exactly, as in the middle of a run.
    """
    with as_state_errors(_WOULD_NOT_COME_BACK):
        tree = await whole_tree_of(target)
    check_unchanged(tree)
    return await snapshot_of(tree)


async def restore(target: Target, data: bytes, *, allow_changes: bool = False) -> None:
    """Load a snapshot, or a bare save_state() as JSON, into a fresh agent or team.

    With `allow_changes`, a prompt or a tool may differ from the saved one. Raise StateError, and
    leave the target as it was, if the data is damaged, belongs to another setup, or holds
    something for which the target has no place.
    """
    saved = parse(data)
    tree = await whole_tree_of(target)
    await check_unused(tree)
    await load_into(tree, saved, allow_changes=allow_changes)


async def reload(target: Target, data: bytes) -> None:
    """Restore a target that may hold a conversation, and accept a changed prompt or tool."""
    await load_into(await whole_tree_of(target), parse(data), allow_changes=True)


async def snapshot_of(tree: Node, packer: Packer | None = None) -> bytes:
    """Return the snapshot of a tree that has its extras. This does not call check_unchanged()."""
    with as_state_errors(_WOULD_NOT_COME_BACK), keeping_images():
        check_savable(tree)
        document = await document_of(tree)
        with naming_the_unsavable_value(lambda: _named_parts(tree, document)):
            return saved_tree.serialize(document, fast=_can_encode_fast(tree.target), packer=packer)


async def document_of(node: Node) -> Json:
    """Return AutoGen's state of the node, with the extras and the setups at every depth."""
    if not _only_waits_for_the_person(node):
        check_idle(node)
    state = dict(await node.target.save_state())
    await _add_extras(node, state, is_in_the_outer_state=True)
    # The state is its own pattern, so this only refuses a history that a load would refuse.
    check_state(node.name, SavedState(state), like=SavedState(state))
    for each in node.with_members():
        if each.is_team:
            await _check_has_ended(each.target)
            await _check_thread(each.target)
    setups = [setup_of(each) for each in node.with_members()]
    document = saved_tree.with_metadata(state, setups)
    if any("answers" in setup for setup in setups):
        for pair in pairs_of(node, SavedState(document)):
            if pair.setup and "answers" in pair.setup:
                pair.setup["answers"] = answers_in(pair)
    return document


async def save_extras(node: Node) -> dict[str, Any]:
    """Return the node's extras by label. An agent or a team among them is a document."""
    return {
        label: await (document_of(extra) if isinstance(extra, Node) else extra.save())
        for label, extra in node.extras.items()
    }


async def _add_extras(node: Node, state: Json, is_in_the_outer_state: bool) -> None:
    # The classes of full_state have added their extras already.
    if node.extras and EXTRAS_FIELD not in state and not saves_full_state(node.target):
        if not is_in_the_outer_state:
            raise StateError(
                f"{node.name} cannot be saved whole, as the state around it has a shape of its "
                "own. In that class's save_state, keep the keys that super().save_state() gives."
            )
        state[EXTRAS_FIELD] = await save_extras(node)
    for member in node.members:
        inner = SavedState(state).member(member.name).json
        await _add_extras(member, inner, is_in_the_outer_state=bool(inner))


def _can_encode_fast(target: Target) -> bool:
    """Return whether the fast JSON encoder is safe for this target.

    AutoGen's own history is plain text, with no date, set or NaN for that encoder to let through.
    """
    return (
        isinstance(target, AssistantAgent)
        and inherits(target, AssistantAgent.save_state)
        and inherits(target.model_context, ChatCompletionContext.save_state)
    )


# ---- What is refused ----


def _only_waits_for_the_person(node: Node) -> bool:
    running = [team for team in node.teams if is_running(team)]
    return all(map(waits_for_the_person, [node.target, *running]))


async def _check_has_ended(team: BaseGroupChat) -> None:
    if await has_broken_off(team):
        raise StateError(
            f"{team.name}'s last run broke off, so a resume would skip the speaker that failed. "
            f"Let the error leave the block, or keep a long run's turns with {RECIPES}.checkpoints."
        )


async def _check_thread(team: BaseGroupChat) -> None:
    """Refuse a team's message that would read back changed, as a field with an alias can."""
    for message in await thread_of(team):
        if type(message) in (TextMessage, MultiModalMessage):
            continue  # These always read back, and to encode an image again is slow.
        with as_state_errors(f"a message of {message.source} would not come back"):
            dump = message.dump()
            read_back = message_factory_of(team).create(dump)
            # One match is enough. Equal sets can dump in two orders, and images have no ==.
            if read_back != message and read_back.dump() != dump:
                raise ValueError(f"a {dump['type']} does not read back equal")


def _named_parts(tree: Node, document: Json) -> list[tuple[str, object]]:
    """Return each memory, extra and state in the document, with its name, innermost first."""
    parts: list[tuple[str, object]] = []
    for pair in reversed(list(pairs_of(tree, SavedState(document)))):
        owner = f"{pair.node.name}'s"
        memories = pair.setup["memory"] if pair.setup else {}
        parts += [(f"{owner} memory {name}", facts) for name, facts in memories.items()]
        parts += [(f"{owner} {label}", state) for label, state in pair.extras.items()]
        state = {name: each for name, each in pair.saved.json.items() if name != METADATA_FIELD}
        parts.append((f"{owner} state", state))
    return parts
