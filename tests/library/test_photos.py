"""An image keeps its bytes, and a turn with no new image does no work on the old ones."""

import asyncio
import base64
import copy
import io
import json

import PIL.Image
import pytest
from autogen_agentchat.messages import HandoffMessage
from autogen_agentchat.teams import SelectorGroupChat, Swarm
from autogen_core import Image
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import UserMessage
from pictures import FILES, file_of, noise, phone_photo, pillow_at_work, showing, url_of
from support import FakeModel, Notebook, agent, run, talked, team

from state_persistence import StateError, image_from_bytes, restore, session, snapshot


async def resumed(make, image):
    await restore(target := make(), await snapshot(await talked(make(), showing(image))))
    return target


async def image_in(target):
    return (await target.model_context.get_messages())[0].content[1]


def pixels_in(image):
    return PIL.Image.open(io.BytesIO(base64.b64decode(image.to_base64())))


# ---- image_from_bytes ----


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("in_team", [False, True])
async def test_the_real_client_sends_the_same_file_before_and_after_a_resume(
    client, server, kind, in_team
):
    def build():
        return team(model=client, max_turns=1) if in_team else agent(model=client)

    image = image_from_bytes(FILES[kind])
    for task in (showing(image), "And now?", "And now?"):
        async with session(build, "chat.json") as target:
            await target.run(task=task)
    urls = [r["messages"][1]["content"][1]["image_url"]["url"] for r in server.requests]
    assert urls == [url_of(base64.b64decode(image.to_base64()), kind)] * 3


@pytest.mark.parametrize(
    "data", [b"", b"%PDF-1.7", b"<svg/>", file_of(noise(), "BMP"), file_of(noise(), "TIFF")]
)
def test_data_of_another_kind_is_refused(data):
    with pytest.raises(ValueError, match="no PNG, JPEG, GIF or WebP"):
        image_from_bytes(data)


def test_a_path_in_place_of_the_bytes_is_refused():
    with pytest.raises(ValueError, match="must be a file's bytes, not a str"):
        image_from_bytes("photo.jpg")


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
@pytest.mark.parametrize("share", [0.01, 0.9])
def test_a_file_that_is_cut_short_is_refused(format, share):
    data = file_of(noise((64, 64)), format)
    with pytest.raises(ValueError, match="damaged or cut short"):
        image_from_bytes(data[: int(len(data) * share)])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_an_image_of_too_many_pixels_is_refused_by_its_header(side):
    gif = FILES["gif"]
    with pytest.raises(ValueError, match="more than 80,000,000 pixels"):
        image_from_bytes(gif[:6] + side.to_bytes(2, "little") * 2 + gif[10:])


def test_the_pixels_are_as_a_viewer_shows_them():
    assert image_from_bytes(phone_photo()).image.size == (8, 16)
    assert image_from_bytes(FILES["png"]).image.getpixel((0, 0)) == (0, 0, 0, 0)
    assert image_from_bytes(FILES["gif"]).image.mode == "RGB"


def test_it_does_what_autogens_class_does():
    image = image_from_bytes(FILES["jpeg"])
    assert isinstance(image, Image)
    assert copy.deepcopy(image).data_uri == image.data_uri == Image.data_uri.fget(image)
    assert image.from_pil(noise()).data_uri == Image(noise()).data_uri


# ---- A restored image ----


@pytest.mark.parametrize("make", [agent, lambda: team("abc", max_turns=2)], ids=["agent", "team"])
async def test_a_text_turn_neither_decodes_nor_encodes_a_stored_image(make):
    async with session(make, "chat.json") as target:
        await target.run(task=showing(picture := Image(noise())))
    with pillow_at_work() as work:
        async with session(make, "chat.json") as target:
            await target.run(task="And now?")
    assert work == [] and picture.to_base64().encode() in await snapshot(target)


async def test_a_new_image_is_encoded_once_in_a_save_and_again_after_a_change():
    target = await talked(team("abcd"), showing(picture := Image(noise())))
    with pillow_at_work() as work:
        data = await snapshot(target)
    assert work == ["save"] and data.count(picture.to_base64().encode()) == 5
    picture.image.putpixel((0, 0), (1, 2, 3))
    assert (await snapshot(target)).count(picture.to_base64().encode()) == 5


