"""One run of any target: check it, run it, save around guarded tools, and go back on an error."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from autogen_agentchat.base import TaskResult
from autogen_agentchat.messages import ModelClientStreamingChunkEvent
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_core import CancellationToken
from autogen_core.models import FunctionExecutionResult

from _state_persistence.autogen_internals.agents import handoff_targets_of
from _state_persistence.autogen_internals.pausing import Pause, as_if_idle, pausable
from _state_persistence.autogen_internals.stopping import stoppable, uninterrupted
from _state_persistence.autogen_internals.teams import message_factory_of, unread_by
from _state_persistence.errors import StateError
from _state_persistence.images import keeping_images
from _state_persistence.live_tree import Node
from _state_persistence.snapshot import reload, snapshot
from _state_persistence.tool_state import tool_schemas_of
from _state_persistence.validation import fingerprint

from . import unfinished_turn
from .unfinished_turn import WAITING, Call, block_of, pausing_agents, unfinished_agents

Reader = Callable[[Any], Awaitable[None]]  # Gets each item of the stream, except the result.
_Censor = Callable[[FunctionExecutionResult], FunctionExecutionResult]


@dataclass
class GuardedRun:
    """What the agents of one run share."""

    tree: Node
    censor: _Censor  # Each tool's result goes through this before it is kept.
    tool_hashes: dict[str, dict[str, str]] = field(default_factory=dict)  # By agent and tool.
    batches: list[int] = field(default_factory=list)
    heard: int = 0  # How many messages the agent that is speaking was handed.
    last_saved: bytes | None = None  # The snapshot to go back to after an error.
    error: Exception | None = None  # A save's error. The turn pauses, and then run() raises it.

    async def save(self, *, is_after_a_tool: bool = False) -> None:
        """Store the turn so far. A tool's result is stored even if other data would be lost."""
        # After a cancel within the save, nobody would know whether the turn was stored.
        await uninterrupted(self._save(is_after_a_tool))

    async def _save(self, is_after_a_tool: bool) -> None:
        try:
            block = block_of(self.tree)
            with as_if_idle(self.tree.target):
                if block:
                    data = await block.snapshot(only_logs_losses=is_after_a_tool)
                else:
                    data = await snapshot(self.tree.target)
            if block:
                await block.write(data, is_last=False)
            self.last_saved = data
        except Exception as error:
            self.error = self.error or error

    def finish(self, call: Call, result: FunctionExecutionResult) -> None:
        call.finish(self.censor(result))

    def dump(self, events: Sequence[Any]) -> list[dict[str, Any]]:
        """Return the events as JSON. Only a team needs an agent's earlier events again."""
        return [dict(event.dump()) for event in events] if self.tree.is_team else []

    def parse(self, dumps: list[dict[str, Any]]) -> list[Any]:
        with keeping_images():
            return [message_factory_of(self.tree.target).create(dump) for dump in dumps]


async def run_guarded(
    tree: Node,
    task: Any,
    read: Reader,
    censor: _Censor = lambda result: result,
    **options: Any,
) -> TaskResult:
    """Run any target until it ends or pauses. A cancel stops it at once."""

    async def work(token: CancellationToken) -> TaskResult:
        stream = tree.target.run_stream(task=task, cancellation_token=token, **options)
        return await _read(stream, read)

    if not pausing_agents(tree):
        return await stoppable(tree, work)
    _check(tree, task)
    with _running(tree, GuardedRun(tree, censor)) as run:
        run.tool_hashes = await checked_tools(tree)
        if tree.is_team:
            await _check_unmoved(tree)
        if unfinished_agents(tree):
            block = block_of(tree)
            run.last_saved = await (block.snapshot() if block else snapshot(tree.target))
        try:
            async with _pausable(tree, run.batches):
                result = await stoppable(tree, work)
        except (Exception, asyncio.CancelledError):
            await uninterrupted(_go_back(tree, run.last_saved))
            raise
    if run.error:
        raise run.error
    return result


