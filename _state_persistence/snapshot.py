"""A conversation as bytes, for any store: snapshot and restore."""

import copy
from collections.abc import Callable
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import MultiModalMessage, TextMessage
from autogen_agentchat.teams import BaseGroupChat, SelectorGroupChat
from autogen_core.model_context import ChatCompletionContext

from . import saved_tree
from .autogen_internals import agents, teams
from .autogen_internals.classes import can_have_extras, inherits, is_autogens
from .autogen_internals.contexts import holds_messages
from .autogen_internals.runs import answers_of, has_broken_off
from .autogen_internals.teams import is_running, message_factory_of, thread_of
from .errors import RECIPES, UPGRADE_IT, StateError, as_state_errors
from .images import keeping_images
from .live_tree import ExtraState, Node, Place, Target, tree_of
from .memory import fill_memory
from .own_classes import check_savable, saves_full_state
from .public_messages import find_answers, has_custom_agents
from .restore_plan import Pair, Plan, pairs_of, refuse_losses, unknown_fields
from .saved_tree import EXTRAS_FIELD, METADATA_FIELD, Json, SavedState, parse
from .tool_state import fill_in_extras, list_tools
from .validation import check_changes, check_state, setup_of

# It gets the places that are lost and those that are new, once or more. It raises to refuse.
OnLosses = Callable[[list[Place], list[Place]], None]
_Piece = Node | ExtraState  # What is saved and loaded in one call.
_FIELDS_OF_NO_STATE = {"type", "version", METADATA_FIELD, EXTRAS_FIELD}


async def snapshot(target: Target) -> bytes:
    """Return the agent's or team's whole conversation as JSON, with a note of its setup.

    Raise StateError if it could not be resumed exactly, as in the middle of a run.
    """
    with as_state_errors("the state would not come back"):
        return await snapshot_of(await fill_in_extras(tree_of(target)))


async def restore(target: Target, data: bytes, *, allow_changes: bool = False) -> None:
    """Load a snapshot, or a bare save_state() as JSON, into a fresh agent or team.

    With `allow_changes`, a prompt or a tool may differ from the saved one. Raise StateError, and
    leave the target as it was, if the data is damaged, belongs to another setup, or holds
    something for which the target has no place.
    """
    saved, tree = parse(data), await fill_in_extras(tree_of(target))
    await check_unused(tree)
    await load_into(tree, saved, allow_changes=allow_changes)


async def reload(target: Target, data: bytes) -> None:
    """Restore a target that may hold a conversation, and accept a changed prompt or tool."""
    await load_into(await fill_in_extras(tree_of(target)), parse(data), allow_changes=True)


# ---- Saving ----


async def snapshot_of(tree: Node) -> bytes:
    """Do what snapshot() does, for a tree that has its extras already."""
    with as_state_errors("the state would not come back"), keeping_images():
        check_savable(tree)
        return saved_tree.serialize(await document_of(tree), fast=_can_encode_fast(tree.target))


async def document_of(node: Node) -> Json:
    """Return AutoGen's state of the node, with the extras and the setups at every depth."""
    check_idle(node)
    state = dict(await node.target.save_state())
    await _add_extras(node, state, is_found=True)
    check_state(node.name, SavedState(state), like=SavedState(state))
    for each in node.with_members():
        if each.is_team:
            await _check_has_ended(each.target)
            await _check_thread(each.target)
    document = saved_tree.with_metadata(state, setups := list(map(setup_of, node.with_members())))
    if any("answers" in setup for setup in setups):
        for pair in pairs_of(node, SavedState(document)):
            if pair.setup and "answers" in pair.setup:
                pair.setup["answers"] = _answers_in(pair)
    return document


def _answers_in(pair: Pair) -> dict[str, bool]:
    """Return which of a team's messages are answers. Later, the state may no longer show that."""
    kinds = (node.kind for node in pair.node.with_members())
    is_in_doubt = pair.saved.is_team and has_custom_agents(kinds)
    return find_answers(pair.saved, pair.setup) if is_in_doubt else {}


async def save_extras(node: Node) -> dict[str, Any]:
    """Return the node's extras by label. An agent or a team among them is a document."""
    return {
        label: await (document_of(extra) if isinstance(extra, Node) else extra.save())
        for label, extra in node.extras.items()
    }


async def _add_extras(node: Node, state: Json, is_found: bool) -> None:
    # The classes of full_state have added theirs already.
    if node.extras and EXTRAS_FIELD not in state and not saves_full_state(node.target):
        if not is_found:
            raise StateError(
                f"{node.name} cannot be saved whole, as the state around it has a shape of its "
                "own. In that class's save_state, keep the keys that super().save_state() gives."
            )
        state[EXTRAS_FIELD] = await save_extras(node)
    for member in node.members:
        inner = SavedState(state).member(member.name).json
        await _add_extras(member, inner, is_found=bool(inner))


def check_idle(tree: Node) -> None:
    for node in tree.with_all_saved():
        if node.is_team and is_running(node.target):
            raise StateError(f"{node.name} is running. Wait until its run has ended.")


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
        dump = message.dump()
        read_back = message_factory_of(team).create(dump)
        # One match is enough. Equal sets can dump in two orders, and images have no ==.
        if read_back != message and read_back.dump() != dump:
            raise ValueError(f"a {dump['type']} does not read back equal")


