"""The settings of a model client, and access to the raw replies of Anthropic's client."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from .agents import kinds


def clients_within(model: Any) -> Iterator[Any]:
    """Yield the model client, and each one that it wraps, as a ChatCompletionCache does."""
    yield model
    if inner := getattr(model, "__dict__", {}).get("client"):
        yield from clients_within(inner)


def api_key_of(client: object) -> object:
    """Return the API key of an OpenAI or Anthropic client, or None."""
    return getattr(getattr(client, "_client", None), "api_key", None)


def is_anthropics(client: object) -> bool:
    return "BaseAnthropicChatCompletionClient" in kinds(client)


def thinking_of(client: object) -> str | None:
    """Return the type of thinking that an Anthropic client asks for, such as "disabled"."""
    thinking = getattr(client, "_create_args", {}).get("thinking")
    return str(thinking.get("type")) if thinking else None


def remind_of_tools(client: Any, schemas: Sequence[Mapping[str, Any]]) -> None:
    """Set the tools that Anthropic's client repeats in a request that has none of its own."""
    from autogen_ext.models.anthropic._anthropic_client import convert_tools  # It needs an extra.

    client._last_used_tools = convert_tools(schemas)  # type: ignore[arg-type]


def with_raw_replies(client: Any, listener: Callable[[Any], None]) -> Any:
    """Return a copy of Anthropic's client that shows each raw message or event to a listener.

    The client mixes thinking with text, and drops the reason for a refusal. Other chats share it,
    so it stays as it is. The copy shares its attributes, such as its count of tokens.
    """

    async def events(stream: Any) -> AsyncIterator[Any]:
        async for event in stream:
            listener(event)
            yield event

    async def create(**request: Any) -> Any:
        reply = await client._client.messages.create(**request)
        if request.get("stream"):
            return events(reply)
        listener(reply)
        return reply

    duplicate: Any = object.__new__(_with_an_sdk_slot(client.__class__))
    duplicate.__dict__ = vars(client)
    duplicate._client = SimpleNamespace(messages=SimpleNamespace(create=create))
    return duplicate


@cache
def _with_an_sdk_slot(kind: type) -> type:
    """Return a subclass that keeps its SDK in a slot, and so outside the shared attributes."""
    return type(kind.__name__, (kind,), {"__slots__": ("_client",)})
