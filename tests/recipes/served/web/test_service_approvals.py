"""Decisions, retries and stops through the web service. test_approval_kills.py has real workers."""

import asyncio

import pytest
from desk import Desk
from fastapi import Depends
from released import RANDOM_ID, SERVED
from serving import decide, key, listed, new, say, serving, staff, waiting
from support import agent, team
from workers import STREAM, events, execute

from recipes._chats import stops
from recipes.approvals import approve, pending, run
from recipes.database import db_session
from state_persistence import StateError

INTERRUPTED = "This call was interrupted, and may have taken effect."
both = pytest.mark.parametrize("make", [Desk.clerk, lambda desk: team([desk.clerk()], max_turns=1)])


async def within_the_tool(desk, request):
    task = asyncio.create_task(request)
    await asyncio.wait_for(desk.entered.wait(), 30)
    desk.entered.clear()
    return task


@both
async def test_a_pause_is_in_each_answer_until_it_is_decided(desk, make, engines):
    async with serving(lambda: make(desk), engines[0]) as client:
        stream = await say(client, chat := await new(client), "refund:A1", **STREAM, **key("m"))
        [(name, paused)] = events(stream.text)
        [call] = paused["pending"]
        fields = {"agent": "clerk", "tool": "refund", "arguments": '{"order": "A1"}'}
        assert name == "done" and call == {"id": call["id"], **fields, "may_have_run": False}
        assert (await say(client, chat, "refund:A1", **key("m"))).json() == paused
        assert (await client.get(chat)).json()["pending"] == [call]
        assert (await say(client, chat, "Hi.", **STREAM)).status_code == 409

        said = events((await decide(client, chat, call["id"], **STREAM, **key("d"))).text)
        done = {"reply": "Did A1."}
        assert said == [("message", {"source": "clerk", "content": "Did A1."}), ("done", done)]
        assert (await decide(client, chat, call["id"], **key("d"))).json() == done
        assert (
            await decide(client, chat, call["id"], approve=False, **key("d"))
        ).status_code == 422
        assert (await decide(client, chat, call["id"])).status_code == 409
        assert (await say(client, chat, "refund:A1", **key("m"))).json() == {"reply": ""}
        assert list((await client.get(chat)).json()) == ["messages", "calls"]
        assert await listed(client, chat) == ["user: refund:A1", "clerk: Did A1."]
    assert desk.ran == ["A1"]


async def test_the_chunks_after_a_decision_are_streamed(desk):
    async with serving(lambda: desk.clerk(model_client_stream=True)) as client:
        said = events((await decide(client, *await waiting(client), **STREAM)).text)
    assert [name for name, _ in said] == ["chunk", "message", "done"]


async def test_one_wrong_id_decides_nothing_and_some_calls_may_be_decided_first(desk):
    async with serving(desk.clerk) as client:
        chat, first, second = await waiting(client, "refund:A refund:B")
        for ids in [(first, "unknown"), (first, first)]:
            assert (await decide(client, chat, *ids)).status_code == 409
        answer = (await decide(client, chat, second)).json()
        assert [call["id"] for call in answer["pending"]] == [first] and desk.ran == ["B"]
        answer = await decide(client, chat, first, approve=False, reason="Too late.")
    assert answer.json() == {"reply": "The person denied this call. Too late. Did B."}


@pytest.mark.parametrize(
    "decisions",
    ['[{"id": "ID", "approve": %s}]' % value for value in ('"true"', '"false"', "1", "null")]  # noqa: UP031
    + ["[]", '[{"id": "ID"}]', r'[{"id": "ID", "approve": false, "reason": "\ud83d"}]'],
)
async def test_a_decision_that_is_not_plain_is_refused(desk, decisions):
    async with serving(desk.clerk) as client:
        chat, id = await waiting(client)
        body = f'{{"decisions": {decisions.replace("ID", id)}}}'
        headers = {"Content-Type": "application/json"}
        answer = await client.post(f"{chat}/decisions", content=body, headers=headers)
    assert answer.status_code == 422 and '"approve' in answer.json()["detail"] and desk.ran == []


async def test_approvals_at_once_on_two_workers_run_the_tool_once(desk, engines):
    async with serving(desk.clerk, engines[0]) as one, serving(desk.clerk, engines[1]) as two:
        chat, id = await waiting(one)
        answers = await asyncio.gather(*[decide(client, chat, id) for client in (one, two) * 3])
    assert sorted(each.status_code for each in answers) == [200] + [409] * 5 and desk.ran == ["A1"]


