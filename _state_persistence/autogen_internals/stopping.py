"""Stop a run at once. By itself, a team goes on after a cancel, or hangs within a tool."""

import asyncio
import inspect
import logging
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from autogen_agentchat.base import Team
from autogen_agentchat.teams import BaseGroupChat
from autogen_agentchat.teams._group_chat._events import GroupChatRequestPublish, GroupChatStart
from autogen_agentchat.teams._group_chat._magentic_one._magentic_one_orchestrator import (
    MagenticOneOrchestrator,
)
from autogen_core import CancellationToken, MessageContext, SingleThreadedAgentRuntime

from ..live_tree import Node
from .classes import AUTOGENS_PACKAGES
from .runs import Handler, forget_the_run, intercepting
from .teams import containers_of, manager_of

_Result = TypeVar("_Result")
_RUN: ContextVar["_RunTasks"] = ContextVar("run")  # Each task of a run inherits it.
_AUTOGENS_LOG = logging.getLogger("autogen_core")
_RUNTIME = SingleThreadedAgentRuntime.__module__


async def stoppable(
    tree: Node, work: Callable[[CancellationToken], Coroutine[Any, Any, _Result]]
) -> _Result:
    """Run the target through work(token). After a cancel or an error, nothing of it runs on.

    Only a background job that a tool has started is left alone, unless it runs a team.
    """
    teams = tree.teams
    receivers = []
    for team in teams:
        receivers += [*await containers_of(team), await manager_of(team)]
    run = _RunTasks(is_a_team=isinstance(tree.target, Team))
    with _TaskFactory.installed(), intercepting(receivers, run.deliver), closing(run):
        main = run.start(work(run.token))
        try:
            await _EndOf(main, on_cancel=run.cancel)
            return main.result()
        except (Exception, asyncio.CancelledError) as error:
            run.add_cause_to(error)
            run.cancel()
            await uninterrupted(run.finish(teams))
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
    never_log_error_of(task)
    try:
        return await asyncio.shield(task)
    finally:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])


def never_log_error_of(task: asyncio.Task[Any]) -> None:
    """Mark the task's error as seen. asyncio logs one that nobody has awaited."""
    task.add_done_callback(lambda _: task.cancelled() or task.exception())


class _Token(CancellationToken):
    """A token that calls all its callbacks, also if one raises, as McpWorkbench's does."""

    def add_callback(self, callback: Callable[[], Any]) -> None:
        def call() -> None:
            with suppress(Exception):
                callback()

        super().add_callback(call)

    def link_future(self, future: asyncio.Future[Any]) -> asyncio.Future[Any]:
        self.add_callback(lambda: future.cancel())  # Looked up late: it may be a coroutine.
        return future


class _EndOf(asyncio.Future[None]):
    """Waits for a task, and calls on_cancel as soon as the waiting task is cancelled."""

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


class _TaskFactory:
    """Tells a run who starts each of its tasks. AutoGen has no list of them."""

    def __init__(self, earlier: Any) -> None:
        self.earlier, self.runs = earlier, 0

    @classmethod
    @contextmanager
    def installed(cls) -> Iterator[None]:
        """Wrap the event loop's own factory for as long as any run needs it."""
        loop = asyncio.get_running_loop()
        earlier = loop.get_task_factory()
        factory = earlier if isinstance(earlier, cls) else cls(earlier)
        loop.set_task_factory(factory)
        factory.runs += 1
        try:
            yield
        finally:
            factory.runs -= 1
            if not factory.runs and loop.get_task_factory() is factory:
                loop.set_task_factory(factory.earlier)

    def __call__(self, loop: Any, work: Any, **options: Any) -> Any:
        if self.earlier:
            task = self.earlier(loop, work, **options)
        else:
            task = asyncio.Task(work, loop=loop, **options)
        if (run := _RUN.get(None)) and run.is_open:
            caller: Any = sys._getframe(1)
            while (module := caller.f_globals.get("__name__", "")).startswith("asyncio."):
                caller = caller.f_back or sys._getframe()
            run.starters[task] = asyncio.current_task(), module
        return task


