"""What the service refuses at its start."""

from autogen_agentchat.agents import SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat, GraphFlow, Swarm

from _state_persistence.autogen_internals.agents import handoff_targets_of
from _state_persistence.autogen_internals.teams import (
    max_turns_of,
    participant_names_of,
    participants_of,
    termination_of,
)
from _state_persistence.custom import check_savable
from _state_persistence.errors import StateError
from _state_persistence.parts import Part, part_of
from _state_persistence.sharing import holders_within
from _state_persistence.targets import everyone

from .._approvals.checks import check_places, checked_tools

_READS_THE_TERMINAL = (input, UserProxyAgent("default").input_func)


async def check_build(one: ChatAgent | Team, other: ChatAgent | Team) -> None:
    """Refuse a build() that cannot be served. This takes two of its results."""
    check_servable(one)
    check_places(one)
    await checked_tools(one)
    part = await part_of(one, lists_tools=False)
    check_savable(part)
    _check_unshared(part, await part_of(other, lists_tools=False))


def check_servable(target: ChatAgent | Team) -> None:
    """Refuse what would keep a request waiting forever, or make a chat fail for good."""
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
    _check_inner_swarms(target)


def _check_unshared(one: Part, other: Part) -> None:
    theirs = {id(holder.value): holder for holder in holders_within(other)}
    for holder in holders_within(one):
        if id(holder.value) in theirs:
            raise StateError(f"every session would share {holder.name}. {holder.cure}")


def _check_inner_swarms(target: ChatAgent | Team) -> None:
    # A society resets its team after each turn, so a swarm in there is never stuck.
    _, *within = everyone(target, lambda each: not isinstance(each, SocietyOfMindAgent))
    for swarm in within:
        if isinstance(swarm, Swarm) and (outsiders := _outsiders(swarm)):
            raise StateError(
                f"the swarm {swarm.name} is within another team or agent, and can hand off to "
                f"{min(outsiders)}. After that, each of its turns would fail. Serve it as the "
                "outermost team, or remove that handoff."
            )


def _outsiders(swarm: Swarm) -> set[str]:
    targets = {
        name for each in participants_of(swarm) for name in handoff_targets_of(each).values()
    }
    return targets - set(participant_names_of(swarm))
