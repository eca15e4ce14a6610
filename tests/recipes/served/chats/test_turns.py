"""A turn is stored from its first moment, and any worker can show, retry or dismiss it."""

import asyncio
import pickle
import re
from contextvars import ContextVar

import pytest
from fastapi import Depends
from rows import turn as block_turn
from serving import (
    decide,
    lines,
    new,
    refusal_of,
    say,
    serving,
    staff,
    turn_of,
    view_with,
    viewed,
    waiting,
)
from slow_turns import approved, failed, start
from support import agent, scripted, team
from workers import execute

from recipes._chats import stops, turn
from recipes._database import hold_renewal
from recipes._database.chat import hash_of
from recipes._database.stored_turns import StoredTurn
from recipes.chats import ChatError, Chats
from recipes.database import db_read, db_session
from state_persistence import StateError


@pytest.fixture(autouse=True)
def quick_words(monkeypatch):
    monkeypatch.setattr(turn, "_WORDS_SECONDS", 0.02)


async def words_shown(chats, count):
    while len(messages := (await view_with(chats, "running")).turns[0].messages) < count:
        await asyncio.sleep(0.01)
    return lines(messages)


# ---- The view ----


async def test_another_worker_shows_the_question_the_words_so_far_and_who_waits(workers, slow):
    one, two = workers
    turns = [start(one.send("c", "One."))]
    assert await words_shown(two, 2) == ["user: One.", "a: First"]
    for count, (worker, text) in enumerate([(two, "Two."), (one, "Three."), (two, "Four.")], 1):
        turns.append(start(worker.send("c", text)))
        view = await view_with(two, "running", *["waiting"] * count)
    assert [each.position for each in view.turns] == [0] * 4 and view.messages == []
    slow.gate.set()
    await asyncio.gather(*turns)
    assert (await viewed(two))[::2] == ["user: One.", "user: Two.", "user: Three.", "user: Four."]
    assert (await two.view("c")).turns == []


async def test_a_failed_turn_keeps_its_words_and_its_place_and_no_model_reads_them(workers, slow):
    one, two = workers
    error = await failed(one, slow, "Lost?")
    await turn_of(one.send("c", "Later."))
    [shown] = (await two.view("c")).turns
    assert (shown.status, shown.position, shown.can_retry) == ("failed", 0, True)
    assert lines(shown.messages) == ["user: Lost?", "a: First"] and slow.requests[-1] == ["Later."]
    assert shown.error == str(error) == "The answer failed. The model gave no answer."

    assert await turn_of(two.retry("c", shown.id)) == {"reply": "First words."}
    assert (await viewed(one))[::2] == ["user: Later.", "user: Lost?"]
    assert (await one.view("c")).turns == []


async def test_a_stopped_turn_shows_as_stopped_when_the_stop_returns(workers):
    one, two = workers
    running = start(one.send("c", "One."))
    await words_shown(two, 2)
    await two.stop("c")
    [shown] = (await two.view("c")).turns
    assert (shown.status, shown.error, lines(shown.messages)) == (
        "stopped",
        None,
        ["user: One.", "a: First"],
    )
    assert (await running)[0].status == 409


async def test_a_waiting_turn_is_renewed(workers, short_holds):
    one, two = workers
    for text in "12":
        start(one.send("c", text))
    await view_with(two, "running", "waiting")
    await asyncio.sleep(2)
    assert [each.status for each in (await two.view("c")).turns] == ["running", "waiting"]


async def test_a_frozen_workers_turn_is_interrupted_and_stores_nothing_once_dismissed(
    workers, slow, short_holds, monkeypatch
):
    async def nothing(self, holds):
        pass

    for name in ("renew", "listen"):
        monkeypatch.setattr(hold_renewal._Renewer, name, nothing)
    one, two = workers
    frozen = start(one.send("c", "One."))
    [shown] = (await view_with(two, "running")).turns
    with pytest.raises(ChatError, match="still being answered"):
        await two.dismiss("c", shown.id)
    assert (await view_with(two, "interrupted")).turns[0].can_retry
    await two.dismiss("c", shown.id)
    slow.gate.set()
    assert (await frozen)[0].status == 409
    assert await viewed(two) == (await two.view("c")).turns == []


