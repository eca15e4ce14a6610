"""Load a document into a target: check it at every depth, and then load all of it or nothing."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from autogen_agentchat.teams import BaseGroupChat, SelectorGroupChat

from .autogen_internals import agents, teams
from .autogen_internals.classes import is_autogens, kinds
from .autogen_internals.contexts import holds_messages
from .documents import EXTRAS_FIELD, METADATA_FIELD, Json, Setup
from .errors import UPGRADE_IT, StateError, as_state_errors
from .extras import Extra, can_have_extras
from .images import keeping_images
from .losses import Place, doubtful_fields, refuse_losses
from .memories import fill_memory
from .pairs import Pair, pairs_of
from .parts import Part
from .plans import Plan
from .saving import check_idle
from .setups import check_changes
from .states import check_state

# It gets places that are lost and those that are new, in one call or more. It raises to refuse.
Judge = Callable[[list[Place], list[Place]], None]
_Piece = Part | Extra  # What is saved and loaded in one call.
_FIELDS_OF_NO_STATE = {"type", "version", METADATA_FIELD, EXTRAS_FIELD}


async def load_document(
    part: Part,
    state: Json,
    setups: list[Setup],
    *,
    allow_changes: bool,
    judge: Judge = refuse_losses,
    only_extras: bool = False,
) -> None:
    """Replace the part's conversation with the saved one, or raise and leave it as it was.

    This takes `state` apart. With `only_extras`, the caller loads AutoGen's own state of the part.
    """
    await _check_replaceable(part)
    pieces = [*([] if only_extras else [part]), *_extras_within(part)]
    before = {id(piece): copy.deepcopy(await _save(piece)) for piece in pieces}
    hint = "" if setups else UPGRADE_IT
    with as_state_errors("the state is malformed", hint=hint), keeping_images():
        pairs = list(pairs_of(part, state, setups))
        if not allow_changes:
            check_changes([(pair.setup, pair.part) for pair in pairs if pair.setup])
        await _check_states(pairs, before)
        plan = Plan()
        for pair in pairs:
            plan.add(pair)
        judge(plan.lost, plan.new)
        doubts = [fields for pair in pairs for fields in await doubtful_fields(pair)]
        steps = [*plan.extras.values(), *plan.inner_parts.values()]
        saved = {id(part): state} | {id(step.into): step.saved for step in steps}
        for pair in pairs:
            _take_out_ours(pair)
        try:
            await _load(pieces, saved)
            for fields in doubts:
                judge(await fields.lost_places(), [])
        except BaseException:
            await _load(pieces, before)
            raise
    for step in plan.memories.values():
        fill_memory(step.into, step.saved)


async def check_unused(outermost: Part) -> None:
    """Refuse a team that has run. Only one within a tool or a filter is emptied without a word."""
    check_idle(outermost)
    for part in outermost.with_members():
        if isinstance(part.target, BaseGroupChat) and await teams.thread_of(part.target):
            raise _already_used(outermost)


# ---- The checks ----


async def _check_replaceable(outermost: Part) -> None:
    """Refuse a part that holds a conversation which no load would replace."""
    check_idle(outermost)
    for part in outermost.with_all_within():
        target = part.target
        is_hosted = kinds(target) & {"AzureAIAgent", "OpenAIAssistantAgent"}
        if is_hosted and agents.has_live_thread(target):
            raise _already_used(outermost)
        if isinstance(target, SelectorGroupChat) and not await teams.thread_of(target):
            context = await teams.selector_context_of(target)
            if holds_messages(context):  # They are from another team that shares this context.
                raise _already_used(outermost)


def _already_used(part: Part) -> StateError:
    return StateError(f"{part.name} already holds a conversation. Build a new team or agent.")


async def _check_states(pairs: list[Pair], before: dict[int, Any]) -> None:
    for pair in pairs:
        await _fill_if_stateless(pair)
    for pair in pairs:
        if id(pair.part) in before:  # Else it is a member, which is checked with its team.
            check_state(pair.part.name, pair.state, like=before[id(pair.part)], mend=True)


async def _fill_if_stateless(pair: Pair) -> None:
    """If the agent was saved before its class had a save_state, let it keep the state it has."""
    agent, state = pair.part.target, pair.state
    had_none = state.get("type") == "BaseState" and state.keys() <= _FIELDS_OF_NO_STATE
    if pair.setup and had_none and not is_autogens(agent.save_state):
        own = copy.deepcopy(dict(await agent.save_state()))
        if can_have_extras(agent):
            own.pop(EXTRAS_FIELD, None)
        del state["type"], state["version"]
        state.update(own)


# ---- The load ----


def _extras_within(outermost: Part) -> Iterator[_Piece]:
    for part in outermost.with_all_within():
        yield from part.extras.values()


def _take_out_ours(pair: Pair) -> None:
    """Leave only AutoGen's own state, or the classes of full_state would load the rest again."""
    pair.state.pop(METADATA_FIELD, None)
    if can_have_extras(pair.part.target):
        pair.state.pop(EXTRAS_FIELD, None)


async def _save(piece: _Piece) -> Any:
    return await (piece.save() if isinstance(piece, Extra) else piece.target.save_state())


async def _load(pieces: list[_Piece], states: dict[int, Any]) -> None:
    """Load each piece that has a state. These are by the id() of the piece."""
    for piece in pieces:
        if id(piece) not in states:
            continue
        if isinstance(piece, Extra):
            await piece.load(states[id(piece)])
            continue
        for part in piece.with_members():
            if isinstance(part.target, BaseGroupChat):  # A selector's load_state() only ever adds.
                await teams.empty_thread(part.target)
        await piece.target.load_state(states[id(piece)])
