"""Real server processes, on SQLite and on the PostgreSQL that TEST_DATABASE_URL names."""

import asyncio
import os
import signal
import socket
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import psycopg
import pytest
from loopback import completion
from support import call, finish, posix_only
from workers import KEY, MODULE, POSTGRES, execute, held_turn, in_process, overtakable_turn

from recipes.web_service import open_database


def test_any_worker_serves_any_turn_and_any_text_comes_back(database, launch):
    one, two = launch(database, 2)
    chat, other = one.new(), two.new()
    odd = ' "quoted" \'; DROP TABLE agent_sessions; -- \\ \0 世界 🎨\r\n'
    assert one.say(chat, "My favorite color is teal.").status_code == 200
    assert two.say(chat, odd).json() == {"reply": "It is teal."}
    assert one.say(other, "Which?").json() == {"reply": "No idea."}
    assert one.get(chat).json()["messages"] == [
        {"source": "user", "content": "My favorite color is teal."},
        {"source": "assistant", "content": "It is teal."},
        {"source": "user", "content": odd},
        {"source": "assistant", "content": "It is teal."},
    ]


def test_a_kill_between_turns_or_during_one_loses_no_answered_turn(database, launch, server):
    one, two, three = launch(database, 3)
    assert one.say(chat := one.new(), "first").status_code == 200
    one.kill()
    turn = held_turn(server, two, chat)
    two.kill()
    assert isinstance(turn.exception(), httpx.TransportError)
    execute(database, "UPDATE agent_holds SET expires = 0")  # To save the wait.
    assert three.say(chat, "second").status_code == 200
    assert three.said(chat) == ["first", "second"]


def test_every_racing_turn_is_answered_and_stored_exactly_once(database, launch):
    workers = launch(database, 2)
    chat, texts = workers[0].new(), [str(number) for number in range(40)]
    with ThreadPoolExecutor(16) as pool:
        codes = list(pool.map(lambda t: workers[int(t) % 2].say(chat, t).status_code, texts))
    assert set(codes) == {200} and sorted(workers[1].said(chat), key=int) == texts


def test_the_loser_of_a_race_is_told_to_send_again(database, launch, server):
    [worker] = launch(database)
    turn = overtakable_turn(database, server, worker, chat := worker.new())
    assert launch(database)[0].say(chat, "winner").status_code == 200
    server.release.set()
    assert turn.result().status_code == 409 and "again" in turn.result().text
    assert worker.said(chat) == ["winner"]


def test_more_turns_than_connections_can_wait_for_the_model_at_once(database, launch, server):
    [worker] = launch(database)
    chats = [worker.new() for _ in range(20)]  # The pool has 15 connections.
    turns = []
    for chat in chats:
        server.holding.clear()
        turns.append(held_turn(server, worker, chat))
    assert not any(turn.done() for turn in turns)
    server.release.set()
    assert {turn.result().status_code for turn in turns} == {200}


def test_bad_requests_and_model_failures_store_nothing(database, launch, server):
    [worker] = launch(database)
    chat = worker.new()
    for unknown in ("/sessions/unknown", "/sessions/%00", "/sessions/%ff"):
        answers = [worker.get(unknown), worker.delete(unknown), worker.say(unknown, "Hi")]
        assert [answer.status_code for answer in answers] == [404] * 3

    headers = {"Content-Type": "application/json"}
    bodies = [f'{{"content": {v}}}' for v in ('""', '" \\n"', "7", "NaN", '"\\ud83d"')]
    for body in ["", "{", "{}", "[]", *bodies]:
        assert worker.post(f"{chat}/messages", content=body, headers=headers).status_code == 422

    for failure in [(401, {"error": {"message": KEY}}), (200, "<html>"), completion("")]:
        server.answer = lambda request, failure=failure: failure
        response = worker.say(chat, "Hi")
        assert response.status_code == 502 and KEY not in response.text

    assert worker.said(chat) == []
    done = worker.kill()
    log = done.stdout + done.stderr
    assert "401" in log and KEY not in log and chat not in log


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 999999999\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n100001\r\n" + b" " * 0x100001 + b"\r\n",
    ],
    ids=["declared", "chunked"],
)
def test_a_body_past_the_limit_is_refused_before_it_ends(launch, rest):
    [worker] = launch("")
    head = f"POST {worker.new()}/messages HTTP/1.1\r\nHost: localhost\r\n"
    with socket.create_connection(("127.0.0.1", worker.base_url.port), timeout=30) as client:
        client.sendall(head.encode() + rest)
        assert client.recv(100).startswith(b"HTTP/1.1 413")


