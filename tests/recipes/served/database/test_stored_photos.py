"""A database stores each photo of a chat once, and no agent or caller can tell."""

import base64
import hashlib
import json
from contextlib import contextmanager
from datetime import timedelta

import pytest
import sqlalchemy as sql
from autogen_agentchat.messages import MultiModalMessage
from autogen_core.model_context import UnboundedChatCompletionContext
from pictures import file_of, noise, showing, url_of
from released import contents, install
from serving import new, refusal_of, serving, turn_of, viewed
from support import FakeModel, Notebook, agent, talked, team
from workers import execute

from _state_persistence import saved_tree
from _state_persistence.images import KeptImage, unchanged_image
from recipes import approvals
from recipes._database import photos
from recipes.chats import ChatError, Chats
from recipes.database import db_delete, db_expire, db_read, db_session, db_write, open_database
from state_persistence import StateError, restore, snapshot

ONE, TWO, THREE = (file_of(noise((size, 64)), "JPEG") for size in (64, 65, 66))


def pair(model=None):
    return team("ab", model, max_turns=2)


def sha256(file):
    return hashlib.sha256(file).hexdigest()


def in_base64(file):
    return base64.b64encode(file).decode()


def stored_files(database):
    return sorted(bytes(file) for (file,) in execute(database, "SELECT file FROM agent_photos"))


def is_inline(file, database):
    return in_base64(file) in str(contents(database))


async def send(chats, *files, text="Look.", id="c", **options):
    images = list(map(unchanged_image, files))
    return await turn_of(chats.send(id, text, images=images, **options))


async def edit(chats, position, *files, id="c", **options):
    version = (await chats.view(id)).version
    return await send(chats, *files, id=id, replaces=position, version=version, **options)


async def shown_files(chats, id="c"):
    urls = [url for message in (await chats.view(id)).messages for url in message.get("images", [])]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


async def with_photo(target, file):
    return await talked(target, showing(unchanged_image(file)))


@contextmanager
def before_each_statement(engine, listener):
    def call(connection, cursor, statement, values, *_):
        listener(statement, values)

    sql.event.listen(engine.sync_engine, "before_cursor_execute", call)
    try:
        yield
    finally:
        sql.event.remove(engine.sync_engine, "before_cursor_execute", call)


class Picky(FakeModel):
    """Fails while it is down."""

    is_down = False

    async def create(self, messages, **options):
        if self.is_down:
            raise ConnectionError("The model is down.")
        return await super().create(messages, **options)


class LastTurnOnly(UnboundedChatCompletionContext):
    """Drops all earlier messages at each message of the person."""

    async def add_message(self, message):
        if message.source == "user":
            await self.clear()
        await super().add_message(message)


# ---- Stored once ----


async def test_each_photo_of_a_teams_chat_is_stored_once(database, engines):
    async with Chats(pair, engines[0]) as chats:
        await send(chats, ONE, TWO)
        await send(chats, ONE)
        assert await shown_files(chats) == [ONE, TWO, ONE]
    assert stored_files(database) == sorted([ONE, TWO])
    assert not is_inline(ONE, database)


async def test_a_text_turn_writes_no_photo(engines):
    statements = []
    async with Chats(pair, engines[0]) as chats:
        await send(chats, ONE)
        with before_each_statement(engines[0], lambda statement, _: statements.append(statement)):
            await send(chats)
    on_photos = [each for each in statements if "agent_photos" in each]
    assert on_photos and all(each.startswith("SELECT") for each in on_photos)


@pytest.mark.parametrize("make", [pair, lambda model: agent(model=model)], ids=["team", "agent"])
async def test_the_model_is_sent_what_it_would_be_with_no_database(engines, make):
    served, unstopped = FakeModel(), FakeModel()
    target = make(unstopped)
    async with Chats(lambda: make(served), engines[0]) as chats:
        for file in (ONE, TWO, ONE):
            await send(chats, file)
            await with_photo(target, file)
    assert served.requests == unstopped.requests and in_base64(TWO) in str(served.requests[-1])


