"""Listen to a team's run, and clean up after one that was cut short."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from autogen_agentchat.base import TaskResult
from autogen_agentchat.messages import BaseChatMessage, UserInputRequestedEvent
from autogen_agentchat.teams import BaseGroupChat, MagenticOneGroupChat
from autogen_agentchat.teams._group_chat._events import (
    GroupChatAgentResponse,
    GroupChatMessage,
    GroupChatStart,
    GroupChatTeamResponse,
)
from autogen_core import MessageContext

from ..object_notes import BrokenRun, notes_on
from .teams import manager_of, thread_of

Handler = Callable[[Any, MessageContext], Awaitable[Any]]


@contextmanager
def replacing(value: object, **methods: object) -> Iterator[None]:
    """Give this one object other methods or attributes for a while."""
    own = {name: vars(value)[name] for name in methods if name in vars(value)}
    vars(value).update(methods)
    try:
        yield
    finally:
        for name in methods:
            vars(value).pop(name, None)
        vars(value).update(own)


@contextmanager
def intercepting(receivers: list[Any], intercept: Callable[..., Awaitable[Any]]) -> Iterator[None]:
    """Send each message for these receivers to intercept(receiver, handle, message, ctx)."""
    with ExitStack() as stack:
        for each in receivers:
            handle = partial(intercept, each, each.on_message_impl)
            stack.enter_context(replacing(each, on_message_impl=handle))
        yield


async def forget_the_run(team: BaseGroupChat) -> None:
    """Clear what a run that was cut short has left behind. The team's next run would hang on it."""
    if not team._initialized or team._is_running:
        return
    if team._embedded_runtime:
        runtime: Any = team._runtime
        await asyncio.gather(*runtime._background_tasks, return_exceptions=True)
        runtime._background_exception = None
    while not team._output_message_queue.empty():
        team._output_message_queue.get_nowait()
    manager = await manager_of(team)
    # The condition would count this run's messages in the next run.
    if manager._termination_condition:
        await manager._termination_condition.reset()
    manager._active_speakers.clear()


def put_into(container: Any, agent: object) -> None:
    """Let the container run this agent. Its earlier agent may be shared, so it is not changed."""
    container._agent = agent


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


@asynccontextmanager
async def watching_runs(team: BaseGroupChat) -> AsyncIterator[None]:
    """Note how each run ends, and which messages are answers. A team's state holds neither."""
    manager = await manager_of(team)
    run_stream = team.run_stream
    notes = notes_on(team)

    async def watched_stream(**options: Any) -> AsyncIterator[Any]:
        notes.broken_run = None
        notes.waits_for_the_person = False
        results = []
        try:
            async with aclosing(run_stream(**options)) as stream:
                async for item in stream:
                    if isinstance(item, TaskResult):
                        results.append(item)
                    else:
                        yield item
        except (Exception, asyncio.CancelledError):
            notes.broken_run = BrokenRun(manager._message_thread, len(manager._message_thread))
            raise
        # Yield the result only now that the team is idle, since a reader may stop at the result.
        for result in results:
            yield result

    async def listen(_manager: Any, handle: Handler, event: Any, ctx: MessageContext) -> Any:
        notes.answers |= _answers_in_event(team, event)
        # Note the wait here and not in the stream, since a team goes on after its reader was
        # cancelled.
        if isinstance(event, GroupChatMessage):
            asks_the_person = isinstance(event.message, UserInputRequestedEvent)
            has_one_speaker = len(set(manager._active_speakers)) <= 1
            notes.waits_for_the_person = asks_the_person and has_one_speaker
        return await handle(event, ctx)

    try:
        with replacing(team, run_stream=watched_stream), intercepting([manager], listen):
            yield
    finally:
        # The team may go on after the block, and nothing would then update these notes.
        if notes.waits_for_the_person:
            notes.waits_for_the_person = False
            notes.broken_run = None


def _answers_in_event(team: BaseGroupChat, event: object) -> dict[str, bool]:
    """Return for each message in the manager's event, by id, whether it is a task or an answer."""
    if isinstance(event, GroupChatStart):
        return {task.id: True for task in event.messages or []}
    if isinstance(event, GroupChatAgentResponse):
        inner = {message.id: False for message in event.response.inner_messages or []}
        return inner | {event.response.chat_message.id: True}
    if isinstance(event, GroupChatTeamResponse):
        inner_team = team._participants[team._participant_names.index(event.name)]
        noted = notes_on(inner_team).answers
        return {message.id: noted.get(message.id, True) for message in event.result.messages}
    return {}


def waits_for_the_person(target: object) -> bool:
    """Return whether the target is a team that asked for the person's input, and got no answer."""
    return notes_on(target).waits_for_the_person


async def has_broken_off(team: BaseGroupChat) -> bool:
    """Return whether its last run raised or was cancelled, unless it only waited for the person."""
    broken = notes_on(team).broken_run
    if broken is None or waits_for_the_person(team):
        return False
    thread = await thread_of(team)  # A load replaces the thread, and a reset empties it.
    return thread is broken.thread and len(thread) >= broken.length