class _RunTasks:
    """The tasks of one run. It cancels its speakers and tools, and waits until they have ended."""

    main: asyncio.Task[Any]

    def __init__(self, is_a_team: bool) -> None:
        self.is_a_team, self.is_open, self.token = is_a_team, True, _Token()
        # For each task, the task and the module that started it.
        self.starters: dict[asyncio.Task[Any], tuple[asyncio.Task[Any] | None, str]] = {}
        self.cancelled: set[asyncio.Task[Any]] = set()
        self.errors: list[Exception] = []  # Of the teams' participants and managers.

    def start(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        context = copy_context()
        context.run(_RUN.set, self)
        self.main = context.run(asyncio.create_task, work)
        return self.main

    def close(self) -> None:
        """Let go of the tasks. A background job has this object in its context, and lives on."""
        self.is_open = False
        self.starters.clear()
        self.cancelled.clear()
        self.errors.clear()
        del self.main

    async def deliver(
        self, receiver: Any, handle: Handler, message: Any, ctx: MessageContext
    ) -> Any:
        """Deliver a team's message, unless it would start work for a run that is cancelled."""
        if ctx.cancellation_token is self.token and (task := asyncio.current_task()):
            _RUN.set(self)  # A runtime of the user's own was started outside the run.
            self.starters[task] = None, _RUNTIME
        starts_work = (
            isinstance(message, GroupChatRequestPublish)
            or (isinstance(message, GroupChatStart) and ctx.is_rpc)  # Else it only passes it on.
            or isinstance(receiver, MagenticOneOrchestrator)  # It asks its model after each answer.
        )
        if starts_work and ctx.cancellation_token.is_cancelled():
            return None
        try:
            return await handle(message, ctx)
        except Exception as error:
            self.add_cause_to(error)  # The participant may be a team.
            self.errors.append(error)
            raise

    def add_cause_to(self, error: BaseException) -> None:
        """Set the cause of a team's RuntimeError, which has only the text of the real error."""
        for cause in self.errors:
            if str(error).startswith(f"{type(cause).__name__}: {cause}\nTraceback:"):
                error.__cause__ = cause

    def cancel(self) -> None:
        if self.token.is_cancelled():
            return
        _AUTOGENS_LOG.addFilter(self._is_no_cancel)  # It would log each cancel as an error.
        if not self.is_a_team:  # A team's run has to see its speakers end.
            self.main.cancel()
        self.token.cancel()
        self._cancel_speakers_and_tools()

    async def finish(self, teams: list[BaseGroupChat]) -> None:
        try:
            self._cancel_speakers_and_tools()
            while alive := [each for each in (self.main, *self.cancelled) if not each.done()]:
                await asyncio.wait(alive, timeout=0.01)
                self._cancel_speakers_and_tools()
            for team in teams:
                await forget_the_run(team)
        finally:
            _AUTOGENS_LOG.removeFilter(self._is_no_cancel)

    def _cancel_speakers_and_tools(self) -> None:
        for task, (parent, module) in list(self.starters.items()):
            if not task.done() and self._is_part_of_the_run(task) and _does_work(task):
                self._cancel(task)
            elif module == _RUNTIME and not (task.done() or self._is_part_of_the_run(parent)):
                self._cancel(parent)  # A job that runs a team would wait for it forever.

    def _cancel(self, task: asyncio.Task[Any] | None) -> None:
        if task and task is not self.main and task not in self.cancelled:
            task.cancel()
            self.cancelled.add(task)

    def _is_part_of_the_run(self, task: Any) -> bool:
        """Return whether a team started the task, or AutoGen did for the run or a cancelled job."""
        parent, module = self.starters.get(task, (None, ""))
        if task is self.main or module == _RUNTIME:
            return True
        if not (parent and module.startswith((*AUTOGENS_PACKAGES, __package__))):
            return False
        return parent.cancelled() or self._is_part_of_the_run(parent)

    def _is_no_cancel(self, record: logging.LogRecord) -> bool:
        return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


def _does_work(task: asyncio.Task[Any]) -> bool:
    """Return whether one of AutoGen's tasks is a speaker or a tool, by its arguments' names.

    A message on its way does not count. After its cancel, only some participants would have it.
    """
    work: Any = task.get_coro()
    names = inspect.getcoroutinelocals(work)
    if "message_context" in names:
        has_begun = inspect.getcoroutinestate(work) != inspect.CORO_CREATED
        return has_begun and work.__name__ != "_process_publish"
    return "cancellation_token" in names
