"""What a person can do with an unfinished turn."""

from autogen_agentchat.base import ChatAgent, Team
from autogen_core.models import FunctionExecutionResultMessage

from state_persistence import StateError

from .checks import block_of, check_idle
from .steps import Call, unfinished_agents
from .teams import end_the_turn

_ABANDONED = "This call was not run, because the turn was abandoned."


def waiting_call(target: ChatAgent | Team, id: str) -> Call:
    check_idle(target)
    for agent in unfinished_agents(target):
        calls: list[Call] = agent.step.with_status("waiting")
        if call := next((call for call in calls if call.id == id), None):
            return call
    raise StateError(f"no call waits under the id {id!r}. An id is good for one decision.")


def deny_call(call: Call, reason: str) -> None:
    reason.encode()  # Raises for half an emoji, which no later request could carry.
    call.refuse(f"The person denied this call. {reason}".strip())


async def abandon_turn(target: ChatAgent | Team) -> None:
    check_idle(target)
    for agent in unfinished_agents(target):
        block_of(target)
        step = agent.step
        for call in step.calls:  # A handoff has its result early, but it happens only at the end.
            if call.status != "done" or call.request.name in agent._handoffs:
                call.refuse(_ABANDONED)
        results = FunctionExecutionResultMessage(content=step.results())
        await agent.model_context.add_message(results)
        agent.step = None
        if isinstance(target, Team):
            await end_the_turn(target, agent.name, step.heard)
