"""Say where a value is that JSON cannot carry."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .errors import as_state_errors


@contextmanager
def naming_the_unsavable_value(parts: Callable[[], list[tuple[str, object]]]) -> Iterator[None]:
    """Convert a failure to write JSON to a StateError that names the part and the key.

    `parts` returns what was being written, each part with its name. Only a failure calls it.
    """
    try:
        yield
    except (TypeError, ValueError):
        for name, part in parts():
            path = _path_of_unsavable(part)
            if path is not None:
                place = f"the value at {path} in {name}" if path else name
                with as_state_errors(f"{place} would not come back"):
                    raise
        raise


def _path_of_unsavable(value: object) -> str | None:
    """Return a path such as "['cart'][0]", or None if all of the value would come back equal."""
    if isinstance(value, dict):
        items = list(value.items())
    elif isinstance(value, list):
        items = list(enumerate(value))
    elif isinstance(value, float):
        return None if math.isfinite(value) else ""
    else:
        return None if isinstance(value, str | int | None) else ""
    for key, inner in items:
        has_a_bad_key = isinstance(value, dict) and not isinstance(key, str)
        path = "" if has_a_bad_key else _path_of_unsavable(inner)
        if path is not None:
            return f"[{key!r}]{path}"
    return None
