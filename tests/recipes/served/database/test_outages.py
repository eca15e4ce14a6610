"""Each wait for the database ends, and the service then recovers at once."""

import asyncio
import sqlite3
import time
from contextlib import closing
from datetime import timedelta

import httpx
import pytest
import sqlalchemy as sql
from desk import Desk
from proxy import Proxy
from serving import listed, new, say, serving
from sqlalchemy.ext.asyncio import create_async_engine
from support import agent, talked, user_texts
from workers import execute

from recipes._database import connections
from recipes.database import (
    db_delete,
    db_expire,
    db_list,
    db_read,
    db_session,
    db_write,
    open_database,
)
from state_persistence import StateError, snapshot

on_postgresql = pytest.mark.parametrize("database", ["postgresql"], indirect=True)
on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
KEY = {"Idempotency-Key": "k"}


@pytest.fixture
def short_waits(monkeypatch, short_holds):
    monkeypatch.setattr(connections, "LONG_SECONDS", 1.5)
    monkeypatch.setattr(connections, "SHORT_SECONDS", 1)


@pytest.fixture
def proxy(database):
    with Proxy(database) as proxy:
        yield proxy


@pytest.fixture(params=["open_database", "psycopg", "asyncpg"])
async def proxied(request, proxy):
    """An engine with several open connections, all through the proxy."""
    if request.param == "open_database":
        engine = await open_database(proxy.url)
    else:
        pytest.importorskip(request.param)
        url = proxy.url.replace("postgresql:", f"postgresql+{request.param}:")
        engine = create_async_engine(
            url.replace("sslmode", "ssl") if request.param == "asyncpg" else url
        )
    await asyncio.gather(*[db_read(engine, "chat") for _ in range(5)])
    yield engine
    proxy.is_closed = True
    await engine.dispose()


async def soon(*requests):
    """Return what each request gives or raises. One that hangs fails the test."""
    tasks = [asyncio.ensure_future(request) for request in requests]
    assert not (await asyncio.wait(tasks, timeout=30))[1], "it hangs"
    return [task.exception() or task.result() for task in tasks]


async def turn(engine, text="Hi.", id="chat"):
    async with db_session(agent, engine, id) as target:
        return await user_texts(await talked(target, text))


@on_postgresql
async def test_a_turn_whose_connections_hang_is_a_503_and_frees_its_chat(
    proxied, proxy, engines, short_waits
):
    desk = Desk()
    async with serving(desk.clerk, proxied) as one, serving(desk.clerk, engines[0]) as two:
        hung = asyncio.create_task(say(one, chat := await new(one), "look:slow", **KEY))
        await desk.entered.wait()
        proxy.hang()
        desk.gate.set()
        [answer] = await soon(hung)
        assert answer.status_code == 503 and "database" in answer.text
        # These would meet the pool's other connections, or the hold.
        answers = await soon(*[one.get(chat) for _ in range(5)])
        assert [answer.json()["messages"] for answer in answers] == [[]] * 5
        answers = await soon(say(two, chat), say(one, chat, "look:slow", **KEY))
        assert [answer.status_code for answer in answers] == [200, 200]


@on_postgresql
async def test_each_call_ends_while_the_server_accepts_and_never_answers(
    proxied, proxy, short_waits
):
    data = await snapshot(agent())
    async with serving(agent, proxied) as client:
        chat, proxy.is_silent = await new(client), True
        proxy.hang()
        requests = [client.post("/sessions"), client.get(chat), say(client, chat)]
        requests += [client.post(f"{chat}/stop"), client.delete(chat)]
        calls = [db_read(proxied, "a"), db_write(proxied, "b", data), db_delete(proxied, "c")]
        calls += [db_list(proxied, "ann"), db_expire(proxied, timedelta(1)), turn(proxied)]
        outcomes = await soon(*requests, *calls, open_database(proxy.url))
        assert [answer.status_code for answer in outcomes[:5]] == [503] * 5
        for error in outcomes[5:]:
            assert isinstance(error, sql.exc.OperationalError) and "not answer" in str(error)
        proxy.is_silent = False
        assert (await say(client, chat)).status_code == 200


