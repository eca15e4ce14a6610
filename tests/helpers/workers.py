"""The web service as real processes, on SQLite and on the PostgreSQL of TEST_DATABASE_URL."""

import json
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psycopg
import pytest
import sqlalchemy as sql
from loopback import recall
from support import finish

from recipes.web_service import create_app
from state_persistence import StandIn

KEY = "sk-test-0123456789"
STREAM = {"Accept": "text/event-stream"}
MODULE = ("-m", "recipes.web_service")
# The same, but a turn learns only at its save that it has lost its hold.
DEAF = (
    "-c",
    """
import runpy
from unittest import mock
mock.patch("recipes._database.hold_renewal._Renewer.listen").start()
runpy.run_module("recipes.web_service", run_name="__main__")
""",
)
POSTGRES = os.getenv("TEST_DATABASE_URL")
# The workers share one start of Python: each is a fork of a process that has done the imports.
FORKS = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
FORKS.set_forkserver_preload(
    ["autogen_ext.models.openai", "openai.resources", "fastapi", "uvicorn", "psycopg", "pytest"]
    + ["sqlalchemy.ext.asyncio", "autogen_agentchat.teams", "autogen_agentchat.agents", "httpx"]
)


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """DATABASE_URL for an empty database. For SQLite, the default."""
    if request.param == "sqlite":
        yield ""
        return
    if not POSTGRES:
        pytest.skip("set TEST_DATABASE_URL to a PostgreSQL server on which to create databases")
    with new_postgres() as url:
        yield url


@contextmanager
def new_postgres(options=""):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(POSTGRES, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} {options}")
        try:
            yield str(httpx.URL(POSTGRES).copy_with(path=f"/{name}"))
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def execute(database, statement):
    url = database.replace("postgresql:", "postgresql+psycopg:") or "sqlite:///sessions.db"
    with sql.create_engine(url, poolclass=sql.NullPool).begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def become_python(arguments, env, logs):
    os.environ.clear()
    os.environ.update(env)
    for stream, log in zip((sys.stdout, sys.stderr), logs, strict=True):
        os.dup2(os.open(log, os.O_WRONLY), stream.fileno())
    sys.path.insert(0, "")
    option, program, *rest = arguments
    sys.argv = [program, *rest]
    if option == "-m":
        sys.modules.pop(program, None)
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {"__name__": "__main__"})


class Process:
    """`python -m` or `python -c` as a process of its own, with the methods of a Popen."""

    def __init__(self, *arguments, **env):
        self.args, self.folder = list(map(str, arguments)), tempfile.TemporaryDirectory()
        self.logs = [Path(self.folder.name, name) for name in ("out", "err")]
        for log in self.logs:
            log.touch()
        self.fork = FORKS.Process(
            target=become_python, args=(self.args, {**os.environ, **env}, self.logs)
        )
        self.fork.start()

    @property
    def returncode(self):
        return self.fork.exitcode

    def output(self):
        return [log.read_text("utf-8", "replace") for log in self.logs]

    def communicate(self, timeout):
        self.fork.join(timeout)
        assert self.returncode is not None, "it is still running"
        return self.output()

    def send_signal(self, number):
        os.kill(self.fork.pid, number)

    def kill(self):
        self.fork.kill()
        self.fork.join()


class Worker(httpx.Client):
    """A client of one server process."""

    def __init__(self, process):
        def address():
            assert process.returncode is None, process.output()
            return re.search(r"http://127.0.0.1:\d+ ", process.output()[1])

        self.process = process
        super().__init__(
            base_url=until(address)[0].strip(), timeout=60, trust_env=False, verify=False
        )

    def new(self):
        response = self.post("/sessions")
        assert response.status_code == 201
        return f"/sessions/{response.json()['id']}"

    def say(self, chat, text, key=None):
        headers = {} if key is None else {"Idempotency-Key": key}
        return self.post(f"{chat}/messages", json={"content": text}, headers=headers)

    def hear(self, chat, text, key=None):
        """Like say(), but it opens a stream."""
        headers = {**STREAM, **({"Idempotency-Key": key} if key else {})}
        return self.stream("POST", f"{chat}/messages", json={"content": text}, headers=headers)

    def decide(self, chat, id, approve=True, key=None):
        headers = {} if key is None else {"Idempotency-Key": key}
        decisions = [{"id": id, "approve": approve}]
        return self.post(f"{chat}/decisions", json={"decisions": decisions}, headers=headers)

    def said(self, chat):
        return [m["content"] for m in self.get(chat).json()["messages"] if m["source"] == "user"]

    def kill(self):
        self.process.kill()
        return finish(self.process)


@pytest.fixture
def launch(server):
    processes = []

    def launch(database, count=1, command=MODULE, **more):
        env = {"DATABASE_URL": database, "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
        processes.extend(Process(*command, "--port", 0, **env, **more) for _ in range(count))
        return [Worker(process) for process in processes[-count:]]

    yield launch
    for process in processes:
        process.kill()
        process.folder.cleanup()


def held_turn(server, worker, chat, key=None):
    """Start a turn, and return its future once the turn is inside the model call."""
    server.answer = server.hold
    future = ThreadPoolExecutor(1).submit(worker.say, chat, "held", key)
    assert server.holding.wait(60)
    server.answer = recall
    return future


def overtakable_turn(database, server, worker, chat, key=None):
    """A held turn that has lost its hold, as after a freeze, so another worker can get ahead."""
    future = held_turn(server, worker, chat, key)
    execute(database, "DELETE FROM agent_holds")
    execute(database, "UPDATE agent_turns SET status = 'failed'")  # Or the others would wait.
    return future


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


def in_process(engine):
    """A client of create_app(), as in people's own tests."""
    return client_of(create_app(StandIn([]), engine))


def events(text):
    found = re.findall(r"event: (\w+)\ndata: (.*)\n\n", text)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in found) == text
    return [(name, json.loads(data)) for name, data in found]
