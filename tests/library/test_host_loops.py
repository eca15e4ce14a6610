"""A run works on the host's event loop, whatever its task factory, and leaves the loop as found."""

import asyncio
import gc
import weakref

import anyio
import pytest
from autogen_core import SingleThreadedAgentRuntime
from stuck import PLACES, Stuck, calling
from support import agent, team

from recipes.approvals import run

# Sentry's wrapper causes this for each task that is cancelled before its first step.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.fixture
async def sentry():
    """Return a function that starts Sentry's integration. With no DSN, it sends nothing."""
    sentry_sdk = pytest.importorskip("sentry_sdk")
    from sentry_sdk.integrations.asyncio import AsyncioIntegration, patch_asyncio

    def start():
        sentry_sdk.init(dsn="", default_integrations=False, integrations=[AsyncioIntegration()])
        patch_asyncio()  # init() does this only for the first event loop of a process.
        assert loop.get_task_factory()

    loop = asyncio.get_running_loop()
    yield start
    loop.set_task_factory(None)
    sentry_sdk.get_global_scope().set_client(None)
    gc.collect()  # So that the warning above does not show in a later test.


@pytest.fixture
async def eager():
    if not hasattr(asyncio, "eager_task_factory"):
        pytest.skip("needs Python 3.12")
    return lambda: asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)


@pytest.fixture(params=["sentry", "eager"])
def set_the_factory(request):
    return request.getfixturevalue(request.param)


def in_a_function(make):
    def place(stuck):
        async def ask(task: str) -> str:
            return str(await make(stuck).run(task=task))

        return calling("ask", tools=[ask])

    return place


ALL_PLACES = {
    **PLACES,
    "team with no token": in_a_function(lambda stuck: team([PLACES["tool"](stuck)])),
    "agent with no token": in_a_function(PLACES["tool"]),
}


async def is_stopped_by_a_cancel(target, stuck):
    running = asyncio.create_task(run(target, "Go."))
    await stuck.entered.wait()
    running.cancel()
    await asyncio.wait([running], timeout=30)
    return running.cancelled() and stuck.cancelled


@pytest.mark.parametrize("place", ["model", "tool", "agent tool", "agent with no token"])
async def test_a_cancel_stops_an_agent_under_the_hosts_factory(set_the_factory, place):
    set_the_factory()
    stuck = Stuck()
    assert await is_stopped_by_a_cancel(ALL_PLACES[place](stuck), stuck)


@pytest.mark.parametrize("place", ALL_PLACES)
async def test_a_cancel_stops_a_team_under_sentry(sentry, place):
    """No test has a team under an eager factory, since AutoGen's own runtime cannot start there."""
    sentry()
    stuck = Stuck()
    assert await is_stopped_by_a_cancel(team([ALL_PLACES[place](stuck)], max_turns=1), stuck)


async def test_a_cancel_stops_a_team_on_the_hosts_own_runtime_under_sentry(sentry):
    sentry()
    runtime = SingleThreadedAgentRuntime()
    runtime.start()
    stuck = Stuck()
    assert await is_stopped_by_a_cancel(team([agent("a", stuck)], runtime=runtime), stuck)
    await runtime.stop()


async def test_a_cancel_stops_a_run_during_which_sentry_started(sentry):
    def make(stuck):
        sentry()
        return team([PLACES["tool"](stuck)])

    stuck = Stuck()
    assert await is_stopped_by_a_cancel(in_a_function(make)(stuck), stuck)


async def test_the_hosts_task_groups_work_during_a_run(set_the_factory):
    async def child():
        with anyio.fail_after(30):
            await anyio.sleep(0)
        ended.append(True)

    set_the_factory()
    stuck, ended = Stuck(), []
    running = asyncio.create_task(run(agent("a", stuck), "Go."))
    await stuck.entered.wait()
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(child)
    finally:
        stuck.released.set()
        await running
    assert ended


@pytest.mark.parametrize("in_a_team", [False, True])
async def test_a_finished_task_is_let_go_during_the_run(in_a_team):
    class Block:
        pass

    async def read_block():
        block = Block()
        blocks.add(block)
        return block

    async def read_all(task: str) -> str:
        for _ in range(50):
            await asyncio.create_task(read_block())
        await asyncio.sleep(0)
        return f"{len(blocks)} are kept."

    blocks = weakref.WeakSet()
    reader = calling("read_all", tools=[read_all])
    result = await run(team([reader], max_turns=1) if in_a_team else reader, "Go.")
    assert result.messages[-1].content == "0 are kept."


async def test_the_loop_keeps_its_task_factory_during_a_run():
    async def look(task: str) -> str:
        return str(asyncio.get_running_loop().get_task_factory())

    assert (await run(calling("look", tools=[look]), "Go.")).messages[-1].content == "None"


@pytest.mark.parametrize("is_wrapped_by_the_host", [False, True])
async def test_runs_that_overlap_leave_the_loop_as_found(is_wrapped_by_the_host):
    loop = asyncio.get_running_loop()
    if is_wrapped_by_the_host:
        create_task = loop.create_task
        loop.create_task = lambda work, **options: create_task(work, **options)
    before = vars(loop).get("create_task")
    await asyncio.gather(run(agent(), "One."), run(team(), "Two."))
    assert vars(loop).get("create_task") is before
