"""A photo is upright and private, and loses nothing else."""

import base64
import io
import json

import PIL.Image
import PIL.ImageCms
import PIL.ImageSequence
import PIL.PngImagePlugin
import pytest
from pictures import FILES, black_on_transparent, file_of, noise, phone_photo, url_of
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


def cleaned(data):
    result = base64.b64decode(image_from_bytes(data).to_base64())
    assert b"Secret" in data and b"Secret" not in result
    return PIL.Image.open(io.BytesIO(result))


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


def test_a_jpeg_is_turned():
    file = cleaned(file_of(noise(), "JPEG", exif=exif(6)))
    assert file.size == (8, 16) and not file.getexif()


@pytest.mark.parametrize(
    ("format", "options"),
    [("GIF", {"comment": "Secret"}), ("WEBP", {"exif": exif(6)}), ("PNG", {"exif": exif(6)})],
)
def test_an_animation_keeps_its_frames_and_their_times(format, options):
    colors = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    first, *rest = [PIL.Image.new("RGB", (4, 2), color) for color in colors]
    frames = {"save_all": True, "append_images": rest, "duration": [50, 100, 200], "loop": 3}
    file = cleaned(file_of(first, format, lossless=True, **frames, **options))
    shown = [
        (f.convert("RGB").getpixel((0, 0)), f.info["duration"])
        for f in PIL.ImageSequence.Iterator(file)
    ]
    assert shown == list(zip(colors, frames["duration"], strict=True)) and file.info["loop"] == 3


@pytest.mark.parametrize(
    "data", [*FILES.values(), black_on_transparent(), file_of(noise(), "JPEG", icc_profile=PROFILE)]
)
def test_a_file_with_nothing_to_turn_or_remove_keeps_its_bytes(data):
    assert base64.b64decode(image_from_bytes(data).to_base64()) == data


async def test_a_logged_and_a_stored_image_keep_their_bytes():
    part = {"type": "image_url", "image_url": url_of(phone_photo(), "jpeg")}
    await replay(first := agent(), [{"role": "user", "content": ["See.", part]}])
    await restore(second := agent(), await snapshot(first))
    [message] = json.loads(await snapshot(second))["llm_context"]["messages"]
    assert base64.b64decode(message["content"][1]["data"]) == phone_photo()
