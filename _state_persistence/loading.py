"""The steps of a load: check the saved state, plan where its parts go, and load all or nothing."""

import copy
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from autogen_agentchat.teams import SelectorGroupChat

from .autogen_internals import teams
from .autogen_internals.classes import (
    can_have_extras,
    is_autogens,
    is_the_users,
    is_written_by_user,
)
from .autogen_internals.contexts import holds_messages, note_initial_messages
from .autogen_internals.hosted_agents import has_live_thread
from .errors import UPGRADE_IT, StateError, as_state_errors
from .images import keeping_images
from .live_tree import ExtraState, Node, Place
from .memory import fill_memory
from .object_notes import notes_on
from .public_messages import find_answers, has_custom_agents
from .restore_plan import Pair, Plan, pairs_of, refuse_losses, unknown_fields
from .saved_tree import EXTRAS_FIELD, METADATA_FIELD, SavedState
from .tool_state import list_tools
from .validation import check_changes, check_idle, check_state

# Is called, once or more, with the lost places and the new places. It raises to refuse the load.
OnLosses = Callable[[list[Place], list[Place]], None]
_Piece = Node | ExtraState  # What is saved and loaded in one call.
_States = dict[int, Any]  # The state of each _Piece, by the piece's id().
_FIELDS_OF_NO_STATE = {"type", "version", METADATA_FIELD, EXTRAS_FIELD}


async def load_into(
    tree: Node, saved: SavedState, *, allow_changes: bool, on_losses: OnLosses = refuse_losses
) -> None:
    """Replace the tree's conversation with the saved one, or raise and leave it as it was.

    This changes `saved`, so do not use it again.
    """
    await _load([tree, *_extras_in(tree)], tree, saved, allow_changes, on_losses)


async def load_extras_into(tree: Node, saved: SavedState) -> None:
    """Load only the extras, for a target that loads its own state. A prompt may have changed."""
    await _load(_extras_in(tree), tree, saved, allow_changes=True, on_losses=refuse_losses)


async def _load(
    pieces: list[_Piece], tree: Node, saved: SavedState, allow_changes: bool, on_losses: OnLosses
) -> None:
    await _check_replaceable(tree)
    before = await _save_pieces(pieces)
    hint = "" if saved.setups else UPGRADE_IT
    with as_state_errors("the state is malformed", hint=hint), keeping_images():
        pairs = list(pairs_of(tree, saved))
        compared = [] if allow_changes else pairs
        _check_fixed_setups(compared)
        await _check_states(pairs, before)
        plan = Plan.of(pairs)
        on_losses(plan.lost, plan.new)
        unknown = await unknown_fields(pairs)
        answers = {pair.node: answers_in(pair) for pair in pairs if pair.node.is_team}
        initial_counts = {pair.node: _initial_count_in(pair) for pair in pairs if pair.setup}
        _take_out_our_fields(pairs)
        async with _going_back_on_an_error(pieces, before):
            await _load_pieces(pieces, {id(tree): saved.json} | plan.states())
            await _check_loaded_setups(compared)
            for fields in unknown:
                on_losses(await fields.lost_places(), [])
    for placement in plan.memories.values():
        fill_memory(placement.into, placement.saved)
    for team, noted in answers.items():
        notes_on(team.target).answers = noted
    for node, count in initial_counts.items():
        note_initial_messages(node.target, count)


def _initial_count_in(pair: Pair) -> int:
    return int((pair.setup or {}).get("initial_messages", 0))


def answers_in(pair: Pair) -> dict[str, bool]:
    """Return which of a team's messages are answers. Later, the state may no longer show that."""
    kinds = (node.kind for node in pair.node.with_members())
    is_in_doubt = pair.saved.is_team and has_custom_agents(kinds)
    return find_answers(pair.saved, pair.setup) if is_in_doubt else {}


# ---- The target must be free ----


async def check_unused(tree: Node, unless: Callable[[object], bool] = lambda _: False) -> None:
    """Refuse a team that has run. A team within a tool or a filter is emptied by the load."""
    check_idle(tree)
    for node in tree.with_members():
        if node.is_team and not unless(node.target) and await teams.thread_of(node.target):
            raise _already_used(tree)


async def _check_replaceable(tree: Node) -> None:
    """Refuse a node that holds a conversation which no load would replace."""
    check_idle(tree)
    for node in tree.with_all_saved():
        target = node.target
        if node.has_a_hosted_thread and has_live_thread(target):
            raise _already_used(tree)
        if isinstance(target, SelectorGroupChat) and not await teams.thread_of(target):
            context = await teams.selector_context_of(target)
            if holds_messages(context):  # Another team shares this context, and has run.
                raise _already_used(tree)


