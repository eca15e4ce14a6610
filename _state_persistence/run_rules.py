"""What a block changes about its teams and sub-agents, so that each run leaves a sound state."""

import asyncio
import copy
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from autogen_agentchat import base
from autogen_agentchat.base import TerminationCondition
from autogen_agentchat.conditions import ExternalTermination

from .autogen_internals.classes import is_autogens
from .autogen_internals.runs import forget_the_run, has_broken_off, replacing, watching_runs
from .autogen_internals.teams import conditions_within, set_termination, termination_of
from .errors import StateError
from .identity_dict import IdentityDict
from .live_tree import Node
from .snapshot import reload, snapshot

_OPEN_BLOCKS: IdentityDict[int] = IdentityDict()  # For each condition of the user's own class.


@asynccontextmanager
async def with_run_rules(tree: Node) -> AsyncIterator[None]:
    """Give each team its own conditions, watch its runs, and let a sub-agent's calls take turns."""
    copies: dict[int, TerminationCondition] = {}
    locks: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
    async with AsyncExitStack() as stack:
        for node in tree.with_all_saved():
            if node.is_team:
                await stack.enter_async_context(watching_runs(node.target))
                if condition := termination_of(node.target):
                    await set_termination(node.target, await _fresh(condition, copies, stack))
            if node.tool and "run_json" not in vars(node.tool):
                stack.enter_context(_one_call_at_a_time(node, locks[id(node.target)]))
        yield


async def _fresh(
    condition: TerminationCondition, copies: dict[int, TerminationCondition], stack: AsyncExitStack
) -> TerminationCondition:
    """Return a reset copy of AutoGen's condition, or else the condition itself."""
    kind = type(condition)
    if isinstance(condition, ExternalTermination):  # Its set() has to reach the run.
        return condition
    if kind in (base.AndTerminationCondition, base.OrTerminationCondition):
        return kind(*[await _fresh(each, copies, stack) for each in conditions_within(condition)])
    if id(condition) not in copies:
        copies[id(condition)] = own = copy.copy(condition) if is_autogens(kind) else condition
        stack.callback(_count_blocks, own, -1)
        if _count_blocks(own, 1) == 1:
            await own.reset()
    return copies[id(condition)]


def _count_blocks(condition: object, change: int) -> int:
    _OPEN_BLOCKS.set(condition, count := (_OPEN_BLOCKS.get(condition) or 0) + change)
    return count


def _one_call_at_a_time(node: Node, lock: asyncio.Lock) -> AbstractContextManager[None]:
    """Wrap the sub-agent's tool. Two calls at once would mix their messages in one history."""
    run_json, run_json_stream = node.tool.run_json, node.tool.run_json_stream

    async def run(*arguments: Any, **options: Any) -> Any:
        async with lock, _undoing_a_failure(node):
            return await run_json(*arguments, **options)

    async def run_stream(*arguments: Any, **options: Any) -> AsyncIterator[Any]:
        async with lock, _undoing_a_failure(node):
            async for item in run_json_stream(*arguments, **options):
                yield item

    return replacing(node.tool, run_json=run, run_json_stream=run_stream)


@asynccontextmanager
async def _undoing_a_failure(node: Node) -> AsyncIterator[None]:
    """Put a tool's teams back if its call fails. The outer agent gets the error, and goes on."""
    before = None
    with suppress(StateError):  # Then the block's own save says why.
        before = await snapshot(node.target) if node.teams else None
    try:
        yield
    except Exception:
        if before and any([await has_broken_off(team) for team in node.teams]):
            for team in node.teams:
                await forget_the_run(team)
            await reload(node.target, before)
        raise
