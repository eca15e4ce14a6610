"""Each released database opens whole. Its migration is atomic, and safe beside other workers."""

import asyncio
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import sqlalchemy as sql
from desk import Desk
from released import contents, install, plain_engine
from rows import said
from serving import listed, say, serving, turn_of
from sqlalchemy.ext.asyncio import create_async_engine
from support import agent, posix_only, talked, user_texts
from workers import Process, execute, until

from recipes._database import connections
from recipes._database.chat import hash_of
from recipes.chats import Chats
from recipes.database import db_expire, db_list, db_read, db_session, open_database
from state_persistence import StateError, snapshot

each_fixture = pytest.mark.parametrize("fixture", ["sessions", "replies", "holds", "chats"])
OPEN = """
import asyncio, os, signal, sys, time
import sqlalchemy as sql
from recipes.database import open_database

@sql.event.listens_for(sql.Engine, "after_cursor_execute")
def kill(connection, cursor, statement, *_):
    if statement.strip().startswith(os.getenv("KILL_AFTER", "never")):
        os.kill(os.getpid(), signal.SIGKILL)

@sql.event.listens_for(sql.Engine, "before_cursor_execute")
def wait_for_the_others(connection, cursor, statement, *_):
    if statement.startswith(("BEGIN", "SET LOCAL")):
        open(f"ready-{os.getpid()}", "w").close()
        while os.path.exists("closed"):
            time.sleep(0.01)

async def main():
    await (await open_database(sys.argv[1])).dispose()

asyncio.run(main())
"""


async def migrate(url):
    await (await open_database(url)).dispose()


def layout(database):
    """Each table's columns, key and indexes."""
    inspector = sql.inspect(plain_engine(database))
    return {
        name: [
            {
                c["name"]: (str(c["type"]), c["nullable"], c["default"])
                for c in inspector.get_columns(name)
            },
            inspector.get_pk_constraint(name)["constrained_columns"],
            sorted(index["name"] for index in inspector.get_indexes(name)),
        ]
        for name in inspector.get_table_names()
    }


def add(database, table, **row):
    with plain_engine(database).begin() as connection:
        connection.execute(sql.table(f"agent_{table}", *map(sql.column, row)).insert().values(row))


@each_fixture
async def test_a_released_database_keeps_its_values_and_takes_a_turn(database, fixture):
    url, user = install(fixture, database), "ann" if fixture == "chats" else None
    before, engine = contents(database), await open_database(url)
    after = contents(database)
    for name in before.keys() & after.keys():
        for old, new in zip(before[name], after[name], strict=True):
            if old.get("reply") == b"\xff":
                old |= {"reply": b"", "status": "open"}
            assert old.items() <= new.items()
    assert await db_read(engine, "fixture", user=user) == before["agent_sessions"][0]["state"]
    assert await db_expire(engine, timedelta(days=36500)) == 0

    execute(database, "DELETE FROM agent_holds")
    build = Desk().clerk if user else agent
    async with db_session(build, engine, "fixture", user=user, allow_changes=True):
        pass
    async with db_session(agent, engine, "new") as target:  # Its revision needs 64 bits.
        assert await user_texts(await talked(target)) == ["Hello."]
    await engine.dispose()


@each_fixture
async def test_migrated_tables_are_the_same_as_new_ones(database, fixture):
    await migrate(url := install(fixture, database))
    migrated = layout(database)
    for name in migrated:
        execute(database, f"DROP TABLE {name}")
    await migrate(url)
    assert layout(database) == migrated and len(migrated) == 7
    if not database:  # A list of chats would read through each state.
        assert list(migrated["agent_sessions"][0])[-1] == "state"


async def test_the_owner_the_time_the_messages_the_key_and_the_waiting_call_survive(database):
    url = install("chats", database)
    execute(database, "UPDATE agent_holds SET expires = 0")
    [(used,)] = execute(database, "SELECT used FROM agent_chats")
    async with serving(lambda user: Desk().clerk(), url, user=lambda: "ann") as client:
        assert execute(database, "SELECT used FROM agent_sessions") == [(used,)]
        assert execute(database, "SELECT is_stopped FROM agent_holds") == [(True,)]
        execute(database, "DELETE FROM agent_holds")
        assert (await client.get("/sessions")).json() == {"sessions": ["fixture"]}
        chat, key = "/sessions/fixture", {"Idempotency-Key": "k"}
        assert await listed(client, chat) == ["user: Hi.", "clerk: Hello.", "user: mail:slow"]
        [call] = (await say(client, chat, "mail:slow", **key)).json()["pending"]
        assert call["may_have_run"] and (await client.post(f"{chat}/stop")).status_code == 204
        assert (await say(client, chat, "mail:slow", **key)).status_code == 409
        assert (await say(client, chat)).json() == {"reply": "Hello."}


