"""Steer a team's run: pause it, go on with it, listen to it, and clean up after it."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.messages import BaseChatMessage, StopMessage
from autogen_agentchat.teams import (
    BaseGroupChat,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
)
from autogen_agentchat.teams._group_chat._events import (
    GroupChatPause,
    GroupChatRequestPublish,
    GroupChatStart,
)
from autogen_agentchat.teams._group_chat._magentic_one._magentic_one_orchestrator import (
    MagenticOneOrchestrator,
)
from autogen_core import MessageContext

from .teams import manager_of, seats_of

_Handler = Callable[[Any, MessageContext], Awaitable[Any]]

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
    if first_speaker:
        _select_first(manager, first_speaker)
    _count_across_pauses(manager, batches)
    try:
        with _intercepting(seats, partial(_end_the_run_at_a_pause, manager)):
            yield
    finally:
        del manager._apply_termination_condition
        vars(manager).pop("select_speaker", None)
        await forget_the_run(team)


async def _end_the_run_at_a_pause(
    manager: Any, seat: Any, handle: _Handler, message: Any, ctx: MessageContext
) -> Any:
    try:
        return await handle(message, ctx)
    except Pause as pause:
        # The manager ignores this. Once it has answered, it has passed on the agent's events.
        await seat.send_message(GroupChatPause(), manager.id)
        await manager._signal_termination(StopMessage(content=str(pause), source=manager._name))


@contextmanager
def _intercepting(receivers: list[Any], intercept: Callable[..., Awaitable[Any]]) -> Iterator[None]:
    """Send each message for these receivers to intercept(receiver, handle, message, ctx)."""
    handlers = [each.on_message_impl for each in receivers]
    for each, handle in zip(receivers, handlers, strict=True):
        each.on_message_impl = partial(intercept, each, handle)
    try:
        yield
    finally:
        for each, handle in zip(receivers, handlers, strict=True):
            each.on_message_impl = handle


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


@asynccontextmanager
async def silent_after_a_cancel(teams: list[BaseGroupChat]) -> AsyncIterator[None]:
    """Drop each message that would start work for a run whose token is cancelled.

    AutoGen delivers the messages that are on their way, and so asks a model after the cancel.
    """
    receivers = []
    for team in teams:
        receivers += [*await seats_of(team), await manager_of(team)]
    with _intercepting(receivers, _unless_cancelled):
        yield


async def _unless_cancelled(
    receiver: Any, handle: _Handler, message: Any, ctx: MessageContext
) -> Any:
    starts_work = (
        isinstance(message, GroupChatRequestPublish)
        or (isinstance(message, GroupChatStart) and ctx.is_rpc)  # Else it only passes the task on.
        or isinstance(receiver, MagenticOneOrchestrator)  # It asks its model after each answer.
    )
    if starts_work and ctx.cancellation_token.is_cancelled():
        return None
    return await handle(message, ctx)


def is_a_speaker_or_a_tool(task: asyncio.Task[Any]) -> bool:
    """Return whether the task does the work of a run. AutoGen has no list of these tasks.

    A message on its way does not count. After its cancel, only some participants would have it.
    """
    work: Any = task.get_coro()
    names = inspect.getcoroutinelocals(work)
    if "message_context" in names:
        has_begun = inspect.getcoroutinestate(work) != inspect.CORO_CREATED
        return has_begun and work.__name__ != "_process_publish"
    return "cancellation_token" in names


def token_of(task: asyncio.Task[Any]) -> object:
    """Return the cancellation token of a speaker or a tool."""
    names = inspect.getcoroutinelocals(task.get_coro())  # type: ignore[arg-type]
    of_a_speaker = getattr(names.get("message_context"), "cancellation_token", None)
    return of_a_speaker or names.get("cancellation_token")


async def forget_the_run(team: BaseGroupChat) -> None:
    """Clear what a run that was cut short has left behind. It would hang the team's next one."""
    if not team._initialized or team._is_running:
        return
    if team._embedded_runtime:
        runtime: Any = team._runtime
        await asyncio.gather(*runtime._background_tasks, return_exceptions=True)
        runtime._background_exception = None
    while not team._output_message_queue.empty():
        team._output_message_queue.get_nowait()
    manager = await manager_of(team)
    if manager._termination_condition:  # Else it would count this run's messages in the next one.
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
