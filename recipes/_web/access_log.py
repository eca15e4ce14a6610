"""Keep the ids of chats out of uvicorn's access log. Without an owner, an id is a password."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import ASGIApp, Receive, Scope, Send

from .web_chats import RANDOM_ID

_ACCESS_LOG = logging.getLogger("uvicorn.access")
_WORD = re.compile(r"[A-Za-z0-9_-]+")


class IdFilter(logging.Filter):
    """Writes [id] for each random id in a line, also in the path of a route of the host's."""

    def __init__(self) -> None:
        super().__init__()
        self._open_blocks = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Filter the access log for as long as any such block is open."""
        self._open_blocks += 1
        _ACCESS_LOG.addFilter(self)
        try:
            yield
        finally:
            self._open_blocks -= 1
            if not self._open_blocks:
                _ACCESS_LOG.removeFilter(self)

    def around_each_request(self, app: ASGIApp) -> ASGIApp:
        """Return the app within a middleware that installs this filter."""

        async def filtered(scope: Scope, receive: Receive, send: Send) -> None:
            with self.installed():
                await app(scope, receive, send)

        return filtered

    def filter(self, record: logging.LogRecord) -> bool:
        if isinstance(record.args, tuple):  # uvicorn's formatter needs each argument in its place.
            record.args = tuple(map(_without_ids, record.args))
        return True


def _without_ids(value: object) -> object:
    if not isinstance(value, str):
        return value
    return _WORD.sub(lambda word: "[id]" if RANDOM_ID.fullmatch(word[0]) else word[0], value)
