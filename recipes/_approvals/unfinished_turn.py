"""An unfinished turn, and what a person can do with it: decide its calls, or abandon it.

It is kept as one step, which is a reply of the model that calls tools.
"""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from autogen_core import FunctionCall
from autogen_core.models import FunctionExecutionResult, FunctionExecutionResultMessage
from pydantic import BaseModel, Field, NonNegativeInt

from _state_persistence.autogen_internals.pausing import ToolLoopAgent, restart_at
from _state_persistence.autogen_internals.teams import unread_by
from _state_persistence.block import Block
from _state_persistence.errors import StateError
from _state_persistence.live_tree import Node
from _state_persistence.repair import reject_lone_surrogates
from _state_persistence.saved_tree import parse, to_json

WAITING = "A tool call waits for approval."
_HANDOFF = "transfer_to_"
_DENIED = "The person denied this call."
_INTERRUPTED = "This call was interrupted, and may have taken effect."
_ABANDONED = "This call was not run, because the turn was abandoned."
# More than these can fill a model's context window, and each later turn would then fail.
MAX_REASON_CHARACTERS = 2_000
_MAX_RESULT_CHARACTERS = 10_000


@dataclass(frozen=True)
class Pending:
    """A tool call that waits for a person's decision."""

    id: str
    agent: str
    tool: str
    arguments: str  # The model's JSON text.
    may_have_run: bool


class Call(BaseModel):
    request: FunctionCall
    status: Literal["free", "waiting", "approved", "done"] = "free"
    id: str | None = None  # Our id of a waiting call. A model's own ids can repeat.
    tool_hash: str | None = None  # Of a guarded tool's schema, when the model made the call.
    may_have_run: bool = False
    # Whether its tool is in needs_approval, or a person has decided it. A stored call that lacks
    # this field needs approval if it waits.
    needs_approval: bool = Field(default_factory=lambda call: call["status"] == "waiting")
    # A handoff has its result early, but it happens only when all calls have theirs. A stored call
    # that lacks this field is known by AutoGen's name for a handoff.
    is_handoff: bool = Field(default_factory=lambda call: call["request"].name.startswith(_HANDOFF))
    result: FunctionExecutionResult | None = None

    def wait(self) -> None:
        self.status = "waiting"
        self.id = secrets.token_hex(16)

    def approve(self) -> None:
        self.status = "approved"
        self.id = None
        self.needs_approval = True

    def start(self) -> None:
        """Mark the call as a kill should leave it, for as long as its guarded tool runs."""
        self.wait()
        self.may_have_run = True

    def finish(self, result: FunctionExecutionResult) -> None:
        self.status = "done"
        self.id = None
        self.result = result

    @property
    def outcome(self) -> str:
        """Return what became of the call. A call with no result was abandoned."""
        if not self.may_have_run:
            return "denied"
        if self.result is None or self.result.content == _INTERRUPTED:
            return "may_have_run"
        return "failed" if self.result.is_error else "ran"

    def refuse(self, reason: str) -> None:
        result = FunctionExecutionResult(
            content=_INTERRUPTED if self.may_have_run else reason,
            name=self.request.name,
            call_id=self.request.id,
            is_error=True,
        )
        self.finish(result)


class Step(BaseModel):
    id: str | None = None  # Random. None in a step that version 3 or earlier has made.
    calls: list[Call] = Field(min_length=1)
    thought: str | None
    iteration: NonNegativeInt  # How many steps the agent took before, in this turn.
    # How many of the team's messages the agent got for this turn. Its context already has them.
    heard: NonNegativeInt
    events: list[dict[str, Any]]  # What the agent has said in this turn, and its team has not got.
    # How many messages the termination condition got in each of its calls during this run. A resume
    # gives the condition the same batches again.
    batches: list[NonNegativeInt]

    def with_status(self, *statuses: str) -> list[Call]:
        return [call for call in self.calls if call.status in statuses]

    def results(self) -> list[FunctionExecutionResult]:
        return [call.result for call in self.calls if call.result]


# ---- The agents ----


def pausing_agents(tree: Node) -> list[Any]:
    return tree.instances(ToolLoopAgent)


def unfinished_agents(tree: Node) -> list[Any]:
    return [agent for agent in pausing_agents(tree) if agent.step]


def pending_calls(tree: Node) -> list[Pending]:
    return [
        Pending(
            id=call.id,
            agent=agent.name,
            tool=call.request.name,
            arguments=call.request.arguments,
            may_have_run=call.may_have_run,
        )
        for agent in unfinished_agents(tree)
        for call in agent.step.with_status("waiting")
    ]


