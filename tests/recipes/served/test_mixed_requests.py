"""Seeded mixes of all requests, of kills and of freezes, on two real workers."""

import json
import random
import signal
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from loopback import completion
from shop import IMPATIENT
from support import posix_only
from workers import STREAM, until

COMMAND = (*IMPATIENT[:-1], "guarded:build")
GUARDED = """
import asyncio
from recipes.approvals import AssistantAgent
from state_persistence import choose_model

def note(ledger, order):
    with open(ledger, "a") as file:
        file.write(f"{order} ")

async def refund(order: str) -> str:
    note("starts", order)
    await asyncio.sleep(0.3)
    note("ends", order)
    return f"Did {order}."

async def mail(order: str) -> str:
    return await refund(order)

def build():
    return AssistantAgent(
        "clerk",
        choose_model(),
        tools=[refund, mail],
        needs_approval={"refund": True},
        runs_once=["mail"],
        reflect_on_tool_use=True,
        model_client_stream=True,
    )
"""
WEIGHTS = {
    "send": 9,
    "decide": 8,
    "retry": 5,
    "edit": 2,
    "stop": 3,
    "dismiss": 2,
    "kill": 1,
    "freeze": 1,
    "interrupt_a_tool": 1.5,
    "delete": 0.3,
}
FROZEN_FOR_ACTIONS = 4


def ledger(name):
    """How often the tools have noted each order in "starts" or in "ends"."""
    return Counter(Path(name).read_text().split() if Path(name).exists() else [])


class Model:
    """Takes its time, fails now and then, and calls the tool that a message names."""

    def __init__(self, seed):
        self.dice = random.Random(seed)

    def __call__(self, request):
        last = request["messages"][-1]
        time.sleep(self.dice.choice([0, 0.05, 0.3]))
        if self.dice.random() < 0.25:
            return 400, {"error": {"message": "Busy."}}
        if last["role"] == "user" and last["content"].startswith(("refund", "mail")):
            return completion(None, last["content"].partition("-")[0], order=last["content"])
        return completion(f"Answer {self.dice.random()}")


class Fleet:
    """Two workers, of which one may be frozen. A fault hits the worker that last took a request."""

    def __init__(self, launch):
        self.launch = launch
        self.awake = launch(2)
        self.busiest = self.awake[0]
        self.frozen = None
        self.actions_until_waking = 0

    def kill(self):
        self._take_one_out().kill()
        self.awake += self.launch(1)

    def freeze(self):
        self.wake()
        self.frozen = self._take_one_out()
        with closing(sqlite3.connect("sessions.db", timeout=60)) as db:
            db.execute("BEGIN EXCLUSIVE")  # A worker that froze with SQLite's lock would stop all.
            self.frozen.process.send_signal(signal.SIGSTOP)
            time.sleep(0.1)
        time.sleep(1.5)  # Its hold and its turns expire.
        self.actions_until_waking = FROZEN_FOR_ACTIONS

    def wake(self):
        if self.frozen:
            self.frozen.process.send_signal(signal.SIGCONT)
            self.awake.append(self.frozen)
            self.frozen = None

    def count_an_action(self):
        self.actions_until_waking -= 1
        if self.actions_until_waking < 0:
            self.wake()

    def _take_one_out(self):
        worker = self.busiest if self.busiest in self.awake else self.awake[0]
        self.awake.remove(worker)
        return worker


