"""Notes about objects that are not ours."""

import weakref
from typing import Generic, TypeVar

_Note = TypeVar("_Note")


class Notes(Generic[_Note]):
    """One note for each object, for as long as it lives. The object needs no hash."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Note] = {}

    def get(self, about: object) -> _Note | None:
        return self._by_id.get(id(about))

    def set(self, about: object, note: _Note) -> None:
        if id(about) not in self._by_id:
            weakref.finalize(about, self._by_id.pop, id(about))
        self._by_id[id(about)] = note
