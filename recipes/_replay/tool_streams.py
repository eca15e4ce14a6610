"""Tell which rows of a log a running AgentTool or TeamTool has streamed."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from autogen_agentchat import messages as chat
from autogen_core import FunctionCall

from .rows import Doubts, LogEntry, Participants, PlainText


class ToolStream:
    """The rows of one reply's tools: each tool's task, from "user", and its inner agents' rows."""

    def __init__(
        self, event: chat.ToolCallRequestEvent, participants: Participants, users: set[str]
    ) -> None:
        tools = participants.agents[event.source]
        self.caller = event.source
        self.called = {call.name for call in event.content}
        self.gone = sorted(self.called - tools.keys())  # Tools that the agent no longer has.
        self.inner = [name for call in event.content for name in tools.get(call.name, [])]
        self.outer = {*participants.names, *users}
        self.shared = sorted(self.outer.intersection(self.inner))
        may_stream = [call for call in event.content if call.name in self.gone or tools[call.name]]
        self.tasks = _tasks(may_stream)
        self.started = False  # A task has been streamed.
        self.calling: set[str] = set()  # The inner agents that wait for a tool of their own.
        self.asked = False  # An inner proxy waits for the person.

    def end_in(self, log: list[LogEntry], start: int) -> int:
        """Return the place of the first row, from `start` on, that the tools did not stream."""
        end = start
        while end < len(log) and self._takes(log[end]):
            end += 1
        return end

    def _takes(self, row: LogEntry) -> bool:
        """Return whether the tools streamed this row, which is the next in the log."""
        message: Any = row.message
        is_a_task = isinstance(message, PlainText) and message.source == "user"
        if is_a_task and message.content in self.tasks:
            self.tasks.remove(message.content)
            self.started = True
            return True
        if not self._is_inner(row):
            return False
        self.asked = isinstance(message, chat.UserInputRequestedEvent)
        if isinstance(message, chat.ToolCallRequestEvent):
            self.tasks += _tasks(message.content)
            self.calling.add(message.source)
        elif isinstance(message, chat.ToolCallExecutionEvent):
            self.calling.discard(message.source)
        elif row.public and message.source in self.called and message.source in self.inner:
            self.inner.remove(message.source)  # An AgentTool's agent has answered, and is done.
        return True

    def _is_inner(self, row: LogEntry) -> bool:
        message = row.message
        source = message.source
        if source not in self.outer:
            return source in self.inner or (self.started and bool(self.gone))
        if source not in self.inner or not self.started:
            return False
        # A name that is used both inside and outside.
        if source == "user":
            return self.asked or isinstance(message, chat.UserInputRequestedEvent)
        return source in self.calling or not isinstance(message, chat.ToolCallExecutionEvent)

    def doubts(self) -> Doubts:
        """Say why the end of an interrupted stream may have been misjudged."""
        causes = [f"the tool {name} is gone" for name in self.gone]
        causes += [f"the name {name} is also used within the tool" for name in self.shared]
        cut = f"the log was cut within a tool of {self.caller}"
        return {f"{cut}, and {cause}": "interrupted_tool" for cause in causes if self.started}


def _tasks(calls: Iterable[FunctionCall]) -> list[object]:
    tasks = []
    for call in calls:
        with suppress(ValueError, LookupError, TypeError):  # A model can write anything here.
            tasks.append(json.loads(call.arguments)["task"])
    return tasks
