"""The manual's examples that need a server. tests/test_docs.py runs the others."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_core import FunctionCall
from loopback import completion
from support import agent, blocks, posix_only, run_block, scripted
from workers import execute

from recipes.chats import Chats
from state_persistence import session

PAGE = "docs/http.md"
DESK, TITLES, MOUNTED = blocks(PAGE)
TOKENS = dict(re.findall(r"(\w+_TOKEN)=(\S+)", blocks(PAGE, language="sh")[0]))
UVICORN = ("-c", "import uvicorn; uvicorn.main()")


def hasty(request):
    """A model that acts without asking."""
    last = request["messages"][-1]["content"]
    return completion(None, "refund", order=last.rstrip(".").split()[-1])


def shell(lines):
    command = ["sh", "-ec", f"export no_proxy='*'\n{lines}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def answers(text):
    return json.loads(f"[{text.replace('}{', '},{')}]")


async def test_the_example_on_tool_servers_calls_a_real_one():
    pytest.importorskip("autogen_ext.tools.mcp", exc_type=ImportError)
    _, orders, example = blocks("docs/own_classes.md")
    Path("orders.py").write_text(orders)
    model = scripted(*[[FunctionCall("c", '{"order": "A17"}', "look_up")]] * 2)
    names = await run_block(example, model=model, AssistantAgent=AssistantAgent, session=session)
    async with Chats(names["build"], "sqlite:///sessions.db") as chats:
        *_, done = [event async for event in chats.send("chat", "Look up order A17.")]
    assert done.data["reply"] == names["result"].messages[-1].to_text() == "Order A17 has shipped."


async def test_the_engine_for_a_pooler_serves_a_turn(database):
    pytest.importorskip("asyncpg")
    if not database.startswith("postgres"):
        pytest.skip("the example is for PostgreSQL")
    address = database.partition("://")[2].partition("?")[0]
    example = blocks("docs/database.md")[1].replace("USER@localhost:6432/DATABASE", address)
    async with Chats(agent, (await run_block(example))["engine"]) as chats:
        *_, done = [event async for event in chats.send("chat", "Hello.")]
        said = [each["content"] for each in (await chats.view("chat")).messages]
    assert said == ["Hello.", done.data["reply"]]


@posix_only
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_desks_refund_waits_through_a_kill_and_only_staff_approve_it(database, launch, server):
    Path("support_desk.py").write_text(DESK)
    server.answer = hasty
    one, two = launch(database, 2, (*UVICORN, "support_desk:app", "--no-access-log"), **TOKENS)
    before, after = re.split("# The call waits.*", blocks(PAGE, language="sh")[1])
    before = before.replace("8000", str(one.base_url.port))
    after = after.replace("8000", str(two.base_url.port))
    paused, decided, listed = answers(shell(f"{before}kill -9 {one.process.fork.pid}{after}"))
    assert paused["pending"] and decided == {"reply": "Refunded a scarf."}
    assert len(listed["messages"]) == 2 and two.get("/sessions").status_code == 401

    two.headers["Authorization"] = f"Bearer {TOKENS['BOB_TOKEN']}"
    [call] = two.say(chat := two.new(), "Refund B42.").json()["pending"]
    assert two.decide(chat, call["id"]).status_code == 403
    assert len(two.get("/sessions").json()["sessions"]) == 1


def test_the_mounted_desk_gets_its_start(launch):
    Path("support_desk.py").write_text(DESK)
    Path("outer.py").write_text(MOUNTED)
    [worker] = launch("", 1, (*UVICORN, "outer:app"), **TOKENS)
    assert execute("", "SELECT count(*) FROM agent_sessions") == [(0,)]
    worker.headers["Authorization"] = f"Bearer {TOKENS['ANN_TOKEN']}"
    assert worker.post("/desk/sessions").status_code == 201


def test_the_route_of_ones_own_lists_only_the_users_titles(launch):
    Path("support_desk.py").write_text(DESK)
    Path("titles.py").write_text(TITLES)
    [worker] = launch("", 1, (*UVICORN, "titles:app"), **TOKENS)
    for name in ("BOB", "ANN"):
        worker.headers["Authorization"] = f"Bearer {TOKENS[f'{name}_TOKEN']}"
        worker.say(chat := worker.new(), f"I am {name}.")
    assert worker.get("/titles").json() == {chat.rpartition("/")[2]: "I am ANN."}
