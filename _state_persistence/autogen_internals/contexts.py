"""A model context, which holds the messages that a model is sent."""

from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import LLMMessage

from ..identity_dict import IdentityDict

# For each restored context, the initial messages that it was saved with. build() may have others.
_RESTORED_INITIAL_MESSAGES: IdentityDict[list[LLMMessage]] = IdentityDict()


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
    restored = _RESTORED_INITIAL_MESSAGES.get(context) or []
    for initial in (restored, initial_messages_of(context)):
        if initial and _dumps(messages_of(context)[: len(initial)]) == _dumps(initial):
            return initial
    return []


def note_initial_messages(target: object, count: int) -> None:
    """Note that the messages which were just loaded begin with so many initial ones."""
    context = model_context_of(target)
    if context is not None:
        _RESTORED_INITIAL_MESSAGES.set(context, messages_of(context)[:count])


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
