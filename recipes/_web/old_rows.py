"""The public messages of a state that the record does not cover, as far as they can be told.

A state does not mark what was public. So this goes by names, and leaves out each that is in doubt.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import (
    AssistantAgent,
    CodeExecutorAgent,
    SocietyOfMindAgent,
    UserProxyAgent,
)
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat

from _state_persistence.autogen_internals.agents import handoff_targets_of
from _state_persistence.autogen_internals.contexts import initial_messages_of
from _state_persistence.autogen_internals.teams import (
    participants_of,
    speaking_name_of,
    thread_of,
)
from _state_persistence.targets import everyone

from .api_keys import words_without_keys
from .reasoning import without_reasoning
from .speakers import handoff_names, speakers, unwrapped, words_of, words_of_a_thought

# Any other class may have put inner messages beside its reply.
_KNOWN = (AssistantAgent, CodeExecutorAgent, SocietyOfMindAgent, UserProxyAgent)
_Said = Iterator[tuple[str, str]]


async def messages_in_the_state(target: ChatAgent | Team) -> list[dict[str, str]]:
    if isinstance(target, BaseGroupChat):
        said = _of_a_team(target, await thread_of(target))
    else:
        said = _of_a_lone_agent(agent := unwrapped(target), await _history(agent))
    return [
        {"source": source, "content": words_without_keys(words)}
        for source, words in said
        if words.strip()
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
            yield source, words_of(message, sure[source], agents)
        elif source == "user":
            yield source, message.to_text()


def _sure_speakers(team: Any) -> dict[str, Any]:
    """A society within a nested team leaves its members' words in the thread too."""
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


async def _history(agent: Any) -> list[dict[str, Any]]:
    """A lone agent keeps nothing but its context, which may open with your own examples."""
    if not isinstance(agent, AssistantAgent | CodeExecutorAgent | SocietyOfMindAgent):
        return []
    history = list((await agent.model_context.save_state()).get("messages", []))
    initial = initial_messages_of(agent.model_context)
    has_examples = history[: len(initial)] == [message.model_dump() for message in initial]
    return history[len(initial) :] if has_examples else history


def _of_a_lone_agent(agent: Any, history: list[dict[str, Any]]) -> _Said:
    def is_from(message: dict[str, Any], kind: str, source: str) -> bool:
        return (message.get("type"), message.get("source")) == (kind, source)

    for message, following in zip(history, [*history[1:], {}], strict=False):
        content = message["content"]
        if is_from(message, "UserMessage", "user") and isinstance(content, str):
            yield "user", content
        elif not is_from(message, "AssistantMessage", agent.name):
            continue
        elif isinstance(content, list):
            if any(call["name"] in handoff_targets_of(agent) for call in content):
                yield agent.name, words_of_a_thought(message["thought"], agent)
        elif not is_from(following, "UserMessage", agent.name):  # Else code, and then its output.
            yield agent.name, without_reasoning(content)