async def test_db_read_gives_the_snapshot_with_its_photos(database, engines):
    async with db_session(pair, engines[0], "c") as target:
        expected = await snapshot(await with_photo(target, ONE))
    data = await db_read(engines[1], "c")
    assert type(data) is bytes and data == expected and stored_files(database) == [ONE]


async def test_load_gets_the_snapshot_with_its_photos(engines):
    async def load(target, data):
        loaded.append(data)

    loaded = []
    async with db_session(pair, engines[0], "c") as target:
        expected = await snapshot(await with_photo(target, ONE))
    async with db_session(agent, engines[0], "c", load=load):
        assert loaded == [expected] and type(loaded[0]) is bytes


async def test_a_custom_agent_gets_its_own_strings_back(database, engines):
    notes = {"raw": in_base64(ONE), "url": url_of(ONE, "jpeg")}
    async with db_session(Notebook, engines[0], "c") as notebook:
        notebook.state["notes"] = dict(notes)
    async with db_session(Notebook, engines[1], "c") as later:
        assert notebook.state["notes"] == later.state["notes"] == notes
    assert stored_files(database) == [ONE]


async def test_a_photo_that_build_puts_into_a_new_chat_is_stored(database, engines):
    def build():
        example = showing(unchanged_image(ONE)).to_model_message()
        return agent(model_context=UnboundedChatCompletionContext([example]))

    async with serving(build, engines[0]) as client:
        id = (await new(client)).split("/")[-1]
    assert in_base64(ONE).encode() in await db_read(engines[1], id)
    assert stored_files(database) == [ONE]


async def test_the_limit_is_for_the_state_with_its_photos(engines, monkeypatch):
    monkeypatch.setattr(saved_tree, "MAX_BYTES", 6 * len(in_base64(ONE)))
    async with db_session(pair, engines[0], "c") as target:
        await with_photo(target, ONE)
    with pytest.raises(StateError, match="over the limit"):
        async with db_session(pair, engines[0], "c") as target:
            await with_photo(target, ONE)
    await restore(pair(), await db_read(engines[0], "c"))


# ---- A text that looks like a reference ----


async def test_a_persons_text_never_names_a_photo(database, engines):
    model = FakeModel()
    async with Chats(lambda: agent(model=model), engines[0]) as chats:
        await send(chats, ONE, id="other")
        [(state,)] = execute(database, "SELECT state FROM agent_sessions")
        texts = [sha256(ONE), f"data:image/jpeg;base64,{sha256(TWO)}", bytes(state).decode()]
        await send(chats, TWO)
        for text in [*texts, "Last."]:
            await send(chats, text=text)
        assert (await viewed(chats))[2:8:2] == [f"user: {text}" for text in texts]
    assert [message["content"] for message in model.requests[-1]["messages"][3:9:2]] == texts


async def test_db_writes_data_never_names_a_photo(engines):
    async with db_session(Notebook, engines[0], "other") as notebook:
        notebook.state["notes"] = in_base64(ONE)
    notes = [{"photos": {sha256(ONE): [["notes", 1]]}}, sha256(ONE), in_base64(TWO)]
    data = await snapshot(Notebook(notes=notes))
    await db_write(engines[0], "c", data)
    assert await db_read(engines[0], "c") == data


async def test_db_write_refuses_the_bytes_of_another_chats_row(database, engines):
    async with db_session(agent, engines[0], "other") as target:
        await with_photo(target, ONE)
    [(state,)] = execute(database, "SELECT state FROM agent_sessions")
    with pytest.raises(StateError, match="not the state"):
        await db_write(engines[0], "c", bytes(state))


# ---- A photo that is missing ----


async def test_a_save_whose_photo_cannot_be_stored_stores_nothing(database, engines):
    def fail(statement, _):
        if statement.startswith("INSERT INTO agent_photos"):
            raise ZeroDivisionError

    async with db_session(agent, engines[0], "c") as target:
        await talked(target)
    before = contents(database)
    with before_each_statement(engines[0], fail), pytest.raises(ZeroDivisionError):
        async with db_session(agent, engines[0], "c") as target:
            await with_photo(target, ONE)
    assert contents(database) == before


