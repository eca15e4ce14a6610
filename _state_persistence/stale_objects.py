"""Refuse to start a new conversation with an object that still holds a deleted conversation."""

from autogen_agentchat.teams import BaseGroupChat
from autogen_core.memory import ListMemory
from autogen_core.model_context import ChatCompletionContext

from .autogen_internals.contexts import holds_messages
from .autogen_internals.teams import thread_of
from .errors import StateError
from .live_tree import Node
from .memory import saved_memory_of
from .object_notes import notes_on
from .restore_plan import holds_data
from .sharing import OwnedObject, owned_objects_in


async def check_holds_no_deleted_conversation(tree: Node) -> None:
    """Refuse an object whose data a store once had. Call this when the store is empty."""
    for owned in owned_objects_in(tree):
        if notes_on(owned.value).was_stored and await _holds_data(owned):
            raise StateError(
                f"{owned.name} still holds a conversation that is no longer stored, and a save "
                f"would write it again. {owned.cure}"
            )


async def _holds_data(owned: OwnedObject) -> bool:
    if isinstance(owned.value, ChatCompletionContext):
        return holds_messages(owned.value)
    if isinstance(owned.value, ListMemory):
        return saved_memory_of(owned.value).has_own_facts()
    if isinstance(owned.value, BaseGroupChat):
        return bool(await thread_of(owned.value))
    return owned.save is not None and holds_data(await owned.save())
