"""Keys, ids, tool servers and silent streams."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
import tool_server
from autogen_agentchat.base import Handoff
from autogen_core import FunctionCall
from desk import Desk
from fastapi import Depends, FastAPI, HTTPException
from scenes import swarm
from serving import Script, listed, new, say, serving, speaker
from stateful import Basket, full_agent
from support import agent, posix_only, scripted, team
from workers import STREAM, client_of, events, execute

from recipes._web import responses
from recipes.web_service import create_service, open_database
from state_persistence import StateError

KEY = "sk-live-0123456789"


class Leaky(Basket):
    def __init__(self, lists):
        super().__init__()
        self.lists = lists

    async def list_tools(self):
        if not next(self.lists, False):
            raise ConnectionError(f"Bad key {KEY}")
        return await super().list_tools()


@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize("kind", [agent, full_agent])
async def test_a_key_in_an_error_of_list_tools_is_in_no_body(kind, is_known, monkeypatch, caplog):
    if is_known:
        monkeypatch.setenv("SHOP_TOKEN", KEY)
    lists = iter([True] * 99)
    async with serving(lambda: kind(workbench=Leaky(lists)), "sqlite:///sessions.db") as client:
        chat = await new(client)
        execute("", "DELETE FROM agent_public_messages")
        lists = iter([])
        answers = [await client.post("/sessions"), await say(client, chat), await client.get(chat)]
        stream = await say(client, chat, **STREAM)
    assert {answer.status_code for answer in answers} == {500} and "500" in stream.text
    assert KEY not in "".join(answer.text for answer in [*answers, stream])
    assert "Bad key" in caplog.text and (KEY in caplog.text) != is_known


async def test_the_cause_that_a_state_error_quotes_goes_only_to_the_log(caplog):
    class Unloadable(Basket):
        async def load_state(self, state):
            if state["items"]:
                raise ValueError("An unknown secret.")

    builds = iter([[], [], ["x"], []])
    async with serving(lambda: full_agent(workbench=Unloadable(items=next(builds)))) as client:
        answer = await say(client, await new(client))
    assert answer.status_code == 500 and "secret" not in answer.text and "secret" in caplog.text


async def test_a_key_in_an_error_at_the_start_is_hidden(monkeypatch):
    def build():
        raise ConnectionError(f"Bad key {KEY}")

    monkeypatch.setenv("SHOP_TOKEN", KEY)
    with pytest.raises(StateError, match=r"Bad key \[key\]") as caught:
        async with serving(build):
            pass
    assert caught.value.__suppress_context__


async def test_a_key_that_a_tool_returns_is_not_shown(monkeypatch):
    async def look() -> str:
        return f"Could not log in with {KEY}."

    monkeypatch.setenv("SHOP_TOKEN", KEY)
    async with serving(lambda: speaker("a", (None, "look"), tools=[look])) as client:
        answer = await say(client, await new(client))
    assert answer.json() == {"reply": "Could not log in with [key]."}


@pytest.mark.parametrize("size", [1, 4, 99])
async def test_a_key_that_the_model_repeats_is_in_no_stream(monkeypatch, size):
    class Parrot(Script):
        async def create_stream(self, messages, **options):
            reply = await self.create(messages)
            for start in range(0, len(reply.content), size):
                yield reply.content[start : start + size]
            yield reply

    def build():
        return agent("a", Parrot(f"Its sk is {KEY}, or sk-live"), model_client_stream=True)

    monkeypatch.setenv("SHOP_TOKEN", KEY)
    async with serving(build) as client:
        *said, _, (_, done) = events((await say(client, await new(client), **STREAM)).text)
    shown = "".join(data["content"] for _, data in said)
    assert shown == done["reply"] == "Its sk is [key], or sk-live"


async def test_a_key_in_a_pending_call_is_not_shown(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    async with serving(Desk().clerk) as client:
        [call] = (await say(client, await new(client), f"refund:{KEY}")).json()["pending"]
    assert call["arguments"] == '{"order": "[key]"}'


async def test_a_value_that_is_a_plain_word_never_fails_a_turn(monkeypatch):
    async def look() -> str:
        raise LookupError("no such customer_id")

    monkeypatch.setenv("SORT_KEY", "customer_id")
    async with serving(lambda: speaker("a", (None, "look"), tools=[look])) as client:
        assert (await say(client, await new(client))).json() == {"reply": "The tool look failed."}


@pytest.mark.parametrize("path", ["/docs", "/redoc", "/openapi.json"])
async def test_the_docs_are_behind_the_dependencies(path):
    def login(token: str = ""):
        if token != "right":
            raise HTTPException(401)

    async with serving(agent, dependencies=[Depends(login)]) as client:
        assert (await client.get(path)).status_code == 401
        assert "openapi" in (await client.get(path, params={"token": "right"})).text


def test_no_span_holds_a_sessions_id(launch):
    pytest.importorskip("opentelemetry.sdk.trace")
    program = """
