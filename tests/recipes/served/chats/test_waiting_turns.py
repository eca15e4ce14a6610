"""A turn that waits for its chat: through an outage, in a frozen worker, and after a kill."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager, contextmanager

import httpx
import psycopg
import pytest
import sqlalchemy as sql
from serving import turn_of, view_with, viewed
from slow_turns import failed, start
from workers import POSTGRES, execute

from recipes._database import hold_renewal
from recipes.database import db_session


async def eventually(condition):
    for _ in range(6000):
        if condition():
            return
        await asyncio.sleep(0.01)
    pytest.fail("it did not happen")


@contextmanager
def outage(database):
    """Let each query fail for the block. PostgreSQL ends its connections, and takes no new ones."""
    if not database:
        for table in ("agent_turns", "agent_holds"):
            execute("", f"ALTER TABLE {table} RENAME TO {table}_away")
        yield
        for table in ("agent_turns", "agent_holds"):
            execute("", f"ALTER TABLE {table}_away RENAME TO {table}")
        return
    name = httpx.URL(database).path[1:]
    with psycopg.connect(POSTGRES, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        admin.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name]
        )
        yield
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


@asynccontextmanager
async def busy(desks, desk, engines, holder):
    """Hold the chat by a turn or by a db_session, and yield the statuses of its turns."""
    if holder == "block":
        async with db_session(desk.clerk, engines[0], "c"):
            yield []
        return
    running = start(desks[0].send("c", "look:slow"))
    await desk.entered.wait()
    yield ["running"]
    desk.gate.set()
    await running


class Freezer:
    """Keeps one engine's thread from its two jobs, renew and listen, until one is woken."""

    def __init__(self, engine, monkeypatch):
        self.engine = engine
        self.woken_job = None
        self.has_done_it = False
        for job in ("renew", "listen"):
            monkeypatch.setattr(hold_renewal._Renewer, job, self._unless_frozen(job))

    def _unless_frozen(self, job):
        method = getattr(hold_renewal._Renewer, job)

        async def unless_frozen(renewer, holds):
            if renewer.engine is not self.engine:
                await method(renewer, holds)
            elif job == self.woken_job:
                await method(renewer, holds)
                self.has_done_it = True

        return unless_frozen

    async def wake(self, job):
        self.woken_job = job
        await eventually(lambda: self.has_done_it)


async def expired_turn(desks, desk, engines, database, monkeypatch, **options):
    """Let the second worker's turn expire behind a running one. Return its future and freezer."""
    freezer = Freezer(engines[1], monkeypatch)
    start(desks[0].send("c", "look:slow"))
    await desk.entered.wait()
    frozen = start(desks[1].send("c", "mail:A1", **options))
    await view_with(desks[0], "running", "waiting")
    execute(database, "UPDATE agent_turns SET expires = 0 WHERE number = 2")
    await view_with(desks[0], "running", "interrupted")
    return frozen, freezer


@pytest.mark.parametrize("first_job", ["renew", "listen", None])
async def test_a_waiting_turn_that_has_expired_does_not_start_by_itself(
    desks, desk, engines, database, monkeypatch, first_job
):
    frozen, freezer = await expired_turn(desks, desk, engines, database, monkeypatch)
    again = start(desks[0].send("c", "mail:A1"))
    await view_with(desks[0], "running", "interrupted", "waiting")
    if first_job:
        await freezer.wake(first_job)
    desk.gate.set()
    [error], _ = await asyncio.gather(frozen, again)
    assert desk.ran == ["slow", "A1"]
    assert error.status == 409 and "interrupted" in str(error)
    assert (await view_with(desks[0], "interrupted")).turns[0].can_retry


