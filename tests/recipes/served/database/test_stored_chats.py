"""Stored chats have owners, and can be read, undone, erased and expired."""

import asyncio
import json
from datetime import timedelta
from functools import partial
from typing import Annotated

import pytest
import sqlalchemy as sql
from desk import Desk
from fastapi import Depends, Header
from serving import decide, key, listed, new, say, serving, speaker, staff, waiting
from support import FakeModel, agent, talked, team, user_texts
from workers import MODULE, Process, execute, until

from recipes._database import deletes
from recipes.approvals import run
from recipes.change_team import carry_over
from recipes.database import (
    db_delete,
    db_expire,
    db_list,
    db_read,
    db_session,
    db_write,
)
from recipes.transcript import transcript
from state_persistence import StateError, snapshot

TABLES = ["sessions", "holds", "replies", "public_messages"]
DAY = timedelta(days=1)


@pytest.fixture
def engine(engines):
    return engines[0]


async def turn(engine, id, text="Hi.", **options):
    async with db_session(agent, engine, id, **options) as target:
        return await user_texts(await talked(target, text))


def rows(database):
    counts = {
        name: execute(database, f"SELECT count(*) FROM agent_{name}")[0][0] for name in TABLES
    }
    return {name: count for name, count in counts.items() if count}


def age(database, days=2):
    execute(database, f"UPDATE agent_sessions SET used = used - {days * 86400}")


def id_of(chat):
    return chat.split("/")[-1]


async def test_read_and_write_are_an_export_an_undo_and_a_fork(engine):
    assert await db_read(engine, "chat") is None
    await turn(engine, "chat", "One.")
    async with db_session(agent, engine, "chat") as target:
        before = await db_read(engine, "chat")  # It does not wait.
        await talked(target, "Two.")
        undo = asyncio.create_task(db_write(engine, "chat", before))
        await db_write(engine, "fork", before, user="ann")
        assert not undo.done()
    await undo
    assert transcript(before)[0]["content"] == "One."
    assert await turn(engine, "chat") == await turn(engine, "fork", user="ann") == ["One.", "Hi."]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_bare_state_as_an_editor_saved_it_can_be_imported(engine, encoding):
    text = json.dumps(await (await talked(agent(), "Héllo.")).save_state(), indent=2)
    await db_write(engine, "chat", text.replace("\n", "\r\n").encode(encoding))
    assert await turn(engine, "chat") == ["Héllo.", "Hi."]


async def test_after_a_write_the_list_agrees_and_the_keys_are_forgotten(engine):
    async with serving(lambda: speaker("a", "Yes."), engine) as client:
        await say(client, chat := await new(client), "One.")
        before = await db_read(engine, id_of(chat))
        await say(client, chat, "Two.", **key("k"))
        await db_write(engine, id_of(chat), before)
        assert await listed(client, chat) == ["user: One.", "a: Yes."]
        assert (await say(client, chat, "Other.", **key("k"))).status_code == 200
        assert (await listed(client, chat))[::2] == ["user: One.", "user: Other."]


async def test_what_is_no_state_or_is_unfinished_is_not_written(engine):
    await turn(engine, "chat")
    wrong = [b"", b"[]", b'{"a": 1}', b'{"version": 1, "agent_states": 1}', {"version": 1}]
    for target in (Desk().clerk(), Desk().team()):
        await run(target, "refund:A1")
        wrong.append(await snapshot(target))
    for data in wrong:
        with pytest.raises(StateError):
            await db_write(engine, "chat", data)
    assert await turn(engine, "chat") == ["Hi.", "Hi."]


async def test_no_other_name_or_id_reaches_an_owned_chat(engine, database):
    chats = [("a", "b/c"), ("a/b", "c"), (None, "a/b/c"), (None, '["a", "b/c"]'), ("A", "b/c")]
    chats += [("'; --\0\ud83d\\", '\0\ud83d\\"'), ("世界" * 9999, ""), ("Zoë", "café")]
    for number, (user, id) in enumerate(chats):
        assert await turn(engine, id, str(number), user=user) == [str(number)]
    for user, id in chats:
        assert user is None or await db_list(engine, user) == [id]
    assert execute(database, "SELECT id FROM agent_sessions WHERE owner = 'Zoë'") == [("café",)]
    assert execute(database, "SELECT id FROM agent_sessions WHERE owner IS NULL") == [(None,)] * 2


