"""What a client is told of each failure. The cause goes to the log, without API keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from _state_persistence.errors import StateError, printable

from .._approvals.guarded_run import ChangedToolError, RemovedHandoffError
from .._database.outages import OUTAGES
from .._database.writes import OvertakenError
from .model_failures import kind_of_model_failure
from .redaction import log_failure

CANNOT_GO_ON = "This answer cannot go on. Stop it to free the chat."
OUR_FAULT = "Something went wrong on our side."
# The words for the person, and the detail for a programmer.
_CONFLICTS: dict[type, tuple[str, ...]] = {
    OvertakenError: (
        "The chat changed while this was being answered. Reload it.",
        "The turn was stopped, or another turn was stored first. Unless you stopped it, send your "
        "message again if it has an Idempotency-Key. If it has none, read the session first: "
        "the other turn may be your own earlier try.",
    ),
    ChangedToolError: (
        "The tool has changed since it was called, so nothing was decided. Deny the call.",
    ),
    RemovedHandoffError: (
        CANNOT_GO_ON,
        "The turn holds a handoff that was removed, so it cannot go on. Stop it to free the chat.",
    ),
}


class ChatError(StateError):
    """A call on a chat has failed. Its words are for the person in the chat.

    `status` and `detail` are what the web service answers. `__notes__` has what a programmer needs,
    without the known API keys. `__cause__` is the original error, which can hold an API key.
    """

    def __init__(self, status: int, words: str, detail: str | None = None) -> None:
        super().__init__(words)
        self.status = status
        # A 500's cause tells how the program is built, and no client can mend it.
        self.detail = printable(detail if detail and status != 500 else words)
        self.__notes__ = [printable(detail)] if detail else []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, *self.args), vars(self)


def bad_request(detail: str) -> ChatError:
    return ChatError(422, "This request is not valid.", detail)


def no_such_chat() -> ChatError:
    return ChatError(404, "This chat does not exist, or it was deleted.", "No such session.")


def no_such_turn() -> ChatError:
    return ChatError(404, "This message is no longer here. Reload the chat.", "No such turn.")


class UnfitTurnError(ChatError):
    """The chat has an unfinished turn, and the agent that could go on with it is gone."""


def as_chat_error(error: BaseException, is_partly_stored: bool = False) -> ChatError:
    """Return what a client is told of the error, and log the cause."""
    if isinstance(error, ChatError):
        return error
    for kind, texts in _CONFLICTS.items():
        if isinstance(error, kind):
            conflict = ChatError(409, *texts)
            conflict.__cause__ = error
            return conflict
    if isinstance(error, OUTAGES):
        detail = "The database is not available. Try again, with the same Idempotency-Key."
        outage = ChatError(503, "The chat cannot be reached right now. Try again.", detail)
        return logged(outage, "The database", error)
    note = "The turn was stored only in part." if is_partly_stored else None
    return logged(ChatError(500, OUR_FAULT, note), "The turn", error)


def failure_of_a_run(error: Exception, is_partly_stored: bool) -> ChatError:
    """Return what a client is told when the agent's or the team's run has raised."""
    stored = "Nothing was stored in the chat."
    if is_partly_stored:
        stored = "The turn is stored as unfinished. To go on, retry it."
    kind = kind_of_model_failure(error)
    if kind is None:
        failure = ChatError(502, "The answer failed.", f"The run failed. {stored}")
        return logged(failure, "The run", error)
    detail = f"The model call failed. {kind} {stored}"
    failure = ChatError(502, f"The answer failed. {kind}", detail)
    return logged(failure, "The model call", error)


def logged(chat_error: ChatError, what: str, cause: BaseException) -> ChatError:
    """Log that `what` has failed, and return the error with its cause and that line of the log."""
    chat_error.__cause__ = cause
    chat_error.__notes__.insert(0, log_failure(what, cause))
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
