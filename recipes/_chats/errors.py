"""What a client is told of each failure. The cause goes to the log, without API keys."""

from collections.abc import Iterator
from contextlib import contextmanager

from _state_persistence.errors import StateError

from .._approvals.checks import ChangedToolError, RemovedHandoffError
from .._database.waits import OUTAGES
from .._database.writes import OvertakenError
from .api_keys import error_without_keys, log_failure

_CONFLICTS = {
    OvertakenError: (
        "The turn was stopped, or another turn was stored first. Unless you stopped it, send your "
        "message again if it has an Idempotency-Key. If it has none, read the session first: "
        "the other turn may be your own earlier try."
    ),
    ChangedToolError: (
        "The tool has changed since it was called, so nothing was decided. Deny the call."
    ),
    RemovedHandoffError: (
        "The turn holds a handoff that was removed, so it cannot go on. Stop it to free the chat."
    ),
}


class ChatError(StateError):
    """A call on a chat has failed. Its words are safe to show to the person.

    `status` is what the web service answers. `__cause__` is the error behind it, if there is one,
    and that can hold an API key.
    """

    def __init__(self, status: int, words: str) -> None:
        super().__init__(words)
        self.status = status


class UnfitTurnError(ChatError):
    """The chat has an unfinished turn, and the agent that could go on with it is gone."""


def as_chat_error(error: BaseException, is_partly_stored: bool = False) -> ChatError:
    """Return what a client is told of the error, and log what it is not told."""
    if isinstance(error, ChatError):
        return error
    chat_error = ChatError(*_status_and_words(error, is_partly_stored))
    chat_error.__cause__ = error
    return chat_error


@contextmanager
def as_chat_errors() -> Iterator[None]:
    """Convert each exception within to a ChatError."""
    try:
        yield
    except ChatError:
        raise
    except Exception as error:
        raise as_chat_error(error) from error


def _status_and_words(error: BaseException, is_partly_stored: bool) -> tuple[int, str]:
    for kind, words in _CONFLICTS.items():
        if isinstance(error, kind):
            return 409, words
    if isinstance(error, OUTAGES):
        log_failure("The database", error)
        return 503, "The database is not available. Try again, with the same Idempotency-Key."
    log_failure("The turn", error)
    if not isinstance(error, StateError):
        return 500, "The turn failed. The server's log has the cause."
    outcome = (
        "The turn was stored only in part" if is_partly_stored else "The session was left as it was"
    )
    return 500, f"{outcome}: {_own_words(error)}"


def _own_words(error: StateError) -> str:
    """Return the text without the cause in its brackets, which can hold an unknown API key."""
    text = error_without_keys(str(error))
    if error.__cause__ is None:
        return text
    return f"{text.partition(' (')[0].rstrip('.')}. The server's log has the cause."
