"""What a model's reply says, of which an agent passes on only a part."""

from collections.abc import AsyncIterator
from typing import Any

from autogen_core.models import CreateResult

from _state_persistence.autogen_internals.clients import (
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


class WatchedModel:
    """Stands in for one agent's model client, and notes what its last reply said in public."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.words = ""  # The reply, or what the model wrote beside its calls.
        self.is_cut_off = False
        self.has_replied = False
        # With raw replies, we can tell the thinking that nobody asked for from the text.
        self._hears_raw = is_anthropics(client) and thinking_of(client) in (None, "disabled")
        self._inner = with_raw_replies(client, self._hear) if self._hears_raw else client
        self.shows_words = self._hears_raw or thoughts_are_words(client)
        self._forget_the_raw_reply()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.client, name)

    async def create(self, *arguments: Any, **options: Any) -> CreateResult:
        self._forget_the_raw_reply()
        return self._noted(await self._inner.create(*arguments, **options))

    async def create_stream(self, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        self._forget_the_raw_reply()
        async for item in self._inner.create_stream(*arguments, **options):
            if isinstance(item, CreateResult):
                yield self._noted(item)
            elif not self._is_thinking:
                yield item

    def _noted(self, reply: CreateResult) -> CreateResult:
        if isinstance(reply.content, str):
            text = reply.content
        elif self._hears_raw:
            text = "".join(self._texts)
        else:
            text = (reply.thought or "") if self.shows_words else ""
        self.words, self.has_replied = without_reasoning(text), True
        self.is_cut_off = reply.finish_reason in _CUT_OFF or self._stop_reason in _CUT_OFF
        return reply

    # ---- Anthropic's raw replies ----

    def _forget_the_raw_reply(self) -> None:
        self._texts: list[str] = []
        self._stop_reason: str | None = None
        self._is_thinking = False

    def _hear(self, raw: Any) -> None:
        """Take a whole message, or one event of a stream."""
        delta = getattr(raw, "delta", raw)
        self._is_thinking = getattr(delta, "type", None) == "thinking_delta"
        self._stop_reason = getattr(delta, "stop_reason", None) or self._stop_reason
        for piece in getattr(raw, "content", None) or [delta]:
            if getattr(piece, "type", None) in ("text", "text_delta"):
                self._texts.append(piece.text)
