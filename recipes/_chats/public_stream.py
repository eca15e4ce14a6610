"""What the person may see of a turn. This is the allow-list, and all else is private:

- each participant's Response.chat_message, in nested teams too;
- the words that come with a handoff to the person, or with a call that waits for approval;
- Magentic-One's final answer;
- an assistant's own chunks.

None of these shows a model's reasoning. A team's stream does not say who is within whom, so this
wraps each participant.
"""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, aclosing
from typing import Any

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import (
    AssistantAgent,
    CodeExecutorAgent,
    MessageFilterAgent,
    SocietyOfMindAgent,
    UserProxyAgent,
)
from autogen_agentchat.base import Response
from autogen_agentchat.teams import MagenticOneGroupChat
from autogen_core import Image
from autogen_core.models import AssistantMessage, FunctionExecutionResult

from _state_persistence.autogen_internals.agents import handoff_texts_of
from _state_persistence.autogen_internals.classes import kinds
from _state_persistence.autogen_internals.model_clients import model_client_of, using_model_client
from _state_persistence.autogen_internals.runs import on_final_answer, put_into
from _state_persistence.autogen_internals.teams import containers_of, manager_of
from _state_persistence.live_tree import Node
from _state_persistence.repair import reject_lone_surrogates
from _state_persistence.saved_tree import Json

from .._approvals.unfinished_turn import (
    WAITING,
    is_a_refusal,
    pending_calls,
    unfinished_agents,
    without_denial_reasons,
)
from .reasoning import ChunksWithoutReasoning, without_reasoning
from .redaction import (
    error_without_api_keys,
    log_failure,
    start_of_an_api_key,
    words_without_api_keys,
)
from .watched_model import WatchedModel, thoughts_are_words

Emit = Callable[[str, dict[str, Any]], None]  # Takes an event's name and its data.
_CAUGHT_ERRORS = {  # These agents give an error as their answer, after these words.
    "OpenAIAgent": "Error generating response: ",
    "FileSurfer": "File surfing error:",
    "MultimodalWebSurfer": "Web surfing error:",
}
WITH_A_MODEL = (AssistantAgent, CodeExecutorAgent, SocietyOfMindAgent)


def speakers(tree: Node) -> list[Node]:
    """Return the agents that take part, and not those within a tool, a society or a filter."""
    return [node for node in tree.walk(_is_a_team) if not node.is_team]


def handoff_names(tree: Node) -> set[str]:
    """Return the names of the agents. A handoff to any other name goes to the person."""
    return {node.name for node in speakers(tree) if not isinstance(node.target, UserProxyAgent)}


def unwrapped(node: Node) -> Node:
    """Return the agent within a filter, which passes on all that this agent says."""
    return unwrapped(node.children[0]) if isinstance(node.target, MessageFilterAgent) else node


def _is_a_team(node: Node) -> bool:
    return node.is_team


class PublicMessageFilter(ExitStack):
    """Emits what a target says in public during one run. A message's words can be empty."""

    def __init__(self, tree: Node, emit: Emit, has_decided: bool) -> None:
        super().__init__()
        self.tree = tree
        self.emit = emit
        # After a decision, the person has already seen the words of the paused reply.
        self.has_decided = has_decided
        self.agents = handoff_names(tree)
        self.lone: _Speaker | None = None
        self.callback(setattr, self, "lone", None)  # Break the reference cycle with the _Speaker.

    async def attach(self) -> None:
        if not self.tree.is_team:
            self.lone = _Speaker(self.tree, self)
        for team in filter(_is_a_team, self.tree.walk(_is_a_team)):
            containers = await containers_of(team.target)
            for member, container in zip(team.members, containers, strict=True):
                if not member.is_team:
                    put_into(container, _WatchedParticipant(_Speaker(member, self)))
            if isinstance(team.target, MagenticOneGroupChat):
                await self._show_the_final_answer(team.target)

    async def take(self, item: Any) -> None:
        """Take each item of the run's stream. A team's items come through _WatchedParticipant."""
        if self.lone:
            self.lone.take(item)

    def end(self, messages: Any, stop_reason: str | None) -> None:
        """Take the run's result. A lone agent's Response is its last message."""
        if self.lone and stop_reason != WAITING:
            for message in messages[-1:]:
                if isinstance(message, chat.BaseChatMessage):
                    self.lone.answer(message)

    def watch_the_model_of(self, agent: Any) -> WatchedModel:
        """Start to watch the agent's replies. A custom agent may be shared, so it is left alone."""
        if not isinstance(agent, WITH_A_MODEL) or model_client_of(agent) is None:
            return WatchedModel(None)
        return self._watched(agent)

    def _watched(self, agent: Any) -> WatchedModel:
        model = WatchedModel(model_client_of(agent))
        self.enter_context(using_model_client(agent, model))
        return model

    def show(self, source: str, words: str, is_cut_off: bool, images: Sequence[Image] = ()) -> None:
        message = public_message(source, words_without_api_keys(words), images)
        self.emit("message", {**message, "cut_off": True} if is_cut_off else message)

    async def _show_the_final_answer(self, team: MagenticOneGroupChat) -> None:
        model = self._watched(await manager_of(team))
        await on_final_answer(
            team, lambda answer: self.show(answer.source, model.words, model.is_cut_off)
        )


