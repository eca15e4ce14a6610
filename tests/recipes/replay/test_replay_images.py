"""replay and transcript pass an image on as the file that it was."""

import base64
import io

import PIL.Image
import pytest
from autogen_core import Image
from pictures import FILES, file_of, noise, showing, url_of
from support import agent, talked, team

from recipes.replay import replay
from recipes.transcript import transcript
from state_persistence import StateError, snapshot


def row_of(url):
    return {"role": "user", "content": ["Look.", {"type": "image_url", "image_url": {"url": url}}]}


def dump_of(data, type_):
    image = {"data": base64.b64encode(data).decode()}
    return {"type": type_, "source": "user", "content": ["Look.", image]}


def url_in(message):
    return message["content"][1]["image_url"]["url"]


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("form", ["row", "mislabelled row", "MultiModalMessage", "UserMessage"])
async def test_replay_sends_the_same_file_under_its_real_type(client, server, kind, form):
    url = url_of(FILES[kind], kind)
    rows = {"row": row_of(url), "mislabelled row": row_of(url_of(FILES[kind], "jpg"))}
    await replay(target := agent(model=client), [rows.get(form) or dump_of(FILES[kind], form)])
    await target.run()
    assert url_in(server.requests[0]["messages"][1]) == url


@pytest.mark.parametrize("kind", FILES)
async def test_a_teams_transcript_gives_each_image_its_real_type(kind):
    await replay(target := team(), [row_of(url := url_of(FILES[kind], kind))])
    data = await snapshot(target)
    assert url_in(transcript(data)[0]) == url_in(transcript(data, "critic")[0]) == url


async def test_another_format_becomes_a_png():
    await replay(target := agent(), [row_of(url_of(file_of(noise(), "BMP"), "bmp"))])
    assert url_in(transcript(await snapshot(target))[0]) == Image(noise()).data_uri


async def test_base64_in_lines_is_sent_without_them():
    lines = base64.encodebytes(FILES["jpeg"]).decode()
    await replay(target := agent(), [row_of(f"data:image/jpeg;base64,\n{lines}")])
    assert url_in(transcript(await snapshot(target))[0]) == url_of(FILES["jpeg"], "jpeg")


async def test_an_image_that_is_cut_short_is_refused():
    with pytest.raises(StateError, match="^Row 1 .*no readable image"):
        await replay(agent(), [row_of(url_of(FILES["jpeg"][:-20], "jpeg"))])


async def test_a_logged_image_with_a_colour_profile_over_1_mib_is_read():
    photo = file_of(noise(), "JPEG", icc_profile=bytes(2**20 + 1))
    task = showing(Image(PIL.Image.open(io.BytesIO(photo))))
    first = await talked(agent(), task)
    await replay(second := agent(), [task.dump()])
    assert transcript(await snapshot(second)) == transcript(await snapshot(first))[:1]
