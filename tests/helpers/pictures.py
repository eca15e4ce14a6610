"""Small image files, and a count of what Pillow does with them."""

import base64
import io
import random
from contextlib import contextmanager
from unittest import mock

import PIL.Image
from autogen_agentchat.messages import MultiModalMessage


def file_of(pixels, format, **options):
    pixels.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def noise(size=(16, 8)):
    return PIL.Image.frombytes("RGB", size, random.Random(0).randbytes(size[0] * size[1] * 3))


def phone_photo():
    """A JPEG of 16 by 8 pixels, which says that it is to be shown upright, as 8 by 16."""
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return file_of(noise(), "JPEG", exif=exif)


def black_on_transparent():
    pixels = PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    pixels.putpixel((1, 1), (0, 0, 0, 255))
    return file_of(pixels, "PNG")


FILES = {
    "jpeg": file_of(noise(), "JPEG"),
    "png": black_on_transparent(),
    "gif": file_of(noise(), "GIF"),
    "webp": file_of(noise(), "WEBP"),
}


def url_of(data, kind):
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def showing(image):
    return MultiModalMessage(source="user", content=["Look.", image])


@contextmanager
def pillow_at_work():
    """Yield a list that gets "open" or "save" each time Pillow reads or writes a file."""
    work = []

    def counting(owner, name):
        original = getattr(owner, name)

        def counted(*args, **options):
            work.append(name)
            return original(*args, **options)

        return mock.patch.object(owner, name, counted)

    with counting(PIL.Image, "open"), counting(PIL.Image.Image, "save"):
        yield work
