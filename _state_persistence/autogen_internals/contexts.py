"""A model context, which holds the messages that a model is sent."""

from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import LLMMessage


def model_context_of(target: object) -> ChatCompletionContext | None:
    """Return an agent's model context, or the one that a selector team was given."""
    context = getattr(target, "_model_context", None)
    return context if isinstance(context, ChatCompletionContext) else None


def messages_of(context: ChatCompletionContext) -> list[LLMMessage]:
    """Return the context's own list of all its messages. A custom context may have none."""
    return getattr(context, "_messages", [])


def initial_messages_of(context: ChatCompletionContext) -> list[LLMMessage]:
    return list(getattr(context, "_initial_messages", None) or [])


def holds_messages(context: ChatCompletionContext) -> bool:
    """Return whether the context has other messages than those that it was built with."""
    messages = messages_of(context)
    return bool(messages) and messages != initial_messages_of(context)


async def reset_context(context: ChatCompletionContext) -> None:
    """Make the context as it was built. clear() alone also erases its initial messages."""
    await context.clear()
    context._messages = initial_messages_of(context)
