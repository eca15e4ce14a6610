"""A tool that waits for a person's approval, and never runs twice by itself.

async with session(build, path) as clerk:
    await run(clerk, "Refund A17.")  # It pauses at the call, and the block saves it.
async with session(build, path) as clerk:  # Days later, in another process.
    for call in pending(clerk):
        approve(clerk, call.id)
    await run(clerk)
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from autogen_agentchat.base import ChatAgent, TaskResult, Team
from autogen_agentchat.messages import BaseAgentEvent, BaseChatMessage
from autogen_core import CancellationToken

from _state_persistence.autogen_internals.stopping import stoppable, until_cancelled
from _state_persistence.live_tree import tree_of

from . import full_state
from ._approvals import unfinished_turn
from ._approvals.guarded_run import run_guarded
from ._approvals.pausing_agent import PausingAgent
from ._approvals.unfinished_turn import WAITING as WAITING
from ._approvals.unfinished_turn import Pending as Pending
from ._approvals.unfinished_turn import pausing_agents, waiting_call

_Task = str | BaseChatMessage | Sequence[BaseChatMessage] | None


class AssistantAgent(PausingAgent, full_state.AssistantAgent):
    """full_state's class, which also takes needs_approval={name: rule} and runs_once=[name]."""


async def run(
    target: ChatAgent | Team,
    task: _Task = None,
    *,
    cancellation_token: CancellationToken | None = None,
    **options: Any,
) -> TaskResult:
    """Run the agent or team as target.run() does, but let it pause and stop.

    With no task, go on with an unfinished turn. The result's stop_reason is WAITING if a call waits
    for approval. Raise StateError for a guard that would not work, and for a new task during an
    unfinished turn. After a cancel, nothing more starts.
    """

    async def ignore(item: object) -> None:
        pass

    async def run_plainly(token: CancellationToken) -> TaskResult:
        return await target.run(task=task, cancellation_token=token, **options)

    tree = tree_of(target)
    if pausing_agents(tree):
        return await until_cancelled(run_guarded(tree, task, ignore, **options), cancellation_token)
    return await until_cancelled(stoppable(tree, run_plainly), cancellation_token)


async def run_stream(
    target: ChatAgent | Team,
    task: _Task = None,
    *,
    cancellation_token: CancellationToken | None = None,
    **options: Any,
) -> AsyncGenerator[BaseAgentEvent | BaseChatMessage | TaskResult, None]:
    """Yield what target.run_stream() would, with the arguments and errors of run().

    To close the stream early stops the run.
    """
    items: asyncio.Queue[Any] = asyncio.Queue()

    async def hand_over(item: object) -> None:
        items.put_nowait(item)
        if not isinstance(target, Team):  # As in AutoGen, only a lone agent waits for its reader.
            await items.join()

    work = run_guarded(tree_of(target), task, hand_over, **options)
    turn = asyncio.create_task(until_cancelled(work, cancellation_token))
    turn.add_done_callback(items.put_nowait)
    try:
        while (item := await items.get()) is not turn:
            yield item
            items.task_done()
    finally:
        turn.cancel()
        await asyncio.gather(turn, return_exceptions=True)
    yield turn.result()


def pending(target: ChatAgent | Team) -> list[Pending]:
    """Return the calls that wait for a decision."""
    return unfinished_turn.pending_calls(tree_of(target))


def approve(target: ChatAgent | Team, id: str) -> None:
    """Let the call run, at the next run(target). Raise StateError if this id does not wait."""
    waiting_call(tree_of(target), id).approve()


def deny(target: ChatAgent | Team, id: str, reason: str = "") -> None:
    """Give the call an error as its result. The model reads the reason.

    Raise StateError if no call waits under the id, and ValueError if the reason has more than
    2,000 characters.
    """
    unfinished_turn.deny_call(waiting_call(tree_of(target), id), reason)


def is_unfinished(target: ChatAgent | Team) -> bool:
    """Return whether a turn has paused or was cut short. Then the target takes no new task."""
    return bool(unfinished_turn.unfinished_agents(tree_of(target)))


async def abandon(target: ChatAgent | Team) -> None:
    """End an unfinished turn with no model call. Each open call gets a result that says why.

    A result that the model has not accepted yet is cut to 10,000 characters.
    """
    await unfinished_turn.abandon_turn(tree_of(target))
