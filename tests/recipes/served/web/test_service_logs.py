"""What the service logs, what it keeps out of logs and answers, and what counts as an API key."""

import asyncio
import logging
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from serving import new, say, serving, speaker
from support import agent, posix_only, team
from workers import STREAM, events, execute, held_turn, until

from recipes.database import db_session

OUR_LOGGER = "state_persistence_recipes"
OUR_FAULT = "Something went wrong on our side."
URL = "sqlite:///sessions.db"
UVICORN = ("-c", "import uvicorn; uvicorn.main()")


# ---- Settings whose names end in KEY ----


def failing_with(text, **options):
    async def look() -> str:
        raise LookupError(text)

    return speaker("a", (None, "look"), tools=[look], **options)


@pytest.mark.parametrize(
    ("value", "status"),
    [("PLATFORM", 200), ("A" * 15, 200), ("A" * 16, 502), ("ABCDEF1", 200), ("ABCDEFG1", 502)],
)
async def test_a_value_of_the_environment_is_a_key_only_if_it_looks_so(monkeypatch, value, status):
    monkeypatch.setenv("JIRA_PROJECT_KEY", value)
    async with serving(lambda: failing_with(f"{value}-7 does not exist")) as client:
        assert (await say(client, await new(client))).status_code == status


@pytest.mark.parametrize(("value", "status"), [("PLATFORM", 200), ("ABCDEFG1", 502)])
async def test_a_tool_servers_environment_has_the_same_rule(value, status):
    def build():
        clerk = failing_with(f"{value}-7 does not exist")
        clerk._workbench[0].server_params = SimpleNamespace(env={"JIRA_PROJECT_KEY": value})
        return clerk

    async with serving(build) as client:
        assert (await say(client, await new(client))).status_code == status


async def test_a_short_setting_drops_no_line_of_the_log(monkeypatch, caplog):
    async def look() -> str:
        logging.getLogger("autogen_core").warning("The name is missing.")
        return "Done."

    monkeypatch.setenv("SORT_KEY", "name")
    async with serving(lambda: speaker("a", (None, "look"), tools=[look])) as client:
        await say(client, await new(client))
    assert "The name is missing." in caplog.text


async def test_a_clients_own_key_counts_although_it_is_short(server, client, caplog):
    client._client.api_key = "hunter"
    server.answer = lambda request: (401, {"error": {"message": "Wrong key: hunter"}})
    async with serving(lambda: team(model=client)) as web:
        await say(web, await new(web))
    assert "Wrong key: [key]" in caplog.text and "hunter" not in caplog.text


# ---- One named logger ----


@pytest.mark.parametrize("options", [{}, {"user": lambda: ""}], ids=["run", "login"])
async def test_a_failure_leaves_the_root_logger_for_the_host_to_set_up(monkeypatch, options):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        async with serving(lambda *_: speaker("a"), **options) as client:
            chat = "/sessions/c" if options else await new(client)
            assert (await say(client, chat)).status_code >= 500
        assert logging.root.handlers == []


async def test_a_failure_goes_to_our_named_logger(caplog):
    async with serving(lambda: speaker("a")) as client:
        await say(client, await new(client))
    assert [record.name for record in caplog.records] == [OUR_LOGGER]


async def test_a_hold_that_cannot_be_renewed_is_logged_with_the_cause(
    database, engines, short_holds, caplog
):
    def with_the_cause():  # An earlier test's thread can log an expiry with another cause.
        return [each.message for each in caplog.records if "agent_holds" in each.message]

    expires = "SELECT expires FROM {}"
    async with db_session(agent, engines[0], "c"):
        execute(database, "ALTER TABLE agent_holds RENAME TO away")
        try:
            await asyncio.to_thread(until, lambda: len(with_the_cause()) >= 2)
            before = execute(database, expires.format("away"))
        finally:
            execute(database, "ALTER TABLE away RENAME TO agent_holds")
        await asyncio.to_thread(
            until, lambda: execute(database, expires.format("agent_holds")) != before
        )
    failed, expired, *_ = with_the_cause()
    assert "cannot be renewed" in failed
    assert "have expired" in expired


SHORT_HOLDS = """
import runpy
from recipes._database import hold_renewal
hold_renewal.HOLD_SECONDS, hold_renewal.RENEW_SECONDS = 1.5, 0.1
runpy.run_module("recipes.web_service", run_name="__main__")
"""


@posix_only
@pytest.mark.parametrize("database", ["postgresql"], indirect=True)  # SQLite could stay locked.
def test_a_worker_that_was_frozen_logs_why_its_holds_expired(database, launch, server):
    [worker] = launch(database, command=("-c", SHORT_HOLDS))
    held_turn(server, worker, worker.new())
    worker.process.send_signal(signal.SIGSTOP)
    expired = "SELECT 1 FROM agent_holds WHERE expires + 1 < extract(epoch FROM now())"
    until(lambda: execute(database, expired))
    worker.process.send_signal(signal.SIGCONT)
    until(lambda: "this process was frozen" in worker.process.output()[1])


# ---- A 500 ----


async def test_a_500_has_only_the_words_for_the_person(caplog):
    async with serving(lambda: team(["clerk", "fraud_screener"]), URL) as client:
        await say(client, chat := await new(client))
    async with serving(lambda: team(["clerk"]), URL) as client:
        answer = await say(client, chat)
        *_, last_event = events((await say(client, chat, **STREAM)).text)
        view = await client.get(chat)
    assert (answer.status_code, answer.json()) == (500, {"detail": OUR_FAULT})
    assert last_event == ("error", {"status": 500, "detail": OUR_FAULT})
    assert "was removed" not in view.text
    assert "fraud_screener was removed" in caplog.text


# ---- uvicorn's access log ----

APPS = """
from fastapi import FastAPI
from state_persistence import build_agent, choose_model
from recipes.web_service import create_service

plain = create_service(lambda: build_agent(choose_model()), "sqlite:///sessions.db")
plain.get("/mine/{id}")(lambda id: "Mine.")
mounted = FastAPI()  # Without the service's lifespan.
mounted.mount("", plain)
"""


@pytest.mark.parametrize("app", ["plain", "mounted"])
def test_uvicorns_access_log_hides_a_chats_id(launch, app):
    Path("apps.py").write_text(APPS)
    [worker] = launch("", 1, (*UVICORN, f"apps:{app}"))
    chat = worker.new()
    id = chat.rpartition("/")[2]
    worker.say(chat, "Hi.")
    worker.get(f"/mine/{id}?again={id}")
    log = "".join(worker.process.output())
    assert id not in log
    assert '"POST /sessions/[id]/messages HTTP/1.1" 200' in log and "/mine/[id]?again=[id]" in log


async def test_the_access_log_is_left_as_found():
    async with serving(agent) as client:
        await new(client)
    assert logging.getLogger("uvicorn.access").filters == []
