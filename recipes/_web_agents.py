"""The web service's side of AutoGen: run one turn for a person, and show only what is public.

AutoGen has no public way to ask for most of these facts, so this file reads private attributes.
"""

import warnings
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.base import ChatAgent, TaskResult, Team
from autogen_agentchat.teams import BaseGroupChat, GraphFlow, Swarm
from autogen_core.models import AssistantMessage

from state_persistence import (
    _BUILD_IT,
    StateError,
    _check_reply,
    _manager,
)

from ._shared.speakers import everyone, said_in_public, speaking_name
from ._web_keys import holds_a_key

Emit = Callable[[str, dict[str, Any]], None]  # Takes an event's name and its data.
_Message = chat.BaseChatMessage | chat.BaseAgentEvent
_READS_THE_TERMINAL = (input, UserProxyAgent("default").input_func)


def check_servable(target: ChatAgent | Team) -> None:
    """Refuse what would keep a request waiting forever."""
    for each in everyone(target):
        if isinstance(each, UserProxyAgent) and each.input_func in _READS_THE_TERMINAL:
            raise StateError(
                f"{each.name} is a UserProxyAgent that would read the server's terminal. "
                "Remove it. The person speaks through requests, and a Swarm can hand off to them."
            )
        needs_an_end = isinstance(each, BaseGroupChat) and not isinstance(each, GraphFlow)
        if needs_an_end and each._max_turns is None and each._termination_condition is None:
            cure = "Give it max_turns or a termination condition."
            raise StateError(f"{each.name} would never stop. {cure}")


def check_unshared(one: ChatAgent | Team, other: ChatAgent | Team) -> None:
    """Compare two results of build(). A server has many conversations, so look into every tool."""
    for ours, theirs in zip(everyone(one), everyone(other), strict=False):
        if _share(ours, theirs, "_model_context"):
            raise StateError(f"every session would share {ours.name}'s model context. {_BUILD_IT}")
        if _share(ours, theirs, "_termination_condition"):
            doubt = f"Every session shares {ours.name}'s termination condition, and can trigger it."
            warnings.warn(f"{doubt} Make it inside build().", stacklevel=1)


def _share(one: object, other: object, attribute: str) -> bool:
    value = getattr(one, attribute, None)
    return value is not None and value is getattr(other, attribute, None)


async def run_turn(target: ChatAgent | Team, content: str, emit: Emit) -> str:
    """Give the target the person's message, emit what it says in public, and return its reply."""
    earlier = list(await _thread(target))
    task, view = _task(target, earlier, content), _View(target)
    emitted = set()
    async for item in _without_keys(target.run_stream(task=task, output_task_messages=False)):
        if isinstance(item, TaskResult):
            said = item.messages
        elif not view.is_surely_public(item):
            continue
        elif isinstance(item, chat.ModelClientStreamingChunkEvent) and item.source in view.agents:
            emit("chunk", {"source": item.source, "content": item.content})
        elif shown := view.show(item):
            emit("message", shown)
            emitted.add(id(item))

    # A stream does not say who is within whom, so the team's own record has the last word.
    known = {id(message) for message in [*earlier, task]}
    record = await _thread(target) if isinstance(target, BaseGroupChat) else said[-1:]
    public = view.public([message for message in record if id(message) not in known])
    _check(said, has_words=bool(public))
    for message, shown in public:
        if id(message) not in emitted:
            emit("message", shown)
    return public[-1][1]["content"] if public else ""


async def public_messages(target: ChatAgent | Team) -> list[dict[str, str]]:
    """All that the target keeps of what the person has said and seen."""
    if isinstance(target, BaseGroupChat):
        return [shown for _, shown in _View(target).public(await _thread(target))]
    agent = next((each for each in _outermost(target) if hasattr(each, "model_context")), None)
    return await _from_the_context(agent) if agent else []


async def _thread(target: ChatAgent | Team) -> Sequence[_Message]:
    return (await _manager(target))._message_thread if isinstance(target, BaseGroupChat) else []


def _task(target: object, thread: Sequence[_Message], content: str) -> chat.BaseChatMessage:
    """A swarm that has handed off to the person needs the answer as a handoff back."""
    last = next((each for each in reversed(thread) if isinstance(each, chat.HandoffMessage)), None)
    if isinstance(target, Swarm) and last and last.target not in target._participant_names:
        return chat.HandoffMessage(source="user", target=last.source, content=content)
    return chat.TextMessage(source="user", content=content)


