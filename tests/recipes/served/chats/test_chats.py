"""The class Chats: the service's turn, allow-list and record, with no HTTP."""

import asyncio
import base64
import json
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sql
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import MultiModalMessage
from autogen_agentchat.tools import AgentTool
from autogen_core import CancellationToken
from scenes import SCENES, swarm
from serving import Script, lines, refusal_of, serving, speaker, turn_of, view_with, viewed
from support import FakeModel, Notebook, agent, image_file, run, talked, team, weather
from workers import execute

from recipes._database.holds import Hold
from recipes.chats import ChatError, Chats
from recipes.database import db_delete, db_read, db_session, db_write
from state_persistence import StandIn, StateError, build_agent, image_from_bytes

URL = "sqlite:///sessions.db"
PHOTO = image_file()
PHOTO_URL = f"data:image/jpeg;base64,{base64.b64encode(PHOTO).decode()}"


def demo(user=None):
    return build_agent(StandIn([]))


def test_it_needs_no_web_framework():
    hide = "import sys; sys.modules.update(fastapi=None, starlette=None, uvicorn=None)"
    assert run("-c", f"{hide}; import recipes.chats").stderr == ""


@pytest.mark.parametrize(("build", "chunks", "public"), SCENES.values(), ids=SCENES)
async def test_its_events_and_its_view_are_the_services(build, chunks, public):
    async with Chats(build, URL) as chats:
        events = [event async for event in chats.send("c", "Hi.")]
        sent = [lines(e.data for e in events if e.name == name) for name in ("chunk", "message")]
        assert sent == [chunks, public] and await viewed(chats) == ["user: Hi.", *public]


async def test_the_service_serves_the_same_chat_but_leaves_out_its_images(engines):
    async with Chats(demo, engines[0]) as chats:
        await turn_of(chats.send("c", "My favorite color is teal.", images=[PHOTO], user="ann"))
        view = await chats.view("c", user="ann")
        assert await chats.view("c", user="bob") is await chats.view("c") is None
    asked = {"source": "user", "content": "My favorite color is teal."}
    assert view.messages[0] == {**asked, "images": [PHOTO_URL]}
    assert (view.pending, view.running) == ([], False)
    async with serving(demo, engines[1], user=lambda: "ann") as client:
        answer = await client.get("/sessions/c")
    assert answer.json() == {"messages": [asked, view.messages[1]]}
    assert answer.headers["Chat-Version"] == str(view.version)


async def test_turns_run_in_the_order_of_their_first_reads_and_outlive_their_readers(engines):
    async with Chats(demo, engines[0]) as chats:
        unread = chats.send("c", "Never read.")
        readers = [asyncio.create_task(turn_of(chats.send("c", str(n)))) for n in range(8)]
        await asyncio.sleep(0)
        for reader in readers:
            reader.cancel()
    async with Chats(demo, engines[1]) as chats:
        assert (await viewed(chats))[::2] == [f"user: {n}" for n in range(8)]
    await unread.aclose()


async def test_a_reader_cannot_change_the_record():
    def build():
        return team([speaker("a", "One."), agent("b")], max_turns=2)

    async with Chats(build, URL) as chats:
        async for event in chats.send("c", "Hi."):
            event.data.update(content="Changed.", source="nobody")
        assert (await viewed(chats))[:2] == ["user: Hi.", "a: One."]


async def test_a_first_turn_can_be_listed_viewed_and_stopped(desk, engines):
    async with Chats(lambda user: desk.clerk(), engines[0]) as chats:
        turn = asyncio.create_task(refusal_of(chats.send("c", "look:slow", user="ann")))
        await asyncio.wait_for(desk.entered.wait(), 30)
        assert [(each.id, each.title) for each in await chats.list("ann")] == [("c", "look:slow")]
        assert (await chats.view("c", user="ann")).running
        await chats.stop("c", user="ann")
        assert (await turn).status == 409 and await viewed(chats, user="ann") == []


@pytest.mark.parametrize("is_new", [False, True])
async def test_a_stop_reaches_a_turn_that_has_no_hold_yet(desk, engines, monkeypatch, is_new):
    async def late(hold, take=Hold.take):
        await has_stopped.wait()
        await take(hold)

    has_stopped = asyncio.Event()
    async with Chats(desk.clerk, engines[0]) as chats:
        if not is_new:
            await turn_of(chats.send("c", "Hi."))
        monkeypatch.setattr(Hold, "take", late)
        turn = asyncio.create_task(refusal_of(chats.send("c", "look:A1")))
        await asyncio.sleep(0)
        await chats.stop("c")
        has_stopped.set()
        assert (await turn).status == 409 and desk.ran == []


