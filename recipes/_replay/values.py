"""The names and values of a row, apart from how an app or a database happens to spell them."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from pydantic import BaseModel


@lru_cache(maxsize=1024)
def words(name: str) -> str:
    """Spell a name in lower case with underscores: toolCallID becomes tool_call_id."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name)
    return "_".join(re.findall(r"[^\W_]+", spaced)).lower()


def parsed(value: object) -> object:
    """Return the dict or list that a value stands for, such as the JSON text of an SQL column."""
    if isinstance(value, str):
        if value.lstrip().startswith(("[", "{")):
            with suppress(ValueError):
                return json.loads(value)
    elif isinstance(value, tuple):
        return list(value)
    elif isinstance(value, BaseModel):
        return value.model_dump(warnings=False)
    return value


def is_empty(value: object) -> bool:
    """Return whether a value holds nothing. pandas has NaN for that, and SQL may have "null"."""
    if isinstance(value, str):
        return value.strip() in ("", "null")
    if isinstance(value, list | Mapping):
        return not value
    return value is None or (isinstance(value, float) and value != value)


def leaves(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text and number within a value, as text, after the words of its name."""
    value = parsed(value)
    if isinstance(value, Mapping):
        for inner_name, inner in value.items():
            yield from leaves(inner, words(str(inner_name)))
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, name)
    elif not is_empty(value):
        yield name, str(value)
