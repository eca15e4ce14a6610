"""Stop a run at once. By itself, a team goes on after a cancel, or hangs within a tool."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from autogen_agentchat.base import ChatAgent, Team
from autogen_core import CancellationToken

from _state_persistence.autogen_internals.runs import forget_the_run, works_for
from _state_persistence.targets import everyone

_Result = TypeVar("_Result")


async def stoppable(
    target: ChatAgent | Team, work: Callable[[CancellationToken], Coroutine[Any, Any, _Result]]
) -> _Result:
    """Run the target through work(token). After a cancel or an error, nothing of it runs on."""
    token = _Token()
    run = asyncio.create_task(work(token))
    try:
        return await asyncio.shield(run)
    except (Exception, asyncio.CancelledError):
        if not isinstance(target, Team):  # A team's run has to see its speakers end.
            run.cancel()
        await uninterrupted(_stop(target, run, token))
        raise


async def until_cancelled(
    work: Coroutine[Any, Any, _Result], token: CancellationToken | None
) -> _Result:
    """Await the work, and cancel it if the token is cancelled."""
    task = asyncio.create_task(work)
    if token:
        token.link_future(task)
    return await task


async def uninterrupted(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Await the work. A cancel is raised only after the work has ended."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    finally:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])


class _Token(CancellationToken):
    """AutoGen's own token skips the later callbacks if one raises, as McpWorkbench's does."""

    def add_callback(self, callback: Callable[[], Any]) -> None:
        def call() -> None:
            with suppress(Exception):
                callback()

        super().add_callback(call)

    def link_future(self, future: asyncio.Future[Any]) -> asyncio.Future[Any]:
        self.add_callback(lambda: future.cancel())  # Looked up late: it may be a coroutine.
        return future


async def _stop(target: ChatAgent | Team, run: asyncio.Task[Any], token: CancellationToken) -> None:
    def is_no_cancel(record: logging.LogRecord) -> bool:
        return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)

    logger = logging.getLogger("autogen_core")  # It would log each cancel as an error.
    logger.addFilter(is_no_cancel)
    try:
        token.cancel()
        stopped = {run}
        while True:  # A message that was on its way can still start a speaker.
            for each in asyncio.all_tasks() - stopped:
                if works_for(each, token):
                    each.cancel()
                    stopped.add(each)
            if all(each.done() for each in stopped):
                break
            await asyncio.wait(stopped, timeout=0.01)
        for team in everyone(target):
            await forget_the_run(team)
    finally:
        logger.removeFilter(is_no_cancel)
