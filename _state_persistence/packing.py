"""JSON whose photos are kept beside it, so that a database can store each photo once.

A photo is any string of 1 KB or more that is an image in base64, or the data: URL of one. Packed
JSON has the SHA-256 of the image in place of the base64, and lists these places in a first line:

    [{"photos":{"5f1c...":[["messages",0,"data"]]}},
    {"messages":[{"data":"5f1c..."}]}]

Only that line makes a string a reference, so no text can pass for one. JSON with no photo is
stored as it is.
"""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from .errors import as_state_errors
from .images import BASE64_STARTS, mime_type_of

_MIN_CHARACTERS = 1024
_START = b'[{"photos":'  # A state is an object, and no message has this key.
_END_OF_PLACES = b",\n"
_DATA_URL = re.compile(r"data:image/\w+;base64,")

KeyPath = tuple[str | int, ...]  # The keys and indexes that lead to a value.
Photos = Mapping[str, str]  # Each image in base64, by its SHA-256.


class PackedJson(bytes):
    """The bytes that a database stores, together with the photos to which they refer."""

    photos: Photos

    def __new__(cls, data: bytes, photos: Photos) -> "PackedJson":
        packed = super().__new__(cls, data)
        packed.photos = photos
        return packed

    def unpack(self) -> Any:
        """Return the parsed JSON with its photos. All places of a photo share one string."""
        places, body = _split(self)
        value = json.loads(body)
        for photo_hash, paths in places.items():
            for *outer_keys, key in paths:
                container = value
                for outer_key in outer_keys:
                    container = container[outer_key]
                if not container[key].endswith(photo_hash):
                    raise ValueError("a photo is not in its place")
                url_start = container[key].removesuffix(photo_hash)
                container[key] = url_start + self.photos[photo_hash]
        return value


class Packer:
    """Packs the JSON of one chat. It hashes each photo once, and none that `earlier` has."""

    def __init__(self, earlier: bytes | None = None) -> None:
        self._hashes = {text: photo_hash for photo_hash, text in photos_of(earlier).items()}

    def pack(self, value: Any, encode: Callable[[Any], bytes]) -> bytes:
        """Return encode(value), as PackedJson if it has a photo. The value is left unchanged."""
        if not self._hashes:  # Most chats have no photo, and a search is faster than the walk.
            data = encode(value)
            if not any(start in data for start in BASE64_STARTS):
                return data
        photos: dict[str, str] = {}
        places: dict[str, list[KeyPath]] = {}
        for path, string in _long_strings(value):
            url = _DATA_URL.match(string)
            url_start = url[0] if url else ""
            text = string.removeprefix(url_start)
            photo_hash = self._hash_of(text)
            if photo_hash:
                photos[photo_hash] = text
                places.setdefault(photo_hash, []).append(path)
                value = _replaced(value, path, url_start + photo_hash)
        body = encode(value)
        if not photos:
            return body
        first_line = _START + json.dumps(places, separators=(",", ":")).encode() + b"}"
        return PackedJson(first_line + _END_OF_PLACES + body + b"]", photos)

    def _hash_of(self, text: str) -> str | None:
        """Return the SHA-256 of the image, or None if the text is no image in canonical base64."""
        if mime_type_of(text) is None:
            return None
        if text not in self._hashes:
            try:
                file = base64.b64decode(text)
            except ValueError:
                return None
            if base64.b64encode(file).decode() != text:  # Such as base64 with line breaks.
                return None
            self._hashes[text] = hashlib.sha256(file).hexdigest()
        return self._hashes[text]


def photos_of(data: bytes | None) -> Photos:
    return data.photos if isinstance(data, PackedJson) else {}


def photo_hashes_in(stored: bytes | None) -> list[str]:
    """Return the SHA-256 of each photo to which these bytes from a database refer."""
    if not (stored and stored.startswith(_START)):
        return []
    with as_state_errors("the stored list of photos is damaged"):
        places, _body = _split(stored)
        return list(places)


def with_photos(stored: bytes, photos: Photos) -> bytes:
    """Return these bytes from a database together with those of the photos that they need."""
    hashes = photo_hashes_in(stored)
    return PackedJson(stored, {each: photos[each] for each in hashes}) if hashes else stored


def size_with_photos(data: bytes) -> int:
    """Return the size that the JSON would have with each photo in each of its places."""
    if not isinstance(data, PackedJson):
        return len(data)
    places, body = _split(data)
    size = len(body)
    for photo_hash, paths in places.items():
        size += len(paths) * (len(data.photos[photo_hash]) - len(photo_hash))
    return size


def _split(packed: bytes) -> tuple[dict[str, list[KeyPath]], bytes]:
    """Return the places of each photo, and the JSON that has the references."""
    first_line, _, rest = packed.partition(_END_OF_PLACES)
    places = json.loads(first_line.removeprefix(b"["))["photos"]
    return cast(dict[str, list[KeyPath]], places), rest.removesuffix(b"]")


def _long_strings(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        if type(item) is str:
            if len(item) >= _MIN_CHARACTERS:
                yield (*path, key), item
        elif item and isinstance(item, (dict, list)):
            yield from _long_strings(item, (*path, key))


def _replaced(value: Any, path: KeyPath, new: str) -> Any:
    """Return a copy with `new` at the path. The value can be a custom agent's own dict."""
    if not path:
        return new
    copy: Any = dict(value) if isinstance(value, dict) else list(value)
    copy[path[0]] = _replaced(value[path[0]], path[1:], new)
    return copy
