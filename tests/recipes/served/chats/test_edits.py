"""An edit starts from the chat as it was before a message, or is refused."""

import random
import shutil
from dataclasses import replace
from datetime import timedelta

import pytest
from autogen_agentchat.agents import UserProxyAgent
from hosted import Hosted
from released import install
from serving import key, listed, new, refusal_of, say, serving, turn_of, viewed
from stateful import AUTOGEN, FULL_KINDS
from support import FIXTURES, FakeModel, image_file, talked, team
from workers import STREAM, execute

from recipes.change_team import carry_over
from recipes.chats import Chats
from recipes.database import db_delete, db_expire, db_read, db_session, db_write, open_database
from state_persistence import StandIn, build_agent

URL = "sqlite:///sessions.db"


def demo(user=None):
    return build_agent(StandIn([]))


async def tell(chats, *texts, id="c"):
    return [await turn_of(chats.send(id, text, key=text)) for text in texts]


async def edit(chats, position, text, id="c", **options):
    version = (await chats.view(id, user=options.get("user"))).version
    async for event in chats.send(id, text, replaces=position, version=version, **options):
        yield event


@pytest.mark.parametrize("kind", FULL_KINDS)
async def test_an_edited_chat_sends_the_same_requests_as_one_that_was_typed_so(kind):
    dice, texts = random.Random(kind), []
    async with Chats(lambda: FULL_KINDS[kind](model, AUTOGEN), URL) as chats:
        model = FakeModel(parallel_calls=False)
        for number in range(7):
            messages = (await chats.view("c")).messages if texts else []
            positions = [n for n, message in enumerate(messages) if message["source"] == "user"]
            if number in (3, 5):
                del texts[(kept := dice.randrange(len(texts))) :]
                await turn_of(edit(chats, positions[kept], f"Text {number}."))
            else:
                await tell(chats, f"Text {number}.")
            texts.append(f"Text {number}.")
        await tell(chats, *texts, id="typed")

        requests = []
        for id in ("c", "typed"):
            model = FakeModel(parallel_calls=False)
            await tell(chats, "Last.", id=id)
            requests.append(model.requests)
        assert requests[0] == requests[1] and await viewed(chats) == await viewed(chats, "typed")


async def test_an_edit_of_the_first_message_gives_the_new_color_and_the_new_title(engines):
    async with Chats(demo, engines[0]) as chats:
        await turn_of(chats.send("c", "My favorite color is red.", user="ann"))
        await turn_of(chats.send("c", "Which?", user="ann"))
    async with Chats(demo, engines[1]) as chats:
        done = await turn_of(edit(chats, 0, "My favorite color is teal.", user="ann"))
        assert done == {"reply": "Your favorite color is teal."}
        assert len(await viewed(chats, user="ann")) == 2
        assert (await chats.list("ann"))[0].title == "My favorite color is teal."
    assert b"is red" not in await db_read(engines[0], "c", user="ann")


async def test_the_keys_of_replaced_turns_are_refused_and_the_edits_own_is_not_run_twice(engines):
    async with Chats(demo, engines[0]) as chats:
        [first, *_] = await tell(chats, "One.", "Two.", "Three.")
        options = {"replaces": 2, "version": (await chats.view("c")).version, "key": "edit"}
        done = await turn_of(chats.send("c", "New.", **options))
        await tell(chats, "Newer.")

        assert await tell(chats, "One.") == [first]
        assert await turn_of(chats.send("c", "New.", **options)) == done
        for text in ("Two.", "Three."):
            error = await refusal_of(chats.send("c", text, key=text))
            assert error.status == 409 and "edit has replaced it" in error.detail
        for other in [{"replaces": 0}, {"images": [image_file()]}]:
            assert (await refusal_of(chats.send("c", "New.", **options | other))).status == 422
        assert (await refusal_of(chats.send("c", "New.", key="edit"))).status == 422
        assert (await viewed(chats))[::2] == ["user: One.", "user: New.", "user: Newer."]


async def test_a_stale_version_is_refused_also_after_the_chat_was_made_anew(engines):
    async with Chats(demo, engines[0]) as chats:
        await tell(chats, "One.")
        stale = {"replaces": 0, "version": (await chats.view("c")).version}
        await tell(chats, "Two.")
        assert "has changed" in str(await refusal_of(chats.send("c", "New.", **stale)))
        await db_delete(engines[0], "c")
        await tell(chats, "Other.")
        assert (await refusal_of(chats.send("c", "New.", **stale))).status == 409


