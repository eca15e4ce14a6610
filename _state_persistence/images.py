"""Images that keep their bytes.

AutoGen's Image holds only RGB pixels. It decodes each copy at each load, and encodes it again as
PNG at each save and request. That is slow, and loses a photo's rotation and transparency.
"""

import base64
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from io import BytesIO
from typing import Any

import PIL.Image
from autogen_core import Image

from . import image_files

# Anthropic takes 8,000 pixels on a side, and 2,000 in a request with more than 20 pictures.
# A JPEG is mostly a photo. Another format is often a screenshot, whose text has to stay readable.
_MAX_JPEG_SIDE = 2_000
_MAX_OTHER_SIDE = 8_000
BASE64_STARTS = (b"iVBORw0KGg", b"/9j/", b"R0lGOD", b"UklGR")  # Of a PNG, JPEG, GIF and WebP.


def image_from_bytes(data: bytes) -> Image:
    """Return an AutoGen Image of this file's first frame, upright and written anew.

    Only the format, the pixels, the transparency and the color profile carry over, and so no
    location does. Raise ValueError if `data` is no PNG, JPEG, GIF or WebP, is damaged, or has over
    80 million pixels.
    """
    return _image_of(image_files.plain_picture(_checked_bytes(data)))


def scaled_image(data: bytes) -> Image:
    """Do what image_from_bytes() does, and scale a large picture down to what providers take."""
    data = _checked_bytes(data)
    is_jpeg = image_files.mime_type_of_file(data) == "image/jpeg"
    max_side = _MAX_JPEG_SIDE if is_jpeg else _MAX_OTHER_SIDE
    return _image_of(image_files.plain_picture(data, max_side))


def unchanged_image(data: bytes) -> Image:
    """Return an Image that is sent and saved as these very bytes, which a model has seen before."""
    image_files.check_image(data)
    return _image_of(data)


def _checked_bytes(data: object) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ValueError(f"an image must be a file's bytes, not a {type(data).__name__}")
    return bytes(data)


def _image_of(file: bytes) -> Image:
    return KeptImage(base64.b64encode(file).decode())


def mime_type_of(text: str) -> str | None:
    """Return the type of an image in base64, or None if it is no PNG, JPEG, GIF or WebP."""
    with suppress(ValueError):
        return image_files.mime_type_of_file(base64.b64decode(text[:16]))
    return None


class KeptImage(Image):
    """An Image that holds its file in base64, and decodes it only when asked for its pixels."""

    _text = ""
    _pixels: PIL.Image.Image | None = None
    _digest = b""  # Of the pixels in _text, to notice when the user changes _pixels in place.

    def __init__(self, image: PIL.Image.Image | str) -> None:
        """Take a file in base64, which this does not check, or pixels as AutoGen's class does."""
        if isinstance(image, str):
            self._text = image
        else:
            super().__init__(image)

    @property
    def image(self) -> PIL.Image.Image:
        if self._pixels is None:
            self._pixels = image_files.pixels_of(base64.b64decode(self._text))
            self._digest = _digest(self._pixels)
        return self._pixels

    @image.setter
    def image(self, pixels: PIL.Image.Image) -> None:
        self._pixels = pixels

    def to_base64(self) -> str:
        if self._pixels is None:
            return self._text
        digest = _digest(self._pixels)
        if digest != self._digest:
            file = BytesIO()
            self._pixels.save(file, format="PNG")
            self._text = base64.b64encode(file.getvalue()).decode()
            self._digest = digest
        return self._text

    @property
    def data_uri(self) -> str:
        text = self.to_base64()  # AutoGen would decode the whole file, only to tell its type.
        return f"data:{mime_type_of(text)};base64,{text}"

    def __repr__(self) -> str:
        return "<image>"  # A selector's prompt shows this text, so it must hold no address.


# ---- Within a save or a load ----


@dataclass
class _Scope:
    is_open: bool = True  # A task that starts within the scope can outlive it.
    texts: dict[Image, str] = field(default_factory=dict)


_SCOPE: ContextVar[_Scope | None] = ContextVar("images", default=None)


@contextmanager
def keeping_images() -> Iterator[None]:
    """Within the block, AutoGen reads an image as a KeptImage, and encodes each image only once.

    This works on AutoGen's class and not on a state, so it also reaches the images in the state of
    a custom agent or context, whose load_state() still gets plain JSON. Other tasks see no change.
    """
    _wrap_autogens_image()
    scope = _Scope()
    token = _SCOPE.set(scope)
    try:
        yield
    finally:
        scope.is_open = False
        scope.texts.clear()
        _SCOPE.reset(token)


@cache  # So the methods are wrapped once, at the first save or load.
def _wrap_autogens_image() -> None:
    """Wrap the two methods through which AutoGen reads and writes each image of a state.

    AutoGen has no setting for this, and its messages call the methods on Image, not on a subclass.
    """
    decode = vars(Image)["from_base64"].__func__
    encode = Image.to_base64

    def from_base64(cls: type[Image], base64_str: str) -> Any:
        can_be_kept = cls is Image and _open_scope() and mime_type_of(base64_str)
        if not can_be_kept:
            return decode(cls, base64_str)
        if _looks_whole(base64_str):
            return KeptImage(base64_str)
        return unchanged_image(base64.b64decode(base64_str))

    def to_base64(self: Image) -> str:
        scope = _open_scope()
        if scope is None:
            return encode(self)
        if self not in scope.texts:
            scope.texts[self] = encode(self)
        return scope.texts[self]

    Image.from_base64 = classmethod(from_base64)  # type: ignore[method-assign, assignment]
    Image.to_base64 = to_base64  # type: ignore[method-assign]


def _open_scope() -> _Scope | None:
    scope = _SCOPE.get()
    return scope if scope and scope.is_open else None


def _looks_whole(text: str) -> bool:
    """Return whether a stored image shows no sign of an edit. Only a PNG has a fixed end."""
    if len(text) % 4 or "\n" in text:
        return False
    return mime_type_of(text) != "image/png" or b"IEND" in base64.b64decode(text[-16:])


def _digest(pixels: PIL.Image.Image) -> bytes:
    digest = hashlib.sha256(repr((pixels.mode, pixels.size, pixels.getpalette())).encode())
    digest.update(pixels.tobytes())
    return digest.digest()
