"""Tell what a model wrote for the person from its reasoning."""

import re
from collections.abc import AsyncIterator
from typing import Any

from autogen_core.models import CreateResult

from _state_persistence.autogen_internals.model_clients import (
    clients_within,
    is_anthropics,
    thinking_of,
    with_raw_replies,
)

from .redaction import overlap

_OPENS, _CLOSES = "<think>", "</think>"
_BLOCK = rf"{_OPENS}.*?(?:{_CLOSES}|\Z)"
_OPENING_BLOCKS = re.compile(rf"(?:\s*{_BLOCK})+\s*", re.DOTALL)
_QUOTED = re.compile(
    r"(`{3,}|~{3,}).*?(?:\1|\Z)|`[^`\n]*`"  # Code.
    r"|[\"'“‘]</?think>[\"'”’]"
    r"|(?<=\w )</think>(?= +\w|[.,;:!?)]|\Z)",  # A word of a sentence.
    re.DOTALL,
)


def without_reasoning(text: str) -> str:
    """Return the text without a think block that opens it.

    Some servers put <think> into the prompt. So this also takes out all before a first </think>
    that has no opening tag and is not quoted.
    """
    if opening := _OPENING_BLOCKS.match(text):
        return text[opening.end() :]
    if _CLOSES not in text:
        return text
    unquoted = _QUOTED.sub(lambda quoted: " " * len(quoted[0]), text)
    before, tag, after = unquoted.partition(_CLOSES)
    return text[len(text) - len(after) :].lstrip() if tag and _OPENS not in before else text


class ChunksWithoutReasoning:
    """Does the same to one reply's chunks, as far as it can. A tag can be split over several.

    OpenAI's client can also put reasoning into the middle of a stream, between the same tags. So
    from a later <think> on, this holds the chunks back until the whole reply shows what it was.
    """

    def __init__(self) -> None:
        self.held: list[str] = []  # From a <think> on.
        self.tail = ""  # What may be the start of a tag.
        self.is_within = False  # A block that opens the reply.
        self.has_shown = False
        self.had_a_block = False

    def take(self, chunk: str) -> str:
        """Return what may be sent now."""
        if self.held:
            self.held.append(chunk)
            return ""
        text, self.tail = self.tail + chunk, ""
        if not self.has_shown:
            text = self._after_the_opening_blocks(text)
        shown, tag, rest = text.partition(_OPENS)
        if tag:
            self.held.append(tag + rest)
        elif shown:
            self.tail = overlap(shown, _OPENS)
            shown = shown.removesuffix(self.tail)
        self.has_shown |= bool(shown.strip())
        return shown

    def rest(self, words: str) -> str:
        """Return what is left to send, now that the reply's public `words` are known."""
        if self.is_within:  # OpenAI's client does not always close its tag.
            return words
        held = "".join(self.held) + self.tail
        return held if words.endswith(held) else re.sub(_BLOCK, "", held, flags=re.DOTALL)

    def _after_the_opening_blocks(self, text: str) -> str:
        while self.is_within or text.lstrip().startswith(_OPENS):
            _, tag, after = text.partition(_CLOSES)
            self.is_within, self.had_a_block = not tag, True
            if self.is_within:
                self.tail = overlap(text, _CLOSES)
                return ""
            text = after
        return text.lstrip() if self.had_a_block else text


# ---- A model's replies, of which an agent passes on only a part ----
_CUT_OFF = ("length", "content_filter", "refusal", "model_context_window_exceeded")


def thoughts_are_words(model: object) -> bool:
    """Return whether the client's chunks, and its thought beside a call, never hold thinking.

    Anthropic's client does not mark thinking, and Claude can think without being asked to.
    """
    return all(
        thinking_of(each) == "disabled" for each in clients_within(model) if is_anthropics(each)
    )


class WatchedModel:
    """Wraps a model client, and records its last reply's visible text and finish reason."""

    def __init__(self, client: Any) -> None:
        self.words = ""  # The reply, or what the model wrote beside its calls.
        self.is_cut_off = False
        self.has_replied = False
        # With raw replies, we can tell the thinking that nobody asked for from the text.
        self._reads_raw = is_anthropics(client) and thinking_of(client) in (
            None,
            "disabled",
        )
        self.client = with_raw_replies(client, self._read_raw) if self._reads_raw else client
        self.shows_words = self._reads_raw or thoughts_are_words(client)
        self._forget_the_raw_reply()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.client, name)

    async def create(self, *arguments: Any, **options: Any) -> CreateResult:
        self._forget_the_raw_reply()
        return self._noted(await self.client.create(*arguments, **options))

    async def create_stream(self, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        self._forget_the_raw_reply()
        async for item in self.client.create_stream(*arguments, **options):
            if isinstance(item, CreateResult):
                yield self._noted(item)
            elif not self._is_thinking:
                yield item

    def _noted(self, reply: CreateResult) -> CreateResult:
        if isinstance(reply.content, str):
            text = reply.content
        elif self._reads_raw:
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

    def _read_raw(self, raw: Any) -> None:
        """Take a whole message, or one event of a stream."""
        delta = getattr(raw, "delta", raw)
        self._is_thinking = getattr(delta, "type", None) == "thinking_delta"
        self._stop_reason = getattr(delta, "stop_reason", None) or self._stop_reason
        for piece in getattr(raw, "content", None) or [delta]:
            if getattr(piece, "type", None) in ("text", "text_delta"):
                self._texts.append(piece.text)
