"""Wait for another worker, by asking the database again and again."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from . import hold_renewal
from .outages import OUTAGES

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 0.25
_PAUSE_GROWTH = 1.2

_Result = TypeVar("_Result")


async def poll_while(is_busy: Callable[[], Awaitable[bool]]) -> None:
    """Return once is_busy() is false."""
    for pause in growing_pauses():
        if not await through_a_short_outage(is_busy):
            return
        await asyncio.sleep(pause)


def growing_pauses() -> Iterator[float]:
    """Yield the seconds between polls, without end. A long wait needs no quick answer."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        yield pause
        pause = min(pause * _PAUSE_GROWTH, _LONGEST_PAUSE_SECONDS)


async def through_a_short_outage(work: Callable[[], Awaitable[_Result]]) -> _Result:
    """Await work(), and again after an outage. Raise an outage by which a waiting turn expires."""
    deadline = time.monotonic() + hold_renewal.HOLD_SECONDS
    while True:
        try:
            return await work()
        except OUTAGES:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(_LONGEST_PAUSE_SECONDS)
