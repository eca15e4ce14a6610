"""Steer a team's run: pause it, go on with it, listen to it, and clean up after it."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.messages import BaseChatMessage, StopMessage
from autogen_agentchat.teams import (
    BaseGroupChat,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
)
from autogen_agentchat.teams._group_chat._events import GroupChatPause
from autogen_core import CancellationToken

from .teams import manager_of, seats_of

# ---- A pause ----


class Pause(BaseException):
    """Ends a run with its text as the reason. A team would log an Exception as a failure."""


@asynccontextmanager
async def pausable(
    team: BaseGroupChat, first_speaker: str | None, batches: list[int]
) -> AsyncIterator[None]:
    """Let the team's run end at a Pause, and go on with the speaker who paused an earlier one.

    `batches` has the sizes in which the run's messages went to the termination condition. It
    begins with those from before the pause, and it grows as the run goes on.
    """
    seats, manager = await seats_of(team), await manager_of(team)
    for seat in seats:
        _end_the_run_at_a_pause(seat, manager)
    if first_speaker:
        _select_first(manager, first_speaker)
    _count_across_pauses(manager, batches)
    try:
        yield
    finally:
        for seat in seats:
            del seat.on_message_impl
        del manager._apply_termination_condition
        vars(manager).pop("select_speaker", None)
        await forget_the_run(team)


def _end_the_run_at_a_pause(seat: Any, manager: Any) -> None:
    handle = seat.on_message_impl

    async def on_message_impl(message: Any, ctx: Any) -> Any:
        try:
            return await handle(message, ctx)
        except Pause as pause:
            # The manager ignores this. Once it has answered, it has passed on the agent's events.
            await seat.send_message(GroupChatPause(), manager.id)
            await manager._signal_termination(StopMessage(content=str(pause), source=manager._name))

    seat.on_message_impl = on_message_impl


def _select_first(manager: Any, name: str) -> None:
    async def select_speaker(thread: object) -> list[str]:
        del manager.select_speaker
        return [name]

    manager.select_speaker = select_speaker


def _count_across_pauses(manager: Any, batches: list[int]) -> None:
    """Give the condition the earlier messages once more, since it starts again at each run."""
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
def as_if_idle(target: ChatAgent | Team) -> Iterator[None]:
    """Let snapshot() take a running team. While its speaker waits for us, nothing else moves."""
    if not isinstance(target, BaseGroupChat):
        yield
        return
    target._is_running = False
    try:
        yield
    finally:
        target._is_running = True


async def restart_at(team: BaseGroupChat, name: str) -> None:
    """End the run that paused, so that this participant may answer the next task."""
    manager = await manager_of(team)
    manager._current_turn = 0
    if isinstance(team, RoundRobinGroupChat):
        manager._next_speaker_index = team._participant_names.index(name)
    elif isinstance(team, SelectorGroupChat):
        manager._previous_speaker = None


# ---- A run that was cut short ----


def works_for(task: asyncio.Task[Any], token: CancellationToken) -> bool:
    """Return whether the task is a speaker or a tool of the run that has this token."""
    names = inspect.getcoroutinelocals(task.get_coro())  # type: ignore[arg-type]
    of_a_speaker = getattr(names.get("message_context"), "cancellation_token", None)
    return token is of_a_speaker or token is names.get("cancellation_token")


async def forget_the_run(team: ChatAgent | Team) -> None:
    """Clear what a run that was cut short has left behind. It would hang the team's next one."""
    if not isinstance(team, BaseGroupChat) or not team._initialized or team._is_running:
        return
    if team._embedded_runtime:
        runtime: Any = team._runtime
        await asyncio.gather(*runtime._background_tasks, return_exceptions=True)
        runtime._background_exception = None
    while not team._output_message_queue.empty():
        team._output_message_queue.get_nowait()
    manager = await manager_of(team)
    if manager._active_speakers and manager._termination_condition:
        await manager._termination_condition.reset()
    manager._active_speakers.clear()


# ---- Listening ----


async def wrap_seated_agents(team: BaseGroupChat, wrap: Callable[[ChatAgent], object]) -> None:
    """Put wrap(agent) into each agent's seat. The agent itself may be shared, so it stays."""
    for seat in await seats_of(team):
        if not isinstance(seat._agent, Team):
            seat._agent = wrap(seat._agent)


async def on_final_answer(
    team: MagenticOneGroupChat, listener: Callable[[BaseChatMessage], None]
) -> None:
    """Call the listener with the answer that Magentic-One's manager gives at the end of a run."""
    manager = await manager_of(team)
    prepare = manager._prepare_final_answer

    async def prepare_final_answer(*arguments: Any) -> None:
        await prepare(*arguments)
        listener(manager._message_thread[-1])

    manager._prepare_final_answer = prepare_final_answer
