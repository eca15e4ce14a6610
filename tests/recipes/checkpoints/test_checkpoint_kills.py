"""A run that is killed at any step, and started again, sends the requests of one never stopped.

The test runs this file as a program, which forks so that each kill costs no new imports.
"""

import asyncio
import itertools
import json
import os
import signal
import sys
import zlib
from pathlib import Path

import pytest
from autogen_agentchat.conditions import FunctionalTermination
from autogen_agentchat.teams import SelectorGroupChat, Swarm
from stateful import coder, loop
from support import FakeModel, agent, posix_only, run, team, weather

from recipes.checkpoints import history, run_turns
from recipes.full_state import SocietyOfMindAgent


def members(model, handoffs=()):
    return [
        agent(name, model, tools=[weather], handoffs=[other for other in handoffs if other != name])
        for name in "abc"
    ]


TEAMS = {
    "round robin": lambda model, **options: team(members(model), **options),
    "selector": lambda model, **options: SelectorGroupChat(members(model), model, **options),
    "swarm": lambda model, **options: Swarm(members(model, "abc"), **options),
    "graph": loop,
    "code": lambda model, **options: team([coder("a", model), "b"], model, **options),
    "society": lambda model, **options: team(
        [SocietyOfMindAgent("a", team(model=model, max_turns=1), model), "b"], model, **options
    ),
}


def build(kind, model, max_turns):
    def is_last(messages):
        return kind != "graph" and zlib.crc32(messages[-1].to_text().encode()) % 5 == 0

    condition = FunctionalTermination(is_last)
    return TEAMS[kind](model, max_turns=max_turns, termination_condition=condition)


async def never_stopped(kind):
    """A task whose run is long enough to come back to each speaker, and the run's requests."""
    wanted = range(9, 10) if kind == "graph" else range(4, 6)  # For the graph, two rounds.
    for number in range(200):
        model, task = FakeModel(), f"Task {number}"
        result = await build(kind, model, 20).run(task=task)
        replies = [m for m in result.messages[1:] if m.type.endswith("Message")]
        if sum(m.source in "abcde" for m in replies) in wanted:
            return task, model.requests
    raise AssertionError("no task gives a run of that length")


async def go_on(kind, task, folder, record, fatal_step):
    """The program under test. A step is a model call, a yield, or either side of a rename."""
    steps = itertools.count()

    def step():
        if next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def between_steps(function):
        return lambda *args, **options: (step(), function(*args, **options), step())

    class Model(FakeModel):
        async def create(self, *args, **options):
            reply = await super().create(*args, **options)
            print(json.dumps([newest(folder), self.requests[-1]]), file=record, flush=True)
            step()
            return reply

    os.replace = between_steps(os.replace)
    task = None if history(folder) else task
    async for _ in run_turns(lambda: build(kind, Model(), 1), folder, task, keep=2):
        step()


def newest(folder):
    return [path.name for path in history(folder)[-1:]]


def attempt(kind, task, folder, fatal_step=None):
    """Whether the process was killed, and its requests, each with the checkpoint before it."""
    with open("requests", "w") as record:
        if not (pid := os.fork()):
            asyncio.run(go_on(kind, task, folder, record, fatal_step))
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0, [json.loads(line) for line in Path("requests").read_text().splitlines()]


def kill_at_each_step(kind):
    task, expected = asyncio.run(never_stopped(kind))
    for step in itertools.count():
        folder = f"run{step}"
        killed, before = attempt(kind, task, folder, step)
        # Only the turn that began at the newest checkpoint may run again.
        saved = [request for checkpoint, request in before if checkpoint != newest(folder)]
        _, after = attempt(kind, task, folder)
        assert saved + [request for _, request in after] == expected, step
        if not killed:
            return step


@posix_only
@pytest.mark.parametrize("kind", TEAMS)
def test_a_run_killed_at_each_step_goes_on_exactly(kind):
    done = run("-W", "error::UserWarning", "-W", "ignore::DeprecationWarning", __file__, kind)
    assert done.stderr == "" and int(done.stdout) >= 16


if __name__ == "__main__":
    print(kill_at_each_step(sys.argv[1]))
