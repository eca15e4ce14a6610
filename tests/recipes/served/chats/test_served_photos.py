"""A chat with photos stays small, and an edit keeps them."""

import asyncio
import base64
import gc
import io
import threading
import tracemalloc

import PIL.Image
import pytest
from autogen_core import Image
from pictures import FILES, file_of, noise, phone_photo
from released import RANDOM_ID, SERVED
from serving import refusal_of, serving, turn_of, viewed
from support import agent, team
from workers import execute

from _state_persistence import image_files
from recipes import approvals
from recipes._database.chat import hash_of
from recipes.chats import Chats
from state_persistence import StandIn

URL = "sqlite:///sessions.db"
LARGE = PIL.Image.new("RGB", (4000, 1000), "teal")


def build():
    return agent(model=StandIn([]))


async def photos(chats, id="c"):
    urls = (await chats.view(id)).messages[0].get("images", [])
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


async def as_sent(image):
    async with Chats(build, URL) as chats:
        await turn_of(chats.send("c", "See.", images=[image]))
        [data] = await photos(chats)
    return PIL.Image.open(io.BytesIO(data))


@pytest.mark.parametrize(
    ("format", "size", "scaled"),
    [
        ("JPEG", (4032, 3024), (2000, 1500)),
        ("JPEG", (100, 2500), (80, 2000)),
        ("JPEG", (2000, 2000), (2000, 2000)),
        ("PNG", (8000, 10), (8000, 10)),
        ("PNG", (1, 20_000), (1, 8000)),
        ("GIF", (10_000, 10), (8000, 8)),
        ("WEBP", (10_000, 10), (8000, 8)),
    ],
)
async def test_an_upload_is_scaled_to_the_longest_side_of_its_format(format, size, scaled):
    file = await as_sent(file_of(PIL.Image.new("RGB", size, "teal"), format))
    assert (file.format, file.size) == (format, scaled)


@pytest.mark.parametrize(("format", "mode"), [("GIF", "P"), ("PNG", "P"), ("PNG", "L")])
async def test_a_scaled_upload_keeps_its_transparency(format, mode):
    pixels = PIL.Image.new("L", (10_000, 10), 255)
    pixels.paste(0, (0, 0, 5_000, 10))
    file = await as_sent(file_of(pixels.convert(mode), format, transparency=0))
    alpha = file.convert("RGBA").getchannel("A")
    assert (alpha.getpixel((0, 0)), alpha.getpixel((7_999, 0))) == (0, 255)


async def test_a_scaled_photo_is_upright():
    exif = PIL.Image.open(io.BytesIO(phone_photo())).getexif()
    assert (await as_sent(file_of(LARGE, "JPEG", exif=exif))).size == (500, 2000)


async def test_an_image_object_is_taken_as_it_is():
    assert (await as_sent(Image(PIL.Image.new("RGB", (9000, 10))))).size == (9000, 10)


async def test_a_broken_image_is_named_and_nothing_is_stored():
    async with Chats(build, URL) as chats:
        error = await refusal_of(chats.send("c", "See.", images=[FILES["png"], b"text"]))
        assert error.status == 422 and "Image 2" in str(error) and await chats.view("c") is None


async def test_a_slow_photo_keeps_its_place_and_blocks_no_other_chat(monkeypatch):
    def slowly(*arguments, clean=image_files.plain_picture):
        assert other_has_answered.wait(20)
        return clean(*arguments)

    other_has_answered = threading.Event()
    monkeypatch.setattr(image_files, "plain_picture", slowly)
    async with Chats(build, URL) as chats:
        sent = [chats.send("c", "One.", images=[FILES["png"]]), chats.send("c", "Two.")]
        turns = asyncio.gather(*map(turn_of, sent))
        await turn_of(chats.send("other", "Hi."))
        other_has_answered.set()
        await turns
        assert (await viewed(chats))[::2] == ["user: One.", "user: Two."]


async def test_a_key_stands_for_the_uploaded_bytes_as_in_version_2_0():
    async with Chats(build, URL) as chats:
        await turn_of(chats.send("c", "See.", images=[phone_photo()], key="k"))
    expected = hash_of(["See.", None, base64.b64encode(phone_photo()).decode()])
    assert execute("", "SELECT content_hash FROM agent_replies") == [(expected,)]


async def test_an_edit_keeps_the_photos_unless_it_names_others():
    async def edit(text, **options):
        version = (await chats.view(RANDOM_ID)).version
        return chats.send(RANDOM_ID, text, replaces=0, version=version, **options)

    async with Chats(build, URL) as chats, serving(build, URL) as client:
        await turn_of(chats.send(RANDOM_ID, "See.", images=[FILES["jpeg"]]))
        [sent] = await photos(chats, RANDOM_ID)
        await turn_of(await edit("", key="k"))
        body = {"content": "Look.", "replaces": 0, "version": (await chats.view(RANDOM_ID)).version}
        assert (await client.post(f"{SERVED}/messages", json=body)).status_code == 200
        assert await photos(chats, RANDOM_ID) == [sent]
        await turn_of(await edit("Text.", images=[], key="other"))
        assert await photos(chats, RANDOM_ID) == []
        assert (await refusal_of(await edit("Text.", key="other"))).status == 422
        assert (await refusal_of(await edit(""))).status == 422


@pytest.mark.parametrize(
    "make",
    [
        build,
        lambda: team("ab", StandIn([]), max_turns=2),
        lambda: team([approvals.AssistantAgent("a", StandIn([]))]),
    ],
)
async def test_a_turns_copies_of_the_state_are_freed_with_no_collection(make):
    photo = file_of(noise((600, 600)), "PNG")
    async with Chats(make, URL) as chats:
        await turn_of(chats.send("c", "See.", images=[photo]))
        await turn_of(chats.send("c", "Warm up."))
        gc.collect()
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(4):
                await turn_of(chats.send("c", "Again."))
            await chats.view("other")  # SQLite's thread keeps the values of its last statement.
            left = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
            gc.enable()
    assert left < 3 * len(photo)
