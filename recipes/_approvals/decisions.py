"""What a person can do with an unfinished turn."""

import json

from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat
from autogen_core.models import FunctionExecutionResult, FunctionExecutionResultMessage

from _state_persistence.autogen_internals.runs import restart_at
from _state_persistence.autogen_internals.teams import unread_by
from _state_persistence.documents import METADATA_FIELD, UNFINISHED_FIELD
from _state_persistence.errors import StateError
from _state_persistence.text import reject_lone_surrogates, to_json

from .._shared.states import unfinished_states
from .checks import check_idle, store_of
from .steps import Call, Step, unfinished_agents

# More than these can fill a model's context window, and each later turn would then fail.
MAX_REASON_CHARACTERS = 2_000
_MAX_RESULT_CHARACTERS = 10_000
_ABANDONED = "This call was not run, because the turn was abandoned."


def waiting_call(target: ChatAgent | Team, id: str) -> Call:
    check_idle(target)
    for agent in unfinished_agents(target):
        calls: list[Call] = agent.step.with_status("waiting")
        if call := next((call for call in calls if call.id == id), None):
            return call
    raise StateError(f"no call waits under the id {id!r}. An id is good for one decision.")


def deny_call(call: Call, reason: str) -> None:
    """Give the call an error as its result. Raise ValueError for a reason that cannot be sent."""
    if len(reason) > MAX_REASON_CHARACTERS:
        limit = f"the limit of {MAX_REASON_CHARACTERS:,}"
        raise ValueError(f"the reason has {len(reason):,} characters, which is over {limit}")
    reject_lone_surrogates(reason)
    call.refuse(f"The person denied this call. {reason}".strip())


async def abandon_turn(target: ChatAgent | Team) -> None:
    """Give each open call a result, and end the turn with no model call."""
    check_idle(target)
    for agent in unfinished_agents(target):
        store_of(target)
        step = agent.step
        await agent.model_context.add_message(_last_results(step))
        agent.step = None
        if isinstance(target, BaseGroupChat):
            unread = await unread_by(target, agent.name)
            del unread[: step.heard]  # The agent's context has these.
            await restart_at(target, agent.name)


def abandon_in_the_snapshot(data: bytes) -> bytes:
    """Do the same to a snapshot, for when no agent can load its unfinished turn."""
    document = json.loads(data)
    for name, state in unfinished_states(document).items():
        turn = state[UNFINISHED_FIELD]
        step = Step.model_validate(turn["step"])
        turn["llm_context"]["messages"].append(_last_results(step).model_dump())
        state.update(type="AssistantAgentState", llm_context=turn["llm_context"])
        state[UNFINISHED_FIELD] = None
        if seats := document.get("agent_states"):
            del seats[name]["message_buffer"][: step.heard]
            [manager] = [each for each in seats.values() if "message_thread" in each]
            place = document[METADATA_FIELD]["setup"][0]["participants"].index(name)
            restart = {"current_turn": 0, "next_speaker_index": place, "previous_speaker": None}
            manager.update({field: restart[field] for field in restart if field in manager})
    return to_json(document)


def _last_results(step: Step) -> FunctionExecutionResultMessage:
    for call in step.calls:
        if call.status != "done" or call.is_handoff:
            call.refuse(_ABANDONED)
    return FunctionExecutionResultMessage(content=list(map(_cut, step.results())))


def _cut(result: FunctionExecutionResult) -> FunctionExecutionResult:
    """Shorten a long result. No model has accepted it, and its length may be why the turn broke."""
    if (length := len(result.content)) <= _MAX_RESULT_CHARACTERS:
        return result
    note = f"\n[This result had {length:,} characters. It was cut when the turn was abandoned.]"
    text = result.content[: _MAX_RESULT_CHARACTERS - len(note)] + note
    return result.model_copy(update={"content": text})
