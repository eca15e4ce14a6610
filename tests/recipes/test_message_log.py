"""The SQLite log, with real kills."""

import os
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from autogen_agentchat.ui import Console
from logs import log, texts
from loopback import completion
from support import (
    FIXTURES,
    FakeModel,
    agent,
    call,
    finish,
    posix_only,
    run,
    start,
    team,
    user_texts,
)

from recipes.message_log import read_log, record
from recipes.replay import replay

KILLED_IN_A_TOOL = """
import asyncio, os, signal, sys
from autogen_core import FunctionCall
from recipes.message_log import record
from support import agent, scripted, team

call_is_logged = asyncio.Event()

async def pay() -> str:
    if sys.argv[1] == "team":  # A team runs ahead of its stream, and would die with an empty log.
        await call_is_logged.wait()
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

async def main():
    payer = agent("payer", scripted([FunctionCall("c1", "{}", "pay")]), tools=[pay])
    writer = agent("writer", scripted("The bill is 5."))
    target = payer if sys.argv[1] == "alone" else team([writer, payer])
    async for message in record(target.run_stream(task="Pay."), "log.db", "chat"):
        if message.type == "ToolCallRequestEvent":
            call_is_logged.set()

asyncio.run(main())
"""


async def test_console_gets_the_whole_stream_and_the_log_gets_no_chunks(capsys):
    stream = agent(model_client_stream=True).run_stream(task="Hello.")
    result = await Console(record(stream, "log.db", "chat"))
    assert read_log("log.db", "chat") == [message.dump() for message in result.messages]
    assert "chunk" in capsys.readouterr().out


async def test_each_message_is_committed_before_it_is_yielded():
    counts = []
    async for _ in record(agent().run_stream(task="Hello."), "log.db", "chat"):
        with closing(sqlite3.connect("log.db")) as other:
            counts += other.execute("SELECT count(*) FROM message_log").fetchone()
    assert counts[:2] == [1, 2]


async def test_any_text_is_only_text_and_conversations_stay_apart():
    odd = "'; DROP TABLE message_log; -- \0 世界"
    await log(odd, "half \ud83d", conversation=odd)
    await log("other")
    assert texts(conversation=odd) == [odd, "half \ud83d"]
    assert texts() == ["other"] and texts(conversation="new") == []


def test_reading_a_missing_file_makes_none():
    assert read_log("log.db", "chat") == [] and os.listdir() == []


def test_reading_another_programs_database_leaves_it_alone():
    with closing(sqlite3.connect("log.db")) as other:
        other.execute("CREATE TABLE theirs (id)")
    before = Path("log.db").read_bytes()
    assert read_log("log.db", "chat") == [] and Path("log.db").read_bytes() == before


@pytest.mark.parametrize(("reply", "cause"), [("", "empty reply"), ("\ud83d", "half an emoji")])
def test_a_broken_reply_is_an_error_and_stays_out_of_the_log(server, reply, cause):
    server.answer = lambda request: completion(reply)
    done = call("recipes.message_log", "log.db", "Hi", OPENAI_BASE_URL=server.url)
    assert done.returncode == 1 and cause in done.stderr
    assert texts(conversation="default") == ["Hi"]


@posix_only
async def test_only_the_owner_can_read_the_log_and_its_side_files():
    await log("Hi", db="new/log.db")
    with closing(sqlite3.connect("new/log.db")) as reader:  # The side files exist while it is open.
        reader.execute("SELECT * FROM message_log")
        modes = {stat.S_IMODE(os.stat(f"new/log.db{end}").st_mode) for end in ("", "-wal", "-shm")}
    assert modes == {0o600}


@posix_only
async def test_a_deleted_log_starts_again_in_a_real_file():
    await log("old")
    for path in Path().glob("log.db*"):
        path.unlink()
    await log("new")
    with closing(sqlite3.connect("log.db")) as other:
        assert other.execute("SELECT count(*) FROM message_log").fetchall() == [(1,)]


async def test_a_lone_agent_killed_in_a_tool_has_logged_the_call():
    assert run("-c", KILLED_IN_A_TOOL, "alone").returncode != 0
    rows = read_log("log.db", "chat")
    assert [row["type"] for row in rows] == ["TextMessage", "ToolCallRequestEvent"]

    await replay(payer := agent("payer"), rows)
    [outcome] = (await payer.model_context.get_messages())[-1].content
    assert outcome.call_id == "c1" and "interrupted" in outcome.content


async def test_a_team_killed_in_a_tool_resumes_from_its_last_logged_message():
    killed = run("-c", KILLED_IN_A_TOOL, "team")
    assert killed.returncode != 0 and killed.stderr == ""

    target = team(["writer", "payer"], model := FakeModel(), max_turns=1)
    await replay(target, read_log("log.db", "chat"))
    await target.run()
    prompt, task, bill, [call], [outcome] = (m["content"] for m in model.requests[0]["messages"])
    assert (prompt, task, bill) == ("You are payer.", "Pay.", "The bill is 5.")
    assert call["id"] == outcome["call_id"] == "c1" and "interrupted" in outcome["content"]


def test_the_program_continues_a_chat_and_racing_turns_stay_whole():
    command = ["recipes.message_log", "log.db"]
    racers = [start("-m", *command, f"My favorite color is {c}.") for c in ("teal", "red", "tan")]
    assert [finish(racer).stderr for racer in racers] == [""] * 3
    assert [row["source"] for row in read_log("log.db", "default")] == ["user", "assistant"] * 3

    notice, reply = call(*command, "Which?").stdout.splitlines()
    assert "stand-in" in notice and reply == texts(conversation="default")[5]
    assert call(*command, "Which?", "--conversation", "new").stdout.endswith("I do not know.\n")


def test_a_file_that_is_no_database_is_one_line_and_is_kept():
    Path("notes.txt").write_text("My notes. " * 50)
    done = call("recipes.message_log", "notes.txt", "Hi")
    assert done.stderr == "Error: DatabaseError: file is not a database\n"
    assert Path("notes.txt").read_text() == "My notes. " * 50


@pytest.mark.parametrize("more", [[], ["More."]])
async def test_a_format_1_log_keeps_opening(more):
    shutil.copy(FIXTURES / "format-1-log.db", "log.db")
    await log(*more, conversation="default")
    await replay(target := agent(), read_log("log.db", "default"))
    assert await user_texts(target) == ["My favorite color is teal.", *more]


@posix_only
def test_a_log_that_cannot_be_reached_is_not_taken_for_an_empty_one():
    os.symlink("log.db", "log.db")
    with pytest.raises(OSError):
        read_log("log.db", "chat")
