"""Stop a run at once. By itself, a team goes on after a cancel, or hangs within a tool."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakSet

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
from .task_watching import Work, watching_new_tasks
from .teams import containers_of, manager_of

_Result = TypeVar("_Result")
_RUN: ContextVar["_RunTasks"] = ContextVar("run")  # Each task of a run inherits the value.
_AUTOGENS_LOG = logging.getLogger("autogen_core")
_RUNTIME_MODULE = SingleThreadedAgentRuntime.__module__


async def stoppable(
    tree: Node, work: Callable[[CancellationToken], Coroutine[Any, Any, _Result]]
) -> _Result:
    """Run the target through work(token). After a cancel or an error, nothing of it runs on.

    Only a background job that a tool has started is left alone, unless the job runs a team.
    """
    teams = tree.teams
    receivers = []
    for team in teams:
        receivers += [*await containers_of(team), await manager_of(team)]
    run = _RunTasks(is_a_team=isinstance(tree.target, Team))
    with watching_new_tasks(_note_the_origin), intercepting(receivers, run.deliver), closing(run):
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
    """Mark the task's error as seen. asyncio logs an error that nobody has awaited."""
    task.add_done_callback(lambda _: task.cancelled() or task.exception())


class _Token(CancellationToken):
    """A token that calls all its callbacks, although McpWorkbench's callback raises."""

    def add_callback(self, callback: Callable[[], Any]) -> None:
        def call() -> None:
            with suppress(Exception):
                callback()

        super().add_callback(call)

    def link_future(self, future: asyncio.Future[Any]) -> asyncio.Future[Any]:
        # McpWorkbench passes a coroutine, which has no cancel(), so look the method up late.
        self.add_callback(lambda: future.cancel())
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


class _Origin(NamedTuple):
    """How AutoGen started a task."""

    parent: asyncio.Task[Any] | None
    work: Work  # The task's get_coro() may return the host's wrapper of this coroutine.
    is_of_a_runtime: bool  # Whether a team's runtime started the task.


def _note_the_origin(task: asyncio.Task[Any], work: Work, module: str) -> None:
    """Tell the current run, if there is any, of a task that AutoGen or this adapter has started."""
    run = _RUN.get(None)
    if run and run.is_open and module.startswith((*AUTOGENS_PACKAGES, __package__)):
        run.origins[task] = _Origin(asyncio.current_task(), work, module == _RUNTIME_MODULE)


class _RunTasks:
    """The tasks of one run. It cancels its speakers and tools, and waits until they have ended.

    A job is a task that other code than AutoGen's has started, such as a tool's own code.
    """

    main: asyncio.Task[Any]

    def __init__(self, is_a_team: bool) -> None:
        self.is_a_team = is_a_team
        self.is_open = True
        self.token = _Token()
        # The next two fields are weak, since a finished task keeps its result in memory.
        self.origins: WeakKeyDictionary[asyncio.Task[Any], _Origin] = WeakKeyDictionary()
        # The tasks in which the target's own teams handle a message.
        self.speakers: WeakSet[asyncio.Task[Any]] = WeakSet()
        self.cancelled: set[asyncio.Task[Any]] = set()
        self.errors: list[Exception] = []  # What participants and managers have raised.

    def start(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        context = copy_context()
        context.run(_RUN.set, self)
        self.main = context.run(asyncio.create_task, work)
        return self.main

    def close(self) -> None:
        """Let go of the tasks. A background job has this object in its context, and lives on."""
        self.is_open = False
        self.origins.clear()
        self.cancelled.clear()
        self.errors.clear()
        del self.main

    async def deliver(
        self, receiver: Any, handle: Handler, message: Any, ctx: MessageContext
    ) -> Any:
        """Deliver a team's message, unless it would start work for a run that is cancelled."""
        task = asyncio.current_task()
        if task and ctx.cancellation_token is self.token:
            # The user's own runtime was started outside the run, so its tasks lack _RUN.
            _RUN.set(self)
            self.speakers.add(task)
        if ctx.cancellation_token.is_cancelled() and _starts_work(receiver, message, ctx):
            return None
        try:
            return await handle(message, ctx)
        except Exception as error:
            self.add_cause_to(error)  # An inner team's error has lost its cause.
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
        _AUTOGENS_LOG.addFilter(self._is_no_cancel)  # AutoGen would log each cancel as an error.
        if not self.is_a_team:  # A team's run has to see its speakers end.
            self.main.cancel()
        self.token.cancel()
        self._cancel_speakers_and_tools()

    async def finish(self, teams: list[BaseGroupChat]) -> None:
        """Go on cancelling until the run has ended, and make the teams ready for a new run."""
        try:
            self._cancel_speakers_and_tools()
            while alive := self._tasks_that_are_ending():
                await asyncio.wait(alive, timeout=0.01)
                self._cancel_speakers_and_tools()
            for team in teams:
                await forget_the_run(team)
        finally:
            _AUTOGENS_LOG.removeFilter(self._is_no_cancel)

    def _tasks_that_are_ending(self) -> list[asyncio.Task[Any]]:
        return [task for task in (self.main, *self.cancelled) if not task.done()]

    def _cancel_speakers_and_tools(self) -> None:
        for task in list(self.speakers):
            self._cancel(task)
        for task, origin in list(self.origins.items()):
            if task.done():
                continue
            if self._is_part_of_the_run(task) and _is_a_speaker_or_tool(origin.work):
                self._cancel(task)
            elif origin.is_of_a_runtime and not self._is_part_of_the_run(origin.parent):
                # The parent is a tool's background job that runs a team. That team is being
                # stopped, so the job would wait forever.
                self._cancel(origin.parent)

    def _cancel(self, task: asyncio.Task[Any] | None) -> None:
        if task is None or task is self.main or task.done():
            return
        if task not in self.cancelled:  # A second cancel would interrupt the task's cleanup.
            task.cancel()
            self.cancelled.add(task)

    def _is_part_of_the_run(self, task: Any) -> bool:
        """Return whether a team started the task, or AutoGen did for the run or a cancelled job."""
        if task is self.main or task in self.speakers:
            return True
        if task not in self.origins:
            return False
        origin = self.origins[task]
        has_a_cancelled_parent = origin.parent is not None and origin.parent.cancelled()
        if origin.is_of_a_runtime or has_a_cancelled_parent:
            return True
        return self._is_part_of_the_run(origin.parent)

    def _is_no_cancel(self, record: logging.LogRecord) -> bool:
        return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


def _starts_work(receiver: Any, message: Any, ctx: MessageContext) -> bool:
    if isinstance(receiver, MagenticOneOrchestrator):
        return True  # This manager asks its model after each answer.
    if isinstance(message, GroupChatStart):
        return ctx.is_rpc  # The manager's broadcast only tells participants of the task.
    return isinstance(message, GroupChatRequestPublish)


def _is_a_speaker_or_tool(work: Any) -> bool:
    """Tell what one of AutoGen's coroutines does, by the names of its variables.

    A message on its way does not count. After its cancel, only some participants would have it.
    """
    names = inspect.getcoroutinelocals(work)
    if "message_context" in names:
        has_begun = inspect.getcoroutinestate(work) != inspect.CORO_CREATED
        return has_begun and work.__name__ != "_process_publish"
    return "cancellation_token" in names
