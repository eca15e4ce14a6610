"""A cancel stops the turn wherever it is, and nothing of the turn is stored."""

import asyncio

import pytest
from autogen_agentchat.teams import SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import CancellationToken, FunctionCall
from autogen_core.models import AssistantMessage, UserMessage
from filelock import FileLock
from stateful import Basket, full_agent
from support import FakeModel, agent, scripted, team

from recipes.checkpoints import history, run_turns
from recipes.full_state import SocietyOfMindAgent
from recipes.long_history import RecentTurns


class Stuck(FakeModel):
    """A model and a tool that ignore the token, and wait until they are cancelled."""

    def __init__(self):
        super().__init__()
        self.entered, self.cancelled = asyncio.Event(), False

    async def wait(self, task: str = "") -> str:
        self.entered.set()
        try:
            await asyncio.sleep(5)
        except asyncio.CancelledError:
            self.cancelled = True
            raise
        return "It ran to its end."

    async def create(self, messages, **options):
        await self.wait()
        return await super().create(messages, **options)


def calling(name, **options):
    return full_agent("a", scripted([FunctionCall("c", '{"task": "Go."}', name)]), **options)


def summarizing(stuck):
    context = RecentTurns(1, stuck)
    context._messages = [
        UserMessage(content="Old.", source="user"),
        AssistantMessage(content="Old.", source="deep"),
    ]
    return agent("deep", model_context=context)


def in_a_workbench(stuck):
    basket = Basket("put")
    basket.call_tool = lambda **_: stuck.wait()
    return calling("put", workbench=basket)


PLACES = {
    "model": lambda stuck: agent("a", stuck),
    "tool": lambda stuck: calling("wait", tools=[stuck.wait]),
    "workbench": in_a_workbench,
    "summarizer": summarizing,
    "selector": lambda stuck: SelectorGroupChat([agent("x"), agent("y")], stuck, max_turns=1),
    "nested team": lambda stuck: team([calling("wait", tools=[stuck.wait])], name="inner"),
    "society": lambda stuck: SocietyOfMindAgent("s", team([summarizing(stuck)]), FakeModel()),
    "agent tool": lambda stuck: calling("deep", tools=[AgentTool(summarizing(stuck))]),
    "team tool": lambda stuck: calling("t", tools=[TeamTool(team([summarizing(stuck)]), "t", ".")]),
}


async def run(build, **options):
    return [result async for result in run_turns(build, "run", "Begin.", limit=1, **options)]


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("place", PLACES)
async def test_a_cancel_reaches_whatever_is_running(place, by_token, caplog):
    stuck, token, before = Stuck(), CancellationToken(), asyncio.all_tasks()
    options = {"cancellation_token": token} if by_token else {}
    running = asyncio.create_task(run(lambda: team([PLACES[place](stuck)], max_turns=1), **options))
    await asyncio.wait_for(stuck.entered.wait(), 3)
    (token if by_token else running).cancel()
    with pytest.raises(asyncio.CancelledError):
        await running

    assert stuck.cancelled and history("run") == []
    assert asyncio.all_tasks() == before and caplog.text == ""
    assert len(await run(lambda: team(max_turns=1))) == 1  # The lock is free.


async def test_a_cancel_at_any_step_of_the_event_loop_starts_no_tool_afterwards():
    for steps in range(1000):
        stuck = Stuck()
        member = calling("wait", tools=[stuck.wait])
        running = asyncio.create_task(run(lambda member=member: team([member], max_turns=1)))
        for _ in range(steps):
            await asyncio.sleep(0)
        was_in_the_tool = stuck.entered.is_set()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert stuck.cancelled == stuck.entered.is_set() and history("run") == []
        if was_in_the_tool:
            return
    pytest.fail("the tool was never reached")


async def test_a_token_also_ends_the_wait_for_the_lock():
    await run(lambda: team(max_turns=1))
    with FileLock("run/checkpoints.lock"), pytest.raises(asyncio.CancelledError):
        token = CancellationToken()
        asyncio.get_running_loop().call_later(0.05, token.cancel)
        await run(pytest.fail, cancellation_token=token)