async def test_a_late_write_of_the_words_does_not_double_what_a_save_took(
    desk, engines, monkeypatch
):
    async def late(stored, words, write=StoredTurn.write_words):
        is_writing.set()
        await asyncio.sleep(0.3)  # The save before the guarded tool would pass it meanwhile.
        await write(stored, words)
        has_written.set()

    async def once_the_write_began(messages, create=desk.create, **options):
        await is_writing.wait()
        return await create(messages)

    def build():
        return team([agent("a", scripted("mail:slow")), desk.clerk()], max_turns=2)

    is_writing, has_written, desk.create = asyncio.Event(), asyncio.Event(), once_the_write_began
    monkeypatch.setattr(StoredTurn, "write_words", late)
    async with Chats(build, engines[0]) as chats:
        running = start(chats.send("c", "Go."))
        await asyncio.gather(has_written.wait(), desk.entered.wait())
        view = await chats.view("c")
        desk.gate.set()
        await running
    assert lines(view.messages) == ["user: Go.", "a: mail:slow"]
    assert (view.turns[0].messages, view.turns[0].position) == ([], 2)


async def test_a_refusal_at_once_leaves_no_turn_and_one_after_a_wait_is_failed(desks, desk):
    one, two = desks
    first = start(one.send("c", "look:slow refund:A1"))
    await desk.entered.wait()
    assert (await refusal_of(two.send("c", "Edit.", replaces=0, version=1))).status == 409
    second = start(two.send("c", "Behind."))
    await view_with(two, "running", "waiting")
    desk.gate.set()
    await asyncio.gather(first, second)
    assert (await refusal_of(two.send("c", "At once."))).status == 409
    [shown] = (await two.view("c")).turns
    assert (shown.status, shown.position, shown.can_retry) == ("failed", 1, False)
    assert "waits for a decision" in shown.error
    assert (await refusal_of(two.retry("c", shown.id))).status == 409


async def test_a_chat_keeps_20_ended_turns_and_an_edit_removes_those_after_it(
    workers, slow, database
):
    one, _ = workers
    for number in range(22):
        await failed(one, slow, f"{number}")
        if number == 9:
            await turn_of(one.send("c", "Kept."))
    view = await one.view("c")
    assert [each.messages[0]["content"] for each in view.turns] == list(map(str, range(2, 22)))
    await turn_of(one.send("c", "New.", replaces=0, version=view.version))
    assert [each.position for each in (await one.view("c")).turns] == [0] * 8
    await one.delete("c")
    assert execute(database, "SELECT * FROM agent_turns") == []


async def test_a_failed_edit_stands_where_it_would_replace_until_it_is_stale(workers, slow):
    one, two = workers
    await failed(one, slow, "Ignored.")
    await one.dismiss("c", (await one.view("c")).turns[0].id)
    for text in "12":
        await turn_of(one.send("c", text))
    await failed(one, slow, "New.", replaces=2, version=(await one.view("c")).version)
    [shown] = (await two.view("c")).turns
    assert (shown.position, shown.can_retry) == (2, True)
    await turn_of(one.send("c", "3"))
    assert not (await two.view("c")).turns[0].can_retry
    assert (await refusal_of(two.retry("c", shown.id))).status == 409


async def test_a_failed_first_turn_of_an_imported_chat_stays_behind_its_messages(
    workers, slow, engines
):
    await block_turn(engines[0], "Old.", "c", lambda: agent("a"))
    await failed(workers[0], slow, "Lost?")
    await turn_of(workers[0].send("c", "Later."))
    assert [each.position for each in (await workers[1].view("c")).turns] == [2]


