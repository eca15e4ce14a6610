"""A conversation as bytes, for any store: snapshot and restore."""

import copy
import warnings

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import MultiModalMessage, TextMessage
from autogen_core.model_context import ChatCompletionContext

from .autogen_internals.classes import inherits
from .documents import State, parse, serialize
from .errors import UPGRADE_IT, StateError, as_state_errors
from .images import keeping_images
from .losses import LostPartWarning, cures_for_losses, left_out, unplaced_keys
from .memories import fill_memories, unpack_memories
from .parts import Part, parts_of
from .setups import check_setups, setup_of
from .states import check_state
from .targets import Target


async def snapshot(target: Target) -> bytes:
    """Return the agent's or team's own state as JSON, plus its setup and its memories.

    Raise StateError if the state could not be resumed exactly, as in the middle of a run.
    """
    with as_state_errors("the state would not come back"), keeping_images():
        state = await target.save_state()
        parts = await parts_of(target)
        check_state(target.name, state, like=state)
        _check_threads(parts)
        data = serialize(state, list(map(setup_of, parts)), fast=_can_encode_fast(target))
    for part in parts:
        for cure in await cures_for_losses(part.target):
            warnings.warn(f"{left_out(part.name)} {cure}", stacklevel=2)
    return data


async def restore(target: Target, data: bytes, *, allow_changes: bool = False) -> None:
    """Load a snapshot, or a bare save_state() as JSON, into a fresh agent or team.

    With `allow_changes`, a prompt or a tool may differ from the saved one. Raise StateError, and
    leave the target as it was, if the data is damaged or belongs to another setup.
    """
    state, setups = parse(data)
    before = copy.deepcopy(await target.save_state())
    parts = await parts_of(target)
    _check_unused(target.name, parts)
    hint = "" if setups else UPGRADE_IT
    with as_state_errors("the state is malformed", hint=hint), keeping_images():
        if setups:
            check_setups(setups, parts, allow_changes)
        check_state(target.name, state, like=before, mend=True)
        memories = [unpack_memories(setup) for setup in setups]
        await _load_or_undo(target, state, before, parts)
    unplaced = fill_memories(parts, memories)
    if unplaced_keys(target.name, state, like=before):
        # An empty context may leave a key out of its state, so ask again now that it is loaded.
        unplaced += unplaced_keys(target.name, state, like=await target.save_state())
    for what in unplaced:
        warnings.warn(LostPartWarning(what), stacklevel=2)


def _check_threads(parts: list[Part]) -> None:
    """Refuse a team's message that would read back changed, as a field with an alias can."""
    for part in parts:
        for message in part.thread:
            if type(message) in (TextMessage, MultiModalMessage):
                continue  # These always read back, and to encode an image again is slow.
            dump = message.dump()
            read_back = part.factory.create(dump)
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


def _check_unused(name: str, parts: list[Part]) -> None:
    if any(part.used for part in parts):
        raise StateError(f"{name} already holds a conversation. Build a new team or agent.")


async def _load_or_undo(target: Target, state: State, before: State, parts: list[Part]) -> None:
    # A selector's load_state() only ever adds to its context, so that needs an undo of its own.
    contexts = [part.selector for part in parts if part.selector]
    contexts_before = [await context.save_state() for context in contexts]
    try:
        await target.load_state(state)
    except BaseException:
        await target.load_state(before)
        for context, context_before in zip(contexts, contexts_before, strict=True):
            await context.load_state(context_before)
        raise
