"""A model context for a chat that outgrows the model.

python -m state_persistence_recipes.long_history

It is also the example of a context that keeps something of its own, and saves it.
"""

import sys
import textwrap
from bisect import bisect_left
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.utils import content_to_str
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import (
    AssistantMessage,
    ChatCompletionClient,
    FunctionExecutionResultMessage,
    LLMMessage,
    SystemMessage,
    UserMessage,
)
from pydantic import BaseModel, NonNegativeInt

from _state_persistence.autogen_internals.contexts import messages_of
from _state_persistence.errors import LOG
from _state_persistence.repair import reject_lone_surrogates
from state_persistence import StandIn, ask, restore, run_program, snapshot

from ._chats.watched_model import WatchedModel

_TURNS_IN_A_REQUEST = 50
_GAP = "\n\n"
_INSTRUCTION = (
    "Summarize the conversation that follows, with its earlier summary if it has one. Keep every "
    "fact, decision and open question that a later turn may need. Reply with the summary only."
)
_SOME_ARE_MISSING = "Some messages of the conversation are missing here, and no summary has them."


class _SummaryCutOff(Exception):
    """The summarizer did not finish. The text is its finish reason."""


class _Summary(BaseModel):
    text: str
    covers: NonNegativeInt  # How many messages, from the first.

    def as_text(self) -> str:
        return f"Summary of the earlier conversation:\n{self.text}"


class RecentTurns(ChatCompletionContext):
    """Keeps every message. Shows the model the last turns, after a summary of the older ones."""

    is_library_class = True  # So a subclass needs a save_state for what it adds.

    def __init__(
        self,
        turns: int,
        summarizer: ChatCompletionClient | None = None,
        *,
        max_characters: int | None = None,
    ) -> None:
        if turns < 1:
            raise ValueError("turns must be at least 1, as it counts the turn in progress")
        if max_characters is not None and max_characters < 1:
            raise ValueError("max_characters must be at least 1, or None for no limit")
        super().__init__()
        self._turns = turns
        self.summarizer = summarizer
        self._max_characters = max_characters
        self._summary: _Summary | None = None

    async def get_messages(self) -> list[LLMMessage]:
        starts = _turn_starts(messages_of(self))
        first = self._first_that_fits(starts[-self._turns :][0], starts)
        if not self.summarizer:
            return self._window(first, starts)
        try:
            await self._summarize_up_to(first, starts, self.summarizer)
            shown = self._window(first, starts)
        except _SummaryCutOff as cut_off:  # The next request tries the summary again.
            shown = self._all_after_the_summary(starts, finish_reason=str(cut_off))
        return [_note(self._summary.as_text()), *shown] if self._summary else shown

    @property
    def _covered(self) -> int:
        """How many messages the summary covers."""
        return self._summary.covers if self._summary else 0

    def _all_after_the_summary(self, starts: list[int], finish_reason: str) -> list[LLMMessage]:
        """Return the messages that no summary covers, or else a note and the newest that fit."""
        first = self._first_that_fits(self._covered, starts)
        shown = self._window(first, starts)
        if first == self._covered:
            return shown
        LOG.warning(
            "The summary was cut off (finish reason: %s), and the model lacks %d messages that do "
            "not fit into max_characters. Let the summarizer write more tokens, or use another.",
            finish_reason,
            first - self._covered,
        )
        return [_note(_SOME_ARE_MISSING), *shown]

    def _first_that_fits(self, earliest: int, starts: list[int]) -> int:
        """Return where the window starts. Older turns leave first, and then older input."""
        limit = self._max_characters
        if limit is None:
            return earliest

        def fits(first: int) -> bool:
            return sum(map(_length, self._window(first, starts))) <= limit

        inputs = _inputs(messages_of(self), starts[-1], len(messages_of(self)))
        after_older_inputs = [index + 1 for index in inputs[:-1]]
        cuts = [earliest, *(cut for cut in starts + after_older_inputs if cut > earliest)]
        # The last cut keeps only the newest input and what follows it, whether that fits or not.
        return cuts[bisect_left(cuts[:-1], True, key=fits)]

    def _window(self, first: int, starts: list[int]) -> list[LLMMessage]:
        messages = messages_of(self)
        current = max(first, starts[-1])
        shown = _without_memory(messages[first:current]) + _with_newest_memory(messages[current:])
        end_of_turn = next((start for start in starts if start > first), len(messages))
        if _inputs(messages, first, end_of_turn):
            return shown
        # The agent went on with no new input, and some models reject a request that has none first.
        return [messages[index] for index in _inputs(messages, 0, first)[-1:]] + shown

    async def _summarize_up_to(
        self, first: int, starts: list[int], summarizer: ChatCompletionClient
    ) -> None:
        """Extend the summary to the window's first message, by a batch of turns at a time."""
        turn_ends = [start for start in starts if start < first] + [first]
        uncovered = [end for end in turn_ends if end > self._covered]
        for place in range(0, len(uncovered), _TURNS_IN_A_REQUEST):
            end = uncovered[place : place + _TURNS_IN_A_REQUEST][-1]
            batch = messages_of(self)[self._covered : end]
            summary = self._summary
            for piece in _pieces(batch, self._max_characters or sys.maxsize):
                summary = _Summary(text=await _summarize(summarizer, summary, piece), covers=end)
            self._summary = summary  # Keep it only now that all pieces are summarized.

    async def clear(self) -> None:
        await super().clear()
        self._summary = None

    async def save_state(self) -> Mapping[str, Any]:
        state = dict(await super().save_state())
        if self.summarizer or self._summary:
            state["summary"] = self._summary.model_dump() if self._summary else None
        return state

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """Load the messages and the summary. A state of AutoGen's own contexts loads too."""
        summary = _Summary.model_validate(state["summary"]) if state.get("summary") else None
        if summary and summary.covers > len(state["messages"]):
            raise ValueError("the summary covers more messages than there are")
        await super().load_state(state)
        self._summary = summary


