"""Take a model's reasoning out of its reply, and leave a reply that only quotes a tag whole."""

import re

from .api_keys import overlap

_OPENS, _CLOSES = "<think>", "</think>"
_BLOCK = rf"{_OPENS}.*?(?:{_CLOSES}|\Z)"
_OPENING_BLOCKS = re.compile(rf"(?:\s*{_BLOCK})+\s*", re.DOTALL)
_FENCE = re.compile(
    r"[ \t>]*(?:(?:[-*+]|[0-9]+[.)]) +)?(`{3,}(?=[^`]*$)|~{3,})"
)  # Also within a list.
_AFTER_A_WORD = re.compile(rf"\w {_CLOSES}\s*\Z")


def without_reasoning(text: str) -> str:
    """Return the text without a think block that opens it.

    Some servers put <think> into the prompt. So this also takes out all before the first </think>
    that ends a line outside a code fence.
    """
    if opening := _OPENING_BLOCKS.match(text):
        return text[opening.end() :]
    if _CLOSES not in text:
        return text
    lines, fence, has_an_opening = text.splitlines(keepends=True), "", False
    for number, line in enumerate(lines):
        # As a word of a sentence, it is quoted if it ends the reply, or if <think> was named too.
        has_an_opening |= _OPENS in line
        is_quoted = _AFTER_A_WORD.search(line) and (has_an_opening or line.endswith(_CLOSES))
        if not fence and line.rstrip().endswith(_CLOSES) and not is_quoted:
            return "".join(lines[number + 1 :]).lstrip()
        if (mark := _FENCE.match(line)) and mark[1].startswith(fence):
            fence = "" if fence else mark[1]
    return text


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