def _can_encode_fast(target: Target) -> bool:
    """Return whether the fast JSON encoder is safe for this target.

    AutoGen's own history is plain text, with no date, set or NaN for that encoder to let through.
    """
    return (
        isinstance(target, AssistantAgent)
        and inherits(target, AssistantAgent.save_state)
        and inherits(target.model_context, ChatCompletionContext.save_state)
    )


# ---- Loading ----


async def load_into(
    tree: Node,
    saved: SavedState,
    *,
    allow_changes: bool,
    on_losses: OnLosses = refuse_losses,
    only_extras: bool = False,
) -> None:
    """Replace the tree's conversation with the saved one, or raise and leave it as it was.

    This takes `saved` apart. With `only_extras`, the caller loads the target's own state.
    """
    await _check_replaceable(tree)
    pieces: list[_Piece] = [] if only_extras else [tree]
    pieces += [extra for node in tree.with_all_saved() for extra in node.extras.values()]
    before = {id(piece): copy.deepcopy(await _save(piece)) for piece in pieces}
    hint = "" if saved.setups else UPGRADE_IT
    with as_state_errors("the state is malformed", hint=hint), keeping_images():
        pairs = list(pairs_of(tree, saved))
        compared = [] if allow_changes else [(p.setup, p.node) for p in pairs if p.setup]
        check_changes([each for each in compared if not _has_a_saved_workbench(each[1])])
        await _check_states(pairs, before)
        plan = Plan()
        for pair in pairs:
            plan.add(pair)
        on_losses(plan.lost, plan.new)
        unknown = [fields for pair in pairs for fields in await unknown_fields(pair)]
        placements = [*plan.extras.values(), *plan.sub_agents.values()]
        states = {id(tree): saved.json} | {id(each.into): each.saved for each in placements}
        answers = [(p.node.target, _answers_in(p)) for p in pairs if p.node.is_team]
        for pair in pairs:
            _take_out_our_fields(pair)
        try:
            await _load(pieces, states)
            for setup, node in compared:
                if _has_a_saved_workbench(node):  # Its tools can depend on its state.
                    await list_tools(node)
                    check_changes([(setup, node)])
            for fields in unknown:
                on_losses(await fields.lost_places(), [])
        except BaseException:
            await _load(pieces, before)
            raise
    for placement in plan.memories.values():
        fill_memory(placement.into, placement.saved)
    for team, noted in answers:
        answers_of(team).clear()
        answers_of(team).update(noted)


def _has_a_saved_workbench(node: Node) -> bool:
    return any(Place.of(label, node.name).kind == "workbench" for label in node.extras)


async def check_unused(tree: Node, unless: Callable[[object], bool] = lambda _: False) -> None:
    """Refuse a team that has run. Only one within a tool or a filter is emptied without a word."""
    check_idle(tree)
    for node in tree.with_members():
        if node.is_team and not unless(node.target) and await teams.thread_of(node.target):
            raise _already_used(tree)


async def _check_replaceable(tree: Node) -> None:
    """Refuse a node that holds a conversation which no load would replace."""
    check_idle(tree)
    for node in tree.with_all_saved():
        target = node.target
        if node.has_a_hosted_thread and agents.has_live_thread(target):
            raise _already_used(tree)
        if isinstance(target, SelectorGroupChat) and not await teams.thread_of(target):
            context = await teams.selector_context_of(target)
            if holds_messages(context):  # They are from another team that shares this context.
                raise _already_used(tree)


def _already_used(node: Node) -> StateError:
    return StateError(f"{node.name} already holds a conversation. Build a new team or agent.")


async def _check_states(pairs: list[Pair], before: dict[int, Any]) -> None:
    for pair in pairs:
        await _fill_if_stateless(pair)
    for pair in pairs:
        if id(pair.node) in before:  # Else it is a member, which is checked with its team.
            own = SavedState(before[id(pair.node)])
            check_state(pair.node.name, pair.saved, like=own, mend=True)


async def _fill_if_stateless(pair: Pair) -> None:
    """If the agent was saved before its class had a save_state, let it keep the state it has."""
    agent, state = pair.node.target, pair.saved.json
    had_none = state.get("type") == "BaseState" and state.keys() <= _FIELDS_OF_NO_STATE
    if pair.setup and had_none and not is_autogens(agent.save_state):
        own = copy.deepcopy(dict(await agent.save_state()))
        if can_have_extras(agent):
            own.pop(EXTRAS_FIELD, None)
        del state["type"], state["version"]
        state.update(own)


def _take_out_our_fields(pair: Pair) -> None:
    """Leave only AutoGen's own state, or the classes of full_state would load the rest again."""
    pair.saved.json.pop(METADATA_FIELD, None)
    if can_have_extras(pair.node.target):
        pair.saved.json.pop(EXTRAS_FIELD, None)


async def _save(piece: _Piece) -> Any:
    return await (piece.save() if isinstance(piece, ExtraState) else piece.target.save_state())


async def _load(pieces: list[_Piece], states: dict[int, Any]) -> None:
    """Load each piece that has a state. These are by the id() of the piece."""
    for piece in pieces:
        if id(piece) not in states:
            continue
        if isinstance(piece, ExtraState):
            await piece.load(states[id(piece)])
            continue
        for node in piece.with_members():
            if node.is_team:  # A selector's load_state() only ever adds.
                await teams.empty_thread(node.target)
        await piece.target.load_state(states[id(piece)])