async def test_a_missing_photo_is_an_error_though_another_chat_has_it(database, engines):
    async with Chats(agent, engines[0]) as chats:
        await send(chats, ONE)
        execute(database, "DELETE FROM agent_photos")
        await send(chats, ONE, id="other")
        with pytest.raises(StateError, match="agent_photos lacks a photo"):
            await db_read(engines[0], "c")
        with pytest.raises(ChatError) as caught:
            await chats.view("c")
        assert caught.value.status == (await refusal_of(chats.send("c", "Hi."))).status == 500


def before_the_next_read_of_photos(monkeypatch, change):
    read_files = photos._read_files

    async def late(*arguments):
        monkeypatch.setattr(photos, "_read_files", read_files)
        await change()
        return await read_files(*arguments)

    monkeypatch.setattr(photos, "_read_files", late)


async def test_db_read_reads_again_if_an_edit_takes_its_photo_away(engines, monkeypatch):
    async with Chats(agent, engines[0]) as chats:
        await send(chats, ONE)
        before_the_next_read_of_photos(monkeypatch, lambda: edit(chats, 0, TWO))
        assert in_base64(TWO).encode() in await db_read(engines[1], "c")


async def test_a_view_reads_again_if_an_edit_takes_its_photo_away(engines, monkeypatch):
    async with Chats(agent, engines[0]) as chats:
        await send(chats, ONE)
        before_the_next_read_of_photos(monkeypatch, lambda: edit(chats, 0, TWO))
        assert await shown_files(chats) == [TWO]


async def test_a_view_reads_again_if_a_turn_is_dismissed_with_its_photo(engines, monkeypatch):
    model = Picky()
    model.is_down = True
    async with Chats(lambda: agent(model=model), engines[0]) as chats:
        await refusal_of(chats.send("c", "Look.", images=[ONE]))
        [turn] = (await chats.view("c")).turns
        before_the_next_read_of_photos(monkeypatch, lambda: chats.dismiss("c", turn.id))
        assert (await chats.view("c")).turns == []


# ---- Earlier states ----


async def test_an_edit_gets_a_photo_that_the_present_state_has_dropped(engines):
    class Keeper(Notebook):
        """Keeps only the last text that it was sent, and answers with the one before."""

        async def on_messages(self, messages, cancellation_token):
            seen.append(self.state["notes"])
            self.state["notes"] = url_of(files[messages[-1].content], "jpeg")
            return await super().on_messages(messages, cancellation_token)

    files, seen = {"One.": ONE, "Two.": TWO, "Three.": THREE}, []
    async with Chats(Keeper, engines[0]) as chats:
        for text in files:
            await send(chats, text=text)
        assert in_base64(ONE).encode() not in await db_read(engines[0], "c")
        await edit(chats, 2, text="Three.")
        await edit(chats, 2, text="Two.")
    assert seen[-2:] == [url_of(ONE, "jpeg")] * 2


async def test_the_view_keeps_a_photo_that_the_state_has_dropped(engines):
    def build():
        return agent(model_context=LastTurnOnly())

    async with Chats(build, engines[0]) as chats:
        await send(chats, ONE)
        await send(chats, TWO)
        async with db_session(build, engines[0], "c") as target:
            await target.run()
        assert await shown_files(chats) == [ONE, TWO]


async def test_approvals_goes_back_to_a_state_with_its_photos(database, engines, desk):
    async with db_session(desk.clerk, engines[0], "c") as clerk:
        await clerk.model_context.add_message(showing(unchanged_image(ONE)).to_model_message())
        desk.fails = True
        with pytest.raises(ConnectionError):
            await approvals.run(clerk, "mail:A1")
        assert not is_inline(ONE, database)
        desk.fails = False
        await approvals.run(clerk)
    assert in_base64(ONE) in str(desk.requests[-1]) and desk.ran == ["A1"]


