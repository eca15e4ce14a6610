"""What the service refuses before it reads a chat."""

import tracemalloc

from released import install
from serving import decide, listed, new, say, serving, waiting
from support import agent, blocks, run_block, talked

from recipes.database import db_read, db_session
from state_persistence import StandIn, build_agent


async def test_a_chat_with_no_owner_and_an_id_that_can_be_guessed_is_on_no_route(engines):
    ids = ["ann", "a" * 42, "a" * 44, "é" * 43, "a" * 43 + "%0A"]
    async with serving(agent, engines[0]) as client:
        for id in ids:
            async with db_session(agent, engines[1], stored := id.replace("%0A", "\n")) as target:
                await talked(target)
            chat, before = f"/sessions/{id}", await db_read(engines[1], stored)
            answers = [await client.get(chat), await say(client, chat)]
            answers += [await decide(client, chat, "id"), await client.post(f"{chat}/stop")]
            assert {each.status_code for each in [*answers, await client.delete(chat)]} == {404}
            assert await db_read(engines[1], stored) == before


async def test_the_changelogs_example_moves_such_a_chat():
    url = install("sessions", "")
    [block] = [each for each in blocks("CHANGELOG.md") if "token_urlsafe" in each]
    names = await run_block(block.replace('"ann"', '"fixture"'))
    async with serving(lambda: build_agent(StandIn([])), url) as client:
        said = await listed(client, f"/sessions/{names['new_id']}")
    assert said[0] == "user: My favorite color is teal."


async def test_a_body_of_many_small_parts_is_refused_in_little_memory():
    async with serving(agent) as client:
        chat, headers = await new(client), {"Content-Type": "application/json"}
        others = ",".join(f'"{number}":0' for number in range(90_000))
        for route, body in [
            ("decisions", '{"decisions": [' + ",".join(["{}"] * 340_000) + "]}"),
            ("messages", '{"content": "Hi.", ' + others + "}"),
        ]:
            tracemalloc.start()
            answer = await client.post(f"{chat}/{route}", content=body, headers=headers)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert answer.status_code == 422 and peak < 50_000_000


async def test_a_hundred_decisions_are_taken_and_a_long_reason_is_not(desk):
    async with serving(desk.clerk) as client:
        chat, *ids = await waiting(client, "refund:A1 " * 101)
        assert (await decide(client, chat, *ids)).status_code == 422
        answer = await decide(client, chat, ids[0], approve=False, reason="x" * 2001)
        assert answer.status_code == 422 and "2,000" in answer.text
        assert len((await decide(client, chat, *ids[:100])).json()["pending"]) == 1
