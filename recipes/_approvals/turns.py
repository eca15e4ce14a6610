"""One run of a target that can pause: check it, run it, save within it, and go back on an error."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from autogen_agentchat.base import ChatAgent, TaskResult, Team
from autogen_agentchat.messages import ModelClientStreamingChunkEvent
from autogen_agentchat.teams import BaseGroupChat
from autogen_core import CancellationToken
from autogen_core.models import FunctionExecutionResult

from _state_persistence.autogen_internals.runs import Pause, as_if_idle, pausable
from _state_persistence.autogen_internals.teams import message_factory_of
from _state_persistence.errors import StateError
from _state_persistence.images import keeping_images
from _state_persistence.snapshots import snapshot

from .._shared.loading import reload
from .._shared.stopping import stoppable, uninterrupted
from .checks import check_idle, check_places, check_unmoved, checked_tools, store_of
from .steps import WAITING, pausing_agents, unfinished_agents

Reader = Callable[[Any], Awaitable[None]]  # It gets each item of the stream but the result.
_Censor = Callable[[FunctionExecutionResult], FunctionExecutionResult]


@dataclass
class Run:
    """What the agents of one run share."""

    target: Any
    censor: _Censor  # Each tool's result goes through this before it is kept.
    tool_hashes: dict[str, dict[str, str]] = field(default_factory=dict)  # By agent and tool.
    batches: list[int] = field(default_factory=list)
    heard: int = 0  # By the agent that is speaking.
    mark: bytes | None = None  # The snapshot to go back to after an error.
    error: Exception | None = None  # Of a save. The turn pauses, and run() raises it.

    async def save(self) -> None:
        await uninterrupted(self._save())  # Else nobody would know whether it was stored.

    async def _save(self) -> None:
        try:
            with as_if_idle(self.target):
                data = await snapshot(self.target)
            if store := store_of(self.target):
                await store(data)
            self.mark = data
        except Exception as error:
            self.error = self.error or error

    def dump(self, events: Sequence[Any]) -> list[dict[str, Any]]:
        """Return the events as JSON. Only a team needs an agent's earlier events again."""
        return [dict(event.dump()) for event in events] if isinstance(self.target, Team) else []

    def parse(self, dumps: list[dict[str, Any]]) -> list[Any]:
        with keeping_images():
            return [message_factory_of(self.target).create(dump) for dump in dumps]


async def take_turn(
    target: ChatAgent | Team,
    task: Any,
    read: Reader,
    censor: _Censor = lambda result: result,
    **options: Any,
) -> TaskResult:
    """Run any target until it ends or pauses. A cancel stops it at once."""

    async def work(token: CancellationToken) -> TaskResult:
        return await _read(target.run_stream(task=task, cancellation_token=token, **options), read)

    if not pausing_agents(target):
        return await stoppable(target, work)
    _check(target, task)
    with _claimed(target, Run(target, censor)) as run:
        run.tool_hashes = await checked_tools(target)
        if isinstance(target, BaseGroupChat):
            await check_unmoved(target)
        run.mark = await snapshot(target) if unfinished_agents(target) else None
        try:
            async with _steering(target, run.batches):
                result = await stoppable(target, work)
        except (Exception, asyncio.CancelledError):
            await uninterrupted(_go_back(target, run.mark))
            raise
    if run.error:
        raise run.error
    return result


def _steering(target: ChatAgent | Team, batches: list[int]) -> AbstractAsyncContextManager[None]:
    """Let a team's run pause, and go on where one paused. A lone agent needs no help."""
    if not isinstance(target, BaseGroupChat):
        return nullcontext()
    first_speaker = None
    for agent in unfinished_agents(target):
        batches += agent.step.batches
        first_speaker = agent.name
    return pausable(target, first_speaker, batches)


def _check(target: ChatAgent | Team, task: Any) -> None:
    check_places(target)
    check_idle(target)
    store_of(target)
    if task is not None and unfinished_agents(target):
        cure = "Decide its calls and run it with no task, or abandon it."
        raise StateError(f"{target.name} has an unfinished turn, so it takes no new task. {cure}")


@contextmanager
def _claimed(target: ChatAgent | Team, run: Run) -> Iterator[Run]:
    agents = pausing_agents(target)
    for agent in agents:
        agent.current_run = run
    try:
        yield run
    finally:
        for agent in agents:
            agent.current_run = None


async def _read(stream: Any, read: Reader) -> TaskResult:
    said = []
    try:
        async with aclosing(stream):
            async for item in stream:
                if isinstance(item, TaskResult):
                    result = item
                    continue
                if not isinstance(item, ModelClientStreamingChunkEvent):
                    said.append(item)
                await read(item)
    except Pause:  # Of a lone agent. A team's run ends by itself.
        return TaskResult(messages=said, stop_reason=WAITING)
    return result


async def _go_back(target: ChatAgent | Team, mark: bytes | None) -> None:
    """Make the target what its store holds, so that it goes on as a new process would."""
    if mark is not None:
        for agent in pausing_agents(target):
            agent.step = None
        await reload(target, mark)