async def test_a_stop_keeps_the_photos_out_of_the_state(database, engines, desk):
    async with db_session(desk.clerk, engines[0], "c") as clerk:
        await clerk.model_context.add_message(showing(unchanged_image(ONE)).to_model_message())
        await approvals.run(clerk, "refund:A1")
    async with Chats(lambda: agent("other"), engines[0]) as chats:
        await chats.stop("c")
    data = await db_read(engines[0], "c")
    assert in_base64(ONE).encode() in data and b"abandoned" in data
    assert not is_inline(ONE, database)


# ---- What is deleted ----


async def test_an_edit_deletes_only_the_photos_that_the_chat_no_longer_has(database, engines):
    async with Chats(pair, engines[0]) as chats:
        await send(chats, ONE)
        await send(chats, ONE, TWO)
        await send(chats, THREE)
        await edit(chats, 3, THREE)
        assert await shown_files(chats) == [ONE, THREE]
        assert stored_files(database) == sorted([ONE, THREE])
        await edit(chats, 0)
    assert stored_files(database) == []


async def by_a_delete(engine):
    await db_delete(engine, "c")


async def by_an_expiry(engine):
    async with engine.begin() as connection:
        await connection.exec_driver_sql("UPDATE agent_sessions SET used = 0")
    await db_expire(engine, timedelta(1))


async def by_db_write(engine):
    await db_write(engine, "c", await snapshot(agent()))


async def by_a_block(engine):
    async with db_session(agent, engine, "c") as target:
        await target.model_context.clear()


@pytest.mark.parametrize("remove", [by_a_delete, by_an_expiry, by_db_write, by_a_block])
@pytest.mark.parametrize("is_served", [False, True])
async def test_no_photo_is_left_behind(database, engines, remove, is_served):
    if is_served:
        async with Chats(agent, engines[0]) as chats:
            await send(chats, ONE)
    else:
        await db_write(engines[0], "c", await snapshot(await with_photo(agent(), ONE)))
    assert stored_files(database) == [ONE]
    await remove(engines[0])
    assert stored_files(database) == []


async def test_a_block_deletes_a_photo_that_only_an_earlier_state_had(database, engines):
    class Camera(Notebook):
        async def on_messages(self, messages, cancellation_token):
            self.state["notes"] = [url_of(ONE, "jpeg")] if messages[-1].source == "user" else []
            if isinstance(messages[-1], MultiModalMessage):
                self.state["notes"] = []
            return await super().on_messages(messages, cancellation_token)

    async with Chats(Camera, engines[0]) as chats:
        await send(chats)
        await send(chats, TWO)
        assert stored_files(database) == sorted([ONE, TWO])
        async with db_session(Camera, engines[0], "c") as camera:
            camera.state["notes"].append("More.")
        assert stored_files(database) == await shown_files(chats) == [TWO]


async def test_a_delete_leaves_the_same_photo_in_another_chat(engines):
    async with Chats(agent, engines[0]) as chats:
        await send(chats, ONE)
        await send(chats, ONE, id="other")
        await chats.delete("c")
        assert await shown_files(chats, "other") == [ONE]


# ---- The photos of a request ----


@pytest.fixture
async def failed(engines):
    """Chats, and a failed turn with the photo TWO after an answered turn with ONE."""
    model = Picky()
    async with Chats(lambda: agent(model=model), engines[0]) as chats:
        await send(chats, ONE)
        model.is_down = True
        await refusal_of(chats.send("c", "Look.", images=[unchanged_image(TWO)], key="k"))
        model.is_down = False
        yield chats, (await chats.view("c")).turns[0]


async def test_a_requests_photos_are_not_in_the_row_of_its_words(database, failed):
    _, turn = failed
    assert turn.messages[0]["images"] == [url_of(TWO, "jpeg")]
    assert not is_inline(TWO, database)


async def test_a_retry_moves_a_requests_photos_into_the_chat(database, failed):
    chats, turn = failed
    await turn_of(chats.retry("c", turn.id))
    assert await shown_files(chats) == [ONE, TWO]
    assert stored_files(database) == sorted([ONE, TWO])


