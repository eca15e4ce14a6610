"""The messages of a model context."""

from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import LLMMessage


def initial_messages_of(context: ChatCompletionContext) -> list[LLMMessage]:
    return list(getattr(context, "_initial_messages", None) or [])


def holds_messages(context: ChatCompletionContext) -> bool:
    """Return whether the context has other messages than those that it was built with."""
    messages = getattr(context, "_messages", [])  # A custom context may keep them elsewhere.
    return bool(messages) and messages != initial_messages_of(context)


async def reset_context(context: ChatCompletionContext) -> None:
    """Make the context as it was built. clear() alone also erases its initial messages."""
    await context.clear()
    context._messages = initial_messages_of(context)
