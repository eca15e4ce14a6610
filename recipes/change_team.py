"""Carry a stored conversation into a team that has changed.

python -m state_persistence_recipes.change_team

This rewrites the snapshot as the new team would have saved it, and restores that.
"""

import warnings
from collections.abc import Mapping

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm

from _state_persistence.documents import METADATA_FIELD
from _state_persistence.errors import as_state_errors
from _state_persistence.states import OtherTeamError, differences, moves
from _state_persistence.text import printable, to_json
from state_persistence import StandIn, StateError, restore, run_program, snapshot

from ._change_team.classes import adopt
from ._change_team.documents import Json, read_document, saved_names
from ._change_team.names import rename, renames_that_apply
from ._change_team.seats import reseat

_INNER_TEAM = (
    " An inner team's participants cannot change. Give a new name to the tool or the participant"
    " that holds it: the inner team then starts afresh, and the rest is carried over."
)


async def carry_over(
    target: ChatAgent | Team, data: bytes, *, renamed: Mapping[str, str] | None = None
) -> list[str]:
    """Load a snapshot into a fresh target with other participants. Return what changed."""
    document = read_document(data)
    with as_state_errors("the state is malformed"):
        old, new = saved_names(document), await _names(target)
        renames = renames_that_apply(renamed or {}, old, new)
        kept = [renames.get(name, name) for name in old]
        changes = await _rewrite(document, target, renames, kept, new)
        if changes:
            data = to_json(document)

    try:
        await restore(target, data, allow_changes=True)
    except OtherTeamError as error:  # Its own advice is to use this recipe.
        raise StateError(error.fault + _INNER_TEAM) from error
    if set(kept) - set(new) and set(new) - set(kept):
        doubt = f"{target.name} both lost and gained participants ({', '.join(changes)})."
        warnings.warn(f"{printable(doubt)} If one was renamed, pass it in renamed.", stacklevel=2)
    return changes


async def _rewrite(
    document: Json,
    target: ChatAgent | Team,
    renames: dict[str, str],
    kept: list[str],
    new: list[str],
) -> list[str]:
    """Change the document to what the target would have saved, and return the changes in words."""
    changes = [f"{before} was renamed to {after}" for before, after in renames.items()]
    if isinstance(target, Team) and (renames or kept != new):
        await _check_kind(document, target)
    if renames:
        rename(document, renames)
    if isinstance(target, Team) and kept != new:
        changes += differences(kept, new) + moves(kept, new)
        changes += await reseat(document, target, kept, new)
    return changes + await adopt(document, target)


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