async def test_a_dismissed_request_leaves_no_photo(database, failed):
    chats, turn = failed
    await chats.dismiss("c", turn.id)
    assert stored_files(database) == [ONE]


async def test_a_failed_key_that_comes_again_with_no_photo_leaves_none(database, failed):
    await send(failed[0], key="k")
    assert stored_files(database) == [ONE]


async def test_a_request_that_an_edit_replaces_leaves_no_photo(database, failed):
    await edit(failed[0], 0)
    assert stored_files(database) == []


async def test_a_request_that_db_write_replaces_leaves_no_photo(database, engines, failed):
    await by_db_write(engines[0])
    assert stored_files(database) == []


async def test_a_failed_request_keeps_its_photo_through_the_edit_of_a_later_copy(failed):
    chats, _ = failed
    await send(chats)
    await send(chats, TWO)
    await edit(chats, 4)
    assert (await chats.view("c")).turns[0].messages[0]["images"] == [url_of(TWO, "jpeg")]


# ---- The chats of each release ----

each_version = pytest.mark.parametrize("version", ["tables-1", "tables-2", "tables-3"])


async def typed_again(chats, messages):
    """Send the person's messages to a new chat, and return its lines."""
    for message in messages:
        if message["source"] == "user":
            images = [KeptImage(url.partition(",")[2]) for url in message.get("images", [])]
            await turn_of(chats.send("typed", message["content"], images=images))
    return await viewed(chats, "typed")


@each_version
async def test_a_released_chat_goes_on_as_one_that_is_typed_now(database, version):
    async with Chats(pair, install("photos", database, version)) as chats:
        await send(chats, ONE, id="fixture")
        messages = (await chats.view("fixture")).messages
        assert [len(each.get("images", [])) for each in messages[::3]] == [1, 1, 0, 1]
        assert await typed_again(chats, messages) == await viewed(chats, "fixture")


@each_version
async def test_a_released_chat_converts_at_its_next_save(database, version):
    async with Chats(pair, install("photos", database, version)) as chats:
        await send(chats, id="fixture")
        files = await shown_files(chats, "fixture")
    [(state,)] = execute(database, "SELECT state FROM agent_sessions")
    assert len(files) == 2 and set(files) <= set(stored_files(database))
    assert not any(in_base64(file).encode() in bytes(state) for file in files)


@each_version
@pytest.mark.parametrize("converts_first", [False, True])
async def test_each_message_of_a_released_chat_can_be_edited(database, version, converts_first):
    async with Chats(pair, install("photos", database, version)) as chats:
        if converts_first:
            await send(chats, ONE, id="fixture")
        for position in (6, 3, 3, 0):
            view = await chats.view("fixture")
            options = {"replaces": position, "version": view.version}
            await turn_of(chats.send("fixture", "New.", **options))
            messages = (await chats.view("fixture")).messages
            assert messages[position] == {**view.messages[position], "content": "New."}
            assert await typed_again(chats, messages) == await viewed(chats, "fixture")
            await chats.delete("typed")
        assert stored_files(database) == await shown_files(chats, "fixture")


@each_version
async def test_a_block_that_only_looks_at_a_released_chat_changes_nothing(database, version):
    engine = await open_database(install("photos", database, version))
    before = contents(database)
    async with db_session(pair, engine, "fixture"):
        pass
    await engine.dispose()
    before["agent_sessions"][0]["used"] = contents(database)["agent_sessions"][0]["used"]
    assert contents(database) == before


@pytest.mark.parametrize("version", ["tables-2", "tables-3"])
async def test_a_released_request_is_retried_with_its_photo(database, version):
    async with Chats(pair, install("photos", database, version)) as chats:
        [turn] = (await chats.view("fixture")).turns
        await turn_of(chats.retry("fixture", turn.id))
        assert (await chats.view("fixture")).messages[9] == turn.messages[0]
    assert len(stored_files(database)) == 3 and json.dumps(turn.messages).count("data:") == 1
