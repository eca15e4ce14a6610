"""What a client is told of each failure. The cause goes to the log, without API keys."""

from collections.abc import Iterator
from contextlib import contextmanager

from _state_persistence.errors import StateError

from .._approvals.guarded_run import ChangedToolError, RemovedHandoffError
from .._database.connections import OUTAGES
from .._database.reads import Chat, ChatRow, read_row
from .._database.writes import OvertakenError
from .redaction import error_without_keys, log_failure

NO_SESSION = "No such session."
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
    and that can hold an API key. `__notes__` has the line that was logged, without the known keys.
    """

    def __init__(self, status: int, words: str) -> None:
        super().__init__(words)
        self.status = status
        self.__notes__: list[str] = []


class UnfitTurnError(ChatError):
    """The chat has an unfinished turn, and the agent that could go on with it is gone."""


def as_chat_error(error: BaseException, is_partly_stored: bool = False) -> ChatError:
    """Return what a client is told of the error, and log what it is not told."""
    if isinstance(error, ChatError):
        return error
    for kind, words in _CONFLICTS.items():
        if isinstance(error, kind):
            conflict = ChatError(409, words)
            conflict.__cause__ = error
            return conflict
    if isinstance(error, OUTAGES):
        words = "The database is not available. Try again, with the same Idempotency-Key."
        return logged(ChatError(503, words), "The database", error)
    words = "The turn failed. The server's log has the cause."
    if isinstance(error, StateError):
        outcome = (
            "turn was stored only in part" if is_partly_stored else "session was left as it was"
        )
        words = f"The {outcome}: {_own_words(error)}"
    return logged(ChatError(500, words), "The turn", error)


def logged(chat_error: ChatError, what: str, cause: BaseException) -> ChatError:
    """Log that `what` has failed, and return the error with its cause and that line of the log."""
    chat_error.__cause__, chat_error.__notes__ = cause, [log_failure(what, cause)]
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


def _own_words(error: StateError) -> str:
    """Return the text without the cause in its brackets, which can hold an unknown API key."""
    text = error_without_keys(str(error))
    if error.__cause__ is None:
        return text
    return f"{text.partition(' (')[0].rstrip('.')}. The server's log has the cause."


async def found(chat: Chat, *, with_state: bool = False, key: str | None = None) -> ChatRow:
    """Return the chat's row, or raise a 404."""
    if (row := await read_row(chat, with_state=with_state, key=key)) is None:
        raise ChatError(404, NO_SESSION)
    return row
