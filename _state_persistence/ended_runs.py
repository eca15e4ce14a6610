"""Keep the runs of a block that have ended: save before a further run, and at an exit.

So a chat loop within one block loses at most its last run to an error or a kill.
"""

import asyncio
import re
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import wraps
from types import MethodType
from typing import Any, Protocol

from autogen_agentchat.base import Response, TaskResult

from .autogen_internals.pausing import Pause
from .autogen_internals.runs import replacing, waits_for_the_person
from .autogen_internals.stopping import uninterrupted
from .errors import LOG
from .explaining import explain_for_the_log
from .live_tree import Target


class _Save(Protocol):
    async def __call__(self, is_last: bool) -> None: ...


@asynccontextmanager
async def saving_ended_runs(
    target: Target, save: _Save, *, is_an_undo: bool
) -> AsyncIterator[None]:
    """Save before each further run of the target, at the block's end, and at an exit on purpose."""
    runs = _Runs(target, save)
    with replacing(target, **runs.wrapped_methods()):
        try:
            yield
        except BaseException as error:
            # An older checkpoint on which nothing ran must not become the newest.
            is_an_unused_undo = is_an_undo and not runs.has_begun
            if _is_on_purpose(error) and runs.have_ended() and not is_an_unused_undo:
                await _save_at_an_exit(runs, error)
            raise
        else:
            await uninterrupted(runs.save_for_the_last_time())
        finally:
            await runs.close()


async def _save_at_an_exit(runs: "_Runs", exit_error: BaseException) -> None:
    """Save, and raise no error that would take the place of the exit."""
    try:
        await uninterrupted(_save_or_log(runs))
    except asyncio.CancelledError:
        # asyncio.run() turns the first Ctrl-C into a cancel, which arrives only at this await.
        # The program could catch exit_error and go on, so it must get the cancel.
        if isinstance(exit_error, Exception):
            raise


async def _save_or_log(runs: "_Runs") -> None:
    try:
        await runs.save_for_the_last_time()
    except Exception as error:
        LOG.error("The block was left, and its last save failed: %s", explain_for_the_log(error))


def _is_on_purpose(error: BaseException) -> bool:
    """Return whether the error says that the program is leaving, and not that something failed."""
    if isinstance(error, SystemExit):
        return error.code in (None, 0)
    if isinstance(error, KeyboardInterrupt | asyncio.CancelledError | EOFError):
        return True
    is_streamlits = any(kind.__name__ == "ScriptControlException" for kind in type(error).__mro__)
    return is_streamlits or _is_ctrl_d_at_a_user_proxy(error)


def _is_ctrl_d_at_a_user_proxy(error: BaseException) -> bool:
    if not (isinstance(error, RuntimeError) and "Failed to get user input" in str(error)):
        return False
    report = "".join(traceback.format_exception(error))  # A team passes a cause on only as text.
    return re.search(r"^EOFError\b", report, re.MULTILINE) is not None


class _Runs:
    """Follows the runs of one target, through the methods that start a run.

    These methods call each other, so a call starts a run only if no other call is at work.
    """

    def __init__(self, target: Target, save: _Save) -> None:
        self.has_begun = False
        self._target = target
        self._save = save
        self._saving = asyncio.Lock()
        self._is_open = True
        self._calls_at_work = 0
        self._last_call_has_ended = True

    def have_ended(self) -> bool:
        """Return whether no run is under way or broken off."""
        if waits_for_the_person(self._target):
            return True
        return self._last_call_has_ended and not self._calls_at_work

    async def save_for_the_last_time(self) -> None:
        async with self._saving:
            self._is_open = False
            await self._save(is_last=True)

    async def close(self) -> None:
        """Allow no more saves, and wait for a save that a run in another task has begun."""
        self._is_open = False
        if self._saving.locked():
            await uninterrupted(self._saving.acquire())
            self._saving.release()

    # ---- The wrappers ----

    def wrapped_methods(self) -> dict[str, MethodType]:
        """Return a wrapper for each method that starts a run.

        They are bound methods, since deepcopy() binds those to its copy of the target.
        """
        wrappers = {
            "run": self._wrap_call,
            "run_stream": self._wrap_stream,
            "on_messages": self._wrap_call,
            "on_messages_stream": self._wrap_stream,
        }
        return {
            name: MethodType(wrap(name, getattr(self._target, name)), self._target)
            for name, wrap in wrappers.items()
            if hasattr(type(self._target), name)
        }

    def _wrap_call(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(getattr(type(self._target), name))
        async def call(target: Target, /, *arguments: Any, **options: Any) -> Any:
            if target is not self._target:
                return await getattr(type(target), name)(target, *arguments, **options)
            await self._save_before_a_further_run()
            with self._at_work():
                result = await method(*arguments, **options)
            self._last_call_has_ended = True
            return result

        return call

    def _wrap_stream(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(getattr(type(self._target), name))
        def stream(target: Target, /, *arguments: Any, **options: Any) -> Any:
            if target is not self._target:
                return getattr(type(target), name)(target, *arguments, **options)
            return self._follow(method(*arguments, **options))

        return stream

    async def _follow(self, stream: Any) -> AsyncIterator[Any]:
        """Yield the stream's items. It is at work only for each item, as its reader may leave."""
        async with aclosing(stream):
            await self._save_before_a_further_run()
            while True:
                try:
                    with self._at_work():
                        item = await anext(stream)
                except StopAsyncIteration:
                    self._last_call_has_ended = True
                    return
                if isinstance(item, Response | TaskResult):
                    self._last_call_has_ended = True
                yield item

    async def _save_before_a_further_run(self) -> None:
        async with self._saving:
            if self._is_open and self.has_begun and self.have_ended():
                await uninterrupted(self._save(is_last=False))

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        self.has_begun = True
        self._last_call_has_ended = False
        self._calls_at_work += 1
        try:
            yield
        except BaseException as error:
            # A run that pauses for an approval counts as ended.
            self._last_call_has_ended = isinstance(error, Pause)
            raise
        finally:
            self._calls_at_work -= 1
