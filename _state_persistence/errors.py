"""StateError, the logger, and the advice that several errors give."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

RECIPES = "state_persistence_recipes"
LOG = logging.getLogger(RECIPES)  # The only logger of the library and the recipes.
BUILD_IT = "Make each agent, team, model context and memory inside build()."
IF_STATELESS = "If it keeps nothing, let its save_state raise NotImplementedError."
NESTED = (
    "this task already has a block open on {}, so it would wait for itself forever. "
    "End that block first."
)
UPGRADE_IT = f" If an older AutoGen wrote it, convert it with python -m {RECIPES}.upgrade_state."
UNWRAP_IT = f" If an app wrapped it, take it out with python -m {RECIPES}.upgrade_state."
REPLAY_IT = f" If it is a log of messages, use {RECIPES}.replay."
# Control codes other than the tab. Also the marks that turn text around, and lone surrogates.
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class StateError(Exception):
    """The conversation cannot be saved or resumed exactly. The message says why."""

    def __str__(self) -> str:
        return printable(super().__str__())  # The text can quote a name from a file.


@contextmanager
def as_state_errors(problem: str, hint: str = "") -> Iterator[None]:
    """Convert whatever goes wrong within to a StateError of one line."""
    try:
        yield
    except StateError:
        raise
    except MemoryError:
        raise StateError("there is too little free memory for a state of this size.") from None
    except RecursionError:
        raise StateError("the state is nested too deeply.") from None
    except Exception as error:
        cause = error.__cause__ or error
        detail = f"{type(cause).__name__}: {cause}"
        if isinstance(
            cause, ValidationError
        ):  # Pydantic's text is long and quotes the conversation.
            first = cause.errors()[0]
            detail = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise StateError(f"{problem} ({detail}).{hint}") from error


@contextmanager
def with_prefix(prefix: str) -> Iterator[None]:
    """Put these words, such as "Cannot load chat.json: ", before each StateError within."""
    try:
        yield
    except StateError as error:
        if not prefix:
            raise
        raise StateError(f"{prefix}{error}") from error


def printable(text: str) -> str:
    """Return the text with its control codes as escapes, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], text)
