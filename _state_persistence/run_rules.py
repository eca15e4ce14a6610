"""What a block changes about its target, so that each run leaves a sound state."""

import asyncio
import copy
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from typing import Any

from autogen_agentchat import base
from autogen_agentchat.base import TerminationCondition
from autogen_agentchat.conditions import ExternalTermination

from .autogen_internals.classes import can_have_extras, is_autogens, kinds
from .autogen_internals.hosted_agents import asking_again_without_an_expired_id
from .autogen_internals.model_clients import (
    model_client_of,
    using_model_client,
    with_own_last_tools,
)
from .autogen_internals.runs import forget_the_run, has_broken_off, replacing, watching_runs
from .autogen_internals.teams import conditions_within, set_termination, termination_of
from .errors import StateError, as_state_errors
from .live_tree import ExtraState, Node
from .loading import load_into
from .object_notes import notes_on
from .saved_tree import parse
from .snapshot import snapshot_of
from .tool_state import whole_tree_of

_Copies = dict[int, TerminationCondition]  # By the id() of the condition that was copied.


@asynccontextmanager
async def with_run_rules(tree: Node) -> AsyncIterator[None]:
    """Give each agent its own client and each team its own conditions, and watch their runs."""
    copies: _Copies = {}
    locks: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
    async with AsyncExitStack() as stack:
        for node in tree.with_all_saved():
            _give_own_client(node.target, stack)
            if node.is_team:
                await stack.enter_async_context(watching_runs(node.target))
                if condition := termination_of(node.target):
                    await set_termination(node.target, await _fresh(condition, copies, stack))
            if node.tool and "run_json" not in vars(node.tool):  # Two agents can have one tool.
                stack.enter_context(_one_call_at_a_time(node, tree, locks[id(node.target)]))
        yield


def _give_own_client(agent: object, stack: AsyncExitStack) -> None:
    if "OpenAIAgent" in kinds(agent):
        stack.enter_context(asking_again_without_an_expired_id(agent))
    elif can_have_extras(agent):
        shared = model_client_of(agent)
        own = with_own_last_tools(shared)
        if own is not shared:
            stack.enter_context(using_model_client(agent, own))


# ---- Termination conditions ----


async def _fresh(
    condition: TerminationCondition, copies: _Copies, stack: AsyncExitStack
) -> TerminationCondition:
    """Return a reset copy of AutoGen's condition, or else the condition itself."""
    kind = type(condition)
    # With a copy, the user's set() would not reach the run.
    if isinstance(condition, ExternalTermination):
        return condition
    if kind in (base.AndTerminationCondition, base.OrTerminationCondition):
        return kind(*[await _fresh(each, copies, stack) for each in conditions_within(condition)])
    if id(condition) not in copies:
        own = copy.copy(condition) if is_autogens(kind) else condition
        copies[id(condition)] = own
        open_blocks = stack.enter_context(_counting_this_block(own))
        if open_blocks == 1:  # A reset would disturb another block's run.
            await own.reset()
    return copies[id(condition)]


@contextmanager
def _counting_this_block(condition: TerminationCondition) -> Iterator[int]:
    """Yield how many open blocks have the condition."""
    notes = notes_on(condition)
    notes.open_blocks += 1
    try:
        yield notes.open_blocks
    finally:
        notes.open_blocks -= 1


# ---- Sub-agents ----


def _one_call_at_a_time(node: Node, tree: Node, lock: asyncio.Lock) -> AbstractContextManager[None]:
    """Wrap the sub-agent's tool. Two calls at once would mix their messages in one history."""
    run_json = node.tool.run_json
    run_json_stream = node.tool.run_json_stream

    async def run(*arguments: Any, **options: Any) -> Any:
        async with lock, _undoing_a_failure(node, tree):
            return await run_json(*arguments, **options)

    async def run_stream(*arguments: Any, **options: Any) -> AsyncIterator[Any]:
        async with lock, _undoing_a_failure(node, tree):
            async for item in run_json_stream(*arguments, **options):
                yield item

    return replacing(node.tool, run_json=run, run_json_stream=run_stream)


@asynccontextmanager
async def _undoing_a_failure(node: Node, tree: Node) -> AsyncIterator[None]:
    """Put a tool's teams back if its call fails. The outer agent gets the error, and goes on."""
    before = None
    if node.teams:
        # If this snapshot is refused, the block's own save will report the cause.
        with suppress(StateError), as_state_errors("the state would not come back"):
            before = await snapshot_of(await whole_tree_of(node.target))
    try:
        yield
    except Exception:
        if before and any([await has_broken_off(team) for team in node.teams]):
            await _go_back(node, tree, before)
        raise


async def _go_back(node: Node, tree: Node, before: bytes) -> None:
    """Load the sub-agent's earlier state, except what an agent outside it also has."""
    for team in node.teams:
        await forget_the_run(team)
    inner = await whole_tree_of(node.target)
    inside = {id(each.target) for each in inner.with_all_saved()}
    outside = [each for each in tree.with_all_saved() if id(each.target) not in inside]
    shared = {id(_object_of(part)) for each in outside for part in _parts_of(each)}
    for each in list(inner.with_all_saved()):
        each.memories = _without(shared, each.memories)
        each.extras = _without(shared, each.extras)
    # The shared parts now have no place in the tree, and that is no loss.
    await load_into(inner, parse(before), allow_changes=True, on_losses=lambda lost, new: None)


def _parts_of(node: Node) -> list[object]:
    return [*node.memories.values(), *node.extras.values()]


def _without(ids: set[int], parts: dict[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if id(_object_of(part)) not in ids}


def _object_of(part: object) -> object:
    """Return the user's object behind a memory or an extra."""
    if isinstance(part, ExtraState):
        return part.holder
    return part.target if isinstance(part, Node) else part
