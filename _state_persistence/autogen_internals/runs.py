"""Listen to a team's run, and clean up after one that was cut short."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from autogen_agentchat.messages import BaseChatMessage, UserInputRequestedEvent
from autogen_agentchat.teams import BaseGroupChat, MagenticOneGroupChat
from autogen_agentchat.teams._group_chat._events import (
    GroupChatAgentResponse,
    GroupChatStart,
    GroupChatTeamResponse,
)
from autogen_core import MessageContext

from ..identity_dict import IdentityDict
from .teams import manager_of, thread_of

Handler = Callable[[Any, MessageContext], Awaitable[Any]]
# For a team whose last run broke off, its thread and the length which that had.
_BROKEN: IdentityDict[tuple[list[Any], int] | None] = IdentityDict()
_ANSWERS: IdentityDict[dict[str, bool]] = IdentityDict()


@contextmanager
def replacing(value: object, **methods: object) -> Iterator[None]:
    """Give this one object other methods for a while."""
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


def put_into(container: Any, agent: object) -> None:
    """Let the container run this agent in place of its own, which may be shared and so stays."""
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
    """Note what has_broken_off() and answers_of() need. A team's state holds neither."""
    manager, run_stream = await manager_of(team), team.run_stream
    participants = dict(zip(team._participant_names, team._participants, strict=True))

    async def watched_stream(**options: Any) -> AsyncIterator[Any]:
        item = None
        _BROKEN.set(team, None)
        try:
            async with aclosing(run_stream(**options)) as stream:
                async for item in stream:
                    yield item
        except (Exception, asyncio.CancelledError):
            has_one_speaker = len(set(manager._active_speakers)) <= 1
            if not (isinstance(item, UserInputRequestedEvent) and has_one_speaker):
                _BROKEN.set(team, (manager._message_thread, len(manager._message_thread)))
            raise

    async def note_answers(_manager: Any, handle: Handler, event: Any, ctx: MessageContext) -> Any:
        answers = answers_of(team)
        if isinstance(event, GroupChatStart):
            answers |= {task.id: True for task in event.messages or []}
        elif isinstance(event, GroupChatAgentResponse):
            answers |= {inner.id: False for inner in event.response.inner_messages or []}
            answers[event.response.chat_message.id] = True
        elif isinstance(event, GroupChatTeamResponse):
            nested = answers_of(participants[event.name])
            answers |= {each.id: nested.get(each.id, True) for each in event.result.messages}
        return await handle(event, ctx)

    with replacing(team, run_stream=watched_stream), intercepting([manager], note_answers):
        yield


async def has_broken_off(team: BaseGroupChat) -> bool:
    """Return whether its last run raised or was cancelled, unless it only waited for the person."""
    thread, length = _BROKEN.get(team) or (None, 0)  # A load replaces it, and a reset empties it.
    return thread is await thread_of(team) and len(thread) >= length


def answers_of(team: object) -> dict[str, bool]:
    """Return our note of whether each message, by its id, was a task or an answer."""
    if (answers := _ANSWERS.get(team)) is None:
        _ANSWERS.set(team, answers := {})
    return answers