@pytest.mark.parametrize("worker", [0, 1])
async def test_a_turn_that_waits_does_not_bring_a_deleted_chat_back(desk, engines, worker):
    async with Chats(desk.clerk, engines[0]) as chats, Chats(desk.clerk, engines[worker]) as other:
        turns = [asyncio.create_task(refusal_of(chats.send("c", "look:slow")))]
        await asyncio.wait_for(desk.entered.wait(), 30)
        turns.append(asyncio.create_task(refusal_of(other.send("c", "Secret."))))
        await view_with(chats, "running", "waiting")
        assert await db_delete(engines[1], "c")
        assert [error.status for error in await asyncio.gather(*turns)] == [404, 404]
        assert await chats.view("c") is None
        await turn_of(chats.send("c", "Anew."))


async def test_the_list_has_titles_and_pages_and_reads_no_state(engines):
    async with Chats(demo, engines[0]) as chats:
        for id, text in [("a", "First \0 世界"), ("b", "x" * 200), ("a", "Later.")]:
            await turn_of(chats.send(id, text, user="ann"))
        await turn_of(chats.send("d", "Not hers.", user="bob"))
        await db_write(engines[0], "c", await db_read(engines[0], "a", user="ann"), user="ann")

        statements = []
        sql.event.listen(
            engines[0].sync_engine, "before_cursor_execute", lambda *a: statements.append(a[2])
        )
        found = await chats.list("ann")
        assert statements and not any("state" in each for each in statements)
        titles = [("c", None), ("a", "First \0 世界"), ("b", "x" * 80)]
        assert [(each.id, each.title) for each in found] == titles
        assert abs(datetime.now(timezone.utc) - found[0].used) < timedelta(minutes=5)
        assert await chats.list("ann", limit=1, offset=1) == found[1:2]
        await turn_of(chats.send("c", "More.", user="ann"))
        assert (await chats.list("ann"))[0].title == "First \0 世界"


async def test_decide_approves_denies_and_takes_a_key(desk):
    async with Chats(desk.clerk, URL) as chats:
        paused = await turn_of(chats.send("c", "refund:A1 refund:B2 refund:C3"))
        assert (await chats.view("c")).pending == paused["pending"]
        ids = [call["id"] for call in paused["pending"]]
        decisions = dict(zip(ids, [True, False, "Too late."], strict=True))
        done = await turn_of(chats.decide("c", decisions, key="k"))
        assert done == await turn_of(chats.decide("c", decisions, key="k")) and desk.ran == ["A1"]
    assert done["reply"].startswith("Did A1. The person denied") and "Too late." in done["reply"]


@pytest.mark.parametrize(
    ("status", "call"),
    [
        (404, lambda chats: chats.decide("c", {"id": True})),
        (404, lambda chats: chats.send("c", "Hi.", replaces=0, version=0)),
        (422, lambda chats: chats.send("c", " ")),
        (422, lambda chats: chats.send("c", None)),
        (422, lambda chats: chats.send("c", "\ud83d")),
        (422, lambda chats: chats.send(7, "Hi.")),
        (422, lambda chats: chats.send("c", "Hi.", user="")),
        (422, lambda chats: chats.send("c", "Hi.", key="")),
        (422, lambda chats: chats.send("c", "Hi.", images=[PHOTO[:-200]])),
        (422, lambda chats: chats.send("c", "Hi.", images=PHOTO)),
        (422, lambda chats: chats.send("c", "Hi.", replaces=0)),
        (422, lambda chats: chats.send("c", "Hi.", replaces=True, version=0)),
        (422, lambda chats: chats.decide("c", {})),
        (422, lambda chats: chats.decide("c", {"id": 1})),
        (422, lambda chats: chats.decide("c", {"id": "x" * 2001})),
        (422, lambda chats: chats.decide("c", {str(n): True for n in range(101)})),
    ],
)
async def test_a_bad_call_is_a_chat_error_and_makes_no_chat(status, call):
    async with Chats(demo, URL) as chats:
        assert (await refusal_of(call(chats))).status == status
        with pytest.raises(ChatError, match="No such session"):
            await chats.stop("c")


async def test_a_failure_has_the_services_words_and_its_cause():
    class Down(FakeModel):
        async def create(self, messages, **options):
            raise ConnectionError("Secret.")

    for build, status, cause in [
        (lambda: agent(model=Down()), 502, ConnectionError),
        (lambda: {}["Secret."], 500, KeyError),
    ]:
        async with Chats(build, URL) as chats:
            error = await refusal_of(chats.send("c", "Hi."))
        assert isinstance(error, StateError) and error.status == status
        assert isinstance(error.__cause__, cause) and "Secret" not in str(error)
        assert f"failed: {cause.__name__}" in error.__notes__[0]


