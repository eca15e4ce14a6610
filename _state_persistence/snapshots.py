"""A conversation as bytes, for any store: snapshot and restore."""

from autogen_agentchat.agents import AssistantAgent
from autogen_core.model_context import ChatCompletionContext

from .autogen_internals.classes import inherits
from .custom import check_savable
from .documents import parse, serialize
from .errors import as_state_errors
from .images import keeping_images
from .loading import check_unused, load_document
from .parts import part_of
from .saving import document_of
from .targets import Target


async def snapshot(target: Target) -> bytes:
    """Return the agent's or team's whole conversation as JSON, with a note of its setup.

    Raise StateError if it could not be resumed exactly, as in the middle of a run.
    """
    with as_state_errors("the state would not come back"), keeping_images():
        part = await part_of(target)
        check_savable(part)
        return serialize(await document_of(part), fast=_can_encode_fast(target))


async def restore(target: Target, data: bytes, *, allow_changes: bool = False) -> None:
    """Load a snapshot, or a bare save_state() as JSON, into a fresh agent or team.

    With `allow_changes`, a prompt or a tool may differ from the saved one. Raise StateError, and
    leave the target as it was, if the data is damaged, belongs to another setup, or holds
    something for which the target has no place.
    """
    state, setups = parse(data)
    part = await part_of(target)
    await check_unused(part)
    await load_document(part, state, setups, allow_changes=allow_changes)


def _can_encode_fast(target: Target) -> bool:
    """Return whether the fast JSON encoder is safe for this target.

    AutoGen's own history is plain text, with no date, set or NaN for that encoder to let through.
    """
    return (
        isinstance(target, AssistantAgent)
        and inherits(target, AssistantAgent.save_state)
        and inherits(target.model_context, ChatCompletionContext.save_state)
    )
