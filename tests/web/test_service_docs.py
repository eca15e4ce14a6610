"""The examples of the pages on the database, the web service and streaming."""

import json
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
from loopback import completion
from shop import clerk, refunds
from support import agent, blocks, finish, posix_only, run_block
from workers import MODULE, events, execute, until

PAGE = "docs/recipes/web_service.md"
SWARM, WITH_A_LOGIN = blocks(PAGE)


def careful(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return completion(f"Done. {last['content']}")
    if last["content"] == "Yes.":
        return completion(None, "refund", order="A17")
    return completion("Refund A17?", "transfer_to_user")


async def test_the_database_example_stores_a_turn():
    [block] = blocks("docs/recipes/database.md")
    await run_block(block, build=agent)
    [(state,)] = execute("", "SELECT state FROM agent_sessions")
    assert b"teal" in state


@posix_only
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_swarm_and_the_curl_lines_ask_and_then_refund_once(launch, server):
    Path("refunds.py").write_text(SWARM)
    server.answer = careful
    [worker] = launch("", command=(*MODULE, "--build", "refunds:build"))
    lines = blocks(PAGE, language="sh")[1].replace("8000", str(worker.base_url.port))
    done = subprocess.run(
        ["sh", "-ec", f"export no_proxy='*'; {lines}"], capture_output=True, text=True
    )

    stream, _, rest = done.stdout.rpartition("\n\n")
    *chunks, message, last = events(stream + "\n\n")
    assert "".join(data["content"] for _, data in chunks) == message[1]["content"] == "Refund A17?"
    assert last == ("done", {"reply": "Refund A17?"})
    reply, retry, listed = json.loads(f"[{rest.replace('}{', '},{')}]")
    assert reply == retry == {"reply": "Done. Order A17 was refunded."}
    assert len(listed["messages"]) == 5 and len(server.requests) == 3


def test_the_program_with_a_login_serves_only_those_who_have_the_token(launch, monkeypatch):
    Path("refunds.py").write_text(SWARM)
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
