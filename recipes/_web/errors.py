"""What a client is told of each failure. The cause goes to the log, without keys."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import HTTPException

from _state_persistence.errors import StateError

from .._approvals.checks import ChangedToolError
from .._database.waits import OUTAGES
from .._database.writes import OvertakenError
from .api_keys import error_without_keys, log_failure

_CONFLICT = (
    "The turn was stopped, or another turn was stored first. Unless you stopped it, send your "
    "message again if it has an Idempotency-Key. If it has none, read the session first: "
    "the other turn may be your own earlier try."
)
_CHANGED_TOOL = "The tool has changed since it was called, so nothing was decided. Deny the call."


class Refusal(HTTPException):
    """An answer of ours. One that the user's own code raises may hold anything."""


def as_refusal(error: BaseException, is_partly_stored: bool = False) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, OvertakenError):
        return Refusal(409, _CONFLICT)
    if isinstance(error, ChangedToolError):
        return Refusal(409, _CHANGED_TOOL)
    if isinstance(error, OUTAGES):
        log_failure("The database", error)
        return Refusal(
            503, "The database is not available. Try again, with the same Idempotency-Key."
        )
    log_failure("The turn", error)
    if not isinstance(error, StateError):
        return Refusal(500, "The turn failed. The server's log has the cause.")
    outcome = (
        "The turn was stored only in part" if is_partly_stored else "The session was left as it was"
    )
    return Refusal(500, f"{outcome}: {_own_words(error)}")


@contextmanager
def as_http_errors() -> Iterator[None]:
    """Convert exceptions to HTTP errors, so that no traceback logs an API key."""
    try:
        yield
    except Exception as error:
        raise as_refusal(error) from None


def _own_words(error: StateError) -> str:
    """In brackets, a StateError quotes its cause. That can hold a key which we do not know."""
    text = error_without_keys(str(error))
    if error.__cause__ is None:
        return text
    return f"{text.partition(' (')[0].rstrip('.')}. The server's log has the cause."
