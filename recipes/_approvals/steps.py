"""A step is one reply of the model that calls tools. An unfinished turn is kept as one step."""

import secrets
from dataclasses import asdict, dataclass
from typing import Any, Literal

from autogen_agentchat.base import ChatAgent, Team
from autogen_core import FunctionCall
from autogen_core.models import FunctionExecutionResult
from pydantic import BaseModel, Field, NonNegativeInt

from _state_persistence.blocks import SavesWithinBlock
from _state_persistence.targets import everyone

WAITING = "A tool call waits for approval."
_HANDOFF = "transfer_to_"
_INTERRUPTED = "This call was interrupted, and may have taken effect."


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
    id: str | None = None  # Ours, while it waits. A model's own ids can repeat.
    tool_hash: str | None = None  # Of a guarded tool's schema, when the model made the call.
    may_have_run: bool = False
    # It has its result early, but it happens only when all calls have theirs. A stored call that
    # lacks this field is known by AutoGen's name for a handoff.
    is_handoff: bool = Field(default_factory=lambda call: call["request"].name.startswith(_HANDOFF))
    result: FunctionExecutionResult | None = None

    def wait(self) -> None:
        self.status, self.id = "waiting", secrets.token_hex(16)

    def approve(self) -> None:
        self.status, self.id = "approved", None

    def start(self) -> None:
        """Mark the call as a kill should leave it, for as long as its guarded tool runs."""
        self.wait()
        self.may_have_run = True

    def finish(self, result: FunctionExecutionResult) -> None:
        self.status, self.id, self.result = "done", None, result

    def refuse(self, reason: str) -> None:
        text = _INTERRUPTED if self.may_have_run else reason
        name, call_id = self.request.name, self.request.id
        self.finish(
            FunctionExecutionResult(content=text, name=name, call_id=call_id, is_error=True)
        )


class Step(BaseModel):
    calls: list[Call] = Field(min_length=1)
    thought: str | None
    iteration: NonNegativeInt  # The agent's earlier steps in this turn.
    heard: NonNegativeInt  # The messages that it was handed for this turn. Its context has them.
    events: list[dict[str, Any]]  # What the agent has said in this turn, and its team has not got.
    batches: list[NonNegativeInt]  # How the run's messages went to the termination condition.

    def with_status(self, *statuses: str) -> list[Call]:
        return [call for call in self.calls if call.status in statuses]

    def results(self) -> list[FunctionExecutionResult]:
        return [call.result for call in self.calls if call.result]


class CanPause(SavesWithinBlock):
    """The base of agent.py's class, for the files which that one imports."""


def pausing_agents(target: ChatAgent | Team) -> list[Any]:
    return [each for each in everyone(target) if isinstance(each, CanPause)]


def unfinished_agents(target: ChatAgent | Team) -> list[Any]:
    return [agent for agent in pausing_agents(target) if agent.step]


def pending_calls(target: ChatAgent | Team) -> list[Pending]:
    return [
        Pending(call.id, agent.name, call.request.name, call.request.arguments, call.may_have_run)
        for agent in unfinished_agents(target)
        for call in agent.step.with_status("waiting")
    ]


def has_begun_a_guarded_tool(target: ChatAgent | Team) -> bool:
    """Return whether one has begun in the step at which the target stands."""
    return any(call.may_have_run for each in unfinished_agents(target) for call in each.step.calls)


def pending_if_unfinished(target: ChatAgent | Team) -> list[dict[str, Any]] | None:
    """Return what a database keeps beside a state, so that it can be listed with no build()."""
    return list(map(asdict, pending_calls(target))) if unfinished_agents(target) else None