async def test_only_approvers_decide(desk):
    async with serving(desk.clerk, approvers=[Depends(staff)]) as client:
        chat, id = await waiting(client)
        assert (await decide(client, chat, id)).status_code == 403 and desk.ran == []
        assert (await decide(client, chat, id, role="staff")).json() == {"reply": "Did A1."}


@both
@pytest.mark.parametrize("task", ["mail:A1", "refund:A1"])
async def test_a_retry_goes_on_from_the_stored_result(desk, make, task, engines):
    async def send():
        if ids:
            return await decide(client, chat, *ids, **key("k"))
        return await say(client, chat, task, **key("k"))

    async with serving(lambda: make(desk), engines[0]) as client:
        chat, *ids = await waiting(client) if "refund" in task else [await new(client)]
        desk.fails = True
        for _ in range(2):
            assert (failed := await send()).status_code == 502
            assert "Nothing was stored" not in failed.text
        assert (await client.get(chat)).json()["messages"] == [{"source": "user", "content": task}]
        desk.fails = False
        assert (await send()).json() == (await send()).json() == {"reply": "Did A1."}
        assert await listed(client, chat) == [f"user: {task}", "clerk: Did A1."]
    assert desk.ran == ["A1"] and desk.requests[1] == desk.requests[-1]


@both
async def test_another_message_abandons_a_failed_turn_and_closes_its_key(desk, make, engines):
    async with serving(lambda: make(desk), engines[0]) as client:
        desk.fails = True
        await say(client, chat := await new(client), "mail:A1", **key("k"))
        desk.fails = False
        assert (await say(client, chat, "refund:B2")).json()["pending"]
        assert (await say(client, chat, "mail:A1", **key("k"))).status_code == 409
        await client.post(f"{chat}/stop")
        assert (await say(client, chat, "mail:A1", **key("k"))).status_code == 409
        assert await listed(client, chat) == ["user: mail:A1", "user: refund:B2"]
    assert desk.ran == ["A1"] and "Did A1." in str(desk.requests[-1])


async def test_what_was_said_before_a_guarded_tool_is_stored_once(desk):
    def build():
        return team([agent("greeter", Greeter()), desk.clerk()], max_turns=2)

    class Greeter(Desk):
        async def create(self, messages, **options):
            return (await super().create(messages[:1])).model_copy(update={"content": "mail:slow"})

    async with serving(build) as client:
        turn = await within_the_tool(desk, say(client, chat := await new(client)))
        during = (await client.get(chat)).json()
        desk.gate.set()
        await turn
        assert await listed(client, chat) == ["user: Hi.", "greeter: mail:slow", "clerk: Did slow."]
    assert len(during["messages"]) == 2 and during["running"] and "pending" not in during


async def test_no_save_within_a_turn_holds_a_key(desk, monkeypatch, engines, database):
    async def mail(order: str) -> str:
        desk.ran.append(order)
        raise ConnectionError("Bad key secret-123")

    monkeypatch.setenv("MAIL_API_KEY", "secret-123")
    async with serving(lambda: desk.clerk(tools=[mail], needs_approval={}), engines[0]) as client:
        answer = await say(client, await new(client), "mail:A1")
    [(state,)] = execute(database, "SELECT state FROM agent_sessions")
    assert answer.json() == {"reply": "Bad key [key]"} and b"secret" not in bytes(state)


@both
@pytest.mark.parametrize(
    ("harm", "status"),
    [("UPDATE agent_holds SET holder = 'another'", 409), ("DROP TABLE agent_public_messages", 503)],
)
async def test_a_save_that_fails_is_no_failed_model_call_and_runs_no_tool(make, harm, status):
    class Harmed(Desk):
        async def create(self, messages, **options):
            execute("", harm)
            return await super().create(messages)

    desk = Harmed()
    async with serving(lambda: make(desk), "sqlite:///sessions.db") as client:
        answer = await say(client, await new(client), "mail:A1")
    assert answer.status_code == status and "model" not in answer.text and desk.ran == []