@pytest.mark.parametrize(("user", "error"), [("", ValueError), (7, TypeError), (b"a", TypeError)])
async def test_a_name_that_is_empty_or_no_string_is_named(user, error):
    for call in (db_read(None, "id", user=user), db_list(None, user), turn(None, "id", user=user)):
        with pytest.raises(error, match="user must"):
            await call


async def test_a_user_is_listed_by_last_use_and_can_be_erased(engine, database):
    for id in "abca":
        await turn(engine, id, user="ann")
        age(database)
    await turn(engine, "a", user="bob")
    assert await db_list(engine, "ann") == ["a", "c", "b"]
    assert [await db_delete(engine, id, user="ann") for id in "abca"] == [True] * 3 + [False]
    assert await db_list(engine, "ann") == [] and rows(database) == {"sessions": 1}


async def test_a_delete_empties_every_table(engine, database):
    async with serving(Desk().clerk, engine) as client:
        chat, _ = await waiting(client, **key("k"))
    execute(database, "INSERT INTO agent_holds SELECT id_hash, 'h', 0, true FROM agent_sessions")
    assert list(rows(database)) == TABLES
    assert await db_delete(engine, id_of(chat)) and rows(database) == {}


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("is_made_again", [False, True])
async def test_a_running_turn_never_stores_after_a_delete(engines, is_new, is_made_again):
    if not is_new:
        await turn(engines[0], "chat")
    with pytest.raises(StateError, match="deleted"):
        async with db_session(agent, engines[0], "chat") as target:
            await talked(target, "Erased.")
            assert await db_delete(engines[1], "chat") != is_new
            if is_made_again:
                await turn(engines[1], "chat", "New.")
    assert await turn(engines[0], "chat") == ["New."] * is_made_again + ["Hi."]


async def test_a_revision_does_not_come_again_after_a_write_or_a_delete(engine, database):
    seen, data = set(), await snapshot(agent())
    for _ in range(3):
        await db_delete(engine, "chat")
        for _ in range(2):
            await db_write(engine, "chat", data)
            seen.add(execute(database, "SELECT revision FROM agent_sessions")[0][0])
    assert len(seen) == 6 and all(2**32 <= revision < 2**53 for revision in seen)


# ---- Expiry ----


async def test_only_idle_chats_expire_even_if_they_wait_for_approval(engine, database, monkeypatch):
    monkeypatch.setattr(deletes, "_BATCH", 2)
    async with serving(Desk().clerk, engine) as client:
        await waiting(client, **key("k"))
    for id in "abcd":
        await turn(engine, id, user="ann")
    age(database)
    await turn(engine, "b", user="ann")
    assert await db_expire(engine, 3 * DAY) == 0 and await db_expire(engine, DAY) == 4
    assert await db_list(engine, "ann") == ["b"] and rows(database) == {"sessions": 1}


@pytest.mark.parametrize("idle", [timedelta(0), -DAY])
async def test_an_idle_time_of_zero_or_less_is_refused(idle):
    with pytest.raises(ValueError, match="idle"):
        await db_expire(None, idle)


async def test_a_chat_whose_turn_is_running_stays_and_a_dead_hold_protects_none(engines, database):
    for id in ("running", "killed"):
        await turn(engines[0], id, user="ann")
    age(database)
    dead = "SELECT id_hash, 'h', 0, false FROM agent_sessions WHERE id = 'killed'"
    execute(database, f"INSERT INTO agent_holds {dead}")
    async with db_session(agent, engines[0], "running", user="ann") as target:
        assert await db_expire(engines[1], DAY) == 1
        await talked(target)
    assert await db_list(engines[0], "ann") == ["running"] and "holds" not in rows(database)


async def test_a_chat_that_was_used_after_it_was_found_idle_stays(engines, database, monkeypatch):
    async def late(*arguments, delete=deletes._delete_idle):
        await turn(engines[1], "chat")
        return await delete(*arguments)

    await turn(engines[0], "chat")
    age(database)
    monkeypatch.setattr(deletes, "_delete_idle", late)
    assert await db_expire(engines[0], DAY) == 0 and await db_read(engines[0], "chat")


# ---- load= ----


