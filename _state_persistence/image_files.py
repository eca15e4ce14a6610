"""Check an image's file, read its pixels, and write it anew as a plain picture."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import PIL.Image
import PIL.JpegImagePlugin
from PIL.Image import Transpose

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_MAX_PIXELS = 80_000_000  # Just below the size at which Pillow suspects an attack.
_ORIENTATION_TAG = 0x0112
_TRANSPOSE_BY_ORIENTATION = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


def mime_type_of_file(data: bytes) -> str | None:
    return next((kind for kind, start in _SIGNATURES.items() if start.match(data)), None)


def check_image(data: bytes) -> None:
    """Refuse a file that a provider would reject, with as little decoding as its format allows."""
    if mime_type_of_file(data) is None:
        raise ValueError("the data is no PNG, JPEG, GIF or WebP image")
    with _as_image_errors():
        file = _open(data)
        if file.width * file.height > _MAX_PIXELS:
            raise PIL.Image.DecompressionBombError
        if file.format == "PNG":
            file.verify()  # A PNG has checksums.
        else:
            file.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
            file.load()


def pixels_of(data: bytes) -> PIL.Image.Image:
    """Return the pixels as a viewer shows them: upright, and with their transparency."""
    picture = _upright(_open(data))
    return picture.convert("RGBA" if picture.has_transparency_data else "RGB")


def plain_picture(data: bytes, max_side: int | None = None) -> bytes:
    """Decode the file's first frame, turn it upright, scale it to fit, and write it anew.

    Only the format, the pixels, the transparency and the color profile carry over.
    """
    check_image(data)
    with _as_image_errors():
        file = _open(data)
        options = _save_options(file, data)
        picture = _upright(_scaled_to_fit(file, max_side))
        # Pillow would write some of the other entries, such as a comment.
        picture.info = {key: value for key, value in picture.info.items() if key == "transparency"}
        result = BytesIO()
        picture.save(result, **options)
        return result.getvalue()


def _save_options(file: PIL.Image.Image, data: bytes) -> dict[str, Any]:
    """Return the arguments of save() that keep the file's format, color profile and quality."""
    options = {"format": file.format, "icc_profile": file.info.get("icc_profile")}
    if isinstance(file, PIL.JpegImagePlugin.JpegImageFile):
        options["format"] = "JPEG"  # Pillow calls a JPEG with further pictures an MPO.
        options["qtables"] = list(file.quantization.values())
        options["subsampling"] = PIL.JpegImagePlugin.get_sampling(file)
    elif file.format == "WEBP":
        options["lossless"] = b"VP8L" in data  # The name of the chunk with lossless pixels.
        options["exact"] = True  # This keeps the color of a transparent pixel.
        options["quality"] = 90
    return options


def _scaled_to_fit(picture: PIL.Image.Image, max_side: int | None) -> PIL.Image.Image:
    if max_side is None or max(picture.size) <= max_side:
        return picture
    scale = max_side / max(picture.size)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    picture.draft(None, size)  # A JPEG is then decoded at a fraction of its size, if that will do.
    # Pillow blends neither the colors of a palette, nor one color that stands for transparency.
    if picture.mode in ("1", "P") or "transparency" in picture.info:
        colors = "RGB" if picture.mode in ("P", "RGB") else "L"
        alpha = "A" if picture.has_transparency_data else ""
        picture = picture.convert(colors + alpha)
    return picture.resize(size)


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Turn the picture as its EXIF says. EXIF that cannot be read counts as none.

    Pillow's exif_transpose() also writes the EXIF again, and fails on a value of the wrong type.
    """
    picture.load()  # Or getexif() would load a PNG, and damaged pixels would pass as bad EXIF.
    try:
        transpose = _TRANSPOSE_BY_ORIENTATION[picture.getexif()[_ORIENTATION_TAG]]
    except Exception:
        return picture
    return picture.transpose(transpose)


@contextmanager
def _as_image_errors() -> Iterator[None]:
    try:
        yield
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise ValueError(f"the image has more than {_MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow raises many kinds, even SyntaxError.
        raise ValueError("the image is damaged or cut short") from error


def _open(data: bytes) -> PIL.Image.Image:
    try:
        return PIL.Image.open(BytesIO(data), formats=_FORMATS)
    except ValueError:  # Pillow reads no PNG whose color profile is over 1 MiB.
        return PIL.Image.open(BytesIO(_without_color_profile(data)), formats=_FORMATS)


def _without_color_profile(png: bytes) -> bytes:
    start = 8  # After the signature. Each chunk is a length, a kind, the data and a checksum.
    while start < len(png):
        length = int.from_bytes(png[start : start + 4], "big")
        end = start + 12 + length
        if png[start + 4 : start + 8] == b"iCCP":
            return png[:start] + png[end:]
        start = end
    return png