@pytest.mark.parametrize("by_its_key", [True, False])
async def test_a_waiting_turn_that_has_expired_starts_when_it_is_asked_for(
    desks, desk, engines, database, monkeypatch, by_its_key
):
    frozen, freezer = await expired_turn(desks, desk, engines, database, monkeypatch, key="k")
    await freezer.wake("listen")
    await asyncio.wait_for(frozen, 30)
    desk.gate.set()
    [shown] = (await view_with(desks[0], "interrupted")).turns
    again = desks[0].send("c", "mail:A1", key="k") if by_its_key else desks[0].retry("c", shown.id)
    assert await turn_of(again) == {"reply": "Did A1."} and desk.ran == ["slow", "A1"]


async def test_a_running_turn_that_has_expired_is_renewed(
    desks, desk, engines, database, monkeypatch
):
    freezer = Freezer(engines[0], monkeypatch)
    running = start(desks[0].send("c", "mail:slow"))
    await desk.entered.wait()
    for table in ("agent_holds", "agent_turns"):
        execute(database, f"UPDATE {table} SET expires = 0")
    await view_with(desks[1], "interrupted")
    await freezer.wake("renew")
    assert execute(database, "SELECT id FROM agent_turns WHERE expires = 0") == []
    desk.gate.set()
    assert await running == [{"reply": "Did slow."}]


@pytest.mark.parametrize("holder", ["turn", "block"])
async def test_a_waiting_turn_goes_on_waiting_through_an_outage(
    desks, desk, engines, database, holder
):
    errors = []
    sql.event.listen(engines[1].sync_engine, "handle_error", errors.append)
    await turn_of(desks[0].send("c", "Hi."))
    async with busy(desks, desk, engines, holder) as statuses:
        waiting = start(desks[1].send("c", "mail:A1"))
        await view_with(desks[0], *statuses, "waiting")
        with outage(database):
            await eventually(lambda: len(errors) >= 8 or waiting.done())
        assert not waiting.done()
    assert await waiting == [{"reply": "Did A1."}]


async def test_a_waiting_turn_ends_in_an_outage_that_lasts(
    desks, desk, engines, database, short_holds
):
    async with busy(desks, desk, engines, "turn"):
        waiting = start(desks[1].send("c", "mail:A1"))
        await view_with(desks[0], "running", "waiting")
        with outage(database):
            [error] = await asyncio.wait_for(waiting, 60)
    assert error.status == 503


@pytest.mark.parametrize("waits_for", ["turn", "block", "try"])
async def test_a_turn_that_has_waited_long_polls_four_times_a_second(
    desks, desk, engines, waits_for
):
    polls = []
    async with busy(desks, desk, engines, waits_for) as statuses:
        if waits_for == "try":
            [shown] = (await desks[0].view("c")).turns
            waiting = start(desks[1].retry("c", shown.id))
        else:
            waiting = start(desks[1].send("c", "Next."))
            await view_with(desks[0], *statuses, "waiting")
        note = lambda *_: polls.append(time.monotonic())  # noqa: E731
        sql.event.listen(engines[1].sync_engine, "before_cursor_execute", note)
        await eventually(lambda: len(polls) >= 20)
        last_polls = polls[17:20]
    await waiting
    assert all(later - earlier > 0.2 for earlier, later in itertools.pairwise(last_polls))


async def test_each_of_the_25_turns_of_a_dead_worker_can_be_retried(workers, slow, database):
    one, two = workers
    await failed(one, slow, "Lost?")
    copies = " UNION ALL ".join(f"SELECT {number} AS n" for number in range(2, 26))
    execute(
        database,
        "INSERT INTO agent_turns "
        "(id_hash, id, number, holder, expires, status, tool_has_begun, words, request) "
        "SELECT id_hash, 'copy' || n, n, 'dead', 0, 'live', false, words, request "
        f"FROM agent_turns, ({copies}) AS copies",
    )
    offered = (await two.view("c")).turns
    slow.fails = True
    assert (await start(two.retry("c", offered[0].id)))[0].status == 502
    slow.fails = False
    for turn in offered:
        await turn_of(two.retry("c", turn.id))
    assert len(await viewed(one)) == 2 * 25
