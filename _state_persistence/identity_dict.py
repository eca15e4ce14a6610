"""A weak dictionary that is keyed by identity."""

import weakref
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class IdentityDict(Generic[_Value]):
    """Keeps a value for each object, for as long as that lives. The object needs no hash."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Value] = {}

    def get(self, key: object) -> _Value | None:
        return self._by_id.get(id(key))

    def set(self, key: object, value: _Value) -> None:
        if id(key) not in self._by_id:
            weakref.finalize(key, self._by_id.pop, id(key))
        self._by_id[id(key)] = value
