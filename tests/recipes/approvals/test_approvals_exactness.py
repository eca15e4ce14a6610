"""After any number of pauses, a run is that of AutoGen's own agent whose tool waited in-process."""

import asyncio
import json
import random

import pytest
from autogen_agentchat import agents, conditions
from autogen_agentchat.messages import HandoffMessage
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall
from autogen_core.memory import ListMemory, MemoryContent
from support import FakeModel, agent, result

from recipes import approvals
from recipes.approvals import WAITING, approve, deny, is_unfinished, pending, run, run_stream
from recipes.long_history import RecentTurns
from state_persistence import restore, snapshot

KINDS = ["agent", "round robin", "selector", "swarm"]
TASKS = ["First.", "Second.", "Third."]


class Caller(FakeModel):
    """Makes several calls in a reply, with ids that repeat."""

    async def create(self, messages, *, tools=(), **options):
        reply = await super().create(messages, tools=tools, **options)
        if isinstance(reply.content, str):
            return reply
        dice = random.Random(json.dumps(self.requests[-1]))
        names = [name for name in self.requests[-1]["tools"] if name in ("pay", "mail", "note")]
        chosen = dice.choices(names, k=dice.randint(1, 3))
        others = [name for name in self.requests[-1]["tools"] if name not in names]
        chosen += dice.sample(others, dice.randint(0, min(1, len(others))))
        arguments = [json.dumps({"task": str(dice.randrange(1000))}) for _ in chosen]
        calls = [
            FunctionCall(dice.choice("ab"), text, name)
            for text, name in zip(arguments, chosen, strict=True)
        ]
        return result(calls, reply.thought)


def must_ask(arguments):
    return int(arguments["task"]) > 200


def is_denied(task):
    return int(task) % 3 == 0


class Scene:
    """With `waiters`, it builds the oracle, whose tool puts a future there and awaits it."""

    def __init__(self, kind, seed, waiters=None):
        self.kind, self.seed, self.waiters = kind, seed, waiters
        self.model, self.effects = Caller(), []

    def build(self):
        dice = random.Random(f"{self.kind} {self.seed}")
        if self.kind == "agent":
            return self.member(dice, "ann", dice.choice([None, ["user"]]))
        names = ["ann", "bob", "cy"][: dice.randint(2, 3)]
        targets = [*names, "user"] if self.kind == "swarm" else []
        members = [self.member(dice, n, [t for t in targets if t != n]) for n in names]
        stop = dice.choice(
            [
                conditions.MaxMessageTermination(dice.randint(2, 5)),
                conditions.MaxMessageTermination(dice.randint(4, 12), include_agent_event=True),
                conditions.TokenUsageTermination(dice.randint(4, 12)),
                conditions.FunctionCallTermination("mail") & conditions.MaxMessageTermination(3),
            ]
        )
        stop |= conditions.HandoffTermination("user")
        options = {"termination_condition": stop, "max_turns": dice.randint(2, 5)}
        if self.kind == "selector":
            return SelectorGroupChat(members, self.model, **options)
        return (Swarm if self.kind == "swarm" else RoundRobinGroupChat)(members, **options)

    def member(self, dice, name, handoffs):
        memory = ListMemory()

        async def note(task: str) -> str:
            self.effects.append((name, task))
            if int(task) % 7 == 0:
                raise ValueError(f"No {task}.")
            await memory.add(MemoryContent(content=task, mime_type="text/plain"))
            return f"Did {task}."

        async def mail(task: str) -> str:
            return await note(task)

        async def pay(task: str) -> str:
            if self.waiters is not None and must_ask({"task": task}):
                self.waiters.append(decided := asyncio.Future())
                await decided
                if is_denied(task):
                    raise ValueError("The person denied this call. Too much.")
            return await note(task)

        spy = AgentTool(agent("spy", self.model))
        options = {
            "tools": [pay, mail, note, *dice.choice([[], [], [spy]])],
            "handoffs": handoffs,
            "memory": [memory],
            "reflect_on_tool_use": dice.choice([True, False]),
            "max_tool_iterations": dice.randint(1, 3),
            "model_client_stream": dice.choice([True, False]),
            "model_context": dice.choice([None, RecentTurns(2, self.model)]),
        }
        if self.waiters is not None:
            return agents.AssistantAgent(name, self.model, **options)
        guards = {"needs_approval": {"pay": must_ask}, "runs_once": ["mail"]}
        return approvals.AssistantAgent(name, self.model, **options, **guards)

    def task(self, text, said):
        if self.kind == "swarm" and said and said[-1][0] == "HandoffMessage":
            return HandoffMessage(source="user", target="ann", content=text)
        return text

    def to_decide(self, waiting):
        """All at once, or the last one first."""
        return waiting[:] if self.seed % 2 else waiting[-1:]


def words(messages):
    return [(message.type, message.source, message.to_text()) for message in messages]


async def never_paused(scene):
    target, outcomes, said = scene.build(), [], []
    for text in TASKS:
        running = asyncio.create_task(target.run(task=scene.task(text, said)))
        while not running.done():
            for _ in range(60 if scene.waiters else 0):  # Until only the waiters are left.
                await asyncio.sleep(0)
            for waiter in scene.to_decide(scene.waiters):
                scene.waiters.remove(waiter)
                waiter.set_result(None)
            await asyncio.sleep(0)
        outcomes.append((running.result().stop_reason, said := words(running.result().messages)))
    return outcomes


async def paused(scene):
    async def go(task=None):
        if scene.seed % 3:
            return await run(target, task)
        return [item async for item in run_stream(target, task)][-1]

    target, outcomes, said, pauses = scene.build(), [], [], 0
    for text in TASKS:
        last = await go(scene.task(text, said))
        said = words(last.messages)
        while last.stop_reason == WAITING:
            pauses += 1
            if scene.seed % 5:  # Else it goes on in the same objects.
                data, target = await snapshot(target), scene.build()
                await restore(target, data)
            for call in scene.to_decide(pending(target)):
                if is_denied(json.loads(call.arguments)["task"]):
                    deny(target, call.id, reason="Too much.")
                else:
                    approve(target, call.id)
            said += words((last := await go()).messages)
        assert not is_unfinished(target)
        outcomes.append((last.stop_reason, said))
    return outcomes, pauses


@pytest.mark.parametrize("kind", KINDS)
async def test_the_requests_the_messages_and_the_stop_reason_are_the_oracles(kind):
    pauses = 0
    for seed in range(15):
        oracle, ours = Scene(kind, seed, waiters=[]), Scene(kind, seed)
        outcomes, count = await paused(ours)
        assert outcomes == await never_paused(oracle), seed
        assert ours.model.requests == oracle.model.requests, seed
        assert ours.effects == oracle.effects, seed
        pauses += count
    assert pauses > 15
