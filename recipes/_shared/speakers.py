"""What every participant of a team hears."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from autogen_agentchat.messages import BaseAgentEvent, MessageFactory

from _state_persistence.autogen_internals.teams import message_classes_of

_Json = dict[str, Any]


def said_in_public(thread: Iterable[_Json], factory: MessageFactory) -> list[_Json]:
    """Return what every participant was sent: no event, and no word of a tool's sub-agent."""
    classes = message_classes_of(factory)  # factory.create() would unpack images.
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
