"""Names and values, apart from how an app or a database spells them."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from pydantic import BaseModel


@lru_cache(maxsize=1024)
def letters_of(name: object) -> str:
    """Spell a name in lower case, with only letters and digits: Created-At becomes createdat."""
    return re.sub(r"[\W_]", "", str(name)).lower()


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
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
    """Return whether a value holds nothing. An SQL column of JSON may have the text "null"."""
    if isinstance(value, str):
        return value.strip() in ("", "null")
    if isinstance(value, list | Mapping):
        return not value
    return value is None


def leaves(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text and number within a value, as text, after its name in snake case."""
    value = parsed(value)
    if isinstance(value, Mapping):
        for inner_name, inner in value.items():
            yield from leaves(inner, snake_case(str(inner_name)))
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, name)
    elif not is_empty(value):
        yield name, str(value)
