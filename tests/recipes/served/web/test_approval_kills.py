"""Real workers with a guarded refund, killed at each step of its turn. The runs are counted."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from loopback import completion
from shop import IMPATIENT, refunds
from support import posix_only
from workers import until

pytestmark = posix_only
GUARDED = (*IMPATIENT[:-1], "doomed:build")
DOOMED = """
import os, signal
import shop
from autogen_agentchat.teams import RoundRobinGroupChat
from recipes._database.writer import Writer
from recipes.approvals import AssistantAgent
from state_persistence import choose_model

def reach(step):
    steps.append(step)
    if f"{step} {steps.count(step)}" == os.getenv("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)

async def save(*arguments, **options):
    reach("before save")
    await real_save(*arguments, **options)
    reach("after save")

async def refund(order: str) -> str:
    done = await shop.refund(order)
    reach("tool")
    return done

def build():
    guards = {"needs_approval": {"refund": lambda arguments: arguments["order"] == "big"}}
    clerk = AssistantAgent("clerk", model, tools=[refund], reflect_on_tool_use=True, **guards)
    return RoundRobinGroupChat([clerk], max_turns=1)

steps, real_save, Writer.save, model = [], Writer.save, save, choose_model()
"""


def model(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return completion(last["content"])
    return completion(None, "refund", order=last["content"])


@pytest.fixture(autouse=True)
def doomed(server):
    server.answer = model
    Path("doomed.py").write_text(DOOMED)


# The saves are: before the tool, after it, and at the end of the turn.
STEPS = [
    ("before save 1", 0, False),
    ("after save 1", 0, True),
    ("tool 1", 1, True),
    ("before save 2", 1, True),
    ("after save 2", 1, False),
    ("before save 3", 1, False),
    ("after save 3", 1, False),
]


@pytest.mark.parametrize(("step", "runs", "is_in_doubt"), STEPS)
def test_after_a_kill_a_retry_never_runs_the_tool_again(database, launch, step, runs, is_in_doubt):
    def send(worker):
        return worker.decide(chat, id, key="k") if id else worker.say(chat, order, "k")

    [heir] = launch(database, 1, GUARDED)
    for order in ("big", "small"):  # After a decision, and within a message's own turn.
        [worker] = launch(database, 1, GUARDED, KILL_AT=step)
        chat = heir.new()
        id = heir.say(chat, order).json()["pending"][0]["id"] if order == "big" else None
        with pytest.raises(httpx.TransportError):
            send(worker)
        assert refunds().count(order) == runs

        answer = send(heir).json()
        if is_in_doubt:
            [call] = answer["pending"]
            assert call["may_have_run"] and call["id"] != id and refunds().count(order) == runs
            answer = heir.decide(chat, call["id"], approve=not runs).json()
        expected = "This call was interrupted" if is_in_doubt and runs else f"Refunded {order}."
        assert answer["reply"].startswith(expected) and send(heir).json() == answer
        assert refunds().count(order) == 1 and heir.said(chat) == [order]


def test_a_killed_turn_is_running_until_its_hold_expires_and_a_stop_then_ends_it(database, launch):
    one, two = launch(database, 2, GUARDED)
    Path("closed").touch()
    ThreadPoolExecutor(1).submit(one.say, chat := one.new(), "small", "k")
    until(refunds)
    assert two.get(chat).json()["running"] is True
    one.kill()
    os.unlink("closed")
    assert until(lambda: two.get(chat).json().get("pending"))[0]["may_have_run"]
    assert two.post(f"{chat}/stop").status_code == 204
    assert two.say(chat, "small", "k").status_code == 409
    assert two.say(chat, "other").json() == {"reply": "Refunded other."}
