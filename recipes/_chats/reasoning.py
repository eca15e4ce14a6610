"""Tell what a model wrote for the person from its reasoning."""

import re

from .redaction import overlap

# A block under any of these names is reasoning, if the block opens the reply.
_NAMES = ("think", "thinking", "thought")
_OPENING_TAG = re.compile(rf"\s*<({'|'.join(_NAMES)})>")
_OPENING_BLOCKS = re.compile(rf"(?:{_OPENING_TAG.pattern}.*?(?:</\1>|\Z))+\s*", re.DOTALL)
# Servers and OpenAI's client write these tags themselves, so they can also stand elsewhere.
_OPENS = "<think>"
_CLOSES = "</think>"
_THINK_BLOCK = re.compile(rf"{_OPENS}.*?(?:{_CLOSES}|\Z)", re.DOTALL)
_QUOTED = re.compile(
    r"(`{3,}|~{3,}).*?(?:\1|\Z)|`[^`\n]*`"  # Code.
    r"|[\"'“‘]</?think>[\"'”’]"
    r"|(?<=\w )</think>(?= +\w|[.,;:!?)]|\Z)",  # A word of a sentence.
    re.DOTALL,
)


def without_reasoning(text: str) -> str:
    """Return the text without the blocks of reasoning that open it.

    Some servers put <think> into the prompt. So this also takes out all before a first </think>
    that has no opening tag and is not quoted.
    """
    if opening := _OPENING_BLOCKS.match(text):
        return text[opening.end() :]
    if _CLOSES not in text:
        return text
    unquoted = _QUOTED.sub(lambda quoted: " " * len(quoted[0]), text)
    before, tag, _ = unquoted.partition(_CLOSES)
    if not tag or _OPENS in before:
        return text
    return text[len(before) + len(tag) :].lstrip()


class ChunksWithoutReasoning:
    """Takes the reasoning out of one reply's chunks. A tag can be split over several chunks.

    OpenAI's client can also put reasoning into the middle of a stream, between <think> tags. So
    from a later <think> on, this holds the chunks back until the whole reply shows what they were.
    """

    def __init__(self) -> None:
        self.held: list[str] = []  # The chunks from a later <think> on.
        self.tail = ""  # What may be the start of a tag.
        self.closing_tag = ""  # The tag that ends the opening block, while that block lasts.
        self.has_shown = False
        self.had_a_block = False

    def take(self, chunk: str) -> str:
        """Return what may be sent now."""
        if self.held:
            self.held.append(chunk)
            return ""
        text = self.tail + chunk
        self.tail = ""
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
        if self.closing_tag:  # OpenAI's client does not always close its tag.
            return words
        held = "".join(self.held) + self.tail
        return held if words.endswith(held) else _THINK_BLOCK.sub("", held)

    def _after_the_opening_blocks(self, text: str) -> str:
        """Return what follows the blocks. Keep a part of a tag in `tail`, for the next chunk."""
        while True:
            if self.closing_tag:
                if self.closing_tag not in text:
                    self.tail = overlap(text, self.closing_tag)
                    return ""
                text = text.partition(self.closing_tag)[2]
                self.closing_tag = ""
            opening = _OPENING_TAG.match(text)
            if not opening:
                break
            self.closing_tag = f"</{opening[1]}>"
            self.had_a_block = True
        if self.had_a_block:
            text = text.lstrip()
        if _may_become_an_opening_tag(text):
            self.tail = text
            return ""
        return text


def _may_become_an_opening_tag(text: str) -> bool:
    start = text.lstrip()
    return bool(start) and any(f"<{name}>".startswith(start) for name in _NAMES)