def has_begun_a_guarded_tool(tree: Node) -> bool:
    """Return whether a guarded tool has begun in the step at which the target stands."""
    return any(call.may_have_run for each in unfinished_agents(tree) for call in each.step.calls)


def pending_if_unfinished(tree: Node) -> list[dict[str, Any]] | None:
    """Return what a database keeps beside a state, so that it can be listed with no build()."""
    return list(map(asdict, pending_calls(tree))) if unfinished_agents(tree) else None


def check_no_run(tree: Node) -> None:
    if any(agent.current_run for agent in pausing_agents(tree)):
        raise StateError(f"{tree.name} is running. Wait until its run has ended.")


def block_of(tree: Node) -> Block | None:
    """Return the block that has this target, or None if no store has built it."""
    found = None
    for agent in pausing_agents(tree):
        block = agent.block
        if block is None:
            continue
        if not block.is_open:
            raise StateError(f"{agent.name}'s block has ended, so nothing would save this turn.")
        if block.tree.target is not tree.target:
            raise StateError(f"the block saves {block.tree.name}. Pass that, not {tree.name}.")
        found = block
    return found


def is_a_refusal(result: FunctionExecutionResult) -> bool:
    """Return whether the result is our note about a denial or a kill, and no tool's error."""
    return result.content.startswith((_DENIED, _INTERRUPTED))


# ---- Decisions ----


def waiting_call(tree: Node, id: str) -> Call:
    check_no_run(tree)
    for agent in unfinished_agents(tree):
        calls: list[Call] = agent.step.with_status("waiting")
        for call in calls:
            if call.id == id:
                return call
    raise StateError(f"no call waits under the id {id!r}. An id is good for one decision.")


def deny_call(call: Call, reason: str) -> None:
    """Give the call an error as its result. Raise ValueError for a reason that cannot be sent."""
    if len(reason) > MAX_REASON_CHARACTERS:
        limit = f"the limit of {MAX_REASON_CHARACTERS:,}"
        raise ValueError(f"the reason has {len(reason):,} characters, which is over {limit}")
    reject_lone_surrogates(reason)
    call.needs_approval = True
    call.refuse(f"{_DENIED} {reason}".strip())


def without_denial_reasons(summary: str, results: Sequence[FunctionExecutionResult]) -> str:
    """Return the summary of a tool step without the reasons, which are only for the model."""
    errors = {result.content for result in results if result.is_error}
    with_a_reason = [text for text in errors if text.startswith(f"{_DENIED} ")]
    # The longest goes first, since one reason can be the start of another.
    for denial in sorted(with_a_reason, key=len, reverse=True):
        if denial not in summary:  # A formatter has changed the text, so nothing of it is safe.
            return _DENIED
        summary = summary.replace(denial, _DENIED)
    return summary


async def abandon_turn(tree: Node) -> None:
    """Give each open call a result, and end the turn with no model call."""
    check_no_run(tree)
    for agent in unfinished_agents(tree):
        block_of(tree)
        step = agent.step
        await agent.model_context.add_message(_last_results(step))
        agent.step = None
        if tree.is_team:
            unread = await unread_by(tree.target, agent.name)
            del unread[: step.heard]  # The agent's context has these messages already.
            await restart_at(tree.target, agent.name)


def abandon_in_the_snapshot(data: bytes) -> bytes:
    """Do what abandon_turn() does, to a snapshot whose unfinished turn no agent can load."""
    saved = parse(data)
    for name, agent in saved.paused_agents.items():
        step = Step.model_validate(agent.step)
        agent.set_step(None)
        agent.json["llm_context"]["messages"].append(_last_results(step).model_dump())
        if saved.is_team:
            del saved.entries[name].unread[: step.heard]
            manager = saved.manager.json
            place = saved.setups[0]["participants"].index(name)
            restart = {"current_turn": 0, "next_speaker_index": place, "previous_speaker": None}
            manager.update({field: restart[field] for field in restart if field in manager})
    return to_json(saved.json)


def _last_results(step: Step) -> FunctionExecutionResultMessage:
    for call in step.calls:
        if call.status != "done" or call.is_handoff:
            call.refuse(_ABANDONED)
    return FunctionExecutionResultMessage(content=list(map(_cut, step.results())))


def _cut(result: FunctionExecutionResult) -> FunctionExecutionResult:
    """Shorten a long result. No model has accepted it, and its length may be why the turn broke."""
    length = len(result.content)
    if length <= _MAX_RESULT_CHARACTERS:
        return result
    note = f"\n[This result had {length:,} characters. It was cut when the turn was abandoned.]"
    text = result.content[: _MAX_RESULT_CHARACTERS - len(note)] + note
    return result.model_copy(update={"content": text})