@pytest.mark.parametrize("start", [0, 1, 2, 3, 4, 9])
async def test_a_view_can_leave_out_the_first_messages(workers, slow, start):
    one, _ = workers
    await failed(one, slow, "Lost?")
    for text in "12":
        await turn_of(one.send("c", text))
    whole, rest = await one.view("c"), await one.view("c", start=start)
    assert rest.messages == whole.messages[start:] and rest.turns == whole.turns


# ---- Retries ----


@pytest.mark.parametrize("is_decided", [False, True])
async def test_two_retries_of_a_turn_with_no_key_run_no_tool_again(desks, desk, is_decided):
    one, two = desks
    desk.fails = True
    await refusal_of(await approved(one) if is_decided else one.send("c", "mail:A1"))
    desk.fails, asked = False, len(desk.requests)
    [shown] = (await two.view("c")).turns
    answers = await asyncio.gather(*(turn_of(each.retry("c", shown.id)) for each in desks))
    assert answers == [{"reply": "Did A1."}] * 2 and desk.ran == ["A1"]
    assert len(desk.requests) == asked + 1 and len(await viewed(one)) == 2


async def test_a_retry_of_a_turn_that_is_running_shares_its_failure(workers, slow):
    one, two = workers
    first = start(one.send("c", "One."))
    [shown] = (await view_with(two, "running")).turns
    second = start(two.retry("c", shown.id))
    await asyncio.sleep(0.3)
    slow.fails = True
    slow.gate.set()
    assert [error.status for [error] in await asyncio.gather(first, second)] == [502, 502]
    assert len(slow.requests) == 1


async def test_a_retry_of_a_turn_answered_meanwhile_adds_nothing(workers, slow, monkeypatch):
    one, two = workers
    first = start(one.send("c", "One."))
    [shown] = (await view_with(two, "running")).turns
    begin = StoredTurn.begin

    async def begin_after_the_answer(*arguments):
        slow.gate.set()
        await first
        return await begin(*arguments)

    monkeypatch.setattr(StoredTurn, "begin", begin_after_the_answer)
    assert (await refusal_of(two.retry("c", shown.id))).status == 404
    assert len(slow.requests) == 1 and len(await viewed(one)) == 2


async def test_a_customer_neither_retries_nor_dismisses_past_the_approvers(desk, engines):
    async with serving(desk.clerk, engines[0], approvers=[Depends(staff)]) as client:
        chat, id = await waiting(client, "refund:slow")
        deciding = asyncio.create_task(decide(client, chat, id, role="staff"))
        await desk.entered.wait()
        await client.post(f"{chat}/stop")
        await deciding
        [shown] = (await client.get(chat)).json()["turns"]
        assert (await client.post(f"{chat}/turns/{shown['id']}/retry")).status_code == 409
        assert (await client.delete(f"{chat}/turns/{shown['id']}")).status_code == 204
        assert (await client.delete(f"{chat}/turns/{shown['id']}")).status_code == 404
        assert (await client.get(chat)).json()["pending"][0]["may_have_run"]
    assert desk.ran == ["slow"]


async def test_the_route_retries_a_failed_turn(desk, engines):
    async with serving(desk.clerk, engines[0]) as client:
        desk.fails = True
        await say(client, chat := await new(client), "mail:A1")
        desk.fails = False
        [shown] = (await client.get(chat)).json()["turns"]
        assert (await client.post(f"{chat}/turns/{shown['id']}/retry")).json() == {
            "reply": "Did A1."
        }
        assert "turns" not in (await client.get(chat)).json()


# ---- The other calls ----


async def test_only_its_owner_deletes_a_chat(workers, slow):
    await failed(workers[0], slow, "One.", user="ann")
    with pytest.raises(ChatError) as caught:
        await workers[1].delete("c")
    assert caught.value.status == 404 and await workers[1].view("c", user="ann")


