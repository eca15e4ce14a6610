"""A model context, which holds the messages that a model is sent."""

from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import LLMMessage

from ..object_notes import RestoredContext, notes_on


def model_context_of(target: object) -> ChatCompletionContext | None:
    """Return an agent's model context, or the one that a selector team was given."""
    context = getattr(target, "_model_context", None)
    return context if isinstance(context, ChatCompletionContext) else None


def messages_of(context: ChatCompletionContext) -> list[LLMMessage]:
    """Return the context's own list of all its messages. A custom context may have none."""
    return getattr(context, "_messages", [])


def initial_messages_of(context: ChatCompletionContext) -> list[LLMMessage]:
    return list(getattr(context, "_initial_messages", None) or [])


def initial_messages_in(target: object) -> list[LLMMessage]:
    """Return the messages at the start of the target's context that some build() has put there."""
    context = model_context_of(target)
    if context is None:
        return []
    restored = notes_on(context).restored
    noted = restored.initial_messages if restored else []
    for initial in (noted, initial_messages_of(context)):
        if initial and _dumps(messages_of(context)[: len(initial)]) == _dumps(initial):
            return initial
    return []


def initial_count_to_save(target: object) -> int:
    """Return the number of initial messages that the target's snapshot notes.

    A context that was restored with no number gets one when it grows, so a look changes nothing.
    """
    context = model_context_of(target)
    if context is None:
        return 0
    restored = notes_on(context).restored
    if restored == RestoredContext(initial_messages=[], message_count=len(messages_of(context))):
        return 0
    return len(initial_messages_in(target))


def note_initial_messages(target: object, count: int) -> None:
    """Note that the messages which were just loaded begin with so many initial ones."""
    context = model_context_of(target)
    if context is not None:
        messages = messages_of(context)
        notes_on(context).restored = RestoredContext(messages[:count], len(messages))


def _dumps(messages: list[LLMMessage]) -> list[dict[str, object]]:
    return [message.model_dump() for message in messages]  # Images have no ==.


def holds_messages(context: ChatCompletionContext) -> bool:
    """Return whether the context has other messages than those that it was built with."""
    messages = messages_of(context)
    return bool(messages) and messages != initial_messages_of(context)


async def reset_context(context: ChatCompletionContext) -> None:
    """Make the context as it was built. clear() alone also erases its initial messages."""
    await context.clear()
    context._messages = initial_messages_of(context)
