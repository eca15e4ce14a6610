"""Learn who starts each task of a run. Neither AutoGen nor asyncio keeps that.

This wraps the event loop's create_task() while a run is going on. The loop's task factory belongs
to the host: Sentry's hides each coroutine within another, and anyio has to recognize an eager one.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

Work = Coroutine[Any, Any, Any]
# Gets the new task, its coroutine, and the name of the module that started it.
TaskListener = Callable[[asyncio.Task[Any], Work, str], None]


@contextmanager
def watching_new_tasks(listener: TaskListener) -> Iterator[None]:
    """Tell the listener of the loop's new tasks. Blocks that overlap share one listener."""
    loop: Any = asyncio.get_running_loop()
    watcher = loop.create_task
    if not isinstance(watcher, _Watcher):
        watcher = _Watcher(loop, listener)
        loop.create_task = watcher
    watcher.open_blocks += 1
    try:
        yield
    finally:
        watcher.open_blocks -= 1
        if not watcher.open_blocks and loop.create_task is watcher:
            del loop.create_task
            vars(loop).update(watcher.replaced)


class _Watcher:
    """Stands in for a loop's create_task()."""

    def __init__(self, loop: asyncio.AbstractEventLoop, listener: TaskListener) -> None:
        self.create_task = loop.create_task
        self.listener = listener
        self.open_blocks = 0
        # The host may have wrapped the method too.
        self.replaced = {"create_task": self.create_task} if "create_task" in vars(loop) else {}

    def __call__(self, coro: Work, **options: Any) -> asyncio.Task[Any]:
        task = self.create_task(coro, **options)
        self.listener(task, coro, _first_module_outside_asyncio(sys._getframe(1)))
        return task


def _first_module_outside_asyncio(frame: FrameType | None) -> str:
    while frame:
        module: str = frame.f_globals.get("__name__", "")
        if not module.startswith("asyncio."):
            return module
        frame = frame.f_back
    return ""