async def _without_keys(stream: AsyncIterator[Any]) -> AsyncIterator[Any]:
    """AutoGen makes a sub-agent's model error a tool's result, to be shown and stored."""
    async for item in stream:
        for result in item.content if isinstance(item, chat.ToolCallExecutionEvent) else []:
            if result.is_error and holds_a_key(result.content):
                async for _ in stream:  # A team would go on by itself, after the hold is gone.
                    pass
                raise RuntimeError(result.content)
        yield item


def _check(said: Sequence[_Message], has_words: bool) -> None:
    """An empty reply fails the turn, but only if there is nothing else to lose."""
    ran_a_tool = any(isinstance(message, chat.ToolCallRequestEvent) for message in said)
    if has_words or ran_a_tool:
        "".join(message.to_text() for message in said).encode()  # Raises for half an emoji.
    elif said:
        _check_reply(said)


# ---- What is public ----


class _View:
    """What the person may see of one target."""

    def __init__(self, target: Any) -> None:
        outermost = _outermost(target)
        self.speakers = Counter(map(speaking_name, outermost))
        self.sub_agents = Counter(map(speaking_name, everyone(target))) - self.speakers
        self.agents = {each.name for each in outermost if not isinstance(each, UserProxyAgent)}
        self.has_society = any(isinstance(each, SocietyOfMindAgent) for each in outermost)
        self.factory = getattr(target, "_message_factory", None) or chat.MessageFactory()
        self.callers: list[str] = []  # Those in the stream whose tools are running.

    def public(self, record: Sequence[_Message]) -> list[tuple[_Message, dict[str, str]]]:
        # A society within a nested team leaves its members' words in the record too.
        private = self.sub_agents.keys() - self.speakers.keys() - {"user"}
        rows = [{"type": type(m).__name__, "source": m.source, "message": m} for m in record]
        said = [row["message"] for row in said_in_public(rows, self.factory)]
        return [(m, shown) for m in said if m.source not in private and (shown := self.show(m))]

    def is_surely_public(self, message: _Message) -> bool:
        """Whether a speaker sent this, and no namesake. Call it for each item of a stream."""
        source = message.source
        if isinstance(message, chat.ToolCallRequestEvent):
            self.callers.append(source)
        elif isinstance(message, chat.ToolCallExecutionEvent) and source in self.callers:
            self.callers.remove(source)
        # A tool passes its task on under the name user.
        has_a_namesake = source in (*self.sub_agents, *self.callers, "user")
        namesake_may_speak = bool(self.callers) or self.has_society
        return source in self.speakers and not (has_a_namesake and namesake_may_speak)

    def show(self, message: _Message) -> dict[str, str] | None:
        if not isinstance(message, chat.BaseChatMessage):
            return None
        words = message.to_text()
        if isinstance(message, chat.HandoffMessage) and message.source in self.agents:
            words = "" if message.target in self.agents else _words_to_the_person(message)
        return {"source": message.source, "content": words} if words.strip() else None


def _outermost(target: Any) -> list[Any]:
    """The target and its participants, but not those who work within a tool or a society."""
    return list(
        everyone(target, lambda it: not isinstance(it, AssistantAgent | SocietyOfMindAgent))
    )


def _words_to_the_person(handoff: chat.HandoffMessage) -> str:
    """What the model wrote beside its call, which AutoGen calls a thought. Else any own text."""
    for message in handoff.context:
        if isinstance(message, AssistantMessage) and message.source == handoff.source:
            thought = message.content if isinstance(message.content, str) else message.thought
            if thought and thought.strip():
                return thought
    return "" if handoff.content.startswith("Transferred to ") else handoff.content


async def _from_the_context(agent: Any) -> list[dict[str, str]]:
    """A lone agent keeps no record but its context, which may open with your own examples."""
    history = (await agent.model_context.save_state()).get("messages", [])
    initial = getattr(agent.model_context, "_initial_messages", None) or []
    if history[: len(initial)] == [message.model_dump() for message in initial]:
        history = history[len(initial) :]

    shown = []
    for message in history:
        words = message["content"]
        if message["type"] == "AssistantMessage" and isinstance(words, list):
            hands_off = any(call["name"] in getattr(agent, "_handoffs", ()) for call in words)
            words = message["thought"] if hands_off else None
        if "source" in message and isinstance(words, str) and words.strip():
            shown.append({"source": message["source"], "content": words})
    return shown