class _Speaker:
    """Picks what is public from one agent's stream."""

    def __init__(self, node: Node, output: PublicMessageFilter) -> None:
        self.node = node
        self.output = output
        inner = unwrapped(node)
        self.name = inner.name
        models = [output.watch_the_model_of(each.target) for each in inner.walk()]
        self.model = models[0]
        self.inner_models = models[1:]
        self.is_an_assistant = isinstance(inner.target, AssistantAgent)
        # The failed calls of the agent's tools, and of its sub-agents' tools.
        self.failures: list[FunctionExecutionResult] = []
        within = {kind for each in inner.walk() for kind in kinds(each.target)}
        self.error_starts = tuple(_CAUGHT_ERRORS[kind] for kind in within & _CAUGHT_ERRORS.keys())
        self.open_calls = len(unfinished_agents(node))  # While a call is open, sub-agents speak.
        self.chunks = ChunksWithoutReasoning()
        self.held = ""  # What may be the start of an API key.

    def take(self, item: Any) -> None:
        """Take each item of the stream but the Response."""
        self._check(item)
        if isinstance(item, chat.ModelClientStreamingChunkEvent):
            is_its_own = item.source == self.name and not self.open_calls
            if is_its_own and self.is_an_assistant and self.model.shows_words:
                self._chunk(item.content)
            return
        self._end_the_chunks()
        if isinstance(item, chat.ToolCallRequestEvent) and item.source == self.name:
            if not self.open_calls and pending_calls(self.node):
                self.output.show(self.name, self.model.words, self.model.is_cut_off)
            self.open_calls += 1
        elif isinstance(item, chat.ToolCallExecutionEvent) and item.source == self.name:
            self.open_calls -= 1

    def answer(self, message: chat.BaseChatMessage) -> None:
        self._check(message)
        self._end_the_chunks()
        self.open_calls = 0
        beside = None
        if self.is_an_assistant and (self.model.has_replied or self.output.has_decided):
            beside = self.model.words
        words = words_of(message, self.node, self.output.agents, beside, self.failures)
        # A tool summary can hold a sub-agent's reply, which may have been cut off.
        is_a_summary = isinstance(message, chat.ToolCallSummaryMessage)
        models = [self.model, *self.inner_models] if is_a_summary else [self.model]
        images = images_in(message.content) if isinstance(message, chat.MultiModalMessage) else []
        is_cut_off = any(each.is_cut_off for each in models)
        self.output.show(message.source, words, is_cut_off, images)

    def _check(self, item: Any) -> None:
        """Fail the turn at once, before a guarded tool's save could store this item."""
        if isinstance(item, chat.ToolCallExecutionEvent):
            for result in filter(_has_failed, item.content):
                # AutoGen makes a sub-agent's model error a tool's result.
                if error_without_api_keys(result.content) != result.content:
                    raise RuntimeError(result.content)
                log_failure(f"The tool {result.name}", RuntimeError(result.content))
                self.failures.append(result)
        if isinstance(item, chat.TextMessage) and item.content.startswith(self.error_starts):
            raise RuntimeError(item.content.splitlines()[-1])
        if not isinstance(item, chat.ModelClientStreamingChunkEvent):
            reject_lone_surrogates(item.to_text())

    def _chunk(self, chunk: str) -> None:
        words = words_without_api_keys(self.held + self.chunks.take(chunk))
        self.held = start_of_an_api_key(words)
        if words != self.held or not chunk:
            self._emit_chunk(words.removesuffix(self.held))

    def _end_the_chunks(self) -> None:
        if rest := words_without_api_keys(self.held + self.chunks.rest(self.model.words)):
            self._emit_chunk(rest)
        self.chunks = ChunksWithoutReasoning()
        self.held = ""

    def _emit_chunk(self, words: str) -> None:
        self.output.emit("chunk", {"source": self.name, "content": words})


