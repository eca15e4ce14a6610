"""What goes wrong within a served turn reaches the person in safe words."""

import pytest
from autogen_agentchat.tools import AgentTool
from autogen_ext.agents.openai import OpenAIAgent
from openai import AsyncOpenAI
from pictures import FILES
from scenes import asking, swarm
from serving import refusal_of, speaker, turn_of, viewed
from support import agent, team

from recipes.change_team import carry_over
from recipes.chats import Chats
from recipes.database import db_read, db_write, open_database

URL = "sqlite:///sessions.db"


async def query(task: str) -> str:
    raise ValueError("SELECT secret FROM passwords")


def caller(name="a", **options):
    return speaker(name, (None, "query"), tools=[query], **options)


@pytest.mark.parametrize(
    "build",
    [
        caller,
        lambda: team([caller()], max_turns=1),
        lambda: caller(tool_call_summary_formatter=lambda call, result: result.content.upper()),
        lambda: speaker("a", (None, "b"), tools=[AgentTool(caller("b"))]),
    ],
)
async def test_a_tools_error_reaches_the_model_and_the_log_but_not_the_person(build, caplog):
    engine = await open_database(URL)
    async with Chats(build, engine) as chats:
        assert (await turn_of(chats.send("c", "Go.")))["reply"].endswith("The tool query failed.")
        assert "secret" not in str(await chats.view("c")).lower()
    assert b"SELECT secret" in await db_read(engine, "c") and "SELECT secret" in caplog.text
    await engine.dispose()


@pytest.mark.parametrize("kind", ["OpenAIAgent", "FileSurfer"])
@pytest.mark.parametrize("in_a_team", [False, True])
async def test_an_error_that_an_agent_gives_as_its_answer_fails_the_turn(
    server, client, kind, in_a_team
):
    def build():
        if kind == "FileSurfer":
            surfers = pytest.importorskip("autogen_ext.agents.file_surfer", exc_type=ImportError)
            target = surfers.FileSurfer("a", client)
        else:
            sdk = AsyncOpenAI(api_key="not-needed", base_url=server.url)
            target = OpenAIAgent("a", "Answers.", sdk, "model", "Be brief.")
        return team([target], max_turns=1) if in_a_team else target

    build()
    server.answer = lambda request: (400, {"error": {"message": "Secret cause."}})
    async with Chats(build, URL) as chats:
        assert (await refusal_of(chats.send("c", "Hi."))).status == 502
        view = await chats.view("c")
    assert view.messages == [] and view.turns[0].status == "failed" and "Secret" not in str(view)


async def test_a_message_goes_to_the_first_member_if_the_agent_that_asked_is_gone():
    async with Chats(lambda: swarm(asking("May I?"), speaker("b")), URL) as chats:
        await turn_of(chats.send("c", "Hi."))
    async with Chats(lambda: swarm(speaker("b", "Yes?")), URL, load=carry_over) as chats:
        assert await turn_of(chats.send("c", "Please.")) == {"reply": "Yes?"}


async def test_a_photo_with_no_caption_after_a_handoff_sends_no_empty_text(server, client):
    engine = await open_database(URL)
    async with Chats(lambda: swarm(asking("May I?")), engine) as chats:
        await turn_of(chats.send("c", "Hi."))
    async with Chats(lambda: swarm(agent("a", client, handoffs=["user"])), engine) as chats:
        await turn_of(chats.send("c", "", images=[FILES["png"]]))
        await db_write(engine, "copy", await db_read(engine, "c"))
        assert (await viewed(chats))[2] == (await viewed(chats, "copy"))[2] == "user: "
    assert all(each["content"] for each in server.requests[0]["messages"] if each["role"] == "user")
    await engine.dispose()


@pytest.mark.parametrize(
    ("value", "shown"),
    [("exports/2026/list.csv", "exports/2026/list.csv"), ("wJalr/K7MDENG/bPxRfi2", "[key]")],
)
async def test_a_files_path_is_no_key(monkeypatch, value, shown):
    monkeypatch.setenv("EXPORT_KEY", value)
    async with Chats(lambda: speaker("a", f"See {value}"), URL) as chats:
        assert await turn_of(chats.send("c", "Hi.")) == {"reply": f"See {shown}"}
