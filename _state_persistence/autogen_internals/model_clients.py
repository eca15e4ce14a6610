"""An agent's model client, and what AutoGen's clients do not pass on."""

import copy
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

from autogen_core.models import ChatCompletionClient

from .classes import (
    kinds,
)


def model_client_of(agent: object) -> ChatCompletionClient | None:
    return getattr(agent, "_model_client", None)


@contextmanager
def using_model_client(agent: Any, client: object) -> Iterator[None]:
    """Give an agent, or Magentic-One's manager, another model client for a while."""
    own, agent._model_client = agent._model_client, client
    try:
        yield
    finally:
        agent._model_client = own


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


def with_own_last_tools(model: Any) -> Any:
    """Return a copy of Anthropic's client, also within a cache, or any other client as it is.

    That client repeats the tools of its last request, which may have been another chat's. The copy
    has its own note of those. It shares all other attributes, such as the count of tokens.
    """
    if "ChatCompletionCache" in kinds(model) and any(map(is_anthropics, clients_within(model))):
        cache = copy.copy(model)
        cache.client = with_own_last_tools(model.client)
        return cache
    if not is_anthropics(model):
        return model
    duplicate: Any = object.__new__(_with_own_slots(model.__class__))
    duplicate.__dict__ = vars(model)
    duplicate._client, duplicate._last_used_tools = model._client, []
    return duplicate


def with_raw_replies(client: Any, listener: Callable[[Any], None]) -> Any:
    """Return a copy of Anthropic's client that shows each raw message or event to a listener.

    The client mixes thinking with text, and drops the reason for a refusal.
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

    duplicate = with_own_last_tools(client)
    duplicate._client = SimpleNamespace(messages=SimpleNamespace(create=create))
    return duplicate


@cache
def _with_own_slots(kind: type) -> type:
    """Return a subclass that keeps two attributes in slots, and so outside the shared ones."""
    return type(kind.__name__, (kind,), {"__slots__": ("_client", "_last_used_tools")})
