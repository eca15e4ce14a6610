"""Carry a stored conversation into a team that has changed.

python -m state_persistence_recipes.change_team

This rewrites the snapshot as the new team would have saved it, and restores the result.
"""

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm

from _state_persistence.autogen_internals.teams import speaking_name_of
from _state_persistence.errors import as_state_errors
from _state_persistence.live_tree import Node, Place
from _state_persistence.loading import check_unused, load_into
from _state_persistence.restore_plan import pairs_of
from _state_persistence.saved_tree import SavedState, parse, to_json
from _state_persistence.tool_state import whole_tree_of
from _state_persistence.validation import OtherTeamError, differences, moves
from state_persistence import StandIn, StateError, run_program, snapshot

from ._change_team.members import change_members, leavers_with_data
from ._change_team.renames import (
    Renamed,
    accept_class,
    check_given_up,
    move_data,
    rename,
    rename_inner_agents,
    renames_that_apply,
)

_INNER_TEAM = (
    " An inner team's participants cannot change. Give a new name to the tool or the participant"
    " that holds it, and map the old name to None in renamed: the inner team then starts afresh,"
    " and the rest is carried over."
)


async def carry_over(
    target: ChatAgent | Team, data: bytes, *, renamed: Renamed | None = None
) -> list[str]:
    """Load a snapshot into a fresh target whose setup has changed. Return the changes in words.

    Data for which the target has no place is dropped. `renamed` maps the old name of a participant,
    a memory, a sub-agent or a tool to its new one, or to None if its data may go. Raise StateError,
    and leave the target as it was, if the snapshot does not fit or a rename may be forgotten.
    """

    def give_up(lost: list[Place], new: list[Place]) -> None:
        check_given_up(lost, new, renamed or {})
        changes.extend(f"{place} was dropped" for place in lost)

    saved = parse(data, "carry_over")
    tree = await whole_tree_of(target)
    if not saved.setups:
        raise StateError(
            "this is no snapshot. A bare state does not show the order of its participants, "
            "so load it into the old team and take a snapshot of that."
        )
    await check_unused(tree)
    try:
        with as_state_errors("the state is malformed"):
            changes = await _rewrite(saved, tree, renamed or {})
            data = to_json(saved.json)  # JSON unshares the messages that stand in several places.
        await load_into(tree, parse(data), allow_changes=True, on_losses=give_up)
    except OtherTeamError as error:  # That error's own advice would be to use carry_over.
        raise StateError(error.fault + _INNER_TEAM) from error
    return list(dict.fromkeys(changes))


async def _rewrite(saved: SavedState, tree: Node, renamed: Renamed) -> list[str]:
    """Change the snapshot to what the target would have saved, and return the changes in words."""
    own = saved.setups[0]
    old = list(own["participants"]) if saved.is_team else [own["name"]]
    new = [member.name for member in tree.members] if tree.is_team else [tree.name]
    renames = renames_that_apply(renamed, old, new)
    kept = [renames.get(name, name) for name in old]
    changes = [f"{before} was renamed to {after}" for before, after in renames.items()]
    if tree.is_team and (renames or kept != new):
        await _check_kind(saved, tree.target)
    if renames:
        rename(saved, renames)
    if tree.is_team and kept != new:
        leavers = leavers_with_data(saved, tree.target, new)
        newcomers = [Place("participant", name, tree.name) for name in new if name not in kept]
        changes += differences(kept, new) + moves(kept, new)
        changes += await change_members(saved, tree.target, kept, new)
        check_given_up(leavers, newcomers, renamed)
    for pair in pairs_of(tree, saved):
        changes += await accept_class(pair)
        changes += move_data(pair, renamed)
        rename_inner_agents(pair, renamed, done=renames)
    return changes


async def _check_kind(saved: SavedState, team: Team) -> None:
    saved_kind = saved.setups[0]["kind"]
    kind = type(team).__name__
    if not isinstance(team, RoundRobinGroupChat | SelectorGroupChat | Swarm):
        raise StateError(f"the participants of a {kind} cannot be changed.")
    if speaking_name_of(team) not in saved.entries:
        raise StateError(f"the state belongs to {saved_kind}, not to {kind}.")


# ---- The demo ----


async def _main() -> None:
    def build(*names: str) -> RoundRobinGroupChat:
        agents: list[ChatAgent | Team] = [AssistantAgent(name, StandIn([])) for name in names]
        return RoundRobinGroupChat(agents, max_turns=3)

    print("Using an offline stand-in, not a real model.")
    old = build("writer", "critic")
    await old.run(task="My favorite color is vermilion.")
    print("A writer and a critic were told a color, and were saved before the critic's turn.")

    print("\n--- The code changes ---")
    new = build("author", "critic", "editor")
    changes = await carry_over(new, await snapshot(old), renamed={"writer": "author"})
    print(*changes, sep="\n")

    print("\n--- The new team goes on, and the newcomer knows what was said ---")
    for message in (await new.run()).messages:
        print(f"{message.source}: {message.to_text()}")


if __name__ == "__main__":
    run_program(_main())