@pytest.mark.parametrize("position", [-1, 1, 2, 3, 4, 2**70])
async def test_a_position_that_is_not_the_persons_is_refused_even_under_their_name(position):
    def build():
        proxy = UserProxyAgent("user", input_func=lambda prompt: "Not typed.")
        return team(["a", proxy, "b"], max_turns=3)

    async with Chats(build, URL) as chats:
        await tell(chats, "One.")
        assert (before := await viewed(chats))[2] == "user: Not typed."
        assert (await refusal_of(edit(chats, position, "New."))).status == 422
        assert await viewed(chats) == before


async def test_an_edit_that_fails_leaves_the_chat_and_its_keys(engines):
    class Picky(StandIn):
        async def create(self, messages, **options):
            assert messages[-1].content != "Bad."
            return await super().create(messages)

    async with Chats(lambda: build_agent(Picky([])), engines[0]) as chats:
        answers, view = await tell(chats, "One.", "Two."), await chats.view("c")
        error = await refusal_of(edit(chats, 0, "Bad."))
        assert error.status == 502 and "Nothing was stored" in error.detail
        assert replace(await chats.view("c"), turns=[]) == view
        assert await tell(chats, "One.", "Two.") == answers
        await turn_of(edit(chats, 0, "Good."))


@pytest.mark.parametrize("task", ["mail:A1", "refund:A1"])
async def test_no_edit_reaches_back_past_a_guarded_tool(desk, task):
    async with Chats(desk.clerk, URL) as chats:
        _, done = await tell(chats, "One.", task)
        for call in done.get("pending", []):
            await turn_of(chats.decide("c", {call["id"]: True}))
        await tell(chats, "Three.")
        for position in (0, 2):
            error = await refusal_of(edit(chats, position, task))
            assert error.status == 409 and "guarded tool" in error.detail
        await turn_of(edit(chats, 4, "Other."))
    assert desk.ran == ["A1"]


@pytest.mark.parametrize("is_denied", [False, True])
async def test_a_turn_that_waits_or_was_denied_can_be_replaced(desk, is_denied):
    async with Chats(desk.clerk, URL) as chats:
        [paused] = await tell(chats, "refund:A1")
        [call] = paused["pending"]
        if is_denied:
            await turn_of(chats.decide("c", {call["id"]: False}))
        assert await turn_of(edit(chats, 0, "Hi.")) == {"reply": "Hello."}
        assert (await refusal_of(chats.decide("c", {call["id"]: True}))).status == 409
        assert (await refusal_of(chats.send("c", "refund:A1", key="refund:A1"))).status == 409
        assert (await chats.view("c")).pending == desk.ran == []


async def test_an_edit_whose_guarded_tool_has_begun_is_stored_and_goes_on_with_its_key(desk):
    async with Chats(desk.clerk, URL) as chats:
        await tell(chats, "One.", "Two.")
        options = {"replaces": 0, "version": (await chats.view("c")).version, "key": "k"}
        desk.fails = True
        assert (await refusal_of(chats.send("c", "mail:A1", **options))).status == 502
        assert await viewed(chats) == ["user: mail:A1"]
        desk.fails = False
        await turn_of(chats.send("c", "mail:A1", **options))
        assert await viewed(chats) == ["user: mail:A1", "clerk: Did A1."] and desk.ran == ["A1"]


@pytest.mark.parametrize("change", ["db_write", "db_session", "by hand", "a look"])
async def test_a_change_from_outside_starts_the_history_afresh(change):
    engine = await open_database(URL)
    async with Chats(demo, engine) as chats:
        await tell(chats, "One.")
        if change == "db_write":
            await db_write(engine, "c", await db_read(engine, "c"))
        elif change == "by hand":
            edited = "CAST(replace(CAST(state AS TEXT), 'Be brief', 'Be short') AS BLOB)"
            execute("", f"UPDATE agent_sessions SET state = {edited}")
        else:
            async with db_session(demo, engine, "c") as target:
                if change == "db_session":
                    await talked(target)
        if change != "by hand":
            await tell(chats, "Two.")
            await turn_of(edit(chats, len(await viewed(chats)) - 2, "Other."))
        if change == "a look":
            await turn_of(edit(chats, 0, "New."))
        else:
            error = await refusal_of(edit(chats, 0, "New."))
            assert error.status == 409 and "not kept" in error.detail
    await engine.dispose()


