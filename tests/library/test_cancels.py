"""Nothing starts after a cancel, at whichever step of the event loop it comes."""

import asyncio
import json

import pytest
from autogen_agentchat.teams import MagenticOneGroupChat, SelectorGroupChat
from autogen_core import CancellationToken
from stuck import Stuck, calling
from support import FakeModel, agent, result, team

from recipes import approvals
from state_persistence import snapshot


class WithLedgers(FakeModel):
    async def create(self, messages, *, json_output=None, **options):
        reply = await super().create(messages, **options)
        return result(ledger()) if json_output else reply


def ledger():
    answers = {"is_request_satisfied": False, "is_progress_being_made": True, "is_in_loop": False}
    answers |= {"instruction_or_question": "Go on.", "next_speaker": "a"}
    return json.dumps({name: {"answer": value, "reason": "."} for name, value in answers.items()})


TARGETS = {
    "agent": lambda model: agent("a", model),
    "round robin": lambda model: team("ab", model, max_turns=2),
    "nested team": lambda model: team([team("ab", model, 1, name="inner"), "c"], model, 2),
    "selector": lambda model: SelectorGroupChat(
        [agent(name, model) for name in "abc"], model, max_turns=2
    ),
    "magentic-one": lambda model: MagenticOneGroupChat([agent("a", model)], model, max_turns=1),
    "approvals": lambda model: team([approvals.AssistantAgent("a", model), "b"], model, 2),
}


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("make", TARGETS.values(), ids=TARGETS)
async def test_no_model_is_asked_after_a_cancel_and_the_task_is_kept_whole_or_not_at_all(
    make, by_token, caplog
):
    for steps in range(1000):
        model, token = WithLedgers(), CancellationToken()
        target = make(model)
        running = asyncio.create_task(approvals.run(target, "The task.", cancellation_token=token))
        for _ in range(steps):
            await asyncio.sleep(0)
        if running.done():
            assert model.requests and running.result()
            return
        asked = len(model.requests)
        (token if by_token else running).cancel()
        await asyncio.wait([running])
        assert len(model.requests) == asked and caplog.text == "", steps

        if not isinstance(target, MagenticOneGroupChat):
            members = json.loads(await snapshot(target)).get("agent_states", {}).values()
            assert len({"The task." in json.dumps(each) for each in members}) <= 1, steps
    pytest.fail("the run never ended")


@pytest.mark.parametrize("in_a_team", [False, True])
async def test_a_team_that_a_tool_runs_without_the_token_stops_too(in_a_team):
    stuck, before = Stuck(), asyncio.all_tasks()

    async def research(task: str) -> str:
        return str(await team("xy", stuck, max_turns=20).run(task=task))

    boss = calling("research", tools=[research])
    running = asyncio.create_task(approvals.run(team([boss]) if in_a_team else boss, "Go."))
    await asyncio.wait_for(stuck.entered.wait(), 30)
    running.cancel()
    await asyncio.wait([running], timeout=4)
    assert running.cancelled() and stuck.cancelled and stuck.requests == []
    assert asyncio.all_tasks() == before
