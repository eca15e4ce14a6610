"""Unless a chat was renamed, its title is the first text that it still has."""

import io

import pytest
from PIL import Image
from serving import turn_of, view_with
from slow_turns import failed, start
from workers import execute

from recipes.chats import ChatError

ANN = {"user": "ann"}


def photo():
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    return [file.getvalue()]


async def title(chats):
    [summary] = await chats.list("ann")
    return summary.title


async def first_turn(chats):
    return (await chats.view("c", **ANN)).turns[0].id


async def edit_the_first_message(chats, text):
    version = (await chats.view("c", **ANN)).version
    await turn_of(chats.send("c", text, replaces=0, version=version, **ANN))


async def test_a_title_comes_with_the_request(workers):
    start(workers[0].send("c", "One.", **ANN))
    await view_with(workers[1], "running", **ANN)
    assert await title(workers[1]) == "One."


async def test_the_title_passes_to_the_next_text_at_each_dismissal(workers, slow):
    one, two = workers
    for text in ("One.", "Two."):
        await failed(one, slow, text, **ANN)
    await turn_of(one.send("c", "Three.", **ANN))
    await failed(one, slow, "Four.", **ANN)
    titles = [await title(two)]
    for _ in range(3):
        await two.dismiss("c", await first_turn(two), **ANN)
        titles.append(await title(two))
    assert titles == ["One.", "Two.", "Three.", "Three."]


async def test_a_chat_whose_only_message_was_dismissed_is_titled_by_the_next(workers, slow):
    one, two = workers
    await failed(one, slow, "Private.", **ANN)
    await two.dismiss("c", await first_turn(two), **ANN)
    assert await title(two) is None
    await turn_of(one.send("c", "Next.", **ANN))
    assert await title(two) == "Next."


async def test_a_retry_that_moves_the_first_message_to_the_end_changes_the_title(workers, slow):
    one, two = workers
    await failed(one, slow, "One.", **ANN)
    await turn_of(one.send("c", "Two.", **ANN))
    await turn_of(two.retry("c", await first_turn(two), **ANN))
    assert await title(two) == "Two."


async def test_a_turn_that_is_too_old_to_be_kept_is_no_title(workers, slow):
    for number in range(21):
        await failed(workers[0], slow, f"{number}", **ANN)
    assert await title(workers[1]) == "1"


@pytest.mark.parametrize("caption", ["", " "])
async def test_a_chat_that_began_with_only_a_photo_is_titled_by_the_answer(workers, slow, caption):
    slow.gate.set()
    await turn_of(workers[0].send("c", caption, images=photo(), **ANN))
    assert await title(workers[1]) == "First words."


async def test_a_caption_that_an_edit_adds_becomes_the_title(workers, slow):
    slow.gate.set()
    await turn_of(workers[0].send("c", "", images=photo(), **ANN))
    await edit_the_first_message(workers[0], "My cat.")
    assert await title(workers[1]) == "My cat."


async def test_a_stored_blank_title_becomes_the_first_text_at_the_next_turn(
    workers, slow, database
):
    slow.gate.set()
    await turn_of(workers[0].send("c", "", images=photo(), **ANN))
    execute(database, "UPDATE agent_sessions SET title = ''")
    await turn_of(workers[0].send("c", "Later.", **ANN))
    assert await title(workers[1]) == "First words."


async def test_a_new_title_outlasts_turns_dismissals_and_edits(workers, slow):
    one, two = workers
    running = start(one.send("c", "One.", **ANN))
    await view_with(two, "running", **ANN)
    await two.rename("c", "My \0 trip", **ANN)
    await two.stop("c", **ANN)
    await running
    slow.gate.set()
    await turn_of(one.send("c", "Two.", **ANN))
    await two.dismiss("c", await first_turn(two), **ANN)
    await edit_the_first_message(two, "New.")
    assert await title(two) == "My \0 trip"


@pytest.mark.parametrize(("new", "user", "status"), [("Mine.", None, 404), (" ", "ann", 422)])
async def test_a_rename_needs_the_owner_and_some_text(workers, slow, new, user, status):
    await failed(workers[0], slow, "One.", **ANN)
    with pytest.raises(ChatError) as caught:
        await workers[1].rename("c", new, user=user)
    assert (caught.value.status, await title(workers[1])) == (status, "One.")
