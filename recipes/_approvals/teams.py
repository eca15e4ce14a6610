"""A team's side of a pause. AutoGen has no public way to do this, so it is all private calls."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from autogen_agentchat.messages import StopMessage
from autogen_agentchat.teams import BaseGroupChat, RoundRobinGroupChat, SelectorGroupChat
from autogen_agentchat.teams._group_chat._events import GroupChatPause

from state_persistence import StateError, _manager

from .._shared.speakers import seats
from .._shared.stopping import forget_the_run
from .steps import unfinished_agents

WAITING = "A tool call waits for approval."


class Pause(BaseException):
    """Not an Exception, which a team would publish and log as a failure."""


@asynccontextmanager
async def steering(team: Any, batches: list[int]) -> AsyncIterator[None]:
    """Let a run of the team pause, and go on where one paused. `batches` follows the run."""
    containers = await seats(team)
    manager = await _manager(team)
    for container in containers:
        _end_the_run_at_a_pause(container, manager)
    for agent in unfinished_agents(team):
        batches += agent.step.batches
        _select_first(manager, agent.name)
    _count_across_pauses(manager, batches)
    try:
        yield
    finally:
        for container in containers:
            del container.on_message_impl
        del manager._apply_termination_condition
        vars(manager).pop("select_speaker", None)
        await forget_the_run(team)


def _end_the_run_at_a_pause(container: Any, manager: Any) -> None:
    handle = container.on_message_impl

    async def on_message_impl(message: Any, ctx: Any) -> Any:
        try:
            return await handle(message, ctx)
        except Pause:
            # The manager ignores this. Once it has answered, it has passed on the agent's events.
            await container.send_message(GroupChatPause(), manager.id)
            await manager._signal_termination(StopMessage(content=WAITING, source=manager._name))

    container.on_message_impl = on_message_impl


def _select_first(manager: Any, name: str) -> None:
    async def select_speaker(thread: object) -> list[str]:
        del manager.select_speaker
        return [name]

    manager.select_speaker = select_speaker


def _count_across_pauses(manager: Any, batches: list[int]) -> None:
    """A condition starts again at each run, so it first gets the earlier messages once more."""
    apply, thread = manager._apply_termination_condition, manager._message_thread
    earlier, start = [], len(thread) - sum(batches)
    for size in batches:
        earlier.append(thread[start : start + size])
        start += size

    async def apply_termination_condition(delta: Any, increment_turn_count: bool = False) -> Any:
        while earlier:
            if await apply(earlier.pop(0)):
                return True
        batches.append(len(delta))
        return await apply(delta, increment_turn_count)

    manager._apply_termination_condition = apply_termination_condition


@contextmanager
def as_if_idle(target: Any) -> Iterator[None]:
    """snapshot() refuses a running team. But while a speaker waits for us, nothing else moves."""
    if not isinstance(target, BaseGroupChat):
        yield
        return
    target._is_running = False
    try:
        yield
    finally:
        target._is_running = True


def parse(team: Any, dump: dict[str, Any]) -> Any:
    return team._message_factory.create(dump)


async def check_unmoved(team: Any) -> None:
    """Nothing can refuse the team's own run() if it ends before the agent that paused speaks."""
    for agent in unfinished_agents(team):
        if len(await _buffer_of(team, agent.name)) != agent.step.heard:
            fault = f"{team.name}'s own run() took it further during {agent.name}'s unfinished turn"
            raise StateError(f"{fault}, so that cannot go on. Abandon it.")


async def end_the_turn(team: Any, name: str, heard: int) -> None:
    """After an abandoned turn, the agent that was cut short may answer the next task."""
    del (await _buffer_of(team, name))[:heard]  # The agent's context has these.
    manager = await _manager(team)
    manager._current_turn = 0
    if isinstance(team, RoundRobinGroupChat):
        manager._next_speaker_index = team._participant_names.index(name)
    elif isinstance(team, SelectorGroupChat):
        manager._previous_speaker = None


async def _buffer_of(team: Any, name: str) -> Any:
    """The messages that the team hands to this participant at its turn."""
    return (await seats(team))[team._participant_names.index(name)]._message_buffer