def _pausable(tree: Node, batches: list[int]) -> AbstractAsyncContextManager[None]:
    """Let a team's run pause, or go on where an earlier run paused. A lone agent needs no help."""
    if not tree.is_team:
        return nullcontext()
    first_speaker = None
    for agent in unfinished_agents(tree):
        batches += agent.step.batches
        first_speaker = agent.name
    return pausable(tree.target, first_speaker, batches)


def _check(tree: Node, task: Any) -> None:
    check_places(tree)
    unfinished_turn.check_no_run(tree)
    block_of(tree)
    if task is not None and unfinished_agents(tree):
        cure = "Decide its calls and run it with no task, or abandon it."
        raise StateError(f"{tree.name} has an unfinished turn, so it takes no new task. {cure}")


@contextmanager
def _running(tree: Node, run: GuardedRun) -> Iterator[GuardedRun]:
    agents = pausing_agents(tree)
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
    except Pause:  # Only a lone agent raises this. A team's paused run ends by itself.
        return TaskResult(messages=said, stop_reason=WAITING)
    return result


async def _go_back(tree: Node, last_saved: bytes | None) -> None:
    """Make the target what its store holds, so that it goes on as a new process would."""
    if last_saved is not None:
        for agent in pausing_agents(tree):
            agent.step = None
        await reload(tree.target, last_saved)


# ---- What is refused before any guarded tool runs ----


class ChangedToolError(StateError):
    """The tool has changed since a person approved its call."""


class RemovedHandoffError(StateError):
    """The reply that paused also hands off, and the agent has lost that handoff."""


def check_places(tree: Node) -> None:
    """Refuse a pausing agent in a place where nothing can go on in the middle of its turn."""
    is_simple = isinstance(tree.target, RoundRobinGroupChat | SelectorGroupChat | Swarm)
    for outer in tree.members if is_simple else [tree]:
        for inner in outer.children:
            for agent in pausing_agents(inner):
                raise StateError(
                    f"{agent.name} cannot pause within {outer.name}. It works alone, or directly "
                    "in an outermost round robin, selector or swarm."
                )


async def _check_unmoved(tree: Node) -> None:
    """Refuse a team whose own run() went on, and ended before the agent that paused spoke."""
    for agent in unfinished_agents(tree):
        if len(await unread_by(tree.target, agent.name)) != agent.step.heard:
            fault = f"{tree.name}'s own run() took it further during {agent.name}'s unfinished turn"
            raise StateError(f"{fault}, so that cannot go on. Abandon it.")


async def checked_tools(tree: Node) -> dict[str, dict[str, str]]:
    """Refuse a guard without its tool. Return the hash of each tool, by agent and name."""
    return {agent.name: await _checked_tools(agent) for agent in pausing_agents(tree)}


async def _checked_tools(agent: Any) -> dict[str, str]:
    if not (agent.rules or agent.step):
        return {}
    schemas = await tool_schemas_of(agent)
    # Of two tools with one name, AutoGen calls the first.
    hashes = {schema["name"]: fingerprint(schema) for schema in reversed(schemas)}
    for name in agent.rules:
        if name not in hashes:
            raise StateError(f"{agent.name} guards {name!r}, but its tools are {sorted(hashes)}.")
    for call in agent.step.with_status("approved") if agent.step else []:
        if hashes.get(call.request.name) != call.tool_hash:
            change = f"{agent.name}'s tool {call.request.name} has changed since it was called."
            raise ChangedToolError(f"{change} Deny the call, or abandon the turn.")
    for call in agent.step.with_status("done") if agent.step else []:
        if call.is_handoff and call.request.name not in handoff_targets_of(agent):
            change = f"{agent.name}'s handoff {call.request.name} was removed after it was called."
            raise RemovedHandoffError(f"{change} Abandon the turn.")
    return hashes
