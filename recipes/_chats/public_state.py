"""The public messages of a state that the record does not cover, as far as they can be told.

A state does not mark what was public. So this goes by the speakers' names, and leaves out the
messages under a name that a private agent could also have.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import SocietyOfMindAgent, UserProxyAgent
from autogen_core import Image

from _state_persistence.autogen_internals.agents import handoff_targets_of
from _state_persistence.autogen_internals.classes import is_autogens
from _state_persistence.autogen_internals.contexts import initial_messages_in
from _state_persistence.autogen_internals.teams import message_factory_of, speaking_name_of
from _state_persistence.images import KeptImage, keeping_images
from _state_persistence.live_tree import Node
from _state_persistence.public_messages import said_in_public
from _state_persistence.repair import EMPTY_REPLY
from _state_persistence.saved_tree import Json, SavedState, with_metadata
from _state_persistence.validation import setup_of

from .._approvals.pausing_agent import PausingAgent
from .public_stream import (
    WITH_A_MODEL,
    handoff_names,
    images_in,
    public_message,
    speakers,
    unwrapped,
    words_of,
    words_of_a_thought,
)
from .reasoning import without_reasoning
from .redaction import knowing_the_api_keys_of, words_without_api_keys

NO_CAPTION = "[see the image]"  # A handoff needs a text, and providers reject an empty one.
# Any other class may have put inner messages beside its reply.
_KNOWN = (*WITH_A_MODEL, UserProxyAgent)


class _Said(NamedTuple):
    source: str
    words: str
    images: Sequence[Image] = ()


async def messages_in_the_state(tree: Node) -> list[Json]:
    """Return the public messages. A tool's summary is never rebuilt, as it may be private."""
    return (await StateReading.of(tree)).public


class StateReading(NamedTuple):
    """A target's messages at one moment, to find those that a db_session block adds."""

    public: list[Json]
    dumps: list[Json]  # Of all messages, also the private ones.
    texts: set[str]  # Of a custom agent's state, in which we cannot tell the messages.

    @classmethod
    async def of(cls, tree: Node) -> "StateReading":
        node = unwrapped(tree)
        if tree.is_team:
            setups = list(map(setup_of, tree.with_members()))
            team = SavedState(with_metadata(await tree.target.save_state(), setups))
            return cls(_public(tree, _of_a_team(tree, team)), dumps=team.thread, texts=set())
        if isinstance(node.target, WITH_A_MODEL):
            history = await _history_of(node.target)
            return cls(_public(tree, _of_a_lone_agent(node, history)), dumps=history, texts=set())
        return cls(public=[], dumps=[], texts=set(_texts_in(await node.target.save_state())))

    def news_since(self, old: "StateReading") -> list[Json] | None:
        """Return the public messages that were added, or None if an earlier one has changed."""
        is_unchanged = self.dumps[: len(old.dumps)] == old.dumps and old.texts <= self.texts
        return self.public[len(old.public) :] if is_unchanged else None


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)


def _public(tree: Node, said: Iterator[_Said]) -> list[Json]:
    with keeping_images(), knowing_the_api_keys_of(tree):
        return [
            public_message(source, words_without_api_keys(words), images)
            for source, words, images in said
            if images or (words.strip() and words != EMPTY_REPLY)
        ]


def _of_a_team(team: Node, saved: SavedState) -> Iterator[_Said]:
    sure = _sure_speakers(team)
    agents = handoff_names(team)
    factory = message_factory_of(team.target)
    sub_agents = [inner for speaker in sure.values() for inner in list(speaker.walk())[1:]]
    in_tools = {speaking_name_of(inner.target) for inner in sub_agents}
    for dump in said_in_public(saved, factory, sure.keys() - in_tools - {"user"}):
        message: Any = factory.create(dump)
        if message.source in sure:
            yield _Said(message.source, words_of(message, sure[message.source], agents))
        elif message.source == "user":
            yield _of_the_person(message)


def _of_the_person(message: chat.BaseChatMessage) -> _Said:
    if isinstance(message, chat.MultiModalMessage):
        return _Said("user", _text_in(message.content), images_in(message.content))
    context = message.context if isinstance(message, chat.HandoffMessage) else []
    photos = [each.content for each in context if getattr(each, "source", None) == "user"]
    images = [image for each in photos for image in images_in(each)]
    has_no_caption = images and message.to_text() == NO_CAPTION
    return _Said("user", "" if has_no_caption else message.to_text(), images)


def _text_in(parts: list[Any]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def _sure_speakers(team: Node) -> dict[str, Node]:
    """Return the agents whose names are in no doubt. A nested society leaves its members' words."""
    agents = list(map(unwrapped, speakers(team)))
    direct = list(map(unwrapped, team.members))
    in_doubt = set()
    for node in agents:
        if not isinstance(node.target, _KNOWN):
            in_doubt.add(node.name)
        elif isinstance(node.target, SocietyOfMindAgent) and node not in direct:
            in_doubt.update(speaking_name_of(each.target) for each in node.members[0].walk())
    return {node.name: node for node in agents if node.name not in in_doubt}


async def _history_of(agent: Any) -> list[Json]:
    """Return the dumps of a lone agent's context, without the examples that it was built with."""
    history = list((await agent.model_context.save_state()).get("messages", []))
    initial = initial_messages_in(agent)
    has_examples = history[: len(initial)] == [message.model_dump() for message in initial]
    return history[len(initial) :] if has_examples else history


def _of_a_lone_agent(node: Node, history: list[Json]) -> Iterator[_Said]:
    agent = node.target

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
            yield _Said("user", content)
        elif is_from(message, "UserMessage", "user"):
            images = [KeptImage(part["data"]) for part in content if isinstance(part, dict)]
            yield _Said("user", _text_in(content), images)
        elif not (shows_its_replies and is_from(message, "AssistantMessage", agent.name)):
            continue
        elif isinstance(content, list):
            if any(call["name"] in handoff_targets_of(agent) for call in content):
                yield _Said(agent.name, words_of_a_thought(message["thought"], node))
        elif not is_from(following, "UserMessage", agent.name):
            # A reply that the agent's own output follows is code that it ran, and so is private.
            yield _Said(agent.name, without_reasoning(content))
