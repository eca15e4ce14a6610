"""A swarm with a tool, on real workers. Whatever happens to them, the tool's runs are counted."""

import os
import signal
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import psycopg
import pytest
from shop import BUILD, IMPATIENT, clerk, refunds
from support import call, finish, posix_only
from workers import KEY, POSTGRES, events, execute, until

pytestmark = posix_only


@pytest.fixture(autouse=True)
def model(server):
    server.answer = clerk


@contextmanager
def in_the_tool(worker, chat, key="k"):
    """Start a turn that stays within its tool until the block ends. Yield its future."""
    Path("closed").touch()
    turn = ThreadPoolExecutor(1).submit(worker.say, chat, "refund A1", key)
    until(refunds)
    yield turn
    Path("closed").unlink(missing_ok=True)


def waiting(worker, chat, text, key=None):
    """Start a streamed turn, and return the future of its events once the worker has taken it."""
    has_begun = threading.Event()

    def read():
        with worker.hear(chat, text, key) as response:
            has_begun.set()
            return events(response.read().decode())

    future = ThreadPoolExecutor(1).submit(read)
    assert has_begun.wait(60)
    return future


def test_an_approval_goes_back_to_the_agent_that_asked_after_a_restart(database, launch):
    one, two = launch(database, 2, BUILD)
    assert one.say(chat := one.new(), "want A1").json() == {"reply": "May I refund A1?"}
    one.kill()
    assert refunds() == [] and two.say(chat, "yes").json() == {"reply": "Refunded A1."}
    said = [(m["source"], m["content"]) for m in two.get(chat).json()["messages"]]
    assert said == [
        ("user", "want A1"),
        ("clerk", "May I refund A1?"),
        ("user", "yes"),
        ("clerk", "Refunded A1."),
    ]


def test_racing_turns_all_run_and_each_key_runs_once(database, launch):
    workers = launch(database, 2, BUILD)
    chat, orders = workers[0].new(), [f"A{number}" for number in range(6)]
    tries = [(worker, order) for order in orders for worker in workers]
    with ThreadPoolExecutor(12) as pool:
        answers = pool.map(lambda each: each[0].say(chat, f"refund {each[1]}", each[1]), tries)
    assert [answer.json() for answer in answers] == [{"reply": f"Refunded {o}."} for _, o in tries]
    assert sorted(refunds()) == orders
    assert workers[1].said(chat) == [f"refund {order}" for order in refunds()]


def test_a_repeat_and_a_new_turn_wait_for_the_turn_that_is_running(database, launch):
    one, two = launch(database, 2, BUILD)
    with in_the_tool(one, chat := one.new()) as first:
        repeat, second = waiting(two, chat, "refund A1", "k"), waiting(two, chat, "refund B2")
        reuse = waiting(two, chat, "refund C3", "k")
    assert first.result().json() == {"reply": "Refunded A1."}
    assert repeat.result() == [("done", {"reply": "Refunded A1."})]
    assert second.result()[-1] == ("done", {"reply": "Refunded B2."})
    assert [(name, data["status"]) for name, data in reuse.result()] == [("error", 422)]
    assert refunds() == ["A1", "B2"]


def test_a_turn_streams_as_it_runs_and_outlives_a_client_that_hangs_up(database, launch):
    [worker] = launch(database, 1, BUILD)
    Path("closed").touch()
    with worker.hear(chat := worker.new(), "refund A1", "k") as response:
        assert next(response.iter_lines()) == "event: chunk"
        until(refunds)
    assert worker.said(chat) == []  # By now the worker has seen the hang-up.
    os.unlink("closed")
    assert worker.say(chat, "refund A1", "k").json() == {"reply": "Refunded A1."}
    assert refunds() == ["A1"] and worker.said(chat) == ["refund A1"]


def test_a_sigterm_finishes_the_turns_and_leaves_a_client_that_does_not_read(database, launch):
    one, two = launch(database, 2, BUILD)
    chat, other = one.new(), one.new()
    body = '{"content": "refund huge"}'
    request = (
        f"POST {other}/messages HTTP/1.1\r\nHost: localhost\r\nAccept: text/event-stream\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", one.base_url.port))
        with in_the_tool(one, chat) as turn:
            deaf.sendall(request.encode())
            until(lambda: len(refunds()) == 2)
            one.process.send_signal(signal.SIGTERM)
            until(lambda: "Waiting for connections" in one.process.output()[1])
            time.sleep(3.5)  # Longer than it waits for clients when no turn is running.
        assert turn.result().json() == {"reply": "Refunded A1."}
        assert "Traceback" not in finish(one.process, timeout=60).stderr
    assert (two.said(chat), two.said(other)) == (["refund A1"], ["refund huge"])
    assert refunds() == ["A1", "huge"] and execute(database, "SELECT * FROM agent_holds") == []


