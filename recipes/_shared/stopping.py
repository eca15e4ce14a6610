"""Stop a run at once. By itself, a team goes on after a cancel, or hangs within a tool."""

import asyncio
import gc
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat
from autogen_core import CancellationToken

from _state_persistence.autogen_internals.runs import (
    forget_the_run,
    is_a_speaker_or_a_tool,
    silent_after_a_cancel,
    token_of,
)
from _state_persistence.targets import everyone

_Result = TypeVar("_Result")
_RUN: ContextVar[CancellationToken] = ContextVar("run")  # Each task of a run inherits it.
_AUTOGENS_LOG = logging.getLogger("autogen_core")


async def stoppable(
    target: ChatAgent | Team, work: Callable[[CancellationToken], Coroutine[Any, Any, _Result]]
) -> _Result:
    """Run the target through work(token). After a cancel or an error, nothing of it runs on."""
    teams = [each for each in everyone(target) if isinstance(each, BaseGroupChat)]
    async with silent_after_a_cancel(teams):
        token = _Token()
        context = copy_context()
        context.run(_RUN.set, token)
        run = context.run(lambda: asyncio.create_task(work(token)))
        stop = _Stop(run, token, is_a_team=isinstance(target, Team))
        try:
            await _EndOf(run, on_cancel=stop.begin)
            return run.result()
        except (Exception, asyncio.CancelledError):
            stop.begin()
            await uninterrupted(stop.finish(teams))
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


class _EndOf(asyncio.Future[None]):
    """Waits for a task. It hears a cancel at once, and `except` only some steps later."""

    def __init__(self, task: asyncio.Task[Any], on_cancel: Callable[[], None]) -> None:
        super().__init__()
        self.on_cancel = on_cancel
        task.add_done_callback(self._end)

    def _end(self, _task: object) -> None:
        if not self.done():
            self.set_result(None)

    def cancel(self, msg: Any = None) -> bool:
        self.on_cancel()
        return super().cancel(msg)


class _Stop:
    """Cancels a run with its speakers and its tools, and waits until all have ended."""

    def __init__(self, run: asyncio.Task[Any], token: CancellationToken, is_a_team: bool) -> None:
        self.run, self.token, self.is_a_team = run, token, is_a_team
        self.tasks = {run}

    def begin(self) -> None:
        if self.token.is_cancelled():
            return
        _AUTOGENS_LOG.addFilter(self._is_no_cancel)  # It would log each cancel as an error.
        if not self.is_a_team:  # A team's run has to see its speakers end.
            self.run.cancel()
        self.token.cancel()
        self._cancel_the_rest()

    async def finish(self, teams: list[BaseGroupChat]) -> None:
        try:
            while not all(each.done() for each in self.tasks):
                await asyncio.wait(self.tasks, timeout=0.01)
                self._cancel_the_rest()
            for team in teams:
                await forget_the_run(team)
        finally:
            _AUTOGENS_LOG.removeFilter(self._is_no_cancel)

    def _cancel_the_rest(self) -> None:
        for each in asyncio.all_tasks(self.run.get_loop()) - self.tasks:
            if is_a_speaker_or_a_tool(each) and self._is_ours(each):
                each.cancel()
                self.tasks.add(each)

    def _is_ours(self, task: asyncio.Task[Any]) -> bool:
        """Return whether the task has our token, or began within our run, as a tool's team does."""
        # Task.get_context() needs Python 3.12.
        contexts = [each for each in gc.get_referents(task) if isinstance(each, Context)]
        return self.token in (token_of(task), *(each.get(_RUN) for each in contexts))

    def _is_no_cancel(self, record: logging.LogRecord) -> bool:
        return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)
