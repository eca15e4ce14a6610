"""Other people's engines and tables, and a worker that is busy."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import aiosqlite
import httpx
import psycopg
import pytest
import sqlalchemy as sql
from rows import said, turn
from serving import listed, new, say, serving
from sqlalchemy.ext.asyncio import create_async_engine
from stateful import notes
from support import FakeModel, agent, talked
from workers import POSTGRES, execute, until

from recipes.database import db_read, db_session, open_database
from state_persistence import StateError

# ruff: noqa: F811
EXPIRES = "SELECT expires FROM agent_holds"


def with_begin_events(url, begin="BEGIN"):
    engine = create_async_engine(url)

    @sql.event.listens_for(engine.sync_engine, "connect")
    def connect(connection, record):
        connection.isolation_level = None

    sql.event.listen(engine.sync_engine, "begin", lambda each: each.exec_driver_sql(begin))
    return engine


def with_asyncpg(url):
    pytest.importorskip("asyncpg")
    return create_async_engine(url.replace("psycopg", "asyncpg").replace("sslmode", "ssl"))


def with_a_strict_server(url):
    name = httpx.URL(url).path[1:]
    execute(POSTGRES, f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    return create_async_engine(url)


def at(level):
    return lambda url: create_async_engine(url, isolation_level=level)


ENGINES = [
    ("sqlite", create_async_engine),
    ("sqlite", with_begin_events),
    ("sqlite", lambda url: with_begin_events(url, "BEGIN IMMEDIATE")),
    ("sqlite", at("AUTOCOMMIT")),
    ("postgresql", create_async_engine),
    ("postgresql", at("AUTOCOMMIT")),
    ("postgresql", at("REPEATABLE READ")),
    ("postgresql", at("SERIALIZABLE")),
    ("postgresql", with_a_strict_server),
    ("postgresql", with_asyncpg),
]
any_engine = pytest.mark.parametrize(("database", "make"), ENGINES, indirect=["database"])


@pytest.fixture
async def own(database, make):
    url = database.replace("postgresql:", "postgresql+psycopg:")
    engines = [make(url or "sqlite+aiosqlite:///sessions.db") for _ in range(2)]
    yield engines
    for engine in engines:
        await engine.dispose()


@any_engine
async def test_racing_turns_on_an_empty_database_are_all_stored(own, database):
    async with serving(agent, own[0]) as one, serving(agent, own[1]) as two:
        chats = await asyncio.gather(new(one), new(two), new(one))
        turns = [
            say(client, chat, text, **{"Idempotency-Key": text})
            for text in "1234"
            for chat in chats
            for client in (one, two)
        ]
        assert {answer.status_code for answer in await asyncio.gather(*turns)} == {200}
        assert [len(await listed(two, chat)) for chat in chats] == [8] * 3
    await asyncio.gather(*[turn(own[number % 2], str(number)) for number in range(6)])
    assert sorted(await said(own[0])) == list("012345")
    assert execute(database, "SELECT count(*) FROM agent_sessions") == [(4,)]


@any_engine
async def test_the_state_and_the_keys_reply_are_one_transaction(own, database):
    class Vandal(FakeModel):
        async def create(self, messages, **options):
            execute(database, "DROP TABLE agent_replies")
            return await super().create(messages)

    async with serving(lambda: agent(model=Vandal()), own[0]) as client:
        answer = await say(client, await new(client), **{"Idempotency-Key": "k"})
    assert answer.status_code >= 500
    assert execute(database, "SELECT revision FROM agent_sessions") == [(0,)]


@pytest.mark.parametrize(("database", "make"), ENGINES[6:9], indirect=["database"])
async def test_a_write_that_waited_for_another_does_not_fail_at_a_strict_level(own, database):
    def commit_once_it_waits():
        waits = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = %r"
        until(lambda: execute(database, waits % httpx.URL(database).path[1:]))
        rival.commit()

    with psycopg.connect(database) as rival, ThreadPoolExecutor(1) as thread:
        for fails in (False, True):  # The hold is let go by the save, and then by a statement.
            with pytest.raises(ZeroDivisionError) if fails else nullcontext():
                async with db_session(agent, own[0], "chat"):
                    rival.execute("UPDATE agent_holds SET expires = expires + 1")
                    committed = thread.submit(commit_once_it_waits)
                    assert 1 / (not fails)
            committed.result()
            assert execute(database, EXPIRES) == []


@pytest.mark.parametrize(("database", "make"), ENGINES[-1:], indirect=["database"])
async def test_an_outage_under_asyncpg_is_a_503_and_fails_no_stored_turn(
    own, database, short_holds
):
    @sql.event.listens_for(own[0].sync_engine, "do_connect")
    def connect(dialect, record, arguments, options):
        if is_down:
            refused.set()
            return dialect.connect(host="127.0.0.1", port=closed.getsockname()[1])

    is_down, refused = False, threading.Event()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with db_session(agent, own[0], "chat") as target:
            is_down = True
            await own[0].dispose()
            await asyncio.to_thread(refused.wait, 60)  # A renewal has failed.
            is_down = False
            await talked(target)
        assert await said(own[1]) == ["Hello."]

        async with serving(agent, own[0]) as client:
            chat, is_down = await new(client), True
            await own[0].dispose()
            answers = [await say(client, chat), await client.get(chat), await client.delete(chat)]
    assert {answer.status_code for answer in answers} == {503}


async def test_another_programs_table_is_named_and_left_alone(database):
    execute(database, "CREATE TABLE agent_sessions (session_id text PRIMARY KEY, created_at text)")
    with pytest.raises(StateError, match="the table agent_sessions is another program's"):
        await open_database(database or "sqlite:///sessions.db")
    with pytest.raises(sql.exc.DBAPIError):
        execute(database, "SELECT * FROM agent_holds")


async def test_the_tables_are_looked_for_only_once(engines):
    statements = []
    async with serving(agent, engines[0]) as client:
        chat = await new(client)
        listen = sql.event.listens_for(engines[0].sync_engine, "before_cursor_execute")
        listen(lambda *arguments: statements.append(arguments[2]))
        await say(client, chat, **{"Idempotency-Key": "k"})
    assert statements and not [s for s in statements if "PRAGMA" in s or "pg_catalog" in s]


async def test_a_statement_with_the_databases_clock_is_compiled_only_once(engines):
    def note(connection, cursor, statement, values, context, many):
        is_cached.append(context.cache_hit == connection.dialect.CACHE_HIT)

    is_cached = []
    await db_read(engines[0], "chat")
    sql.event.listen(engines[0].sync_engine, "before_cursor_execute", note)
    await db_read(engines[0], "another")
    assert is_cached == [True]


async def test_pool_size_limits_the_connections(database):
    url = database or "sqlite:///sessions.db"
    engine = await open_database(url, pool_size=2)
    await asyncio.gather(*[turn(engine, "Hi.", str(number)) for number in range(8)])
    assert engine.pool.checkedin() in (1, 2) and engine.pool.size() == 2
    await engine.dispose()
    with pytest.raises(ValueError, match="pool_size"):
        await open_database(url, pool_size=0)


# ---- A busy worker ----


def is_renewed(database):
    """It blocks this thread, and so the event loop if it is called there."""
    before, deadline = execute(database, EXPIRES), time.monotonic() + 20
    while execute(database, EXPIRES) == before and time.monotonic() < deadline:
        time.sleep(0.02)
    return execute(database, EXPIRES) > before


@any_engine
async def test_a_hold_is_renewed_while_the_event_loop_is_busy(own, database, short_holds):
    async with db_session(agent, own[0], "chat"):
        assert is_renewed(database)


async def test_a_hold_is_renewed_while_the_pool_and_the_threads_are_taken(database, short_holds):
    url = database.replace("127.0.0.1", "localhost") or "sqlite:///sessions.db"
    engine, loop = await open_database(url, pool_size=1), asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    async with db_session(agent, engine, "chat"), engine.connect():
        assert await loop.run_in_executor(None, is_renewed, database)
    await engine.dispose()


async def test_a_hold_is_renewed_on_an_engine_that_has_no_second_connection(short_holds):
    async def expires():
        async with engine.connect() as connection:
            return (await connection.exec_driver_sql(EXPIRES)).scalar()

    engine = await open_database("sqlite:///:memory:")
    async with db_session(agent, engine, "chat"):
        before, deadline = await expires(), time.monotonic() + 20
        while await expires() == before:
            assert time.monotonic() < deadline
            await asyncio.sleep(0.02)
    await engine.dispose()


@pytest.mark.parametrize("how", ["creator", "schema"])
async def test_two_tenants_with_one_url_share_no_memory(how):
    def tenant(name):
        if how == "creator":
            creator = lambda: aiosqlite.connect(f"{name}.db")  # noqa: E731
            return create_async_engine("sqlite+aiosqlite://", async_creator=creator)
        options = {"schema_translate_map": {None: "main", "tenant": name}}
        return create_async_engine("sqlite+aiosqlite:///all.db", execution_options=options)

    shared, ann, bob = notes(), tenant("ann"), tenant("bob")
    try:
        await turn(ann, "Hi.", build=lambda: agent(memory=[shared]))
        with pytest.raises(StateError, match="belongs to another conversation"):
            await turn(bob, "Hi.", build=lambda: agent(memory=[shared]))
    finally:
        await ann.dispose()
        await bob.dispose()


async def test_tables_in_a_later_schema_are_refused_and_both_cures_work(database):
    async def said_with(path, text=None):
        engine = await open_database(f"{database}&options=-csearch_path%3D{path}")
        try:
            if text:
                await turn(engine, text)
            return await said(engine)
        finally:
            await engine.dispose()

    if not database:
        pytest.skip("only PostgreSQL has a search path")
    database += "" if "?" in database else "?sslmode=prefer"
    execute(database, "CREATE SCHEMA mine; CREATE SCHEMA other")
    await said_with("other", "Theirs.")
    with pytest.raises(StateError, match="later schema.* put that schema first.* once without"):
        await said_with("mine,other")
    assert await said_with("other,mine") == ["Theirs."]
    assert await said_with("mine") == await said_with("mine,other") == []
