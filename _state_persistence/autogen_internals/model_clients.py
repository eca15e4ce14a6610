"""An agent's model client, and what AutoGen's clients do not pass on."""

import copy
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

from autogen_core.models import ChatCompletionClient

from .classes import kinds

Listener = Callable[[Any], None]


def model_client_of(agent: object) -> ChatCompletionClient | None:
    return getattr(agent, "_model_client", None)


@contextmanager
def using_model_client(agent: Any, client: object) -> Iterator[None]:
    """Give an agent, or Magentic-One's manager, another model client for a while."""
    own = agent._model_client
    agent._model_client = client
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
    # This import needs the optional package anthropic.
    from autogen_ext.models.anthropic._anthropic_client import convert_tools

    client._last_used_tools = convert_tools(schemas)  # type: ignore[arg-type]


# ---- Copies of a client, for one chat or one run ----


def with_own_last_tools(model: Any) -> Any:
    """Return a copy of Anthropic's client, also within a cache, or any other client as it is.

    Anthropic's client repeats the tools of its last request, which may have been another chat's.
    The copy remembers only its own tools.
    """
    if _is_a_cache(model):
        return _cache_around(with_own_last_tools(model.client), model)
    if is_anthropics(model):
        return _copy_with(model, _client=model._client, _last_used_tools=[])
    return model


def with_raw_replies(model: Any, *, on_anthropic_event: Listener, on_openai_chunk: Listener) -> Any:
    """Return a copy of the client, also within a cache, that shows what its server sends.

    Anthropic's client mixes thinking with text, and drops the reason for a refusal. OpenAI's client
    drops the finish reason of a chunk that has usage. Any other client is returned as it is.
    """
    if _is_a_cache(model):
        inner = with_raw_replies(
            model.client, on_anthropic_event=on_anthropic_event, on_openai_chunk=on_openai_chunk
        )
        return _cache_around(inner, model)
    if is_anthropics(model):
        return _with_raw_events(model, on_anthropic_event)
    if "BaseOpenAIChatCompletionClient" in kinds(model):
        return _with_raw_chunks(model, on_openai_chunk)
    return model


def _with_raw_events(anthropic_client: Any, listener: Listener) -> Any:
    async def create(**request: Any) -> Any:
        reply = await anthropic_client._client.messages.create(**request)
        if request.get("stream"):
            return _shown_to(listener, reply)
        listener(reply)
        return reply

    sdk = SimpleNamespace(messages=SimpleNamespace(create=create))
    return _copy_with(anthropic_client, _client=sdk, _last_used_tools=[])


def _with_raw_chunks(openai_client: Any, listener: Listener) -> Any:
    def watched(open_stream: Any) -> Any:
        return lambda **request: _shown_to(listener, open_stream(**request))

    return _copy_with(
        openai_client,
        _create_stream_chunks=watched(openai_client._create_stream_chunks),
        # AutoGen streams a structured reply through this second method.
        _create_stream_chunks_beta_client=watched(openai_client._create_stream_chunks_beta_client),
    )


async def _shown_to(listener: Listener, stream: Any) -> AsyncIterator[Any]:
    async for item in stream:
        listener(item)
        yield item


def _is_a_cache(model: object) -> bool:
    return "ChatCompletionCache" in kinds(model)


def _cache_around(client: object, cache: Any) -> Any:
    """Return a cache that has the same store, and wraps this client."""
    if client is cache.client:
        return cache
    duplicate = copy.copy(cache)
    duplicate.client = client
    return duplicate


def _copy_with(client: Any, **own_attributes: object) -> Any:
    """Return a copy that shares all other attributes with the client, such as its token count."""
    duplicate: Any = object.__new__(_with_slots(client.__class__, tuple(own_attributes)))
    duplicate.__dict__ = vars(client)
    for name, value in own_attributes.items():
        setattr(duplicate, name, value)
    return duplicate


@cache
def _with_slots(kind: type, names: tuple[str, ...]) -> type:
    """Return a subclass that keeps these attributes in slots, outside the shared __dict__."""
    return type(kind.__name__, (kind,), {"__slots__": names})