async def test_load_carries_a_chat_into_the_new_team_once(engine):
    async def load(target, data):
        calls.append(await partial(carry_over, renamed={"ann": "amy"})(target, data))

    def build():
        return team([agent(name, model, system_message="Hi.")], max_turns=1)

    calls, name, model = [], "ann", FakeModel()
    async with serving(build, engine, load=load) as client:
        await say(client, chat := await new(client), "One.")
        await db_write(engine, "copy", await db_read(engine, id_of(chat)))
        name = "amy"
        for text in ("Two.", "Three."):
            assert (await say(client, chat, text)).status_code == 200
        sources = [line.partition(":")[0] for line in await listed(client, chat)]
    assert sources[1::2] == ["ann", "amy", "amy"] and "One." in str(model.requests[-1])

    with pytest.raises(StateError, match="another team"):
        async with db_session(build, engine, "copy"):
            pass
    for _ in range(2):
        async with db_session(build, engine, "copy", load=load) as target:
            await talked(target)
    assert calls == [["ann was renamed to amy"]] * 2


# ---- Users in the service ----


def login(name: Annotated[str, Header()]) -> str:
    return name


async def test_a_session_is_its_makers_alone_and_build_gets_only_real_names(engine):
    def build(user):
        built.append(user)
        return desk.clerk()

    built, desk = [], Desk()
    await turn(engine, "old")
    async with serving(build, engine, user=login) as client:
        assert built == []
        client.headers["name"] = "ann"
        chat, id = await waiting(client)
        assert (await client.get("/sessions")).json() == {"sessions": [id_of(chat)]}

        for client.headers["name"], path in [("bob", chat), ("ann", "/sessions/old")]:
            tries = [client.get(path), say(client, path), decide(client, path, id)]
            tries += [client.post(f"{path}/stop"), client.delete(path), client.get("/pending")]
            assert {answer.status_code for answer in await asyncio.gather(*tries)} == {404}
        assert (await client.get("/sessions", headers={"name": "bob"})).json() == {"sessions": []}
        assert (await decide(client, chat, id)).json() == {"reply": "Did A1."}
    assert set(built) == {"ann"} and await db_read(engine, id_of(chat)) is None


@pytest.mark.parametrize("name", [None, "", 7, {"name": "ann"}])
async def test_a_login_that_gives_no_name_is_a_500(name):
    async with serving(pytest.fail, user=lambda: name) as client:
        tries = [client.post("/sessions"), client.get("/sessions"), client.get("/sessions/id")]
        assert {answer.status_code for answer in await asyncio.gather(*tries)} == {500}


async def test_with_users_the_checks_of_the_start_run_at_the_first_request(caplog):
    shared = agent("spy")
    async with serving(lambda user: team([shared]), user=lambda: "ann") as client:
        for _ in range(2):
            assert (await client.post("/sessions")).status_code == 500
    assert caplog.text.count("share spy's model context") == 2


async def test_staff_find_and_decide_what_waits_with_no_login_of_a_user(engine):
    def build(user):
        built.append(user)
        return desk.clerk()

    built, desk = [], Desk()
    async with serving(build, engine, user=login, approvers=[Depends(staff)]) as client:
        client.headers["name"] = "ann/1"
        await say(client, await new(client))
        chat, id = await waiting(client)
        calls = (await client.get(chat)).json()["pending"]
        client.params = {"user": "ann/1"}
        assert (await client.get("/pending")).status_code == 403
        assert (await decide(client, chat, id)).status_code == 403

        client.headers = {"role": "staff"}
        found = {"user": "ann/1", "id": id_of(chat), "pending": calls}
        assert (await client.get("/pending")).json() == {"sessions": [found]}
        for client.params, status in [({}, 422), ({"user": "bob"}, 404), ({"user": "ann/1"}, 200)]:
            assert (await decide(client, chat, id)).status_code == status
        assert (await client.get("/pending")).json() == {"sessions": []}
    assert desk.ran == ["A1"] and set(built) == {"ann/1"}


async def test_an_app_with_a_url_opens_and_closes_its_engine(database):
    open_connections = set()  # Not a count, since an earlier test's thread may close its own now.
    listeners = [
        ("connect", lambda connection, _: open_connections.add(id(connection))),
        ("close", lambda connection, _: open_connections.discard(id(connection))),
    ]
    for name, listener in listeners:
        sql.event.listen(sql.pool.Pool, name, listener)
    async with serving(agent, database or "sqlite:///sessions.db") as client:
        assert (await client.get(await new(client))).status_code == 200
        assert open_connections
    for name, listener in listeners:
        sql.event.remove(sql.pool.Pool, name, listener)
    assert not open_connections


def test_the_command_takes_a_host():
    process = Process(*MODULE, "--offline", "--host", "127.0.0.2", "--port", 0)
    try:
        until(lambda: "running on http://127.0.0.2:" in process.output()[1])
    finally:
        process.kill()
        process.folder.cleanup()
