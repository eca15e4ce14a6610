"""What the service refuses or warns of at its start."""

import warnings
from collections.abc import Callable

from autogen_agentchat.agents import SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat, GraphFlow, Swarm

from _state_persistence.autogen_internals.agents import handoff_targets_of, model_context_of
from _state_persistence.autogen_internals.teams import (
    max_turns_of,
    participant_names_of,
    participants_of,
    termination_of,
)
from _state_persistence.errors import BUILD_IT, StateError
from _state_persistence.targets import everyone

from .._approvals.checks import check_places, checked_tools

_READS_THE_TERMINAL = (input, UserProxyAgent("default").input_func)


async def check_build(one: ChatAgent | Team, other: ChatAgent | Team) -> None:
    """It takes two results of build()."""
    check_servable(one)
    check_places(one)
    await checked_tools(one)
    _check_unshared(one, other)
    _warn_of_inner_swarms(one)


def check_servable(target: ChatAgent | Team) -> None:
    """Refuse what would keep a request waiting forever."""
    for each in everyone(target):
        if isinstance(each, UserProxyAgent) and each.input_func in _READS_THE_TERMINAL:
            raise StateError(
                f"{each.name} is a UserProxyAgent that would read the server's terminal. "
                "Remove it. The person speaks through requests, and a Swarm can hand off to them."
            )
        needs_an_end = isinstance(each, BaseGroupChat) and not isinstance(each, GraphFlow)
        if needs_an_end and max_turns_of(each) is None and termination_of(each) is None:
            cure = "Give it max_turns or a termination condition."
            raise StateError(f"{each.name} would never stop. {cure}")


def _check_unshared(one: ChatAgent | Team, other: ChatAgent | Team) -> None:
    """A server has many conversations, so look into every tool."""
    for ours, theirs in zip(everyone(one), everyone(other), strict=False):
        if _share(ours, theirs, model_context_of):
            raise StateError(f"every session would share {ours.name}'s model context. {BUILD_IT}")
        if _share(ours, theirs, termination_of):
            doubt = f"Every session shares {ours.name}'s termination condition, and can trigger it."
            warnings.warn(f"{doubt} Make it inside build().", stacklevel=1)


def _share(one: object, other: object, part_of: Callable[[object], object]) -> bool:
    return part_of(one) is not None and part_of(one) is part_of(other)


def _warn_of_inner_swarms(target: ChatAgent | Team) -> None:
    # A society resets its team after each turn, so a swarm in there is never stuck.
    _, *within = everyone(target, lambda each: not isinstance(each, SocietyOfMindAgent))
    for swarm in within:
        if isinstance(swarm, Swarm) and (outsiders := _outsiders(swarm)):
            warnings.warn(
                f"The swarm {swarm.name} is within another team or agent, and can hand off to "
                f"{min(outsiders)}. After that, each of its turns fails. Serve it as the top team.",
                stacklevel=1,
            )


def _outsiders(swarm: Swarm) -> set[str]:
    targets = {
        name for each in participants_of(swarm) for name in handoff_targets_of(each).values()
    }
    return targets - set(participant_names_of(swarm))