async def test_a_changed_tool_is_a_409_and_can_still_be_denied(desk):
    async def refund(order: str, twice: bool = True) -> str:
        pytest.fail("the tool must not run")

    tools = [desk.refund]
    async with serving(lambda: desk.clerk(tools=list(tools), runs_once=())) as client:
        chat, id = await waiting(client)
        tools = [refund]
        assert "has changed" in (refused := await decide(client, chat, id)).text
        assert refused.status_code == 409
        assert (await decide(client, chat, id, approve=False)).status_code == 200


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda desk: team([desk.team()]), "cannot pause within"),
        (lambda desk: desk.clerk(runs_once=["nothing"]), "guards 'nothing'"),
    ],
)
async def test_a_guard_that_would_not_work_is_refused_at_the_start(desk, make, cause):
    with pytest.raises(StateError, match=cause):
        async with serving(lambda: make(desk)):
            pass


async def test_db_session_and_the_service_decide_each_others_calls(desk, engines):
    async with db_session(desk.clerk, engines[1], RANDOM_ID) as clerk:
        await run(clerk, "refund:A1")
    async with serving(desk.clerk, engines[0]) as client:
        [call] = (await client.get(chat := SERVED)).json()["pending"]
        assert (await decide(client, chat, call["id"])).json() == {"reply": "Did A1."}
        await say(client, chat, "refund:B2")
        async with db_session(desk.clerk, engines[1], RANDOM_ID) as clerk:
            approve(clerk, pending(clerk)[0].id)
            await run(clerk)
        assert list((await client.get(chat)).json()) == ["messages", "calls"]
        assert len(await listed(client, chat)) == 4


# ---- Stops ----


@both
@pytest.mark.parametrize("tool", ["look", "mail"])
async def test_a_stop_on_another_worker_ends_the_turn(desk, make, tool, engines):
    async with (
        serving(lambda: make(desk), engines[0]) as one,
        serving(lambda: make(desk), engines[1]) as two,
    ):
        chat = await new(one)
        turn = await within_the_tool(desk, say(one, chat, f"{tool}:slow", **key("k")))
        assert (await two.post(f"{chat}/stop")).status_code == 204
        assert list((await two.get(chat)).json()) == ["messages", "turns"] + ["calls"] * (
            tool == "mail"
        )
        assert (await turn).status_code == 409 and "stopped" in (await turn).text

        assert (await say(two, chat)).json() == {"reply": "Hello."}
        assert (INTERRUPTED in str(desk.requests[-1])) == (tool == "mail")
        desk.gate.set()
        retry = await say(two, chat, f"{tool}:slow", **key("k"))
    assert (retry.status_code, len(desk.ran)) == ((409, 1) if tool == "mail" else (200, 2))


async def test_a_stop_abandons_a_turn_that_waits_and_is_harmless_otherwise(desk):
    async with serving(desk.clerk, approvers=[Depends(staff)]) as client:
        chat, id = await waiting(client)
        assert [(await client.post(f"{chat}/stop")).status_code for _ in range(2)] == [204, 204]
        assert (await decide(client, chat, id, role="staff")).status_code == 409
        assert (await say(client, chat)).json() == {"reply": "Hello."}
        assert (await client.post("/sessions/unknown/stop")).status_code == 404
    assert desk.ran == []


async def test_with_approvers_a_call_that_may_have_run_stays_pending_for_them(desk):
    async with serving(desk.clerk, approvers=[Depends(staff)]) as client:
        chat = await new(client)
        turn = await within_the_tool(desk, say(client, chat, "mail:slow", **key("k")))
        await client.post(f"{chat}/stop")
        [call] = (await client.get(chat)).json()["pending"]
        assert call["may_have_run"] and (await turn).status_code == 409
        assert (await say(client, chat, "mail:slow", **key("k"))).status_code == 409
        answer = await decide(client, chat, call["id"], approve=False, role="staff")
    assert answer.json() == {"reply": INTERRUPTED} and desk.ran == ["slow"]


async def test_a_stop_never_hits_the_turn_that_comes_next(desk, engines, monkeypatch):
    async def wait(*arguments, wait=stops.wait_for_holder):
        has_found_the_block.set()
        await wait(*arguments)

    has_found_the_block = asyncio.Event()
    monkeypatch.setattr(stops, "wait_for_holder", wait)
    async with serving(desk.clerk, engines[0]) as client:
        chat = await new(client)
        async with db_session(desk.clerk, engines[0], chat.split("/")[-1]):  # It cannot hear.
            later = asyncio.create_task(say(client, chat, "refund:A1"))
            stop = asyncio.create_task(client.post(f"{chat}/stop"))
            await has_found_the_block.wait()
            assert not stop.done()
        assert (await stop).status_code == 204
        assert (await later).json()["pending"] == (await client.get(chat)).json()["pending"]