@on_postgresql
async def test_a_cancel_ends_a_wait_on_a_hung_connection(proxied, proxy):
    proxy.is_silent = True
    proxy.hang()
    [error] = await soon(asyncio.wait_for(db_read(proxied, "chat"), 0.1))
    assert isinstance(error, asyncio.TimeoutError)


@on_postgresql
async def test_a_wait_for_a_lock_ends_on_the_server_too(short_waits, engines, database):
    async with engines[1].begin() as rival:
        await rival.exec_driver_sql("LOCK TABLE agent_holds")
        [error] = await soon(turn(engines[0]))
        assert isinstance(error, sql.exc.OperationalError)
    assert execute(database, "SELECT * FROM agent_holds") == []
    assert await turn(engines[0]) == ["Hi."]


@on_sqlite
@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
@pytest.mark.parametrize("ids", ["abcd", "aaaa"])
async def test_the_waits_for_a_locked_sqlite_do_not_add_up(short_waits, engines, lock, ids):
    tries = []
    sql.event.listen(engines[0].sync_engine, "before_cursor_execute", lambda *a: tries.append(a[2]))
    with closing(sqlite3.connect("sessions.db")) as rival:
        rival.execute(f"BEGIN {lock}")
        errors = await soon(*[turn(engines[0], id=id) for id in ids])
    assert all(isinstance(error, sql.exc.OperationalError) for error in errors)
    assert len([statement for statement in tries if statement.startswith("INSERT")]) == 1
    assert await turn(engines[0], id="a") == ["Hi."]


async def test_the_time_in_which_the_event_loop_is_blocked_is_no_outage(engines, short_waits):
    def block(*_):
        time.sleep(connections.LONG_SECONDS + 0.1)

    sql.event.listen(engines[0].sync_engine, "before_cursor_execute", block, once=True)
    assert await db_read(engines[0], "chat") is None


# ---- Waits that could never end ----


@pytest.mark.parametrize("inner", [0, 1])
async def test_a_block_within_a_block_of_the_same_chat_and_task_is_refused(engines, inner):
    async def nest():
        async with db_session(agent, engines[0], "chat") as target:
            with pytest.raises(StateError, match="wait for itself"):
                await turn(engines[inner])
            with pytest.raises(StateError, match="wait for itself"):
                await db_write(engines[inner], "chat", await snapshot(target))
            await turn(engines[inner], id="another")
            other_task = asyncio.create_task(turn(engines[inner], "Second."))
            await talked(target, "First.")
        await other_task
        return await turn(engines[inner], "Third.")

    assert await soon(nest()) == [["First.", "Second.", "Third."]]


async def test_the_same_id_in_another_database_is_another_chat():
    one, two = [await open_database("sqlite:///:memory:") for _ in range(2)]
    async with db_session(agent, one, "chat"):
        assert await turn(two) == ["Hi."]
    await one.dispose(), await two.dispose()


# ---- Engines and addresses ----


async def test_a_read_only_error_of_the_users_own_is_no_disconnect(engines, database):
    await turn(engines[0])
    async with engines[0].connect() as connection:
        read_only = "SET TRANSACTION READ ONLY" if database else "PRAGMA query_only = true"
        await connection.exec_driver_sql(read_only)
        with pytest.raises(sql.exc.DBAPIError, match="read.?only") as raised:
            await connection.exec_driver_sql("DELETE FROM agent_holds")
    assert not raised.value.connection_invalidated


@pytest.mark.parametrize("hosts", ["127.0.0.1:1,127.0.0.1:2", "127.0.0.1:1,127.0.0.1", "[::1]:x"])
async def test_a_url_with_several_hosts_is_told_how_to_write_them(hosts):
    with pytest.raises(ValueError, match=r"several hosts.*\?host=ONE:5432&host=TWO") as raised:
        await open_database(f"postgresql://ann:SECRET@{hosts}/chats")
    assert "SECRET" not in str(raised.value)


@on_postgresql
async def test_several_hosts_work_as_the_message_writes_them(database, proxy):
    proxy.is_silent, url = True, httpx.URL(database)
    hosts = f"host=127.0.0.1:{proxy.server_address[1]}&host={url.host}:{url.port or 5432}"
    address = f"postgresql://{url.userinfo.decode()}@{url.path}?{hosts}&connect_timeout=2"
    async with serving(agent, address) as client:
        await say(client, chat := await new(client))
        assert len(await listed(client, chat)) == 2
