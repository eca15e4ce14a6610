"""Which tasks end with a run that has failed."""

import asyncio

import pytest
from autogen_core import SingleThreadedAgentRuntime
from stuck import Stuck, calling
from support import agent, team

from recipes.approvals import run


async def fail_after_starting(job, stuck):
    """Let a tool start the job, and the model fail after that. Return the job's task."""
    tasks = []

    async def start(task: str) -> str:
        tasks.append(asyncio.create_task(job()))
        await stuck.entered.wait()
        return "Started."

    with pytest.raises(ValueError, match="No more mock responses"):
        await run(calling("start", tools=[start], reflect_on_tool_use=True), "Go.")
    return tasks[0]


@pytest.mark.parametrize("kind", ["token", "cancellation_token", "agent"])
async def test_a_tools_background_job_is_left_alone(kind):
    async def with_token(token=None):
        await stuck.wait()

    async def with_cancellation_token(cancellation_token=None):
        await stuck.wait()

    stuck = Stuck()
    jobs = {
        "token": with_token,
        "cancellation_token": with_cancellation_token,
        "agent": lambda: calling("wait", tools=[stuck.wait]).run(task="Go."),
    }
    task = await fail_after_starting(jobs[kind], stuck)
    await asyncio.sleep(0.02)
    assert not task.done() and not stuck.cancelled
    task.cancel()


async def test_a_job_that_runs_a_team_is_stopped():
    stuck = Stuck()
    task = await fail_after_starting(lambda: team([agent("a", stuck)]).run(task="Go."), stuck)
    assert stuck.cancelled
    await asyncio.gather(task, return_exceptions=True)


async def cancelled_run(target, stuck):
    running = asyncio.create_task(run(target, "Go."))
    await stuck.entered.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    return stuck.cancelled


async def test_a_stop_reaches_the_tool_of_an_agent_that_a_tool_waits_for():
    async def ask(task: str) -> str:
        return str(await asyncio.gather(calling("wait", tools=[stuck.wait]).run(task=task)))

    stuck = Stuck()
    assert await cancelled_run(calling("ask", tools=[ask]), stuck)


async def test_a_stop_reaches_a_team_on_a_runtime_that_was_started_earlier():
    (runtime := SingleThreadedAgentRuntime()).start()
    stuck = Stuck()
    assert await cancelled_run(team([agent("a", stuck)], runtime=runtime), stuck)
    await runtime.stop()


async def test_the_loops_own_task_factory_is_used_and_comes_back():
    def factory(loop, work, **options):
        made.append(work)
        return asyncio.Task(work, loop=loop, **options)

    made, loop = [], asyncio.get_running_loop()
    loop.set_task_factory(factory)
    await asyncio.gather(run(team(), "One."), run(agent(), "Two."))
    assert len(made) > 10 and loop.get_task_factory() is factory
