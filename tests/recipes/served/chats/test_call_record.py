"""Each attempt of a guarded call, and each denial, is in the view's calls exactly once."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from autogen_core import FunctionCall
from fastapi import Depends
from released import install
from serving import decide, new, refusal_of, say, serving, staff, turn_of, viewed, waiting
from slow_turns import approved, start
from support import result, team
from workers import execute

from recipes._chats import stops
from recipes._database import deletes
from recipes._database.holds import holding
from recipes.approvals import AssistantAgent, abandon, approve, deny, pending, run
from recipes.change_team import carry_over
from recipes.chats import Chats
from recipes.database import db_delete, db_session

APPROVERS = {"approvers": [Depends(staff)]}
DENIED = "The person denied this call."
REASON = "Suspected fraud. Do not tell her."


async def outcomes(chats, id="c", **options):
    return [call["outcome"] for call in (await chats.view(id, **options)).calls]


async def interrupt(desk, engine, task=None):
    """Cancel a block within a slow guarded tool, which leaves the call as a kill does."""

    async def block():
        async with db_session(desk.clerk, engine, "c") as clerk:
            for call in pending(clerk):
                approve(clerk, call.id)
            await run(clerk, task)

    running = asyncio.create_task(block())
    await desk.entered.wait()
    desk.entered.clear()
    running.cancel()
    await asyncio.wait([running])


async def decide_the_call(chats, verdict, id="c", **options):
    [call] = (await chats.view(id, **options)).pending
    return await turn_of(chats.decide(id, {call["id"]: verdict}, **options))


@pytest.mark.parametrize(
    ("text", "verdict", "outcome"),
    [("refund:A1", True, "ran"), ("refund:bad", True, "failed"), ("refund:A1", "No.", "denied")],
)
async def test_a_call_outlives_a_failure_and_its_dismissal(desks, desk, text, verdict, outcome):
    one, two = desks
    await turn_of(one.send("c", "look:L1"))
    desk.fails = True
    assert (await refusal_of(await approved(one, text, verdict))).status == 502
    [shown] = (await two.view("c")).turns
    assert (shown.messages, shown.tool_has_begun) == ([], verdict is True)
    await two.dismiss("c", shown.id)
    await turn_of(two.send("c", "Next."))
    view = await two.view("c", start=5)
    arguments = f'{{"order": "{text[7:]}"}}'
    call = {"position": 3, "agent": "clerk", "tool": "refund", "arguments": arguments}
    assert view.turns == [] and view.calls == [{**call, "outcome": outcome}]


async def test_a_call_that_a_stop_cut_short_may_have_run_and_one_that_waited_is_denied(desks, desk):
    one, two = desks
    running = start(await approved(one, "refund:slow"))
    await desk.entered.wait()
    await two.stop("c")
    await running
    await turn_of(one.send("c", "refund:B2"))
    await two.stop("c")
    view = await two.view("c")
    assert [call["outcome"] for call in view.calls] == ["may_have_run", "denied"]
    assert [(each.status, each.can_retry) for each in view.turns] == [("stopped", False)]


async def test_a_call_that_a_block_approves_is_listed(desks, desk, engines):
    await turn_of(desks[0].send("c", "refund:A1"))
    async with db_session(desk.clerk, engines[0], "c") as clerk:
        approve(clerk, pending(clerk)[0].id)
        await run(clerk)
    assert await outcomes(desks[1]) == ["ran"]


@pytest.mark.parametrize("in_a_team", [False, True])
async def test_a_call_whose_agent_was_renamed_while_it_waited_is_listed_once(
    desk, engines, in_a_team
):
    def build(name):
        clerk = AssistantAgent(name, desk, tools=[desk.refund], needs_approval={"refund": True})
        return team([clerk], max_turns=1) if in_a_team else clerk

    async def load(target, data):
        await carry_over(target, data, renamed={"clerk": "cashier"})

    async with Chats(lambda: build("clerk"), engines[0]) as chats:
        await turn_of(chats.send("c", "refund:A1"))
    async with Chats(lambda: build("cashier"), engines[0], load) as chats:
        await decide_the_call(chats, True)
        calls = (await chats.view("c")).calls
    assert [(call["agent"], call["outcome"]) for call in calls] == [("cashier", "ran")]


@pytest.mark.parametrize("model_fails", [False, True])
async def test_a_tool_that_runs_once_is_listed_without_its_request(desks, desk, model_fails):
    desk.fails = model_fails
    await start(desks[0].send("c", "mail:A1 look:B2"))
    call = {"position": 1, "agent": "clerk", "tool": None, "arguments": None, "outcome": "ran"}
    assert (await desks[1].view("c")).calls == [call]


async def test_a_tool_that_runs_once_shows_its_request_once_a_person_has_decided_it(
    desks, desk, engines
):
    await turn_of(desks[0].send("c", "Hi."))
    await interrupt(desk, engines[0], "mail:slow")
    await decide_the_call(desks[0], False)
    [call] = (await desks[1].view("c")).calls
    assert (call["tool"], call["outcome"]) == ("mail", "may_have_run")


@pytest.mark.parametrize("interruptions", [1, 2])
@pytest.mark.parametrize("is_approved", [True, False])
async def test_each_attempt_of_one_call_is_listed(desks, desk, engines, interruptions, is_approved):
    await turn_of(desks[0].send("c", "refund:slow"))
    for _ in range(interruptions):
        await interrupt(desk, engines[0])
    desk.gate.set()
    await decide_the_call(desks[0], is_approved)
    expected = ["may_have_run"] * interruptions + ["ran"] * is_approved
    assert await outcomes(desks[1]) == expected and len(desk.ran) == len(expected)


async def test_an_attempt_is_listed_once_if_the_next_approval_is_saved_before_its_run(
    desks, desk, engines
):
    await turn_of(desks[0].send("c", "refund:slow"))
    await interrupt(desk, engines[0])
    async with db_session(desk.clerk, engines[0], "c") as clerk:
        approve(clerk, pending(clerk)[0].id)
    desk.gate.set()
    async with db_session(desk.clerk, engines[0], "c") as clerk:
        await run(clerk)
    assert await outcomes(desks[1]) == ["may_have_run", "ran"]


async def test_a_request_that_the_model_repeats_with_the_same_id_is_another_call(desk, engines):
    async def insist(messages, **options):
        return result([FunctionCall("c", '{"order": "A1"}', "refund")])

    def build():
        return desk.clerk(max_tool_iterations=9)

    desk.create = insist
    async with Chats(build, engines[0]) as chats:
        await turn_of(chats.send("c", "Refund it."))
        async with db_session(build, engines[0], "c") as clerk:
            for _ in range(2):
                deny(clerk, pending(clerk)[0].id)
                await run(clerk)
        async with db_session(build, engines[0], "c") as clerk:
            await abandon(clerk)
            await run(clerk, "Refund it after all.")
            approve(clerk, pending(clerk)[0].id)
            await run(clerk)
        assert await outcomes(chats) == ["denied", "denied", "denied", "ran"]


@pytest.mark.parametrize("settling", ["deny", "approve", "stop"])
async def test_an_interrupted_call_of_an_earlier_version_is_listed_when_it_is_settled(
    database, desk, settling
):
    url = install("chats", database)
    execute(database, "DELETE FROM agent_holds")
    desk.gate.set()
    async with Chats(lambda user: desk.clerk(), url) as chats:
        if settling == "stop":
            await chats.stop("fixture", user="ann")
        else:
            await decide_the_call(chats, settling == "approve", "fixture", user="ann")
        expected = ["may_have_run", "ran"] if settling == "approve" else ["may_have_run"]
        assert await outcomes(chats, "fixture", user="ann") == expected


# ---- The customer cannot hide a call from the approvers ----


@asynccontextmanager
async def within_the_refund(desk, client):
    """Yield a chat whose approved refund is running, and the task of that approval."""
    chat, id = await waiting(client, "refund:slow")
    approval = asyncio.create_task(decide(client, chat, id, role="staff"))
    await desk.entered.wait()
    try:
        yield chat, approval
    finally:
        desk.gate.set()
        await approval


async def test_a_delete_during_a_guarded_call_is_refused_and_stops_nothing(desk, engines):
    async with serving(desk.clerk, engines[0], **APPROVERS) as client:
        async with within_the_refund(desk, client) as (chat, approval):
            assert (await client.delete(chat)).status_code == 409
        assert approval.result().json() == {"reply": "Did slow."}


async def test_a_delete_is_refused_until_a_call_that_may_have_run_is_settled(desk, engines):
    async with serving(desk.clerk, engines[0], **APPROVERS) as client:
        async with within_the_refund(desk, client) as (chat, _):
            await client.post(f"{chat}/stop")
        assert (await client.delete(chat)).status_code == 409
        [call] = (await client.get(chat)).json()["pending"]
        await decide(client, chat, call["id"], approve=False, role="staff")
        assert [(await client.delete(chat)).status_code for _ in range(2)] == [204, 404]


async def test_a_delete_is_refused_if_the_call_starts_just_before_it(desk, engines, monkeypatch):
    async def once_the_call_runs(*arguments, transact=deletes.transact):
        approvals.append(asyncio.create_task(decide(client, chat, id, role="staff")))
        await asyncio.wait_for(desk.entered.wait(), 30)
        return await transact(*arguments)

    approvals = []
    async with serving(desk.clerk, engines[0], **APPROVERS) as client:
        chat, id = await waiting(client, "refund:slow")
        monkeypatch.setattr(deletes, "transact", once_the_call_runs)
        deleted = await client.delete(chat)
        desk.gate.set()
        assert (deleted.status_code, (await approvals[0]).status_code) == (409, 200)


async def test_with_approvers_a_delete_still_ends_a_turn_with_no_guarded_call(desk, engines):
    async with serving(desk.clerk, engines[0], **APPROVERS) as client:
        chat = await new(client)
        turn = asyncio.create_task(say(client, chat, "look:slow"))
        await desk.entered.wait()
        assert (await client.delete(chat)).status_code == 204
        assert (await turn).status_code == 404


@pytest.mark.parametrize("by_chats", [True, False])
async def test_the_program_can_still_erase_a_chat_during_a_guarded_call(desk, engines, by_chats):
    async with serving(desk.clerk, engines[0], **APPROVERS) as client:
        chats = client._transport.app.state.chats
        async with within_the_refund(desk, client) as (chat, _):
            id = chat.split("/")[-1]
            await (chats.delete(id) if by_chats else db_delete(engines[1], id))
        assert (await client.get(chat)).status_code == 404


async def test_a_call_that_may_have_run_is_listed_while_a_stop_holds_the_chat(
    desk, engines, monkeypatch
):
    async def listed_calls():
        chats = (await client.get("/pending", headers={"role": "staff"})).json()["sessions"]
        return [call["may_have_run"] for chat in chats for call in chat["pending"]]

    @asynccontextmanager
    async def holding_and_polling(chat):
        async with holding(chat) as hold:
            polls.append(await listed_calls())
            yield hold

    polls = []
    options = {"user": lambda: "ann", **APPROVERS}
    async with serving(lambda user: desk.clerk(), engines[0], **options) as client:
        chat = await new(client)
        turn = asyncio.create_task(say(client, chat, "mail:slow"))
        await desk.entered.wait()
        polls.append(await listed_calls())
        await client.post(f"{chat}/stop")
        await turn
        monkeypatch.setattr(stops, "holding", holding_and_polling)
        await client.post(f"{chat}/stop")
    assert polls == [[], [True]]


# ---- The reason for a denial ----


@pytest.mark.parametrize("in_a_team", [False, True])
@pytest.mark.parametrize("formatter", [None, lambda call, result: result.content.upper()])
async def test_the_person_never_reads_the_reason_for_a_denial(desk, engines, in_a_team, formatter):
    def build():
        clerk = desk.clerk(reflect_on_tool_use=False, tool_call_summary_formatter=formatter)
        return team([clerk], max_turns=1) if in_a_team else clerk

    async with Chats(build, engines[0]) as chats:
        events = [event.data async for event in await approved(chats, verdict=REASON)]
        assert events == [{"source": "clerk", "content": DENIED}, {"reply": DENIED}]
        assert await viewed(chats) == ["user: refund:A1", f"clerk: {DENIED}"]
        await turn_of(chats.send("c", "Why?"))
    assert REASON in str(desk.requests[-1])


async def test_no_part_of_a_reason_shows_beside_other_results(desk, engines):
    async with Chats(lambda: desk.clerk(reflect_on_tool_use=False), engines[0]) as chats:
        calls = (await turn_of(chats.send("c", "refund:A refund:B refund:C")))["pending"]
        verdicts = ["Fraud.", True, "Fraud. Do not tell her."]
        decisions = {call["id"]: verdict for call, verdict in zip(calls, verdicts, strict=True)}
        assert await turn_of(chats.decide("c", decisions)) == {
            "reply": f"{DENIED}\nDid B.\n{DENIED}"
        }
