"""After a stop or a delete, a turn stores nothing and starts no guarded tool."""

import asyncio
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from desk import Desk
from serving import listed, new, say, serving
from shop import IMPATIENT, clerk, refunds
from support import agent, posix_only, talked
from workers import execute, until

from recipes._database import deletes, hold_renewal
from recipes.database import db_delete, db_session
from state_persistence import StateError

KEY = {"Idempotency-Key": "k"}
GUARDED = """
import shop
from recipes.approvals import AssistantAgent
from state_persistence import choose_model

def build():
    return AssistantAgent("clerk", choose_model(), tools=[shop.refund], runs_once=["refund"])
"""


class SlowDesk(Desk):
    """Its first model call waits for `answers`."""

    def __init__(self):
        super().__init__()
        self.is_asked, self.answers = asyncio.Event(), asyncio.Event()

    async def create(self, messages, **options):
        if not self.is_asked.is_set():
            self.is_asked.set()
            await self.answers.wait()
        return await super().create(messages)


@pytest.fixture
def deaf(monkeypatch):
    """No worker hears a stop before its next save."""

    async def listen(self, holds):
        pass

    monkeypatch.setattr(hold_renewal._Renewer, "listen", listen)


@pytest.fixture
def cut_off(deaf, short_holds, monkeypatch):
    """Nor does it renew its holds."""
    monkeypatch.setattr(hold_renewal._Renewer, "renew", hold_renewal._Renewer.listen)


async def started(request, event):
    turn = asyncio.create_task(request)
    await asyncio.wait_for(event.wait(), 30)
    return turn


@pytest.mark.parametrize("task", ["mail:A1", "refund:A1", "Hi."])
async def test_a_worker_that_was_cut_off_does_nothing_after_the_204(engines, cut_off, task):
    desk = SlowDesk()
    async with serving(desk.clerk, engines[0]) as one, serving(desk.clerk, engines[1]) as two:
        turn = await started(say(one, chat := await new(one), task, **KEY), desk.is_asked)
        assert (await two.post(f"{chat}/stop")).status_code == 204
        desk.answers.set()
        assert (await turn).status_code == 409 and "stopped" in (await turn).text
        assert await listed(two, chat) == desk.ran == []
        assert (await say(two, chat)).status_code == 200


async def test_a_stop_holds_from_when_it_is_stored_though_the_worker_has_not_heard_it(
    engines, database, deaf
):
    desk = SlowDesk()
    async with serving(desk.clerk, engines[0]) as client:
        turn = await started(say(client, chat := await new(client), "mail:A1"), desk.is_asked)
        stop = asyncio.create_task(client.post(f"{chat}/stop"))
        try:
            stopped = "SELECT * FROM agent_turns WHERE status = 'stopped'"
            await asyncio.to_thread(until, lambda: execute(database, stopped))
        finally:
            desk.answers.set()
        assert (await turn).json() == {"detail": "The turn was stopped."}
        assert (await stop).status_code == 204 and desk.ran == await listed(client, chat) == []


async def test_a_stopped_turn_that_comes_back_leaves_the_next_turn_alone(engines, cut_off):
    late, desk = SlowDesk(), Desk()
    async with serving(late.clerk, engines[0]) as one, serving(desk.clerk, engines[1]) as two:
        turn = await started(say(one, chat := await new(one), "mail:A1"), late.is_asked)
        await two.post(f"{chat}/stop")
        desk.fails = True
        assert (await say(two, chat, "mail:B2", **KEY)).status_code == 502
        late.answers.set()
        assert (await turn).status_code == 409
        desk.fails = False
        assert (await say(two, chat, "mail:B2", **KEY)).json() == {"reply": "Did B2."}
    assert (late.ran, desk.ran) == ([], ["B2"])


async def test_a_block_that_was_cut_off_stores_nothing_after_the_204(engines, cut_off):
    async with serving(agent, engines[1]) as client:
        chat = await new(client)
        with pytest.raises(StateError, match="taken over"):
            async with db_session(agent, engines[0], chat.split("/")[-1]) as target:
                await talked(target)
                assert (await client.post(f"{chat}/stop")).status_code == 204
        assert await listed(client, chat) == []


@posix_only
def test_a_frozen_worker_does_nothing_after_the_204(database, launch, server):
    def slowly(request):
        server.hold(request)
        return clerk(request)

    Path("guarded.py").write_text(GUARDED)
    server.answer = slowly
    one, two = launch(database, 2, (*IMPATIENT[:-1], "guarded:build"))
    turn = ThreadPoolExecutor(1).submit(one.say, chat := one.new(), "refund A1", "k")
    assert server.holding.wait(60)
    with closing(sqlite3.connect("sessions.db")) as db:
        db.execute("BEGIN EXCLUSIVE")  # So that the worker does not freeze within a write.
        one.process.send_signal(signal.SIGSTOP)
        server.release.set()
    assert two.post(f"{chat}/stop").status_code == 204
    one.process.send_signal(signal.SIGCONT)
    assert turn.result().status_code == 409 and refunds() == two.said(chat) == []


async def test_a_turn_that_ends_within_a_delete_is_a_404(engines, monkeypatch):
    async def after_the_turn(*arguments, transact=deletes.transact):
        await asyncio.wait([turn])
        return await transact(*arguments)

    monkeypatch.setattr(deletes, "transact", after_the_turn)
    async with serving((desk := Desk()).team, engines[0]) as client:
        turn = await started(say(client, chat := await new(client), "look:slow"), desk.entered)
        assert await db_delete(engines[1], chat.split("/")[-1])
        assert (await turn).status_code == 404


@pytest.mark.parametrize("by_route", [True, False])
@pytest.mark.parametrize("tool", ["look", "mail"])
async def test_a_delete_stops_a_served_turn(engines, database, by_route, tool):
    desk = Desk()
    async with serving(desk.team, engines[0]) as one, serving(desk.team, engines[1]) as two:
        turn = await started(say(one, chat := await new(one), f"{tool}:slow"), desk.entered)
        await (two.delete(chat) if by_route else db_delete(engines[1], chat.split("/")[-1]))
        has_ended, _ = await asyncio.wait([turn], timeout=10)
        desk.gate.set()
        assert has_ended and (await turn).status_code == 404 and len(desk.requests) == 1
    assert execute(database, "SELECT id_hash FROM agent_sessions") == []
    assert execute(database, "SELECT id_hash FROM agent_holds") == []
