"""The web service as real processes, on SQLite and on the PostgreSQL of TEST_DATABASE_URL."""

import os
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest
from loopback import recall
from support import finish, start

from recipes.web_service import create_app
from state_persistence import StandIn

KEY = "sk-test-0123456789"
MODULE = ("-m", "recipes.web_service")
POSTGRES = os.getenv("TEST_DATABASE_URL")


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """DATABASE_URL for an empty database. For SQLite, the default."""
    if request.param == "sqlite":
        yield ""
        return
    if not POSTGRES:
        pytest.skip("set TEST_DATABASE_URL to a PostgreSQL server on which to create databases")
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(POSTGRES, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        yield str(httpx.URL(POSTGRES).copy_with(path=f"/{name}"))
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Worker(httpx.Client):
    """A client of one server process."""

    def __init__(self, process):
        self.process, log = process, ""
        while not (address := re.search(r"http://127.0.0.1:\d+", log)):
            log += (line := process.stderr.readline())
            assert line, log
        super().__init__(base_url=address[0], timeout=60, trust_env=False)

    def new(self):
        response = self.post("/sessions")
        assert response.status_code == 201
        return f"/sessions/{response.json()['id']}"

    def say(self, chat, text, key=None):
        headers = {} if key is None else {"Idempotency-Key": key}
        return self.post(f"{chat}/messages", json={"content": text}, headers=headers)

    def said(self, chat):
        return [m["content"] for m in self.get(chat).json()["messages"] if m["source"] == "user"]

    def kill(self):
        self.process.kill()
        return finish(self.process)


@pytest.fixture
def launch(server):
    processes = []

    def launch(database, count=1, command=MODULE):
        env = {"DATABASE_URL": database, "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
        processes.extend(start(*command, "--port", 0, **env) for _ in range(count))
        return [Worker(process) for process in processes[-count:]]

    yield launch
    for process in processes:
        process.kill()
        process.wait()


def held_turn(server, worker, chat, key=None):
    """Start a turn, and return its future once the turn is inside the model call."""
    server.answer = server.hold
    future = ThreadPoolExecutor(1).submit(worker.say, chat, "held", key)
    assert server.holding.wait(60)
    server.answer = recall
    return future


def in_process(engine):
    """A client of create_app(), as in people's own tests."""
    transport = httpx.ASGITransport(create_app(StandIn([]), engine))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")
