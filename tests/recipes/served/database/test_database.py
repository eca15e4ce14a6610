"""db_session keeps the promises of session. test_service_workers.py has the kills."""

import asyncio
import threading

import httpx
import pytest
import sqlalchemy as sql
from rows import said, turn
from support import agent, talked
from workers import POSTGRES, execute, in_process

from recipes.database import db_session, open_database
from state_persistence import StateError

HOLDS = "SELECT count(*) FROM agent_holds"


async def test_any_string_is_an_id_of_its_own_conversation(engines):
    async def build():
        return agent()

    ids = ["", "ann", "Ann", "'; DROP TABLE agent_holds; --", "\0", "\ud83d", "世界" * 9999]
    for engine in engines:
        for number, id in enumerate(ids):
            await turn(engine, str(number), id, build)
    assert [await said(engines[0], id) for id in ids] == [[str(n)] * 2 for n in range(len(ids))]


async def test_an_id_that_is_no_string_is_named():
    with pytest.raises(TypeError, match="id must be a string"):
        await turn(None, "Hi.", 42)


async def test_racing_turns_of_two_workers_all_run_once(engines):
    await asyncio.gather(*[turn(engines[number % 2], str(number)) for number in range(10)])
    assert sorted(await said(engines[0])) == list("0123456789")


async def test_a_changed_setup_needs_consent_and_a_shared_agent_is_refused(engines):
    shared = agent(system_message="Old.")
    await turn(engines[0], "My PIN is 1234.", "ann", lambda: shared)
    with pytest.raises(StateError, match="system message changed"):
        await turn(engines[0], "Hi.", "ann")
    with pytest.raises(StateError, match="belongs to another conversation"):
        await turn(engines[0], "Hi.", "bob", lambda: shared)
    await turn(engines[1], "Again.", "ann", lambda: shared)
    assert await said(engines[0], "ann") == ["My PIN is 1234.", "Again."]


async def test_the_block_holds_no_connection_and_an_error_lets_go_at_once(engines, database):
    with pytest.raises(ZeroDivisionError):
        async with db_session(agent, engines[0], "chat") as target:
            await talked(target)
            assert engines[0].pool.checkedout() == 0 and execute(database, HOLDS) == [(1,)]
            raise ZeroDivisionError
    assert execute(database, HOLDS) == [(0,)] and await said(engines[1]) == []


async def test_a_cancel_after_any_statement_leaves_no_hold(engines, database):
    await turn(engines[0], "kept")

    @sql.event.listens_for(engines[0].sync_engine, "after_cursor_execute")
    def count(*_):
        nonlocal left
        if (left := left - 1) == 0:
            running.cancel()

    for statements in range(1, 20):
        left, running = statements, asyncio.create_task(turn(engines[0], "more"))
        await asyncio.wait([running])
        assert execute(database, HOLDS) == [(0,)]
        if not running.cancelled():
            break
    assert statements > 4 and running.exception() is None


async def test_a_waiter_that_is_cancelled_leaves_the_hold_alone(engines):
    async with db_session(agent, engines[0], "chat") as target:
        for engine in engines:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(asyncio.create_task(turn(engine, "never")), 0.1)
        await talked(target, "kept")
    assert await said(engines[1]) == ["kept"]


async def test_a_block_may_take_longer_than_a_hold_lasts(engines, short_holds):
    async with db_session(agent, engines[0], "chat") as target:
        waiter = asyncio.create_task(turn(engines[1], "second"))
        await asyncio.sleep(2)
        await talked(target, "first")
    await waiter
    assert await said(engines[0]) == ["first", "second"]


async def test_after_an_outage_a_living_holder_gets_time_to_renew(engines, database):
    async with db_session(agent, engines[0], "chat") as target:
        execute(database, "UPDATE agent_holds SET expires = 0")
        waiter = asyncio.create_task(turn(engines[1], "second"))
        await asyncio.sleep(0.3)
        await talked(target, "first")
    await waiter
    assert await said(engines[0]) == ["first", "second"]


async def test_a_holder_that_was_taken_over_stores_nothing_even_if_it_is_first(engines, database):
    with pytest.raises(StateError, match="taken over"):
        async with db_session(agent, engines[0], "chat") as target:
            execute(database, "UPDATE agent_holds SET holder = 'another'")
            await talked(target)
    assert execute(database, "SELECT count(*) FROM agent_sessions") == [(0,)]
    assert execute(database, "SELECT holder FROM agent_holds") == [("another",)]


async def test_a_worker_that_freezes_within_its_save_is_taken_over(engines, database, short_holds):
    if not database:
        pytest.skip("on SQLite it blocks the others")

    async def take_over():
        await turn(engine := await open_database(database), "second")
        await engine.dispose()

    @sql.event.listens_for(engines[0].sync_engine, "commit")
    def freeze(connection):
        if rivals:
            (rival := rivals.pop()).start()
            rival.join(30)

    rivals = []
    await turn(engines[0], "first")
    with pytest.raises(StateError, match="taken over"):
        async with db_session(agent, engines[0], "chat") as target:
            await talked(target, "frozen")
            rivals.append(threading.Thread(target=asyncio.run, args=[take_over()]))
    assert await said(engines[0]) == ["first", "second"]


async def test_a_read_only_database_is_a_503_that_heals(engines, database):
    def set_read_only(value):
        if database:
            name = httpx.URL(database).path[1:]
            execute(POSTGRES, f"ALTER DATABASE {name} SET default_transaction_read_only = {value}")

    @sql.event.listens_for(engines[0].sync_engine, "connect")
    def connect(connection, record):
        if read_only and not database:
            connection.cursor().execute("PRAGMA query_only = true")

    async with in_process(engines[0]) as client:
        read_only = False
        chat = f"/sessions/{(await client.post('/sessions')).json()['id']}"
        set_read_only(read_only := True)
        await engines[0].dispose()  # The next connections are read-only, and stay so.
        answer = await client.post(f"{chat}/messages", json={"content": "Hi"})
        assert answer.status_code == (await client.post("/sessions")).status_code == 503
        set_read_only(read_only := False)
        assert (await client.post(f"{chat}/messages", json={"content": "Hi"})).status_code == 200