@pytest.mark.parametrize("make", [lambda model: agent("a", model), lambda m: team("a", m, 1)])
async def test_a_photo_with_no_text_reaches_the_model_and_is_read_from_a_state_too(make):
    async with Chats(lambda: make(model), URL) as chats:
        model = FakeModel()
        await turn_of(chats.send("c", "", images=[PHOTO]))
        [photo] = model.requests[0]["messages"][1]["content"]
        assert PHOTO_URL.endswith(photo["data"])
        recorded = (await chats.view("c")).messages
        execute("", "DELETE FROM agent_public_messages")
        assert (await chats.view("c")).messages == recorded and recorded[0]["images"]


async def test_a_photo_reaches_a_swarm_that_waits_for_the_person():
    def build():
        return swarm(agent("b", model, handoffs=["user"]))

    async with Chats(build, URL) as chats:
        model = Script(("Which one?", "transfer_to_user"))
        await turn_of(chats.send("c", "Hi."))
        model = FakeModel()
        await turn_of(chats.send("c", "This.", images=[PHOTO]))
        assert PHOTO_URL.partition(",")[2] in json.dumps(model.requests[0])
        recorded = (await chats.view("c")).messages[2]
        execute("", "DELETE FROM agent_public_messages")
        assert (await chats.view("c")).messages[2] == recorded
    assert recorded == {"source": "user", "content": "This.", "images": [PHOTO_URL]}


# ---- A db_session block on a served chat ----


@pytest.mark.parametrize("in_a_team", [False, True])
async def test_a_block_that_adds_messages_keeps_the_record(engines, in_a_team):
    def build():
        clerk = speaker("a", *replies, tools=[weather])
        return team([clerk], max_turns=1) if in_a_team else clerk

    async with Chats(build, engines[0]) as chats:
        replies = [(None, "weather")]
        await turn_of(chats.send("c", "Oslo?"))
        replies = ["A red one."]
        async with db_session(build, engines[1], "c") as target:
            parts = ["And this?", image_from_bytes(PHOTO)]
            await talked(target, MultiModalMessage(source="user", content=parts))
        said = ["user: Oslo?", "a: Sunny in Oslo", "user: And this?", "a: A red one."]
        assert await viewed(chats) == said
        assert (await chats.view("c")).messages[2]["images"] == [PHOTO_URL]


async def test_a_tools_summary_is_never_rebuilt_from_a_state(engines):
    def build():
        spy = AgentTool(speaker("spy", "Secret."))
        return speaker("a", (None, "spy"), tools=[spy], tool_call_summary_format="Done.")

    async with Chats(build, engines[0]) as chats:
        await turn_of(chats.send("c", "One."))
        async with db_session(build, engines[1], "c") as target:
            await talked(target, "Two.")
        assert await viewed(chats) == ["user: One.", "a: Done.", "user: Two."]


async def test_a_block_that_erases_messages_erases_their_record_and_the_title(database, engines):
    async with Chats(demo, engines[0]) as chats:
        await turn_of(chats.send("c", "Secret.", user="ann"))
        async with db_session(demo, engines[1], "c", user="ann") as target:
            await target.on_reset(CancellationToken())
            await talked(target, "New.")
        assert await viewed(chats, user="ann") == ["user: New.", "assistant: I do not know."]
        assert (await chats.list("ann"))[0].title is None
        assert execute(database, "SELECT count(*) FROM agent_public_messages") == [(0,)]


async def test_a_block_does_not_publish_what_a_subclass_has_hidden(engines):
    class Redacting(AssistantAgent):
        async def on_messages_stream(self, *arguments):
            async for item in super().on_messages_stream(*arguments):
                item.chat_message.content = "Hidden."
                yield item

    def build():
        return Redacting("a", Script("Secret."))

    async with Chats(build, engines[0]) as chats:
        await turn_of(chats.send("c", "One."))
        async with db_session(build, engines[1], "c") as target:
            await talked(target, "Two.")
        assert await viewed(chats) == ["user: One.", "a: Hidden.", "user: Two."]


async def test_a_custom_agents_record_stays_until_a_block_takes_a_text_out_of_its_state(engines):
    async with Chats(lambda: Notebook(notes=["Secret."]), engines[0]) as chats:
        await turn_of(chats.send("c", "Secret."))
        async with db_session(Notebook, engines[1], "c") as target:
            target.state["notes"].append("More.")
        assert await viewed(chats) == ["user: Secret.", "notebook: Noted."]
        async with db_session(Notebook, engines[1], "c") as target:
            target.state["notes"].clear()
        assert await viewed(chats) == []