async def test_a_migrated_chat_can_be_edited_from_its_next_message_on(database):
    url = install("sessions", database)
    async with Chats(demo, url) as chats:
        assert (await refusal_of(edit(chats, 0, "New.", "fixture"))).status == 409
        await tell(chats, "My favorite color is red.", id="fixture")
        done = await turn_of(edit(chats, 2, "Which?", "fixture"))
        assert done == {"reply": "Your favorite color is teal."}
        assert len(await viewed(chats, "fixture")) == 4


async def test_the_fixture_of_the_numbered_tables_keeps_its_title_keys_and_history(desk):
    shutil.copy(FIXTURES / "tables-1-chats.db", "sessions.db")
    async with Chats(lambda user: desk.clerk(), URL) as chats:
        assert [(each.id, each.title) for each in await chats.list("ann")] == [
            ("fixture", "mail:A1")
        ]
        assert (await chats.view("fixture", user="ann")).pending[0]["tool"] == "refund"
        replaced = await refusal_of(chats.send("fixture", "Three.", key="Three.", user="ann"))
        guarded = await refusal_of(edit(chats, 0, "New.", "fixture", user="ann"))
        assert "has replaced it" in replaced.detail and "guarded tool" in guarded.detail
        await turn_of(edit(chats, 4, "New.", "fixture", user="ann"))
    heard = [each["content"] for each in desk.requests[-1] if each["type"] == "UserMessage"]
    assert heard == ["mail:A1", "Two.", "New."]


async def test_load_gets_an_earlier_state_from_before_a_deploy():
    async with Chats(lambda: team("ab", max_turns=1), URL) as chats:
        await tell(chats, "One.", "Two.")
    async with Chats(lambda: team("abc", max_turns=2), URL, load=carry_over) as chats:
        await tell(chats, "Three.")
        await turn_of(edit(chats, 2, "New."))
        assert [line[0] for line in await viewed(chats)] == list("uaubc")


@pytest.mark.parametrize("expires", [False, True])
async def test_a_delete_and_an_expiry_remove_the_history(database, engines, expires):
    async with Chats(demo, engines[0]) as chats:
        await tell(chats, "One.", "Two.")
    count = "SELECT count(earlier_state) FROM agent_public_messages"
    assert execute(database, count) == [(2,)]
    execute(database, "UPDATE agent_sessions SET used = 0")
    await (db_expire(engines[0], timedelta(1)) if expires else db_delete(engines[0], "c"))
    assert execute(database, count) == [(0,)]


async def test_the_history_of_a_large_chat_is_small():
    async with Chats(demo, URL) as chats:
        await turn_of(chats.send("c", random.Random(0).randbytes(5_000_000).hex()))
        await tell(chats, "Two.")
        assert execute("", "SELECT max(length(earlier_state)) FROM agent_public_messages") < [
            (5000,)
        ]
        await turn_of(edit(chats, 2, "New."))


async def test_the_service_takes_an_edit_with_the_version_of_its_header():
    async with serving(demo) as client:
        await say(client, chat := await new(client), "My favorite color is red.", **key("k"))
        version = (await client.get(chat)).headers["Chat-Version"]

        async def send(**body):
            body = {"content": "My favorite color is teal.", **body}
            return await client.post(f"{chat}/messages", json=body, headers=STREAM)

        for body in [
            {"images": []},
            {"replaces": 0},
            {"version": version},
            {"replaces": 1, "version": version},
            {"replaces": False, "version": version},
        ]:
            assert (await send(**body)).status_code == 422, body
        assert "teal" in (await send(replaces=0, version=version)).text
        assert (await send(replaces=0, version=int(version))).status_code == 409
        assert (await say(client, chat, "My favorite color is red.", **key("k"))).status_code == 409
        assert len(await listed(client, chat)) == 2


async def test_an_agent_with_a_hosted_thread_takes_no_edit(engines):
    async with Chats(Hosted, engines[0]) as chats:
        await turn_of(chats.send("c", "Hi."))
        version = (await chats.view("c")).version
        error = await refusal_of(chats.send("c", "Hello.", replaces=0, version=version))
        assert "still has the later messages" in "".join([str(error), *error.__notes__])
        assert await viewed(chats) == ["user: Hi.", "hosted: Yes."]


async def test_the_refusal_of_an_edit_tells_a_client_no_agents_name(engines):
    async with Chats(Hosted, engines[0]) as chats:
        await turn_of(chats.send("c", "Hi."))
        version = (await chats.view("c")).version
        error = await refusal_of(chats.send("c", "Hello.", replaces=0, version=version))
    assert error.status == 409
    assert "hosted" not in str(error) + error.detail