class Person:
    """Acts on one chat, and notes what it has sent and approved, and what it has given up."""

    def __init__(self, seed, fleet):
        self.dice = random.Random(seed)
        self.fleet = fleet
        self.count = 0
        self.outcomes = Counter()  # Of all its chats.
        self.start_a_chat()

    def start_a_chat(self):
        self.chat = self.worker().new()
        self.accepted = set()
        self.given_up = set()
        self.allowed_attempts = Counter()  # By order. A mail's first attempt needs no approval.

    def worker(self):
        return self.dice.choice(self.fleet.awake)

    def view(self):
        response = self.worker().get(self.chat)
        view = {"turns": [], "calls": [], "pending": [], **response.json()}
        turns = [message for turn in view["turns"] for message in turn["messages"]]
        view["said"] = [m["content"] for m in view["messages"] + turns if m["source"] == "user"]
        assert len(set(view["said"])) == len(view["said"]), "a message is there twice"
        assert self.accepted - self.given_up <= set(view["said"]), "a message is gone"
        return {**view, "version": response.headers["Chat-Version"]}

    def post(self, path, body=None):
        """Return whether the request was accepted. Its turn goes on after the client has left."""
        worker = self.fleet.busiest = self.worker()
        with worker.stream("POST", self.chat + path, json=body, headers=STREAM) as response:
            assert response.status_code in (200, 404, 409)
            return response.status_code == 200

    def send(self, view, verbs=("refund", "refund", "mail", "hello"), **edit):
        self.count += 1
        text = f"{self.dice.choice(verbs)}-{self.count}"
        if self.post("/messages", {"content": text, **edit}):
            self.accepted.add(text)
            self.allowed_attempts[text] = int(text.startswith("mail"))

    def edit(self, view):
        if places := [n for n, each in enumerate(view["messages"]) if each["source"] == "user"]:
            place = self.dice.choice(places)
            self.given_up |= self.accepted - {each["content"] for each in view["messages"][:place]}
            self.send(view, replaces=place, version=view["version"])

    def decide(self, view):
        for call in view["pending"]:
            approves = self.dice.random() < 0.8
            if self.post("/decisions", {"decisions": [{"id": call["id"], "approve": approves}]}):
                self.allowed_attempts[json.loads(call["arguments"])["order"]] += approves

    def retry(self, view):
        if turns := [turn for turn in view["turns"] if turn["can_retry"]]:
            turn = self.dice.choice(turns)
            if turn["is_an_edit"]:
                self.given_up |= {
                    m["content"] for t in view["turns"] if t is not turn for m in t["messages"]
                }
            for _ in range(2):
                self.post(f"/turns/{turn['id']}/retry")

    def dismiss(self, view):
        if view["turns"]:
            turn = self.dice.choice(view["turns"])
            if self.worker().delete(f"{self.chat}/turns/{turn['id']}").status_code == 204:
                self.given_up |= {message["content"] for message in turn["messages"]}

    def stop(self, view):
        assert self.worker().post(f"{self.chat}/stop").status_code == 204

    def kill(self, view):
        self.fleet.kill()

    def freeze(self, view):
        self.fleet.freeze()

    def interrupt_a_tool(self, view):
        """Ask for a guarded call, and kill or freeze its worker as soon as a tool starts."""
        view = until(self.view_at_rest)
        starts = ledger("starts")
        if view["pending"]:
            self.decide(view)
        else:
            self.send(view, verbs=["mail"])
        until(lambda: ledger("starts") != starts or self.view_at_rest())
        self.dice.choice([self.fleet.kill, self.fleet.freeze])()
        self.decide(until(self.view_at_rest))

    def delete(self, view):
        self.check_the_calls()
        self.worker().delete(self.chat)
        self.start_a_chat()

    def view_at_rest(self):
        view = self.view()
        is_under_way = any(turn["status"] in ("waiting", "running") for turn in view["turns"])
        return None if view.get("running") or is_under_way else view

    def settled_view(self):
        """Return the view if no turn is under way and no call waits. Stop a turn that waits."""
        view = self.view_at_rest()
        if view and view["pending"]:
            self.stop(view)
            return None
        return view

    def check_the_calls(self):
        """Compare the chat's calls with the tools' own ledgers."""
        self.fleet.wake()
        starts = ledger("starts")  # Before the view, since a worker that has woken may go on.
        view = until(self.settled_view)
        ends = ledger("ends")
        outcomes = {order: [] for order in self.allowed_attempts}
        for call in view["calls"]:
            order = view["messages"][call["position"] - 1]["content"]
            if call["tool"] or order.startswith("refund"):
                assert json.loads(call["arguments"]) == {"order": order}
            outcomes[order].append(call["outcome"])
            self.outcomes[call["outcome"]] += 1
        for order, listed in outcomes.items():
            attempts = len(listed) - listed.count("denied")
            assert starts[order] <= attempts <= self.allowed_attempts[order], (order, listed)
            assert listed.count("ran") <= ends[order], (order, listed)
            assert set(listed[:-1]) <= {"may_have_run"}, (order, listed)


@posix_only
@pytest.mark.parametrize("seed", [1, 2])
def test_a_mix_loses_no_message_and_no_attempt_of_a_guarded_call(database, launch, server, seed):
    Path("guarded.py").write_text(GUARDED)
    server.answer = Model(seed)
    fleet = Fleet(lambda count: launch(database, count, COMMAND))
    person = Person(seed, fleet)
    dice = random.Random(seed)
    for action in [*dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=80), "send", "kill"]:
        getattr(person, action)(person.view())
        fleet.count_an_action()
        time.sleep(dice.choice([0, 0.02, 0.2]))
    person.check_the_calls()
    assert person.outcomes["ran"], "the mix has to run a guarded tool"