import runpy
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
runpy.run_module("recipes.web_service", run_name="__main__")
"""
    [worker] = launch("", command=("-c", program))
    worker.say(chat := worker.new(), "Hi")
    assert worker.said(chat) == ["Hi"]
    spans = worker.kill().stdout
    assert "invoke_agent" in spans and chat.split("/")[-1] not in spans


# ---- build() as a context manager ----


@pytest.mark.parametrize("on_leaving", ["nothing", "raises", "swallows"])
async def test_a_build_is_left_after_the_save_or_the_error(on_leaving, caplog):
    @asynccontextmanager
    async def build():
        seen.append("entered")
        try:
            with suppress(Exception if on_leaving == "swallows" else ()):
                yield speaker("a", *replies)
        finally:
            seen.append(execute("", "SELECT max(revision) FROM agent_sessions")[0][0])
            if on_leaving == "raises":
                raise RuntimeError("It cannot stop.")

    seen, replies = [], ["Hello."]
    engine = await open_database("sqlite:///sessions.db")
    async with serving(build, engine) as client:
        assert seen == ["entered", "entered", None, None]
        assert (await say(client, chat := await new(client))).json() == {"reply": "Hello."}
        replies = []
        assert (await say(client, chat)).status_code == 502
        assert await listed(client, chat) == ["user: Hi.", "a: Hello."]
    await engine.dispose()
    assert seen[4:] == ["entered", 0, "entered", 1, "entered", 1]
    assert ("It cannot stop" in caplog.text) == (on_leaving == "raises")


@posix_only
async def test_a_real_mcp_server_ends_with_its_request():
    pytest.importorskip("autogen_ext.tools.mcp", exc_type=ImportError)

    @asynccontextmanager
    async def build():
        async with tool_server.workbench() as tools:
            await tools.list_tools()
            yield agent(model=scripted([FunctionCall("c", "{}", "refund")]), workbench=tools)

    async with serving(build) as client:
        assert (await say(client, await new(client))).json() == {"reply": "Refunded A1."}
        for server in tool_server.servers():
            with pytest.raises(ProcessLookupError):
                os.kill(server, 0)
    assert Path("refunds").read_text() == "A1\n"


# ---- Smaller faults ----


async def test_a_silent_stream_sends_comment_lines(monkeypatch):
    class Slow(Script):
        async def create(self, messages, **options):
            await asyncio.sleep(0.1)
            return await super().create(messages)

    monkeypatch.setattr(responses, "_SILENT_SECONDS", 0.01)
    async with serving(lambda: agent("a", Slow("Hello."))) as client:
        text = (await say(client, await new(client), Accept="Text/Event-Stream")).text
    assert text.startswith(": ") and text.endswith('event: done\ndata: {"reply": "Hello."}\n\n')


@pytest.mark.parametrize("handoff", ["user", Handoff(target="manager")])
async def test_an_inner_swarm_that_can_hand_off_to_the_person_is_refused_at_the_start(handoff):
    with pytest.raises(StateError, match="the swarm Swarm is within another team"):
        async with serving(lambda: team([swarm(agent("a", handoffs=[handoff]))])):
            pass
    async with serving(lambda: team([swarm(agent("a", handoffs=["b"]), agent("b"))])):
        pass


async def test_a_mounted_app_opens_its_database_and_checks_its_build_at_the_first_request(caplog):
    async def first_answer(build):
        (outer := FastAPI()).mount("/chat", app := create_service(build, "sqlite:///sessions.db"))
        async with client_of(outer) as client:
            answer = await client.post("/chat/sessions")
        await app.state.chats.__aexit__()
        return answer

    assert (await first_answer(agent)).status_code == 201
    assert (await first_answer(lambda: team(max_turns=None))).status_code == 500
    assert "never stop" in caplog.text
