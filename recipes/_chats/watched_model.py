"""What an agent does not pass on of a model's reply: the public words, and why the reply ended."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from autogen_core.models import CreateResult

from _state_persistence.autogen_internals.model_clients import (
    clients_within,
    is_anthropics,
    thinking_of,
    with_raw_replies,
)

from .reasoning import without_reasoning

_CUT_OFF = ("length", "content_filter", "refusal", "model_context_window_exceeded")


def thoughts_are_words(model: object) -> bool:
    """Return whether the client's chunks, and its thought beside a call, never hold thinking.

    Anthropic's client does not mark thinking, and Claude can think without being asked to.
    """
    return all(
        thinking_of(each) == "disabled" for each in clients_within(model) if is_anthropics(each)
    )


@dataclass
class _RawReply:
    """What the server has sent of one reply, before AutoGen's client read it."""

    finish_reason: str = ""
    has_openai_chunks: bool = False
    texts: list[str] = field(default_factory=list)  # Anthropic's text, without its thinking.
    is_thinking: bool = False  # Whether Anthropic's latest event was thinking.


class WatchedModel:
    """Wraps a model client, and records its last reply's visible text and finish reason."""

    def __init__(self, client: Any) -> None:
        self.client = with_raw_replies(
            client,
            on_anthropic_event=self._read_anthropic_event,
            on_openai_chunk=self._read_openai_chunk,
        )
        self.words = ""  # The reply, or what the model wrote beside its calls.
        self.finish_reason = ""
        self.has_replied = False
        # Claude can think without being asked to. Only its raw replies keep that apart from its
        # text.
        self._uses_raw_texts = is_anthropics(client) and thinking_of(client) in (None, "disabled")
        self.shows_words = self._uses_raw_texts or thoughts_are_words(client)
        self._raw = _RawReply()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.client, name)

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason in _CUT_OFF

    async def create(self, *arguments: Any, **options: Any) -> CreateResult:
        self._raw = _RawReply()
        reply: CreateResult = await self.client.create(*arguments, **options)
        self._note(reply)
        return reply

    async def create_stream(self, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        self._raw = _RawReply()
        async for item in self.client.create_stream(*arguments, **options):
            if isinstance(item, CreateResult):
                self._note(item)
                yield item
            elif not self._raw.is_thinking:
                yield item

    def _note(self, reply: CreateResult) -> None:
        self.has_replied = True
        self.words = without_reasoning(self._text_of(reply))
        self.finish_reason = self._finish_reason_of(reply)
        if self.is_cut_off and reply.finish_reason == "unknown":
            # A ChatCompletionCache stores this object, and has no raw reply when it repeats it.
            reply.finish_reason = "length"

    def _text_of(self, reply: CreateResult) -> str:
        if isinstance(reply.content, str):
            return reply.content
        if self._uses_raw_texts:
            return "".join(self._raw.texts)
        return (reply.thought or "") if self.shows_words else ""

    def _finish_reason_of(self, reply: CreateResult) -> str:
        if reply.finish_reason != "unknown":
            return reply.finish_reason
        if self._raw.has_openai_chunks and not self._raw.finish_reason:
            return "length"  # The stream was closed before its end, as a proxy may do.
        return self._raw.finish_reason.lower() or "unknown"

    # ---- Raw replies ----

    def _read_openai_chunk(self, chunk: Any) -> None:
        self._raw.has_openai_chunks = True
        if chunk.choices and chunk.choices[0].finish_reason:
            self._raw.finish_reason = chunk.choices[0].finish_reason

    def _read_anthropic_event(self, event: Any) -> None:
        """Take one event of a stream, or a whole message."""
        delta = getattr(event, "delta", event)
        self._raw.is_thinking = getattr(delta, "type", None) == "thinking_delta"
        if getattr(delta, "stop_reason", None):
            self._raw.finish_reason = delta.stop_reason
        for piece in getattr(event, "content", None) or [delta]:
            if getattr(piece, "type", None) in ("text", "text_delta"):
                self._raw.texts.append(piece.text)
