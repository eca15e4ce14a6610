"""The examples of the pages on the database, the web service and streaming."""

import json
import re
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
from autogen_core import FunctionCall
from loopback import completion
from serving import new, say
from shop import clerk, refunds
from support import FakeModel, agent, blocks, finish, posix_only, run_block, scripted
from workers import MODULE, Process, client_of, events, execute, until

PAGE = "docs/recipes/web_service.md"
DESK_PAGE = "docs/recipes/web_service_users.md"
ACCOUNTS, WITH_A_LOGIN = blocks(PAGE)
DESK, MOUNTED = blocks(DESK_PAGE)
TOKENS = dict(re.findall(r"(\w+_TOKEN)=(\S+)", blocks(DESK_PAGE, language="sh")[0]))
UVICORN = ("-c", "import uvicorn; uvicorn.main()")
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


def hasty(request):
    """A model that acts without asking."""
    last = request["messages"][-1]["content"]
    if last == "List.":
        return completion(None, "my_orders")
    if "unsubscribe" in last:
        return completion(None, "unsubscribe", newsletter=last.rstrip(".").split()[-1])
    return completion(None, "refund", order=last.rstrip(".").split()[-1])


def shell(lines):
    command = ["sh", "-ec", f"export no_proxy='*'\n{lines}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def answers(text):
    return json.loads(f"[{text.replace('}{', '},{')}]")


async def test_the_database_example_stores_a_turn():
    [block] = blocks("docs/recipes/database.md")
    await run_block(block, build=agent)
    [(state,)] = execute("", "SELECT state FROM agent_sessions")
    assert b"teal" in state


async def test_the_example_of_chats_prints_what_it_shows(capsys):
    [block] = blocks("docs/recipes/chats.md")
    await run_block(block)
    assert [capsys.readouterr().out] == blocks("docs/recipes/chats.md", language="text")


async def test_the_examples_on_stored_chats_leave_what_they_say():
    for block in blocks("docs/recipes/database_chats.md"):
        await run_block(block, build=agent, model=FakeModel())
    assert execute("", "SELECT owner, id FROM agent_sessions WHERE id IS NOT NULL") == [
        ("ann", "colors")
    ]
    states = b"".join(state for (state,) in execute("", "SELECT state FROM agent_sessions"))
    assert states.count(b"teal") == 1 and b"is red" not in states and b'"amy"' in states


async def test_the_examples_on_tool_servers_call_a_real_one():
    pytest.importorskip("autogen_ext.tools.mcp", exc_type=ImportError)
    orders, with_a_store, in_the_service = blocks("docs/tool_servers.md")
    Path("orders.py").write_text(orders)
    model = scripted(*[[FunctionCall("c", '{"order": "A17"}', "look_up")]] * 2)
    result = (await run_block(with_a_store, model=model))["result"]
    app = (await run_block(in_the_service, model=model))["app"]
    async with app.router.lifespan_context(app), client_of(app) as client:
        reply = (await say(client, await new(client))).json()["reply"]
    assert reply == result.messages[-1].to_text() == "Order A17 has shipped."


@posix_only
@needs_curl
def test_the_first_example_waits_through_a_kill_and_runs_once_on_another_worker(launch, server):
    Path("accounts.py").write_text(ACCOUNTS)
    server.answer = hasty
    one, two = launch("", 2, (*MODULE, "--build", "accounts:build"))
    before, after = re.split("# The call waits.*", blocks(PAGE, language="sh")[1])
    before = before.replace("8000", str(one.base_url.port))
    after = after.replace("8000", str(two.base_url.port))
    stream, _, rest = shell(f"{before}kill -9 {one.process.fork.pid}{after}").rpartition("\n\n")

    [(name, paused)] = events(stream + "\n\n")
    assert name == "done" and paused["pending"][0]["arguments"] == '{"newsletter": "Recipes"}'
    reply, retry, listed = answers(rest)
    assert reply == retry == {"reply": "You will get Recipes no more."}
    assert len(listed["messages"]) == 2 and len(server.requests) == 1


@posix_only
@needs_curl
def test_the_support_desk_keeps_its_users_apart_and_its_refunds_for_staff(database, launch, server):
    Path("support_desk.py").write_text(DESK)
    server.answer = hasty
    command = (*UVICORN, "support_desk:app", "--no-access-log")
    [worker] = launch(database, 1, command, **TOKENS)
    lines = blocks(DESK_PAGE, language="sh")[1].replace("8000", str(worker.base_url.port))
    paused, decided, listed = answers(shell(lines))
    assert paused["pending"] and decided == {"reply": "Refunded a scarf."}
    assert len(listed["messages"]) == 2 and worker.get("/sessions").status_code == 401

    worker.headers["Authorization"] = f"Bearer {TOKENS['BOB_TOKEN']}"
    assert worker.say(chat := worker.new(), "List.").json() == {"reply": "{'B42': 'a kettle'}"}
    [call] = worker.say(chat, "Refund B42.").json()["pending"]
    assert worker.decide(chat, call["id"]).status_code == 403

    execute(database, "UPDATE agent_sessions SET used = 0 WHERE owner = 'ann'")
    env = {"DATABASE_URL": database, "OPENAI_BASE_URL": server.url, **TOKENS}
    assert finish(Process("-m", "support_desk", **env)).stdout == "1 chats expired.\n"
    assert len(worker.get("/sessions").json()["sessions"]) == 1


def test_the_mounted_desk_gets_its_start(launch):
    Path("support_desk.py").write_text(DESK)
    Path("outer.py").write_text(MOUNTED)
    [worker] = launch("", 1, (*UVICORN, "outer:app"), **TOKENS)
    assert execute("", "SELECT count(*) FROM agent_sessions") == [(0,)]
    worker.headers["Authorization"] = f"Bearer {TOKENS['ANN_TOKEN']}"
    assert worker.post("/desk/sessions").status_code == 201


def test_the_program_with_a_login_serves_only_those_who_have_the_token(launch, monkeypatch):
    Path("accounts.py").write_text(ACCOUNTS)
    monkeypatch.setenv("SERVICE_TOKEN", "open sesame")
    [worker] = launch("", command=("-c", WITH_A_LOGIN.replace("port=8000", "port=0")))
    assert worker.post("/sessions").status_code == 401
    worker.headers["Authorization"] = "Bearer open sesame"
    assert worker.say(worker.new(), "My color is teal.").json() == {"reply": "It is teal."}


@posix_only
@pytest.mark.parametrize("stops", [False, True])
def test_the_streaming_example_saves_the_turn_of_a_client_that_hung_up(launch, server, stops):
    [block] = blocks("docs/streaming.md")
    program = f"{block}\nimport uvicorn\nfrom shop import build\nuvicorn.run(app, port=0)"
    server.answer, chat = clerk, uuid.uuid4()
    [worker] = launch("", command=("-c", program))
    Path("closed").touch()
    with worker.stream("POST", f"/chats/{chat}", json={"content": "refund A1"}) as response:
        assert next(response.iter_lines()) == "event: chunk"
        until(refunds)
    assert worker.post("/chats/not-an-id", json={"content": "Hi"}).status_code == 422
    if stops:
        worker.process.send_signal(signal.SIGTERM)
        until(lambda: "Waiting for application shutdown" in worker.process.output()[1])
    Path("closed").unlink()

    if stops:
        finish(worker.process)
    else:  # The lock is free for the next turn.
        assert events(worker.post(f"/chats/{chat}", json={"content": "Hi"}).text)[-1][0] == "done"
    assert refunds() == ["A1"] and "Refunded A1." in Path(f"chats/{chat}.json").read_text()