def test_a_session_outlives_an_edit_to_the_system_message(database, launch, server):
    edited = """
import runpy, state_persistence, support
state_persistence.build_agent = lambda model: support.agent(model=model, system_message="New.")
runpy.run_module("recipes.web_service", run_name="__main__")
"""
    [old] = launch(database)
    old.say(chat := old.new(), "My favorite color is teal.")
    [new] = launch(database.replace("postgresql://", "postgres://"), command=("-c", edited))
    assert new.say(chat, "Which?").json() == {"reply": "It is teal."}
    assert server.requests[-1]["messages"][0]["content"] == "New."
    assert len(new.said(chat)) == 2


async def test_many_workers_can_make_the_table_at_once(database):
    url = database or "sqlite:///sessions.db"
    for engine in await asyncio.gather(*[open_database(url) for _ in range(12)]):
        async with engine.connect() as connection:
            assert (await connection.exec_driver_sql("SELECT * FROM agent_sessions")).all() == []
        await engine.dispose()


@posix_only
def test_the_default_file_is_private_and_holds_no_id(launch, server):
    [worker] = launch("", command=(*MODULE, "--offline"))
    assert worker.say(chat := worker.new(), "Hi").json() == {"reply": "I do not know."}
    assert "stand-in" in worker.kill().stdout and server.requests == []
    assert stat.S_IMODE(os.stat("sessions.db").st_mode) == 0o600
    assert chat.split("/")[-1].encode() not in Path("sessions.db").read_bytes()


@posix_only
def test_a_file_whose_name_is_escaped_in_the_url_is_private_too(launch):
    [worker] = launch("sqlite:///my%20chats.db")
    worker.new()
    [path] = Path().glob("my*")
    assert path.stat().st_size and stat.S_IMODE(path.stat().st_mode) == 0o600


async def test_a_database_in_memory_serves_tests_but_not_the_command():
    engine = await open_database("sqlite:///:memory:")
    async with in_process(engine) as client:
        made = await asyncio.gather(*[client.post("/sessions") for _ in range(20)])
        chats = [f"/sessions/{response.json()['id']}" for response in made]
        turns = [client.post(f"{chat}/messages", json={"content": "Hi"}) for chat in chats]
        assert {response.status_code for response in await asyncio.gather(*turns)} == {200}
        assert {len((await client.get(chat)).json()["messages"]) for chat in chats} == {2}
    await engine.dispose()

    done = call(MODULE[1], "--offline", "--port", 0, DATABASE_URL="sqlite:///:memory:")
    [line] = done.stderr.splitlines()
    assert "must name a file" in line and os.listdir() == []


async def test_no_statement_is_prepared_since_a_pooler_would_hand_it_to_another_client(database):
    if not database:
        pytest.skip("only PostgreSQL prepares statements")
    engine = await open_database(database)
    async with in_process(engine) as client:
        for _ in range(10):  # psycopg would prepare a statement after five uses.
            assert (await client.post("/sessions")).status_code == 201
    async with engine.connect() as connection:
        prepared = await connection.exec_driver_sql("SELECT name FROM pg_prepared_statements")
        assert prepared.all() == []
    await engine.dispose()


def test_a_database_that_is_down_is_a_503_until_it_is_back(database, launch):
    if not database:
        pytest.skip("SQLite has no server to be down")
    [worker] = launch(database)
    chat, name = worker.new(), httpx.URL(database).path[1:]
    with psycopg.connect(POSTGRES, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        stop = "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = %s"
        admin.execute(stop, [name])
        answers = [worker.post("/sessions"), worker.get(chat), worker.delete(chat)]
        for answer in [*answers, worker.say(chat, "Hi"), worker.say(chat, "Hi", key="k")]:
            assert answer.status_code == 503 and "database" in answer.json()["detail"]
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert worker.say(chat, "Hi", key="k").status_code == 200 and worker.said(chat) == ["Hi"]


def test_a_damaged_row_is_an_error_that_names_the_cause_and_is_kept(launch):
    [worker] = launch("")
    chat = worker.new()
    with closing(sqlite3.connect("sessions.db", isolation_level=None)) as db:
        db.execute("UPDATE agent_sessions SET state = ?", [b"{"])
        response = worker.say(chat, "Hi")
        assert response.status_code == 500 and "cut short" in worker.process.output()[1]
        assert db.execute("SELECT state FROM agent_sessions").fetchall() == [(b"{",)]


def test_it_starts_only_with_a_model_and_a_database_that_it_knows():
    assert "--offline" in call(MODULE[1]).stderr
    [line] = call(
        MODULE[1], "--offline", DATABASE_URL="mysql://u:SECRET@localhost/d"
    ).stderr.splitlines()
    assert "DATABASE_URL" in line and "SECRET" not in line


@posix_only
def test_ctrl_c_stops_the_server_without_a_traceback(launch):
    # A test run in the background inherits an ignored SIGINT, so turn it back on.
    code = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("recipes.web_service", run_name="__main__")
"""
    [worker] = launch("", command=("-c", code))
    worker.new()
    worker.process.send_signal(signal.SIGINT)
    log = finish(worker.process).stderr
    assert log.endswith("Interrupted.\n") and "Traceback" not in log
