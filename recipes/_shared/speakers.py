"""Who is within a target, who speaks under which name, and what every participant hears."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.messages import BaseAgentEvent, MessageFactory
from autogen_core import AgentId

from state_persistence import _directly_within

_Json = dict[str, Any]


def everyone(target: Any, opens: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """The target and, if `opens` agrees, each agent or team within it, at any depth."""
    yield target
    if opens(target):
        for inner in _directly_within(target):
            yield from everyone(inner, opens)


async def seats(team: Any) -> list[Any]:
    """The containers in which a team runs its participants. AutoGen keeps them private."""
    if not team._initialized:
        await team._init(team._runtime)
    addresses = [AgentId(kind, team._team_id) for kind in team._participant_topic_types]
    return [await team._runtime.try_get_underlying_agent_instance(each) for each in addresses]


def speaking_name(target: ChatAgent | Team) -> str:
    """A team speaks under its manager's name, as Magentic-One's orchestrator does."""
    return getattr(target, "_group_chat_manager_name", target.name)


def said_in_public(thread: Iterable[_Json], factory: MessageFactory) -> list[_Json]:
    """What every participant was sent: no event, and nothing that a tool's sub-agent said."""
    classes = factory._message_types  # The one private read. factory.create() unpacks images.
    said: list[_Json] = []
    calls = defaultdict(list)  # For each agent's open calls, how much was said before them.
    for dump in thread:
        if dump["type"] == "ToolCallRequestEvent":
            calls[dump["source"]].append(len(said))
        elif dump["type"] == "ToolCallExecutionEvent" and calls[dump["source"]]:
            del said[calls[dump["source"]].pop() :]
        elif not issubclass(classes.get(dump["type"], object), BaseAgentEvent):
            said.append(dump)
    return said
