"""A clerk with guarded tools, and a model that makes the calls which the last task names."""

import asyncio
import json

import pytest
from autogen_core import FunctionCall
from support import FakeModel, result, team

from recipes.approvals import (
    AssistantAgent,
)


class Desk(FakeModel):
    """The task "refund:A1 mail:B2" makes two calls. `ran` lists the tools' runs."""

    def __init__(self):
        super().__init__()
        self.ran, self.fails = [], False  # It fails after a tool, if at all.
        self.entered, self.gate = asyncio.Event(), asyncio.Event()

    async def create(self, messages, **options):
        self.requests.append([message.model_dump() for message in messages])
        last = messages[-1].content
        if isinstance(last, list):
            if self.fails:
                raise ConnectionError("The model is down.")
            return result(" ".join(each.content for each in last))
        wanted = [word.split(":") for word in last.split() if ":" in word]
        calls = [FunctionCall("c", json.dumps({"order": order}), name) for name, order in wanted]
        return result(calls or "Hello.")

    async def refund(self, order: str) -> str:
        self.ran.append(order)
        if order == "slow":
            self.entered.set()
            await self.gate.wait()
        if order.startswith("bad"):
            raise ValueError(f"No {order}.")
        return f"Did {order}."

    async def mail(self, order: str) -> str:
        return await self.refund(order)

    async def look(self, order: str) -> str:
        return await self.refund(order)

    def clerk(self, **options):
        defaults = {
            "tools": [self.refund, self.mail, self.look],
            "needs_approval": {"refund": True},
            "runs_once": ["mail"],
            "reflect_on_tool_use": True,
        }
        return AssistantAgent("clerk", self, **defaults | options)

    def team(self, **options):
        return team([self.clerk(**options), "critic"], self, max_turns=2)


both = pytest.mark.parametrize("make", [Desk.clerk, Desk.team])


def reply(result):
    return [message.to_text() for message in result.messages if message.source == "clerk"][-1]


def results(desk):
    """The last results of tools that the model was sent."""
    lists = [m["content"] for request in desk.requests for m in request if "Result" in m["type"]]
    return [(each["content"], each["is_error"]) for each in lists[-1]]
