"""Call a served build(), refuse what cannot be served, and open a block on what it makes."""

import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from autogen_agentchat.agents import SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.teams import GraphFlow, Swarm

from _state_persistence.autogen_internals.agents import handoff_targets_of
from _state_persistence.autogen_internals.teams import max_turns_of, release_runtime, termination_of
from _state_persistence.block import Load, open_block
from _state_persistence.errors import StateError, as_state_errors
from _state_persistence.live_tree import Node, Target, build_tree
from _state_persistence.saved_tree import parse
from _state_persistence.sharing import owned_objects_in, was_in_a_block
from _state_persistence.tool_state import fill_in_extras

from .._approvals.guarded_run import check_places, checked_tools
from .._approvals.unfinished_turn import pausing_agents
from .._database.chat import Chat
from .._database.chat_store import ChatStore
from .chat_errors import CANNOT_GO_ON, OUR_FAULT, ChatError, UnfitTurnError, logged
from .redaction import error_without_api_keys, hide_api_keys, log_failure

ServedBuild = Callable[..., Target | Awaitable[Target] | AbstractAsyncContextManager[Target]]
_BUILD_FAILED = "The session was left as it was: build() failed. The server's log has the cause."
_UNFIT_TURN = "The agent of this unfinished turn is gone or cannot pause. Stop it to free the chat."
_READS_THE_TERMINAL = (input, UserProxyAgent("default").input_func)


@dataclass
class Builder:
    """The user's build() and load(), and whether only approvers may settle an interrupted call."""

    build: ServedBuild
    load: Load | None
    has_approvers: bool = False
    _is_checked: bool = False

    @asynccontextmanager
    async def block(self, store: ChatStore) -> AsyncIterator[Node]:
        """Yield the tree of a fresh target within a block on this store."""
        async with AsyncExitStack() as stack:
            try:
                tree = await stack.enter_async_context(self._building(store.chat.user))
            except Exception as error:
                raise logged(ChatError(500, OUR_FAULT, _BUILD_FAILED), "build()", error) from error
            stack.callback(_release, tree)
            await self._check_once(tree, store.chat.user)
            if store.state is None:
                _check_servable(tree)  # build() can differ from one user to the next.
            try:  # With allow_changes, since prompts get edited.
                await stack.enter_async_context(
                    open_block(tree, store, allow_changes=True, load=self.load)
                )
            except StateError as error:
                if store.state and _lacks_the_agent_that_paused(tree, store.state):
                    raise UnfitTurnError(409, CANNOT_GO_ON, _UNFIT_TURN) from error
                raise
            yield tree

    async def store_empty(self, chat: Chat, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Call `write` with the snapshot of a fresh target."""
        async with self.block(ChatStore(chat, None, lambda data, _is_last: write(data))):
            pass

    async def check(self, user: str | None) -> None:
        """Refuse a build() that cannot be served."""
        if self._is_checked:
            return
        try:
            async with self._building(user) as tree:
                await self._check_once(tree, user)
        except Exception as error:  # The server would log this error, which can hold an API key.
            report = traceback.format_exc()
            if error_without_api_keys(report) == report:
                raise
            raise StateError(error_without_api_keys(f"build() failed: {error!r}")) from None

    async def _check_once(self, tree: Node, user: str | None) -> None:
        if not self._is_checked:
            async with self._building(user) as other:
                await _check_build(tree, other)
            self._is_checked = True

    @asynccontextmanager
    async def _building(self, user: str | None) -> AsyncIterator[Node]:
        """Call build(). If it is a context manager, the block is within it."""
        entered = AsyncExitStack()

        async def build() -> Any:
            made: Any = self.build() if user is None else self.build(user)
            if isinstance(made, AbstractAsyncContextManager) and not hasattr(made, "save_state"):
                return await entered.enter_async_context(made)
            return await made if isinstance(made, Awaitable) else made

        try:
            # If self.build is no function, build_tree() raises the error that explains this.
            tree = await build_tree(build if callable(self.build) else self.build)
            hide_api_keys(tree)
            yield tree
        except BaseException as error:
            await _leave(entered, error)
            raise
        await _leave(entered, None)


async def _leave(entered: AsyncExitStack, error: BaseException | None) -> None:
    """Leave a build() that is a context manager. Its own error is only logged."""
    try:
        if error is None:
            await entered.aclose()
        else:
            await entered.__aexit__(type(error), error, error.__traceback__)
    except Exception as failure:
        log_failure("Leaving build()", failure)


def _release(tree: Node) -> None:
    """Let the target's copies of the state be freed at once, and not at a later collection."""
    for node in tree.with_all_saved():
        if node.is_team and was_in_a_block(node.target):
            release_runtime(node.target)


def _lacks_the_agent_that_paused(tree: Node, state: bytes) -> bool:
    can_pause = {"" if agent is tree.target else agent.name for agent in pausing_agents(tree)}
    with as_state_errors("the state is malformed"):
        return not parse(state).paused_agents.keys() <= can_pause


# ---- What cannot be served ----


async def _check_build(one: Node, other: Node) -> None:
    """Refuse a build() that cannot be served. This takes two of its results."""
    _check_servable(one)
    check_places(one)
    await checked_tools(one)
    await fill_in_extras(one, lists_tools=False)
    await fill_in_extras(other, lists_tools=False)
    theirs = {id(each.value) for each in owned_objects_in(other)}
    for each in owned_objects_in(one):
        if id(each.value) in theirs:
            raise StateError(f"every session would share {each.name}. {each.cure}")


def _check_servable(tree: Node) -> None:
    """Refuse what would keep a request waiting forever, or make a chat fail for good."""
    for proxy in tree.instances(UserProxyAgent):
        if proxy.input_func in _READS_THE_TERMINAL:
            raise StateError(
                f"{proxy.name} is a UserProxyAgent that would read the server's terminal. "
                "Remove it. The person speaks through requests, and a Swarm can hand off to them."
            )
    for team in tree.teams:
        has_an_end = max_turns_of(team) is not None or termination_of(team) is not None
        if not (has_an_end or isinstance(team, GraphFlow)):
            cure = "Give it max_turns or a termination condition."
            raise StateError(f"{team.name} would never stop. {cure}")
    # A society resets its team after each turn, so a swarm in there is never stuck.
    _, *within = tree.walk(lambda node: not isinstance(node.target, SocietyOfMindAgent))
    for node in within:
        outsiders = _outsiders(node) if isinstance(node.target, Swarm) else None
        if outsiders:
            raise StateError(
                f"the swarm {node.name} is within another team or agent, and can hand off to "
                f"{min(outsiders)}. After that, each of its turns would fail. Serve it as the "
                "outermost team, or remove that handoff."
            )


def _outsiders(swarm: Node) -> set[str]:
    """Return the names to which the swarm can hand off, and that are none of its members."""
    targets = {name for each in swarm.members for name in handoff_targets_of(each.target).values()}
    return targets - {each.name for each in swarm.members}