async def test_a_released_key_still_gets_its_answer_with_no_turn(database):
    async with Chats(agent, install("replies", database)) as chats:
        before = await chats.view("fixture")
        answer = await turn_of(chats.send("fixture", "Which?", key="k"))
        assert answer == {"reply": "Your favorite color is teal."}
        assert await chats.view("fixture") == before


async def test_a_released_hold_that_a_killed_worker_left_is_taken_over(database, short_holds):
    engine = await open_database(install("holds", database))
    assert await said(engine, "fixture") == ["Hello."]
    await engine.dispose()


async def test_a_released_call_that_may_have_run_can_be_denied(database):
    url = install("chats", database)
    execute(database, "DELETE FROM agent_holds")
    async with Chats(lambda user: Desk().clerk(), url) as chats:
        [call] = (await chats.view("fixture", user="ann")).pending
        answer = await turn_of(chats.decide("fixture", {call["id"]: False}, user="ann"))
        assert "may have taken effect" in answer["reply"]
        assert await turn_of(chats.send("fixture", "mail:slow", key="k", user="ann")) == answer


async def test_rows_that_describe_another_revision_or_no_chat_are_not_believed(database):
    url, state = install("chats", database), await snapshot(await talked(agent(), "New."))
    changed, gone = hash_of(["bob", "changed"]), hash_of(["bob", "gone"])
    add(database, "sessions", id_hash=changed, revision=2, state=state)
    for id, id_hash in [("changed", changed), ("gone", gone)]:
        row = {"id_hash": id_hash, "revision": 1}
        add(database, "chats", **row, used=0, owner="bob", id=id)
        add(database, "unfinished_turns", **row, holder="h", pending=b'[{"id": "c"}]')
        add(database, "public_messages", **row, state_size=len(state), messages=b"[]")
        key = {"key_hash": hash_of("k"), "content_hash": hash_of("Hi.")}
        add(database, "replies", id_hash=id_hash, **key, reply=b"\xfe")

    engine = await open_database(url)
    assert await db_list(engine, "bob") == ["changed"] and gone not in str(contents(database))
    [(used,)] = execute(database, "SELECT used FROM agent_sessions WHERE owner = 'bob'")
    assert used == pytest.approx(time.time(), abs=3600)
    async with serving(lambda user: agent(), engine, user=lambda: "bob") as client:
        assert list((await client.get(chat := "/sessions/changed")).json()) == ["messages"]
        assert (await listed(client, chat))[0] == "user: New."
        assert (await say(client, chat, "Hi.", **{"Idempotency-Key": "k"})).status_code == 409
    await engine.dispose()


@posix_only
async def test_a_kill_in_the_middle_changes_nothing(database):
    url = install("chats", database)
    before = layout(database), contents(database)
    for statement in ["ALTER", "UPDATE", "DROP TABLE agent_chats", "INSERT INTO agent_migrations"]:
        process = Process("-c", OPEN, url, KILL_AFTER=statement)
        process.communicate(60)
        process.folder.cleanup()
        assert process.returncode == -signal.SIGKILL
        assert (layout(database), contents(database)) == before
    assert await db_list(engine := await open_database(url), "ann") == ["fixture"]
    await engine.dispose()


async def test_workers_that_all_found_the_old_tables_migrate_them_once(database):
    url = install("chats", database)
    Path("closed").touch()
    processes = [Process("-c", OPEN, url) for _ in range(4)]
    until(lambda: len(list(Path().glob("ready-*"))) == 4)
    os.unlink("closed")
    for process in processes:
        assert process.communicate(60) == ["", ""] and process.returncode == 0
        process.folder.cleanup()
    assert execute(database, "SELECT version FROM agent_migrations") == [(3,)]
    assert execute(database, "SELECT owner, id FROM agent_sessions") == [("ann", "fixture")]


async def test_a_migration_and_the_wait_for_it_have_no_time_limit(database, monkeypatch):
    monkeypatch.setattr(connections, "LONG_SECONDS", 1)
    url = install("chats", database)
    with plain_engine(database).begin() as rival:
        rival.exec_driver_sql("UPDATE agent_sessions SET revision = revision")
        opening = asyncio.gather(migrate(url), migrate(url))
        assert not (await asyncio.wait([opening], timeout=2))[0]
    await opening
    assert execute(database, "SELECT owner FROM agent_sessions") == [("ann",)]


async def test_a_locked_sqlite_is_awaited_only_while_its_file_changes(monkeypatch):
    monkeypatch.setattr(connections, "LONG_SECONDS", 1)
    url = install("chats", "")
    with plain_engine("").begin() as rival:
        rival.exec_driver_sql("BEGIN EXCLUSIVE")
        opening = asyncio.create_task(migrate(url))
        for _ in range(20):
            os.utime("sessions.db")
            assert not (await asyncio.wait([opening], timeout=0.1))[0]
        with pytest.raises(sql.exc.OperationalError):
            await asyncio.wait_for(opening, 30)