def _already_used(node: Node) -> StateError:
    return StateError(f"{node.name} already holds a conversation. Build a new team or agent.")


# ---- The saved state must fit ----


def _check_fixed_setups(pairs: list[Pair]) -> None:
    """Refuse a changed prompt or tool, wherever a load cannot change those."""
    fixed = [pair for pair in pairs if not _setup_can_depend_on_the_state(pair.node)]
    check_changes([(pair.setup, pair.node) for pair in fixed if pair.setup])


async def _check_loaded_setups(pairs: list[Pair]) -> None:
    """Compare the setups that _check_fixed_setups() has left out."""
    loaded = [pair for pair in pairs if _setup_can_depend_on_the_state(pair.node)]
    for pair in loaded:
        await list_tools(pair.node)
    check_changes([(pair.setup, pair.node) for pair in loaded if pair.setup])


def _setup_can_depend_on_the_state(node: Node) -> bool:
    """Return whether the user's code loads the agent, or a workbench that lists its tools."""
    kinds = {Place.of(label, node.name).kind for label in node.extras}
    return "workbench" in kinds or is_written_by_user(node.target, "load_state")


async def _check_states(pairs: list[Pair], before: _States) -> None:
    for pair in pairs:
        await _fill_if_stateless(pair)
    for pair in pairs:
        if id(pair.node) in before:  # Any other node is a member, which is checked with its team.
            own = SavedState(before[id(pair.node)])
            check_state(pair.node.name, pair.saved, like=own, mend=True)


async def _fill_if_stateless(pair: Pair) -> None:
    """If the agent was saved before its class had a save_state, let it keep the state it has."""
    agent = pair.node.target
    state = pair.saved.json
    had_none = state.get("type") == "BaseState" and state.keys() <= _FIELDS_OF_NO_STATE
    if pair.setup and had_none and not is_autogens(agent.save_state):
        own = copy.deepcopy(dict(await agent.save_state()))
        if can_have_extras(agent):
            own.pop(EXTRAS_FIELD, None)
        del state["type"], state["version"]
        state.update(own)


def _take_out_our_fields(pairs: list[Pair]) -> None:
    """Leave only AutoGen's own state, or the classes of full_state would load the rest again."""
    for pair in pairs:
        pair.saved.json.pop(METADATA_FIELD, None)
        if can_have_extras(pair.node.target):
            pair.saved.json.pop(EXTRAS_FIELD, None)


# ---- The pieces ----


def _extras_in(tree: Node) -> list[_Piece]:
    return [extra for node in tree.with_all_saved() for extra in node.extras.values()]


async def _save_pieces(pieces: list[_Piece]) -> _States:
    states = {}
    for piece in pieces:
        save = piece.save if isinstance(piece, ExtraState) else piece.target.save_state
        states[id(piece)] = copy.deepcopy(await save())  # A load may change the state in place.
    return states


@asynccontextmanager
async def _going_back_on_an_error(pieces: list[_Piece], before: _States) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        await _load_pieces(pieces, before)
        raise


async def _load_pieces(pieces: list[_Piece], states: _States) -> None:
    """Load each piece that has a state."""
    for piece in pieces:
        if id(piece) in states:
            with _naming_the_users_method():
                await _load_piece(piece, states[id(piece)])


async def _load_piece(piece: _Piece, state: Any) -> None:
    if isinstance(piece, ExtraState):
        await piece.load(state)
        return
    for node in piece.with_members():
        if node.is_team:  # A selector's load_state() only ever adds.
            await teams.empty_thread(node.target)
    await piece.target.load_state(state)


@contextmanager
def _naming_the_users_method() -> Iterator[None]:
    """If a load_state of the user's own raises, say so. The saved state may well be whole."""
    try:
        yield
    except Exception as error:
        method = _users_load_method_in(error.__cause__) or _users_load_method_in(error)
        if method is None:
            raise
        hint = " Mend that method, so that it also takes a state which older code has saved."
        with as_state_errors(f"{method} raised an error", hint=hint):
            raise


def _users_load_method_in(error: BaseException | None) -> str | None:
    """Return the innermost such method in the error's traceback, as "Class.load_state"."""
    found = None
    for frame, _line in traceback.walk_tb(error.__traceback__ if error else None):
        name = frame.f_code.co_name
        if name not in ("load_state", "load_state_json"):
            continue
        for kind in type(frame.f_locals.get("self")).__mro__:
            code = getattr(vars(kind).get(name), "__code__", None)
            if code is frame.f_code and is_the_users(kind):
                found = f"{kind.__name__}.{name}"
    return found