def test_a_sigterm_finishes_a_turn_whose_client_is_gone(database, launch):
    one, two = launch(database, 2, BUILD)
    Path("closed").touch()
    with one.hear(chat := two.new(), "refund A1"):
        until(refunds)
    one.process.send_signal(signal.SIGTERM)
    until(lambda: "Waiting for application shutdown" in one.process.output()[1])
    os.unlink("closed")
    finish(one.process, timeout=60)
    assert two.said(chat) == ["refund A1"]


def test_after_a_sigkill_another_worker_runs_the_turn_again(database, launch):
    one, two = launch(database, 2, IMPATIENT)
    with in_the_tool(one, chat := one.new()) as turn:
        one.kill()
    assert isinstance(turn.exception(), httpx.TransportError)
    assert two.say(chat, "refund A1", "k").json() == {"reply": "Refunded A1."}
    assert refunds() == ["A1", "A1"] and two.said(chat) == ["refund A1"]


def test_a_frozen_worker_is_taken_over_and_overwrites_nothing(database, launch):
    one, two = launch(database, 2, IMPATIENT)
    with in_the_tool(one, chat := one.new()) as turn, closing(sqlite3.connect("sessions.db")) as db:
        db.execute("BEGIN EXCLUSIVE")  # So that the worker does not freeze within a write.
        one.process.send_signal(signal.SIGSTOP)
        time.sleep(0.1)
    assert two.say(chat, "refund B2").json() == {"reply": "Refunded B2."}
    one.process.send_signal(signal.SIGCONT)
    assert turn.result().status_code == 409
    assert refunds() == ["A1", "B2"] and one.said(chat) == ["refund B2"]


def test_a_worker_whose_clock_is_ahead_takes_no_living_hold(database, launch):
    [one], [two] = launch(database, 1, BUILD), launch(database, 1, IMPATIENT)
    with in_the_tool(one, chat := one.new()) as turn:
        repeat = waiting(two, chat, "refund A1", "k")
        renewed = execute(database, "SELECT expires FROM agent_holds")
        until(lambda: execute(database, "SELECT expires FROM agent_holds") != renewed)
    assert turn.result().json() == repeat.result()[-1][1] and refunds() == ["A1"]


@pytest.mark.parametrize("back_in_time", [True, False])
def test_a_database_restart_fails_a_turn_only_at_its_save(database, launch, back_in_time):
    if not database:
        pytest.skip("SQLite has no server to restart")
    [worker], name = launch(database, 1, IMPATIENT), httpx.URL(database).path[1:]
    stop = "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = %s"
    with psycopg.connect(POSTGRES, autocommit=True) as admin:
        with in_the_tool(worker, chat := worker.new()) as turn:
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
            admin.execute(stop, [name])
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS {back_in_time}")
        assert turn.result().status_code == (200 if back_in_time else 503)
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert worker.say(chat, "refund A1", "k").json() == {"reply": "Refunded A1."}
    assert len(refunds()) == (1 if back_in_time else 2) and worker.said(chat) == ["refund A1"]


def test_a_row_that_was_changed_during_a_turn_is_not_overwritten(database, launch):
    [worker] = launch(database, 1, BUILD)
    with in_the_tool(worker, chat := worker.new()) as turn:
        execute(database, "UPDATE agent_sessions SET revision = revision + 1")
    assert turn.result().status_code == 409 and worker.said(chat) == []


OWN_MODEL = """
import logging, os
from autogen_ext.models.openai import OpenAIChatCompletionClient
from support import ABILITIES, team

logging.basicConfig(level=logging.INFO)
info = {**ABILITIES, "family": "unknown"}
model = OpenAIChatCompletionClient(model=os.environ["MINE"], api_key="own-secret", model_info=info)

async def build():
    return team(model=model)
"""


def test_build_gets_the_env_file_and_a_teams_failure_logs_no_key(launch, server):
    Path("mine.py").write_text(OWN_MODEL)
    Path(".env").write_text("MINE=my-model\r\n", encoding="utf-8-sig")
    server.answer = lambda request: (401, {"error": {"message": f"Bad key own-secret or {KEY}"}})
    [worker] = launch("", 1, (*BUILD[:-1], "mine:build"))
    answer = worker.say(worker.new(), "Hi")
    assert answer.status_code == 502 and server.requests[0]["model"] == "my-model"
    log = answer.text + "".join(worker.process.output())
    assert "Bad key [key] or [key]" in log and "own-secret" not in log and KEY not in log


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        ("support:Endless", "not found"),
        ("nowhere:build", "nowhere"),
        ("endless:build", "never stop"),
    ],
)
def test_a_build_that_cannot_be_served_is_one_line_at_the_start(monkeypatch, build, cause):
    Path("endless.py").write_text("from support import team\nbuild = lambda: team(max_turns=None)")
    monkeypatch.syspath_prepend(".")
    done = call("recipes.web_service", "--build", build, "--port", 0)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and cause in line