@pytest.mark.parametrize("begin", [None, "BEGIN", "BEGIN IMMEDIATE"])
async def test_a_migration_that_fails_on_anyones_sqlite_engine_is_undone(begin):
    install("chats", "")
    before = contents("")
    engine = create_async_engine("sqlite+aiosqlite:///sessions.db", isolation_level="AUTOCOMMIT")
    if begin:
        sql.event.listen(engine.sync_engine, "begin", lambda each: each.exec_driver_sql(begin))

    @sql.event.listens_for(engine.sync_engine, "after_cursor_execute")
    def fail(connection, cursor, statement, *_):
        if fails and statement.startswith("INSERT INTO agent_migrations"):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fails = True
        await db_list(engine, "ann")
    fails = False
    assert contents("") == before and await db_list(engine, "ann") == ["fixture"]
    await engine.dispose()


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
async def test_tables_in_a_schema_of_their_own_are_migrated_there_and_keep_their_policy(database):
    install("chats", database)
    execute(database, "ALTER TABLE agent_sessions ENABLE ROW LEVEL SECURITY")
    execute(database, 'ALTER SCHEMA public RENAME TO "My chats"; CREATE SCHEMA public')
    options = {"schema_translate_map": {None: "My chats"}}
    engine = create_async_engine(plain_engine(database).url, execution_options=options)
    assert await db_list(engine, "ann") == ["fixture"] and contents(database) == {}
    is_guarded = "SELECT relrowsecurity FROM pg_class WHERE relname = 'agent_sessions'"
    assert execute(database, is_guarded) == [(True,)]
    await engine.dispose()


async def test_a_column_of_the_users_own_is_named_and_not_lost(database):
    url = install("chats", database)
    execute(database, "ALTER TABLE agent_chats ADD COLUMN topic text")
    before = contents(database)
    with pytest.raises(StateError, match="agent_chats cannot be migrated.*topic"):
        await open_database(url)
    assert contents(database) == before


async def test_another_programs_table_of_photos_is_named_and_left_alone(database):
    url = install("chats", database, "tables-2")
    execute(database, "CREATE TABLE agent_photos (name text)")
    before = contents(database)
    with pytest.raises(StateError, match="the table agent_photos is another program's"):
        await open_database(url)
    assert contents(database) == before


async def test_the_tables_of_version_3_0_only_gain_the_table_of_photos(database):
    url = install("photos", database, "tables-2")
    before = contents(database)
    await migrate(url)
    added = {"agent_photos": [], "agent_migrations": [{"version": 2}, {"version": 3}]}
    assert contents(database) == before | added


async def test_a_database_of_a_later_version_is_refused_and_left_alone(database):
    await migrate(url := database or "sqlite:///sessions.db")
    execute(database, "INSERT INTO agent_migrations VALUES (4)")
    execute(database, "DROP TABLE agent_holds")
    before = contents(database)
    with pytest.raises(StateError, match="version 4.*Upgrade"):
        await open_database(url)
    assert contents(database) == before


async def test_the_tables_of_version_2_0_become_the_same_as_new_ones_and_keep_each_row(database):
    url = install("chats", database, "tables-1")
    before = contents(database)
    async with Chats(lambda user: Desk().clerk(), url) as chats:
        migrated, after = layout(database), contents(database)
        for name in before.keys() - {"agent_migrations"}:
            assert all(
                a.items() <= b.items() for a, b in zip(before[name], after[name], strict=True)
            )
        old = await chats.view("fixture", user="ann")
        await turn_of(chats.decide("fixture", {old.pending[0]["id"]: True}, user="ann"))
        new = await chats.view("fixture", start=len(old.messages), user="ann")
    assert len(new.messages) == 1 and [(c["position"], c["outcome"]) for c in new.calls] == [
        (len(old.messages), "ran")
    ]
    for name in migrated:
        execute(database, f"DROP TABLE {name}")
    await migrate(url)
    if not database:  # The fixture's copy on PostgreSQL has no defaults and no indexes.
        assert layout(database) == migrated


async def test_the_fixture_of_stored_turns_keeps_its_turns_and_calls(database):
    desk = Desk()
    async with Chats(lambda user: desk.clerk(), install("chats", database, "tables-2")) as chats:
        view = await chats.view("fixture", user="ann")
        assert [(t.status, t.position, t.can_retry) for t in view.turns] == [
            ("stopped", 0, True),
            ("failed", 3, True),
        ]
        assert view.turns[0].messages[0]["images"] and view.calls[0]["outcome"] == "ran"
        assert await turn_of(chats.retry("fixture", view.turns[1].id, user="ann")) == {
            "reply": "Did A1."
        }
    assert desk.ran == []
