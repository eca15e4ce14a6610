"""Carry a stored conversation into a team that has changed.

python -m state_persistence_recipes.change_team

This rewrites the snapshot as the new team would have saved it, and restores that.
"""

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm

from _state_persistence.documents import METADATA_FIELD, Json, parse
from _state_persistence.errors import as_state_errors
from _state_persistence.loading import check_unused, load_document
from _state_persistence.losses import Place
from _state_persistence.pairs import pairs_of
from _state_persistence.parts import Part, part_of
from _state_persistence.states import OtherTeamError, differences, moves
from _state_persistence.text import to_json
from state_persistence import StandIn, StateError, run_program, snapshot

from ._change_team.classes import adopt
from ._change_team.documents import read_document, saved_names
from ._change_team.names import Renamed, rename, renames_that_apply
from ._change_team.places import check_given_up, move_data, rename_inner_agents
from ._change_team.seats import leavers_with_data, reseat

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

    document, part = read_document(data), await part_of(target)
    await check_unused(part)
    try:
        with as_state_errors("the state is malformed"):
            changes = await _rewrite(document, part, renamed or {})
            data = to_json(document)  # Some lists of the document stand in several places.
        await load_document(part, *parse(data), allow_changes=True, judge=give_up)
    except OtherTeamError as error:  # Its own advice is to use this recipe.
        raise StateError(error.fault + _INNER_TEAM) from error
    return list(dict.fromkeys(changes))


async def _rewrite(document: Json, part: Part, renamed: Renamed) -> list[str]:
    """Change the document to what the target would have saved, and return the changes in words."""
    old, new = saved_names(document), await _names(part.target)
    renames = renames_that_apply(renamed, old, new)
    kept = [renames.get(name, name) for name in old]
    changes = [f"{before} was renamed to {after}" for before, after in renames.items()]
    if isinstance(part.target, Team) and (renames or kept != new):
        await _check_kind(document, part.target)
    if renames:
        rename(document, renames)
    if isinstance(part.target, Team) and kept != new:
        leavers = leavers_with_data(document, part.target, new)
        newcomers = [Place("participant", name, part.name) for name in new if name not in kept]
        changes += differences(kept, new) + moves(kept, new)
        changes += await reseat(document, part.target, kept, new)
        check_given_up(leavers, newcomers, renamed)
    for pair in pairs_of(part, document, document[METADATA_FIELD]["setup"]):
        changes += await adopt(pair)
        changes += move_data(pair, renamed)
        rename_inner_agents(pair, renamed, done=renames)
    return changes


async def _names(target: ChatAgent | Team) -> list[str]:
    if not isinstance(target, Team):
        return [target.name]
    return list((await target.save_state())["agent_states"])[:-1]  # The last is the manager.


async def _check_kind(document: Json, team: Team) -> None:
    saved, kind = document[METADATA_FIELD]["setup"][0]["kind"], type(team).__name__
    if not isinstance(team, RoundRobinGroupChat | SelectorGroupChat | Swarm):
        raise StateError(f"the participants of a {kind} cannot be changed.")
    *_, manager = (await team.save_state())["agent_states"]
    if manager not in document.get("agent_states", ()):
        raise StateError(f"the state belongs to {saved}, not to {kind}.")


# ---- The demo ----


async def _main() -> None:
    def build(*names: str) -> RoundRobinGroupChat:
        return RoundRobinGroupChat([AssistantAgent(n, StandIn([])) for n in names], max_turns=3)

    print("Using an offline stand-in, not a real model.")
    await (old := build("writer", "critic")).run(task="My favorite color is vermilion.")
    print("A writer and a critic were told a color, and were saved before the critic's turn.")

    print("\n--- The code changes ---")
    new = build("author", "critic", "editor")
    print(*await carry_over(new, await snapshot(old), renamed={"writer": "author"}), sep="\n")

    print("\n--- The new team goes on, and the newcomer knows what was said ---")
    for message in (await new.run()).messages:
        print(f"{message.source}: {message.to_text()}")


if __name__ == "__main__":
    run_program(_main())