def _note(text: str) -> UserMessage:
    # Not a system message: a summary holds users' words, which must not become instructions.
    return UserMessage(content=text, source="summary")


def _turn_starts(messages: list[LLMMessage]) -> list[int]:
    starts = [0]
    replier = None
    for index, (last, following) in enumerate(pairwise(messages), 1):
        if isinstance(last, AssistantMessage):
            replier = last.source
        is_text_reply = isinstance(last, AssistantMessage) and isinstance(last.content, str)
        is_result = isinstance(last, FunctionExecutionResultMessage)
        if (is_text_reply or is_result) and not _goes_on(following, replier, is_result):
            starts.append(index)
    return starts


def _goes_on(following: LLMMessage, replier: str | None, after_result: bool) -> bool:
    """Return whether the message belongs with the reply or the tool result before it."""
    if isinstance(following, AssistantMessage):
        return after_result and following.source == replier
    if isinstance(following, UserMessage):
        # A handoff comes after its sender's own calls or thought. Together they are one input.
        return following.source == replier
    return isinstance(following, FunctionExecutionResultMessage)


def _inputs(messages: list[LLMMessage], start: int, end: int) -> list[int]:
    """Return where each input ends. A handoff's calls come before its own message."""
    return [index for index in range(start, end) if isinstance(messages[index], UserMessage)]


def _texts(message: LLMMessage) -> list[str]:
    thought = getattr(message, "thought", None)
    content = content_to_str(message.content)
    return [thought, content] if thought else [content]


def _length(message: LLMMessage) -> int:
    return sum(map(len, _texts(message)))


def _without_memory(messages: list[LLMMessage]) -> list[LLMMessage]:
    """Leave out the system messages, which a memory adds to the context on each turn."""
    return [message for message in messages if not isinstance(message, SystemMessage)]


def _with_newest_memory(turn: list[LLMMessage]) -> list[LLMMessage]:
    """Keep only the memory's last text. A turn that was tried again has a copy for each try."""
    newest = 0
    for index, (last, following) in enumerate(pairwise(turn), 1):
        if isinstance(following, SystemMessage) and not isinstance(last, SystemMessage):
            newest = index
    return _without_memory(turn[:newest]) + turn[newest:]


def _pieces(messages: list[LLMMessage], limit: int) -> list[str]:
    """Split the messages into texts, so that the summarizer needs neither tools nor images."""
    wrapper = textwrap.TextWrapper(limit, expand_tabs=False, replace_whitespace=False)
    lines = []
    for message in _without_memory(messages):
        for text in _texts(message):
            line = f"{getattr(message, 'source', 'tool')}: {text}"
            lines += [line] if len(line) <= limit else wrapper.wrap(line)

    pieces: list[list[str]] = []
    room = -1
    for line in lines:
        if len(line) > room:
            pieces.append([])
            room = limit
        pieces[-1].append(line)
        room -= len(line) + len(_GAP)
    return [_GAP.join(piece) for piece in pieces]


async def _summarize(summarizer: ChatCompletionClient, earlier: _Summary | None, piece: str) -> str:
    """Return the new summary, without the summarizer's reasoning. Raise unless it is whole."""
    content = earlier.as_text() + _GAP + piece if earlier else piece
    request: list[LLMMessage] = [
        SystemMessage(content=_INSTRUCTION),
        UserMessage(content=content, source="user"),
    ]
    model = WatchedModel(summarizer)
    result = await model.create(request)
    if model.is_cut_off:
        raise _SummaryCutOff(model.finish_reason)
    if not isinstance(result.content, str) or not model.words.strip():
        raise ValueError("the summarizer sent no summary")
    reject_lone_surrogates(model.words)
    return model.words


async def _main() -> None:
    print("Using an offline stand-in, not a real model.")
    model = StandIn([])
    first = AssistantAgent("assistant", model)
    for text in ["My favorite color is vermilion.", *["Nice weather today."] * 29]:
        await first.model_context.add_message(UserMessage(content=text, source="user"))
        await first.model_context.add_message(AssistantMessage(content="Yes.", source="assistant"))
    data = await snapshot(first)
    print("A chat of 30 turns was saved. Its first turn names a color.")

    for title, summarizer in [("The last 3 turns", None), ("With a summarizer", model)]:
        context = RecentTurns(3, summarizer)
        agent = AssistantAgent("assistant", model, model_context=context)
        await restore(agent, data)
        print(f"\n--- {title} ---\nuser: What is my favorite color?")
        print(f"assistant: {await ask(agent, 'What is my favorite color?')}")
        shown = await context.get_messages()
        kept = (await context.save_state())["messages"]
        print(f"The context shows {len(shown)} messages, and keeps {len(kept)}.")


if __name__ == "__main__":
    run_program(_main())
