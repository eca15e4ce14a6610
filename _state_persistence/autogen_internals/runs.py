"""Listen to a team's run, and clean up after one that was cut short."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from autogen_agentchat.messages import BaseChatMessage
from autogen_agentchat.teams import BaseGroupChat, MagenticOneGroupChat
from autogen_core import MessageContext

from .teams import manager_of

Handler = Callable[[Any, MessageContext], Awaitable[Any]]


@contextmanager
def intercepting(receivers: list[Any], intercept: Callable[..., Awaitable[Any]]) -> Iterator[None]:
    """Send each message for these receivers to intercept(receiver, handle, message, ctx)."""
    handlers = [each.on_message_impl for each in receivers]
    for each, handle in zip(receivers, handlers, strict=True):
        each.on_message_impl = partial(intercept, each, handle)
    try:
        yield
    finally:
        for each, handle in zip(receivers, handlers, strict=True):
            each.on_message_impl = handle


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
