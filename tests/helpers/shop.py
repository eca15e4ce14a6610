"""A swarm for --build, whose tool counts its runs in a file, and waits while `closed` exists."""

import asyncio
import os
import time
from pathlib import Path

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import HandoffTermination, TextMessageTermination
from autogen_agentchat.teams import Swarm
from loopback import completion

from state_persistence import choose_model

BUILD = ("-m", "recipes.web_service", "--build", "shop:build")
# The same, with holds that expire sooner, and a clock that is an hour ahead of the database's.
IMPATIENT = (
    "-c",
    """
import runpy, time
from unittest import mock
from recipes._database import hold_renewal
mock.patch.multiple(hold_renewal, HOLD_SECONDS=1.5, RENEW_SECONDS=0.2).start()
time.time = lambda now=time.time: now() + 3600
runpy.run_module("recipes.web_service", run_name="__main__")
""",
    *BUILD[2:],
)


async def refund(order: str) -> str:
    with open("refunds", "a") as file:
        print(order, file=file)
    deadline = time.monotonic() + 60
    while os.path.exists("closed") and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    return f"Refunded {order}." + "." * 3_000_000 * (order == "huge")


def refunds():
    return Path("refunds").read_text().split() if os.path.exists("refunds") else []


def build():
    options = {"tools": [refund], "handoffs": ["user"], "model_client_stream": True}
    stop = HandoffTermination("user") | TextMessageTermination("clerk")
    clerk = AssistantAgent("clerk", choose_model(), **options)
    return Swarm([clerk], termination_condition=stop, max_turns=1)


def clerk(request):
    """The model. It asks before a refund that is wanted, and makes one that is ordered."""
    *earlier, last = [m["content"] for m in request["messages"] if m["role"] == "user"]
    verb, _, order = last.partition(" ")
    if verb == "want":
        return completion(f"May I refund {order}?", "transfer_to_user")
    if verb == "yes":
        return completion(None, "refund", order=earlier[-1].split()[-1])
    return completion("One moment.", "refund", order=order) if order else completion("Hello there.")