async def test_to_look_at_the_pixels_leaves_the_file_as_it_is():
    target = await resumed(agent, image_from_bytes(FILES["jpeg"]))
    before = await snapshot(target)
    assert (await image_in(target)).image.getpixel((0, 0))
    assert await snapshot(target) == before


CHANGES = {
    "one pixel": lambda image: image.image.putpixel((0, 0), (1, 2, 3)),
    "thumbnail": lambda image: image.image.thumbnail((2, 2)),
    "another object": lambda image: setattr(image, "image", noise((3, 3))),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("kind", ["jpeg", "png"])
async def test_a_change_of_the_pixels_is_saved(change, kind):
    target = await resumed(agent, image_from_bytes(FILES[kind]))
    change(image := await image_in(target))
    await restore(later := agent(), await snapshot(target))
    saved = pixels_in(await image_in(later))
    assert (saved.format, saved.size) == ("PNG", image.image.size)
    assert saved.tobytes() == image.image.tobytes()


async def test_an_image_with_a_colour_profile_over_1_mib_loads():
    photo = file_of(noise(), "JPEG", icc_profile=bytes(2**20 + 1))
    picture = Image(PIL.Image.open(io.BytesIO(photo)))
    image = await image_in(await resumed(agent, picture))
    assert image.to_base64() == picture.to_base64()
    assert image.image.tobytes() == picture.image.tobytes()


@pytest.mark.parametrize("damage", [lambda t: t[:200], lambda t: t[:201], lambda t: "AAAA"])
async def test_a_stored_image_that_was_cut_or_replaced_is_refused(damage):
    picture = Image(noise())
    data = (await snapshot(await talked(agent(), showing(picture)))).decode()
    with pytest.raises(StateError, match="malformed"):
        await restore(agent(), data.replace(text := picture.to_base64(), damage(text)).encode())


async def test_autogens_own_load_state_reads_the_file():
    data = await snapshot(await talked(agent(), showing(image_from_bytes(FILES["webp"]))))
    await (plain := agent()).load_state(json.loads(data))
    image = await image_in(plain)
    assert type(image) is Image and image.image.size == (16, 8)


async def test_an_image_in_a_handoffs_context_is_kept():
    def build():
        return Swarm([agent("a"), agent("b")], max_turns=1)

    shown = UserMessage(source="user", content=[image_from_bytes(FILES["jpeg"])])
    task = HandoffMessage(source="user", target="a", content="Look.", context=[shown])
    await restore(second := build(), data := await snapshot(await talked(build(), task)))
    assert await snapshot(second) == data


async def test_a_selectors_prompt_is_the_same_after_a_resume():
    def build(model):
        return SelectorGroupChat([agent(name) for name in "abc"], model, max_turns=1)

    first, second = build(old := FakeModel()), build(new := FakeModel())
    await first.run(task=showing(image_from_bytes(FILES["jpeg"])))
    await restore(second, await snapshot(first))
    for target in (first, second):
        await target.run()
    assert new.requests == old.requests[1:]


class Album(Notebook):
    """A custom agent that saves a model context, as AutoGen's tutorial has one do."""

    def __init__(self):
        super().__init__()
        self.model_context = UnboundedChatCompletionContext()

    async def save_state(self):
        return {"context": await self.model_context.save_state()}

    async def load_state(self, state):
        await self.model_context.load_state(json.loads(json.dumps(state["context"])))


async def test_a_custom_agents_image_keeps_its_bytes_and_its_state_stays_json():
    image = image_from_bytes(FILES["jpeg"])
    await (first := Album()).model_context.add_message(showing(image).to_model_message())
    await restore(second := Album(), await snapshot(first))
    assert (await image_in(second)).data_uri == image.data_uri


async def test_a_task_that_outlives_a_save_gets_autogens_own_images():
    saved, text, tasks = asyncio.Event(), Image(noise()).to_base64(), []

    async def read_later():
        await saved.wait()
        return Image.from_base64(text)

    class Starter(Notebook):
        async def save_state(self):
            tasks.append(asyncio.create_task(read_later()))
            return self.state

    await snapshot(Starter())
    saved.set()
    assert {type(image) for image in await asyncio.gather(*tasks)} == {Image}


def test_the_import_leaves_autogens_image_as_it_is():
    code = "from autogen_core import Image; own = dict(vars(Image)); import state_persistence"
    assert run("-c", f"{code}; print(own == vars(Image))").stdout == "True\n"
