"""An upload becomes a plain picture: its first frame, upright, and nothing else of the file."""

import base64
import io
import json
import struct
from unittest import mock

import PIL.GifImagePlugin
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import PIL.PngImagePlugin
import pytest
from pictures import file_of, noise, phone_photo, url_of
from support import agent

from recipes.replay import replay
from state_persistence import image_from_bytes, restore, snapshot

PROFILE = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
XMP = b"<x:xmpmeta>Secret</x:xmpmeta>"


def exif(orientation=1):
    tags = PIL.Image.Exif()
    tags[0x0112], tags[0x8825] = orientation, {0x12: "Secret"}  # The second is the GPS block.
    return tags


def png_text():
    (info := PIL.PngImagePlugin.PngInfo()).add_text("Place", "Secret")
    info.add_itxt("XML:com.adobe.xmp", XMP.decode())
    return info


def opened(data):
    return PIL.Image.open(io.BytesIO(data))


def plain(data):
    return base64.b64decode(image_from_bytes(data).to_base64())


def cleaned(data):
    result = plain(data)
    assert b"Secret" in data and b"Secret" not in result
    return opened(result)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {"exif": exif()}) for format in ("JPEG", "PNG", "WEBP")),
        *((format, {"xmp": XMP}) for format in ("JPEG", "WEBP")),
        ("JPEG", {"comment": "Secret"}),
        ("PNG", {"pnginfo": png_text()}),
        ("MPO", {"exif": exif(), "save_all": True, "append_images": [noise()]}),
    ],
)
def test_the_metadata_goes_and_the_format_and_the_profile_stay(format, options):
    file = cleaned(file_of(noise(), format, icc_profile=PROFILE, **options))
    assert (file.format, file.size) == (format.replace("MPO", "JPEG"), (16, 8))
    assert file.info["icc_profile"] == PROFILE


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_a_lossless_file_is_turned_with_each_pixel_and_its_transparency(format):
    (pixels := noise().convert("RGBA")).putpixel((0, 0), (1, 2, 3, 0))
    file = cleaned(file_of(pixels, format, exif=exif(6), lossless=True, exact=True))
    assert file.tobytes() == pixels.rotate(-90, expand=True).tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_turns_it(orientation):
    data = file_of(noise(), "PNG", exif=exif(orientation))
    assert cleaned(data).tobytes() == PIL.ImageOps.exif_transpose(opened(data)).tobytes()


def test_a_jpeg_is_turned():
    file = cleaned(file_of(noise(), "JPEG", exif=exif(6)))
    assert file.size == (8, 16) and not file.getexif()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP"])
def test_data_behind_the_end_of_a_file_goes(format):
    second_picture = file_of(noise(), "JPEG", exif=exif())
    assert cleaned(file_of(noise(), format) + second_picture).size == (16, 8)


def test_an_unknown_chunk_of_a_png_goes():
    chunks = PIL.PngImagePlugin.PngInfo()
    chunks.add(b"gpSx", b"Secret")
    assert cleaned(file_of(noise(), "PNG", pnginfo=chunks)).tobytes() == noise().tobytes()


def raw_exif(*entries):
    """EXIF whose entries are each a tag, a type, a count and four bytes."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


TURNED = (0x0112, 3, 1, b"\6")
BAD_EXIF = {
    "the orientation is a text": (raw_exif((0x0112, 2, 2, b"6")), (16, 8)),
    "the resolution is a text": (raw_exif(TURNED, (0x011A, 2, 3, b"72")), (8, 16)),
    "no TIFF header": (b"Exif\0\0nonsense", (16, 8)),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("tags", "size"), BAD_EXIF.values(), ids=BAD_EXIF)
def test_a_good_photo_with_bad_exif_is_taken(format, tags, size):
    assert opened(plain(file_of(noise(), format, exif=tags))).size == size


def animation(format):
    first, *rest = [PIL.Image.new("RGB", (4, 2), color) for color in ("red", "lime", "blue")]
    return file_of(first, format, lossless=True, save_all=True, append_images=rest)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_an_animation_becomes_its_first_frame(format):
    file = opened(plain(animation(format)))
    assert (file.format, file.n_frames) == (format, 1)
    assert file.convert("RGB").getpixel((0, 0)) == (255, 0, 0)


def test_the_later_frames_of_a_gif_are_never_decoded():
    gif_class = PIL.GifImagePlugin.GifImageFile
    data = animation("GIF")
    with mock.patch.object(gif_class, "seek", autospec=True, side_effect=gif_class.seek) as seek:
        plain(data)
    assert all(call.args[1] == 0 for call in seek.call_args_list)


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *(("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "I;16")),
        ("PNG", "P", {"transparency": bytes(range(200))}),
        ("PNG", "RGB", {"transparency": noise().getpixel((0, 0))}),
        ("GIF", "P", {"transparency": noise().convert("P").getpixel((0, 0))}),
    ],
)
def test_a_lossless_file_of_any_mode_looks_the_same(format, mode, options):
    data = file_of(noise().convert(mode), format, **options)
    assert opened(plain(data)).convert("RGBA").tobytes() == opened(data).convert("RGBA").tobytes()


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("quality", [30, 98])
def test_a_jpeg_keeps_its_quality(mode, quality):
    data = file_of(noise((64, 64)).convert(mode), "JPEG", quality=quality, subsampling=0)
    file = opened(plain(data))
    assert (file.mode, file.layer) == (mode, opened(data).layer)
    assert file.quantization == opened(data).quantization


async def test_a_logged_and_a_stored_image_keep_their_bytes():
    part = {"type": "image_url", "image_url": url_of(phone_photo(), "jpeg")}
    await replay(first := agent(), [{"role": "user", "content": ["See.", part]}])
    await restore(second := agent(), await snapshot(first))
    [message] = json.loads(await snapshot(second))["llm_context"]["messages"]
    assert base64.b64decode(message["content"][1]["data"]) == phone_photo()
