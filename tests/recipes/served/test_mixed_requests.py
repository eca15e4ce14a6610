"""Seeded mixes of all requests and of kills, on two real workers."""

import json
import random
import time
from pathlib import Path

import pytest
from loopback import completion
from shop import IMPATIENT, refunds
from support import posix_only
from workers import STREAM, until

COMMAND = (*IMPATIENT[:-1], "guarded:build")
GUARDED = """
import asyncio
import shop
from recipes.approvals import AssistantAgent
from state_persistence import choose_model

async def refund(order: str) -> str:
    done = await shop.refund(order)
    await asyncio.sleep(0.2)
    return done

def build():
    options = {"needs_approval": {"refund": True}, "reflect_on_tool_use": True}
    options["model_client_stream"] = True
    return AssistantAgent("clerk", choose_model(), tools=[refund], **options)
"""
WEIGHTS = {
    "send": 9,
    "decide": 8,
    "retry": 5,
    "edit": 2,
    "stop": 3,
    "dismiss": 2,
    "kill": 1,
    "delete": 0.3,
}


class Model:
    """Takes its time, fails now and then, and refunds the order of each message that names one."""

    def __init__(self, seed):
        self.dice = random.Random(seed)

    def __call__(self, request):
        last = request["messages"][-1]
        time.sleep(self.dice.choice([0, 0.05, 0.3]))
        if self.dice.random() < 0.25:
            return 400, {"error": {"message": "Busy."}}
        if last["role"] == "user" and last["content"].startswith("refund"):
            return completion(None, "refund", order=last["content"])
        return completion(f"Answer {self.dice.random()}")


class Person:
    """Acts on one chat, and notes which of its messages were accepted and which it gave up."""

    def __init__(self, seed, workers, launch):
        self.dice, self.workers, self.launch = random.Random(seed), workers, launch
        self.count = 0
        self.start_a_chat()

    def start_a_chat(self):
        self.chat, self.accepted, self.given_up = self.worker().new(), set(), set()

    def worker(self):
        return self.dice.choice(self.workers)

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
        with self.worker().stream("POST", self.chat + path, json=body, headers=STREAM) as response:
            assert response.status_code in (200, 404, 409)
            return response.status_code == 200

    def send(self, view, **edit):
        self.count += 1
        text = f"{self.dice.choice(['refund', 'hello'])}-{self.count}"
        if self.post("/messages", {"content": text, **edit}):
            self.accepted.add(text)

    def edit(self, view):
        if places := [n for n, each in enumerate(view["messages"]) if each["source"] == "user"]:
            place = self.dice.choice(places)
            self.given_up |= self.accepted - {each["content"] for each in view["messages"][:place]}
            self.send(view, replaces=place, version=view["version"])

    def decide(self, view):
        for call in view["pending"]:
            approves = not call["may_have_run"] and self.dice.random() < 0.85
            self.post("/decisions", {"decisions": [{"id": call["id"], "approve": approves}]})

    def retry(self, view):
        if turns := [turn for turn in view["turns"] if turn["can_retry"]]:
            turn = self.dice.choice(turns)
            if turn["position"] < len(view["messages"]):  # It may be an edit.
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
        self.workers.pop(self.dice.randrange(2)).kill()
        self.workers += self.launch()

    def delete(self, view):
        self.check_the_calls()
        self.worker().delete(self.chat)
        Path("refunds").write_text("")
        self.start_a_chat()

    def check_the_calls(self):
        def is_at_rest():
            view = self.view()
            if view["pending"]:
                self.stop(view)
            is_busy = view.get("running") or {t["status"] for t in view["turns"]} & {
                "waiting",
                "running",
            }
            return None if is_busy or view["pending"] else view

        calls = until(is_at_rest)["calls"]
        listed = [json.loads(c["arguments"])["order"] for c in calls if c["outcome"] != "denied"]
        assert len(set(refunds())) == len(refunds()) and len(set(listed)) == len(listed)
        assert set(refunds()) <= set(listed)


@posix_only
@pytest.mark.parametrize("seed", [1, 2])
def test_no_message_is_lost_and_no_guarded_tool_runs_twice(database, launch, server, seed):
    Path("guarded.py").write_text(GUARDED)
    server.answer = Model(seed)
    person = Person(seed, launch(database, 2, COMMAND), lambda: launch(database, 1, COMMAND))
    dice, ran = random.Random(seed), 0
    for action in [*dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=80), "send", "kill"]:
        getattr(person, action)(person.view())
        time.sleep(dice.choice([0, 0.02, 0.2]))
        ran = max(ran, len(refunds()))
    person.check_the_calls()
    assert ran, "the mix has to approve a refund"
