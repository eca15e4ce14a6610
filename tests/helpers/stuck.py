"""A run that is stuck, in each place where a cancel has to reach it."""

import asyncio
from contextlib import suppress

from autogen_agentchat.teams import SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import FunctionCall
from autogen_core.models import AssistantMessage, UserMessage
from stateful import Basket, full_agent
from support import FakeModel, agent, scripted, team

from recipes.full_state import SocietyOfMindAgent
from recipes.long_history import RecentTurns


class Stuck(FakeModel):
    """A model and a tool that ignore the token, and wait until they are cancelled."""

    def __init__(self):
        super().__init__()
        self.entered, self.cancelled = asyncio.Event(), False
        self.released = asyncio.Event()

    async def wait(self, task: str = "") -> str:
        self.entered.set()
        try:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.released.wait(), 5)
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
