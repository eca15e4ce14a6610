"""A target is the agent or the team that is saved. This builds one, and finds those within it."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from autogen_agentchat.agents import MessageFilterAgent, SocietyOfMindAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat

from .autogen_internals.agents import inner_team_of, workbenches_of, wrapped_agent_of
from .autogen_internals.teams import participants_of
from .autogen_internals.tools import runner_of, stateful_tools_of

Target = ChatAgent | Team
AnyTarget = TypeVar("AnyTarget", bound=Target)
Build = Callable[[], AnyTarget | Awaitable[AnyTarget]]


async def call_build(build: Build[AnyTarget]) -> AnyTarget:
    """Return what build() makes. It may be async. Raise TypeError if that is no target."""
    if not callable(build):
        raise TypeError("build must be a function that makes a new agent or team on each call")
    built = build()
    target = await built if isinstance(built, Awaitable) else built
    if not hasattr(target, "save_state"):
        raise TypeError(f"build() must return an agent or a team, not a {type(target).__name__}")
    return target


def everyone(target: Target, opens: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """Yield the target and, if `opens` agrees, each agent or team within it, at any depth."""
    yield target
    if opens(target):
        for inner in directly_within(target):
            yield from everyone(inner, opens)


def directly_within(target: Target) -> list[Target]:
    """Return a team's participants, a society's team, a filter's agent, or the sub-agents."""
    if isinstance(target, BaseGroupChat):
        return participants_of(target)
    if isinstance(target, SocietyOfMindAgent):
        return [inner_team_of(target)]
    if isinstance(target, MessageFilterAgent):
        return [wrapped_agent_of(target)]
    tools = [tool for workbench in workbenches_of(target) for tool in stateful_tools_of(workbench)]
    return [runner for runner in map(runner_of, tools) if runner is not None]
