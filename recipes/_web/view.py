"""What the person may see of a turn. This is the allow-list, and all else is private:

- each participant's Response.chat_message, in nested teams too;
- Magentic-One's final answer;
- an assistant's own chunks, without its reasoning.

A team's stream does not say who is within whom. So this listens at each participant's seat.
"""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import AssistantAgent, MessageFilterAgent, UserProxyAgent
from autogen_agentchat.base import Response
from autogen_agentchat.teams import BaseGroupChat, MagenticOneGroupChat
from autogen_core.models import AssistantMessage

from _state_persistence.autogen_internals.agents import model_client_of, wrapped_agent_of
from _state_persistence.autogen_internals.clients import has_thinking_on
from _state_persistence.autogen_internals.runs import on_final_answer, wrap_seated_agents
from _state_persistence.targets import everyone
from _state_persistence.text import reject_lone_surrogates

from .._approvals.steps import unfinished_agents
from .api_keys import (
    clients_within,
    error_without_keys,
    overlap,
    start_of_a_key,
    words_without_keys,
)

Emit = Callable[[str, dict[str, Any]], None]  # Takes an event's name and its data.
_OPENS, _CLOSES = "<think>", "</think>"


def speakers(target: Any) -> list[Any]:
    """The agents that take part, and not those who work within a tool, a society or a filter."""
    outermost = everyone(target, lambda each: isinstance(each, BaseGroupChat))
    return [each for each in outermost if not isinstance(each, BaseGroupChat)]


def handoff_names(target: Any) -> set[str]:
    """A handoff to any other name is one to the person."""
    return {each.name for each in speakers(target) if not isinstance(each, UserProxyAgent)}


def unwrapped(agent: Any) -> Any:
    """A filter passes on all that its agent says, under that agent's name."""
    return unwrapped(wrapped_agent_of(agent)) if isinstance(agent, MessageFilterAgent) else agent


async def watch(team: BaseGroupChat, emit: Emit, agents: set[str]) -> None:
    """From now on, emit what the team's participants say in public."""
    for each in everyone(team, lambda each: isinstance(each, BaseGroupChat)):
        if isinstance(each, BaseGroupChat):
            await wrap_seated_agents(each, lambda agent: _Watched(Speaker(agent, emit, agents)))
        if isinstance(each, MagenticOneGroupChat):
            await on_final_answer(
                each, lambda said: _emit_message(emit, said.source, said.to_text())
            )


def _emit_message(emit: Emit, source: str, words: str) -> None:
    if words.strip():
        emit("message", {"source": source, "content": words_without_keys(words)})


class Speaker:
    """Picks what is public from one agent's stream."""

    def __init__(self, agent: Any, emit: Emit, agents: set[str]) -> None:
        self.agent, self.emit, self.agents = agent, emit, agents
        self.name = unwrapped(agent).name
        self.shows_chunks = shows_thoughts(agent)
        self.open_calls = len(unfinished_agents(agent))  # While there is one, sub-agents speak.
        self.reasoning = _Reasoning()
        self.held = ""  # What may be the start of a key.

    def hear(self, item: Any) -> None:
        """Call it for each item of the stream but the Response."""
        _check(item)
        if isinstance(item, chat.ModelClientStreamingChunkEvent):
            if self.shows_chunks and not self.open_calls and item.source == self.name:
                self._chunk(self.reasoning.without(item.content))
            return
        self._end_the_chunks()
        if isinstance(item, chat.ToolCallRequestEvent) and item.source == self.name:
            self.open_calls += 1
        elif isinstance(item, chat.ToolCallExecutionEvent) and item.source == self.name:
            self.open_calls -= 1

    def answer(self, message: chat.BaseChatMessage) -> None:
        _check(message)
        self._end_the_chunks()
        self.open_calls = 0
        _emit_message(self.emit, message.source, words_of(message, self.agent, self.agents))

    def _chunk(self, text: str | None) -> None:
        if text is None:
            return
        words = words_without_keys(self.held + text)
        self.held = start_of_a_key(words)
        if words != self.held or not words:
            self.emit("chunk", {"source": self.name, "content": words.removesuffix(self.held)})

    def _end_the_chunks(self) -> None:
        if rest := self.held + self.reasoning.rest():
            self.emit("chunk", {"source": self.name, "content": rest})
        self.reasoning, self.held = _Reasoning(), ""


class _Watched:
    """Stands in an agent's seat, and is that agent in all else."""

    def __init__(self, speaker: Speaker) -> None:
        self._speaker = speaker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._speaker.agent, name)

    async def on_messages_stream(self, *arguments: Any) -> AsyncIterator[Any]:
        async with aclosing(self._speaker.agent.on_messages_stream(*arguments)) as stream:
            async for item in stream:
                if isinstance(item, Response):
                    self._speaker.answer(item.chat_message)
                else:
                    self._speaker.hear(item)
                yield item


def _check(item: Any) -> None:
    """Fail the turn at once, before a guarded tool's save could store this."""
    if isinstance(item, chat.ToolCallExecutionEvent):
        for result in item.content:  # AutoGen makes a sub-agent's model error a tool's result.
            if result.is_error and error_without_keys(result.content) != result.content:
                raise RuntimeError(result.content)
    if not isinstance(item, chat.ModelClientStreamingChunkEvent):
        reject_lone_surrogates(item.to_text())


# ---- Words and thoughts ----


def words_of(message: chat.BaseChatMessage, agent: Any, agents: set[str]) -> str:
    if not isinstance(message, chat.HandoffMessage) or isinstance(agent, UserProxyAgent):
        return message.to_text()
    if message.target in agents:
        return ""
    for each in message.context:
        if isinstance(each, AssistantMessage) and each.source == message.source:
            thought = each.content if isinstance(each.content, str) else each.thought
            if words := words_beside_a_handoff(thought, agent):
                return words
    return "" if message.content.startswith("Transferred to ") else message.content


def words_beside_a_handoff(thought: str | None, agent: Any) -> str:
    """What the model wrote beside its call, which AutoGen calls a thought."""
    if not (thought and shows_thoughts(agent)):
        return ""
    words = re.sub(rf"{_OPENS}.*?({_CLOSES}\s*|\Z)", "", thought, flags=re.DOTALL)
    return words if words.strip() else ""


def shows_thoughts(agent: Any) -> bool:
    """With thinking on, Anthropic's client gives that as chunks and as the thought, unmarked."""
    if not isinstance(assistant := unwrapped(agent), AssistantAgent):
        return False
    return not any(map(has_thinking_on, clients_within(model_client_of(assistant))))


class _Reasoning:
    """Takes <think>...</think> out of one reply's chunks. A tag can be split over several."""

    def __init__(self) -> None:
        self.is_within = False
        self.held = ""  # What may be the start of a tag.

    def without(self, chunk: str) -> str | None:
        """What to send for the chunk, or None."""
        text, shown = self.held + chunk, ""
        while (tag := _CLOSES if self.is_within else _OPENS) in text:
            before, _, text = text.partition(tag)
            shown += "" if self.is_within else before
            self.is_within = not self.is_within
        self.held = overlap(text, tag)
        shown += "" if self.is_within else text.removesuffix(self.held)
        return shown if shown or not (chunk or self.is_within) else None

    def rest(self) -> str:
        return "" if self.is_within else self.held
