"""Text that can hold control codes or a lone surrogate, which is half of an emoji."""

import json
import re
from contextlib import suppress

import pydantic_core

# Control codes other than the tab. Also the marks that turn text around, and lone surrogates.
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def to_json(value: object, *, fast: bool = False, allow_nan: bool = False) -> bytes:
    """Return the value as JSON in UTF-8, with each lone surrogate as an escape.

    The `fast` encoder also takes a date, a set or a NaN, so it is only for values without them.
    """
    if fast:
        with suppress(pydantic_core.PydanticSerializationError):  # It rejects a lone surrogate.
            return pydantic_core.to_json(value)
    text = json.dumps(value, ensure_ascii=False, allow_nan=allow_nan, check_circular=False)
    return text.encode(errors="backslashreplace")


def reject_lone_surrogates(text: str) -> None:
    """Raise UnicodeEncodeError, a ValueError, for a text that no request could carry."""
    text.encode()


def printable(text: str) -> str:
    """Return the text with its control codes as escapes, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], text)
