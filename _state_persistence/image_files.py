"""Check an image's file, turn it upright, and take out what is private."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import PIL.Image
import PIL.ImageOps
import PIL.ImageSequence

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_MAX_PIXELS = 80_000_000  # Just below the size at which Pillow suspects an attack.
_ORIENTATION = 0x0112
_PRIVATE_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")  # Of a PNG.
_NEEDED_SEGMENTS = (b"JFIF", b"ICC_PROFILE", b"Adobe")  # Of a JPEG. They say how its colors read.


def mime_type_of_file(data: bytes) -> str | None:
    return next((kind for kind, start in _SIGNATURES.items() if start.match(data)), None)


def check_image(data: bytes) -> None:
    """Refuse a file that a provider would reject, with as little decoding as its format allows."""
    if mime_type_of_file(data) is None:
        raise ValueError("the data is no PNG, JPEG, GIF or WebP image")
    with as_image_errors():
        file = _open(data)
        _check_pixels(file.width * file.height)
        if file.format == "PNG":
            file.verify()  # It has checksums.
        else:
            file.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
            file.load()


@contextmanager
def as_image_errors() -> Iterator[None]:
    try:
        yield
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise ValueError(f"the image has more than {_MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow raises many kinds, even SyntaxError.
        raise ValueError("the image is damaged or cut short") from error


def _check_pixels(count: int) -> None:
    if count > _MAX_PIXELS:
        raise PIL.Image.DecompressionBombError


def pixels_of(data: bytes) -> PIL.Image.Image:
    """Return the pixels as a viewer shows them, so that an edit loses no more than the file."""
    file = _open(data)
    PIL.ImageOps.exif_transpose(file, in_place=True)
    return file.convert("RGBA" if file.has_transparency_data else "RGB")


def without_metadata(data: bytes, max_jpeg_pixels: float) -> bytes:
    """Return a checked file upright, and with no EXIF, XMP or text. Scale a larger JPEG down."""
    file: Any = _open(data)
    is_jpeg, is_turned = file.format in ("JPEG", "MPO"), file.getexif().get(_ORIENTATION, 1) > 1
    if is_jpeg and file.width * file.height > max_jpeg_pixels:
        scale = math.sqrt(max_jpeg_pixels / (file.width * file.height))
        file.thumbnail((max(1, file.width * scale), max(1, file.height * scale)))
    elif file.format == "PNG" and not is_turned:
        return _without_chunks(data, _PRIVATE_CHUNKS)
    elif not (is_turned or _has_metadata(file, data)):
        return data

    options = {name: file.info[name] for name in ("icc_profile", "loop") if name in file.info}
    if is_jpeg:  # The further pictures of an MPO are previews, so they go too.
        frames, options["qtables"] = [_upright(file)], file.quantization
    else:
        frames = _frames_of(file)
        options |= {"quality": 90, "lossless": b"VP8L" in data, "exact": True}  # For a WebP.
    if len(frames) > 1:
        options |= {"save_all": True, "append_images": frames[1:]}
        options["duration"] = [frame.info.get("duration", 0) for frame in frames]
        options["disposal"] = 2 if file.format == "GIF" else 0  # Each frame is a whole picture.
    frames[0].save(result := BytesIO(), "JPEG" if is_jpeg else file.format, **options)
    return result.getvalue()


def _has_metadata(file: Any, data: bytes) -> bool:
    if file.format in ("JPEG", "MPO"):
        return not all(segment.startswith(_NEEDED_SEGMENTS) for _name, segment in file.applist)
    frames = PIL.ImageSequence.Iterator(file) if file.format == "GIF" else [file]
    return b"XMP DataXMP" in data or any(f.info.keys() & {"exif", "xmp", "comment"} for f in frames)


def _frames_of(file: Any) -> list[PIL.Image.Image]:
    _check_pixels(file.width * file.height * file.n_frames)
    return list(map(_upright, PIL.ImageSequence.Iterator(file)))


def _upright(frame: PIL.Image.Image) -> PIL.Image.Image:
    upright = PIL.ImageOps.exif_transpose(frame)
    upright.info = {k: frame.info[k] for k in frame.info.keys() & {"transparency", "duration"}}
    return upright


def _open(data: bytes) -> PIL.Image.Image:
    try:
        return PIL.Image.open(BytesIO(data), formats=_FORMATS)
    except ValueError:  # Pillow reads no PNG whose color profile is over 1 MiB.
        return PIL.Image.open(BytesIO(_without_chunks(data, [b"iCCP"])), formats=_FORMATS)


def _without_chunks(png: bytes, kinds: Collection[bytes]) -> bytes:
    kept, start, kind = [png[:8]], 8, b""
    while start < len(png) and kind != b"IEND":
        kind = png[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(png[start : start + 4], "big")
        if kind not in kinds:
            kept.append(png[start:end])
        start = end
    return b"".join(kept)
