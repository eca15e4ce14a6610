"""The public messages of a state that the record does not cover, as far as they can be told.

A state does not mark what was public. So this goes by names, and leaves out each that is in doubt.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import (
    SocietyOfMindAgent,
    UserProxyAgent,
)
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat
from autogen_core import Image

from _state_persistence.autogen_internals.agents import handoff_targets_of
from _state_persistence.autogen_internals.classes import is_autogens
from _state_persistence.autogen_internals.contexts import initial_messages_of
from _state_persistence.autogen_internals.teams import (
    participants_of,
    speaking_name_of,
    thread_of,
)
from _state_persistence.history import EMPTY_REPLY
from _state_persistence.images import KeptImage
from _state_persistence.targets import everyone

from .._approvals.agent import PausingAgent
from .._database.chats import Json
from .api_keys import knowing_the_keys_of, words_without_keys
from .messages import images_in, public_message
from .reasoning import without_reasoning
from .speakers import WITH_A_MODEL, handoff_names, speakers, unwrapped, words_of, words_of_a_thought

# Any other class may have put inner messages beside its reply.
_KNOWN = (*WITH_A_MODEL, UserProxyAgent)
_Said = Iterator[tuple[str, str, list[Image]]]  # Each has its source, its words and its images.


async def messages_in_the_state(target: ChatAgent | Team) -> list[Json]:
    """Return the public messages. A tool's summary is never rebuilt, as it may be private."""
    return _public(target, await _history(target))


class Follower:
    """Finds the public messages that a db_session block adds to a chat."""

    def __init__(self, target: ChatAgent | Team, stored: "_Reading") -> None:
        self.target = target
        self._stored = self._last_read = stored

    @classmethod
    async def of(cls, target: ChatAgent | Team) -> "Follower":
        return cls(target, await _read(target))

    async def news(self) -> list[Json] | None:
        """Return the messages since the last save, or None if an earlier one has changed."""
        old, new = self._stored, await _read(self.target)
        self._last_read = new
        is_unchanged = new.dumps[: len(old.dumps)] == old.dumps and old.texts <= new.texts
        return new.public[len(old.public) :] if is_unchanged else None

    def stored(self) -> None:
        """Note that the last news are in the record."""
        self._stored = self._last_read


class _Reading(NamedTuple):
    public: list[Json]
    dumps: list[Any]  # Of all messages, also the private ones.
    texts: set[str]  # Of a custom agent's state, in which we cannot tell the messages.


async def _read(target: ChatAgent | Team) -> _Reading:
    history = await _history(target)
    with knowing_the_keys_of(target):
        public = _public(target, history)
    if isinstance(target, BaseGroupChat):
        return _Reading(public, [each.dump() for each in history], set())
    if isinstance(agent := unwrapped(target), WITH_A_MODEL):
        return _Reading(public, history, set())
    return _Reading(public, [], set(_texts_in(await agent.save_state())))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)


def _public(target: ChatAgent | Team, history: list[Any]) -> list[Json]:
    if isinstance(target, BaseGroupChat):
        said = _of_a_team(target, history)
    else:
        said = _of_a_lone_agent(unwrapped(target), history)
    return [
        public_message(source, words_without_keys(words), images)
        for source, words, images in said
        if images or (words.strip() and words != EMPTY_REPLY)
    ]


def _of_a_team(team: Any, thread: list[Any]) -> _Said:
    sure, agents = _sure_speakers(team), handoff_names(team)
    in_tools = {speaking_name_of(inner) for each in sure.values() for inner in _within(each)}
    open_calls: Counter[str] = Counter()
    for message in thread:
        source = message.source
        if isinstance(message, chat.ToolCallRequestEvent) and source in agents | sure.keys():
            open_calls[source] += 1
        elif isinstance(message, chat.ToolCallExecutionEvent):
            open_calls -= Counter([source])
        elif not isinstance(message, chat.BaseChatMessage):
            continue
        elif open_calls and source in {"user", *in_tools, *open_calls}:
            continue  # A tool passes its task on under the name user.
        elif source in sure:
            yield source, words_of(message, sure[source], agents), []
        elif source == "user":
            yield _of_the_person(message)


def _of_the_person(message: chat.BaseChatMessage) -> tuple[str, str, list[Image]]:
    if isinstance(message, chat.MultiModalMessage):
        return "user", _text_in(message.content), images_in(message.content)
    context = message.context if isinstance(message, chat.HandoffMessage) else []
    photos = [each.content for each in context if getattr(each, "source", None) == "user"]
    return "user", message.to_text(), [image for each in photos for image in images_in(each)]


def _text_in(parts: list[Any]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def _sure_speakers(team: Any) -> dict[str, Any]:
    """Return the agents whose names are in no doubt. A nested society leaves its members' words."""
    agents = [unwrapped(each) for each in speakers(team)]
    direct = [unwrapped(each) for each in participants_of(team)]
    in_doubt = set()
    for agent in agents:
        if not isinstance(agent, _KNOWN):
            in_doubt.add(agent.name)
        elif isinstance(agent, SocietyOfMindAgent) and agent not in direct:
            in_doubt.update(map(speaking_name_of, _within(agent)))
    return {agent.name: agent for agent in agents if agent.name not in in_doubt}


def _within(agent: Any) -> list[Any]:
    return list(everyone(agent))[1:]


async def _history(target: ChatAgent | Team) -> list[Any]:
    """Return a team's thread, or the dumps of a lone agent's context without its own examples."""
    if isinstance(target, BaseGroupChat):
        return list(await thread_of(target))
    if not isinstance(agent := unwrapped(target), WITH_A_MODEL):
        return []
    history = list((await agent.model_context.save_state()).get("messages", []))
    initial = initial_messages_of(agent.model_context)
    has_examples = history[: len(initial)] == [message.model_dump() for message in initial]
    return history[len(initial) :] if has_examples else history


def _of_a_lone_agent(agent: Any, history: list[dict[str, Any]]) -> _Said:
    def is_from(message: dict[str, Any], kind: str, source: str) -> bool:
        return (message.get("type"), message.get("source")) == (kind, source)

    # A subclass with its own stream may have hidden a part of what its model wrote.
    shows_its_replies = all(
        is_autogens(method) or method is PausingAgent.on_messages_stream
        for method in (type(agent).on_messages_stream, type(agent).run_stream)
    )
    for message, following in zip(history, [*history[1:], {}], strict=False):
        content = message["content"]
        if is_from(message, "UserMessage", "user") and isinstance(content, str):
            yield "user", content, []
        elif is_from(message, "UserMessage", "user"):
            images = [KeptImage(part["data"]) for part in content if isinstance(part, dict)]
            yield "user", _text_in(content), [*images]
        elif not (shows_its_replies and is_from(message, "AssistantMessage", agent.name)):
            continue
        elif isinstance(content, list):
            if any(call["name"] in handoff_targets_of(agent) for call in content):
                yield agent.name, words_of_a_thought(message["thought"], agent), []
        elif not is_from(following, "UserMessage", agent.name):  # Else code, and then its output.
            yield agent.name, without_reasoning(content), []