async def test_check_and_pending(desk, engines):
    async with Chats(lambda user: team(max_turns=None), engines[0]) as chats:
        with pytest.raises(StateError, match="would never stop"):
            await chats.check("ann")
    async with Chats(lambda user: desk.clerk(), engines[0]) as chats:
        await chats.check("ann")
        answer = await turn_of(chats.send("c", "refund:A1", user="ann"))
        assert await chats.pending() == [{"user": "ann", "id": "c", "pending": answer["pending"]}]


async def test_build_sees_the_context_variables_of_the_call_that_starts_the_try(slow, engines):
    def build():
        seen.append(who.get())
        return slow.build()

    who, seen = ContextVar("who"), []
    async with Chats(build, engines[0]) as chats:
        who.set("first")
        await failed(chats, slow, "One.")
        who.set("second")
        await turn_of(chats.retry("c", (await chats.view("c")).turns[0].id))
    assert (seen[0], seen[-1]) == ("first", "second")


@pytest.mark.parametrize("has_paused", [False, True])
async def test_a_stop_ends_a_turn_whose_build_hangs(desk, engines, monkeypatch, has_paused):
    async def build():
        if hangs:
            entered.set()
            await asyncio.Event().wait()
        return desk.clerk()

    hangs, entered = False, asyncio.Event()
    monkeypatch.setattr(stops, "_BUILD_SECONDS", 0.1)
    async with Chats(build, engines[0]) as chats:
        request = await approved(chats) if has_paused else chats.send("c", "Hi.")
        hangs, running = True, start(request)
        await entered.wait()
        await asyncio.wait_for(chats.stop("c"), 20)
        assert (await running)[0].status == 409
        hangs = False
        assert await turn_of(chats.send("c", "Hi.")) == {"reply": "Hello."}


async def test_stopping_an_edit_leaves_the_call_that_waited(desks, desk):
    one, two = desks
    await turn_of(one.send("c", "refund:A1"))
    before = await one.view("c")
    running = start(one.send("c", "look:slow", replaces=0, version=before.version))
    await desk.entered.wait()
    await two.stop("c")
    await running
    after = await two.view("c")
    assert (after.pending, after.version, after.turns[0].status) == (
        before.pending,
        before.version,
        "stopped",
    )


async def test_a_request_to_a_chat_that_a_block_is_making_waits_for_it(workers, slow, engines):
    slow.gate.set()
    async with db_session(slow.build, engines[0], "c") as target:
        waiting_turn = start(workers[1].send("c", "Second."))
        await view_with(workers[1], "waiting")
        assert await db_read(engines[1], "c") is None
        await target.run(task="First.")
    await waiting_turn
    assert (await viewed(workers[0]))[::2] == ["user: First.", "user: Second."]


async def test_an_error_speaks_to_the_person_and_can_be_pickled(workers, slow):
    errors = [
        await refusal_of(workers[0].decide("c", {"id": True})),
        await refusal_of(workers[0].send("c", "Hi.", key="")),
        await failed(workers[0], slow, "Hi."),
        await refusal_of(workers[0].decide("c", {"id": True})),
    ]
    for error in errors:
        assert not re.search(r"session|\bids?\b|Idempotency|Secret", str(error))
        copy = pickle.loads(pickle.dumps(error))
        assert (copy.status, str(copy), copy.__notes__) == (
            error.status,
            str(error),
            error.__notes__,
        )
    assert "Idempotency-Key" in errors[1].__notes__[0]


async def test_a_stop_ends_a_turn_that_waits_behind_a_dead_workers_hold(workers, slow, database):
    execute(database, f"INSERT INTO agent_holds VALUES ('{hash_of('c')}', 'dead', 0, false)")
    waiting_turn = start(workers[0].send("c", "One."))
    await view_with(workers[1], "waiting")
    await workers[1].stop("c")
    slow.gate.set()
    assert (await waiting_turn)[0].status == 409 and await viewed(workers[1]) == []