class _WatchedParticipant:
    """Wraps a team's participant, and shows its stream to a _Speaker."""

    def __init__(self, speaker: _Speaker) -> None:
        self._speaker = speaker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._speaker.node.target, name)

    async def on_messages_stream(self, *arguments: Any) -> AsyncIterator[Any]:
        async with aclosing(self._speaker.node.target.on_messages_stream(*arguments)) as stream:
            async for item in stream:
                if isinstance(item, Response):
                    self._speaker.answer(item.chat_message)
                else:
                    self._speaker.take(item)
                yield item


def _has_failed(result: FunctionExecutionResult) -> bool:
    return bool(result.is_error) and not is_a_refusal(result)


# ---- The words of a message ----


def words_of(
    message: chat.BaseChatMessage,
    node: Node,
    agents: set[str],
    beside: str | None = None,
    failures: Sequence[FunctionExecutionResult] = (),
) -> str:
    """Return what is public of an answer. `beside` is what its model wrote beside a handoff."""
    if isinstance(node.target, UserProxyAgent):
        return message.to_text()
    if isinstance(message, chat.ToolCallSummaryMessage):
        return _public_summary(message, node, failures)
    if not isinstance(message, chat.HandoffMessage):
        return without_reasoning(message.to_text())
    if message.target in agents:
        return ""
    words = _thought_within(message, node) if beside is None else beside
    return words if words.strip() else _own_text_of(message, node)


def words_of_a_thought(thought: str | None, node: Node) -> str:
    """Return what is public of a stored thought, which is AutoGen's word for text beside a call."""
    agent = unwrapped(node).target
    is_words = isinstance(agent, AssistantAgent) and thoughts_are_words(model_client_of(agent))
    return without_reasoning(thought) if thought and is_words else ""


def _public_summary(
    summary: chat.ToolCallSummaryMessage, node: Node, failures: Sequence[FunctionExecutionResult]
) -> str:
    """Return a tool summary without errors, reasons for denials, or the reasoning of sub-agents."""
    names = "|".join(re.escape(each.name) for each in node.walk())
    text = without_denial_reasons(summary.content, summary.results)
    own = list(filter(_has_failed, summary.results))
    if not all(result.content and result.content in text for result in own):
        return f"The tool {own[0].name} failed."  # A formatter has changed the error's text.
    errors = {
        result.content: f"The tool {result.name} failed."
        for result in [*failures, *own]
        if result.content
    }
    for result in summary.results:
        if _has_failed(result):
            public = errors[result.content]
        else:  # An AgentTool or a TeamTool puts a name before each answer.
            pieces = re.split(rf"((?:\A|\n\n)(?:{names}): )", result.content)
            public = "".join(map(without_reasoning, pieces))
            for error in errors if node.children else ():
                public = public.replace(error, errors[error])
        text = text.replace(result.content, public)
    return text


def _thought_within(handoff: chat.HandoffMessage, node: Node) -> str:
    for each in handoff.context:
        if isinstance(each, AssistantMessage) and each.source == handoff.source:
            thought = each.content if isinstance(each.content, str) else each.thought
            return words_of_a_thought(thought, node)
    return ""


def _own_text_of(handoff: chat.HandoffMessage, node: Node) -> str:
    """Return the text of Handoff(message=...). After bad arguments, `content` is an error."""
    text = handoff.content
    assistant = unwrapped(node).target
    if isinstance(assistant, AssistantAgent):
        texts = handoff_texts_of(assistant, handoff.target)
        text = texts[0] if texts and text not in texts else text
    return "" if text.startswith("Transferred to ") else without_reasoning(text)


# ---- A public message, as the record holds it ----


def public_message(source: str, words: str, images: Sequence[Image] = ()) -> Json:
    message: Json = {"source": source, "content": words}
    return {**message, "images": [image.data_uri for image in images]} if images else message


def without_images(message: Json) -> Json:
    """Return the message as an event or the web service gives it. Only a view has images."""
    return {name: value for name, value in message.items() if name != "images"}


def images_in(content: object) -> list[Image]:
    """Return the images in a message's content, which is a text or a list of parts."""
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, Image)]
