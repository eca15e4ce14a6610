"""What create_service shows of each kind of agent and team, and what it refuses."""

import asyncio
from typing import Annotated

import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.conditions import HandoffTermination
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import UserMessage
from fastapi import Depends, Header, HTTPException
from scenes import SCENES, swarm
from serving import Script, lines, new, say, serving, speaker
from stateful import Basket, full_agent, notes
from support import FakeModel, agent, team
from workers import STREAM, events

from state_persistence import StateError

# What is served, the chunks that it streams, and its public messages.


@pytest.mark.parametrize(("build", "chunks", "public"), SCENES.values(), ids=SCENES)
async def test_the_stream_the_reply_and_the_list_show_only_what_is_public(build, chunks, public):
    async with serving(build) as client:
        streamed, plain = await new(client), await new(client)
        response = await say(client, streamed, **STREAM)
        *body, last = events(response.text)
        reply = {"reply": public[-1].partition(": ")[2] if public else ""}

        assert response.headers["Content-Type"].startswith("text/event-stream")
        assert lines(data for name, data in body if name == "chunk") == chunks
        assert lines(data for name, data in body if name == "message") == public
        assert last == ("done", reply) and (await say(client, plain)).json() == reply
        assert lines((await client.get(streamed)).json()["messages"]) == ["user: Hi.", *public]


async def test_a_reply_is_of_its_own_turn_and_an_answer_goes_to_the_agent_that_asked():
    model = Script(
        (None, "transfer_to_c"), ("May I?", "transfer_to_user"), (None, "transfer_to_user")
    )

    def build():
        return swarm(agent("a", model, handoffs=["c"]), agent("c", model, handoffs=["user"]))

    async with serving(build) as client:
        assert (await say(client, chat := await new(client))).json() == {"reply": "May I?"}
        assert (await say(client, chat, "Transferred to you.")).json() == {"reply": ""}
        said = lines((await client.get(chat)).json()["messages"])
    assert said == ["user: Hi.", "c: May I?", "user: Transferred to you."]


async def test_your_own_examples_are_not_listed():
    def build():
        context = UnboundedChatCompletionContext([UserMessage(content="Secret.", source="user")])
        return speaker("a", "Hello.", model_context=context)

    async with serving(build) as client:
        await say(client, chat := await new(client))
        assert lines((await client.get(chat)).json()["messages"]) == ["user: Hi.", "a: Hello."]


@pytest.mark.parametrize(
    "replies", [[], [" "], ["\ud83d"]], ids=["raises", "empty", "half an emoji"]
)
async def test_a_turn_that_fails_ends_its_stream_with_an_error_and_stores_nothing(replies):
    async with serving(lambda: team([speaker("a", *replies)], max_turns=1)) as client:
        name, data = events((await say(client, chat := await new(client), **STREAM)).text)[-1]
        assert (name, data["status"]) == ("error", 502) and "Nothing was stored" in data["detail"]
        assert (await client.get(chat)).json()["messages"] == []


async def test_what_is_known_before_the_turn_gets_a_plain_status_or_only_done():
    headers = {**STREAM, "Idempotency-Key": "k"}
    async with serving(lambda: speaker("a", "Hello.")) as client:
        await say(client, chat := await new(client), **headers)
        assert events((await say(client, chat, **headers)).text) == [("done", {"reply": "Hello."})]
        answers = [("/sessions/unknown", "Hi."), (chat, " "), (chat, "Other content.")]
        codes = [(await say(client, *each, **headers)).status_code for each in answers]
    assert codes == [404, 422, 422]


SHARED, MEMORY, BASKET = agent("spy"), notes(), Basket()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: team(["a", UserProxyAgent("ann")]), "ann is a UserProxyAgent .* terminal"),
        (lambda: UserProxyAgent("ann", input_func=input), "terminal"),
        (lambda: team(max_turns=None), "RoundRobinGroupChat would never stop"),
        (lambda: full_agent(tools=[TeamTool(team(max_turns=None, name="x"), "t", ".")]), "x would"),
        (lambda: team([SHARED]), "share spy's model context"),
        (lambda: agent(tools=[AgentTool(SHARED)]), "share spy's"),
        (lambda: agent(memory=[MEMORY]), "share assistant's memory .* inside build"),
        (lambda: agent(workbench=BASKET), "share assistant's workbench .*NotImplementedError"),
    ],
)
async def test_what_would_never_answer_or_would_mix_chats_is_refused_at_the_start(build, cause):
    with pytest.raises(StateError, match=cause):
        async with serving(build):
            pytest.fail("the server must not start")


async def test_a_termination_condition_that_does_not_count_may_be_made_once():
    stop = HandoffTermination("user")
    async with serving(lambda: team(termination_condition=stop)) as client:
        assert (await say(client, await new(client))).status_code == 200


async def test_an_agent_that_is_kept_after_the_start_gives_no_chat_to_a_new_session(caplog):
    kept = []
    async with serving(lambda: kept[0] if kept else agent()) as client:
        kept.append(agent())
        await say(client, await new(client), "My PIN is 1234.")
        refused = await client.post("/sessions")
    assert refused.status_code == 500 and "inside build()" in caplog.text


async def test_a_key_in_a_sub_agents_error_is_neither_shown_nor_stored(monkeypatch, caplog):
    class Refused(FakeModel):
        async def create(self, messages, **options):
            raise ValueError("Bad key secret-123")

    def build():
        tools = [AgentTool(agent("spy", Refused()))]
        return team([speaker("a", (None, "spy"), tools=tools)], max_turns=1)

    monkeypatch.setenv("OTHER_API_KEY", "secret-123")
    async with serving(build) as client:
        [(name, data)] = events((await say(client, chat := await new(client), **STREAM)).text)
        assert (name, data["status"]) == ("error", 502)
        assert (await client.get(chat)).json()["messages"] == []
    assert "Bad key [key]" in caplog.text and "secret" not in caplog.text


async def test_a_build_that_fails_is_a_500_that_shows_no_key(monkeypatch, caplog):
    monkeypatch.setenv("OTHER_API_KEY", "secret-123")
    keys = []

    def build():
        assert not keys, keys
        return agent()

    async with serving(build) as client:
        chat = await new(client)
        keys.append("secret-123")
        answers = [await client.post("/sessions"), await say(client, chat)]
        assert (await client.get(chat)).json()["messages"] == []  # It needs no build().
    assert {answer.status_code for answer in answers} == {500}
    assert "[key]" in caplog.text and "secret" not in caplog.text + answers[1].text


async def test_a_login_guards_every_route():
    def login(token: Annotated[str, Header()]):
        if token != "right":
            raise HTTPException(401)

    async with serving(agent, dependencies=[Depends(login)]) as client:
        missing = await client.post("/sessions")
        assert missing.status_code == 422 and "header value token" in missing.text
        client.headers["token"] = "right"
        assert (await say(client, chat := await new(client))).status_code == 200
        client.headers["token"] = "wrong"
        tries = [client.post("/sessions"), say(client, chat), client.get(chat), client.delete(chat)]
        assert {answer.status_code for answer in await asyncio.gather(*tries)} == {401}
