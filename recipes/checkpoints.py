"""Undo, fork, and long team runs that survive a kill.

python -m state_persistence_recipes.checkpoints

A conversation is a folder of numbered snapshots, and the newest is its present state.
"""

import os
import re
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

from autogen_agentchat import conditions
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import TaskResult, Team
from autogen_agentchat.messages import BaseChatMessage, HandoffMessage
from autogen_agentchat.teams import BaseGroupChat, MagenticOneGroupChat, RoundRobinGroupChat, Swarm
from autogen_core import CancellationToken

from _state_persistence import disk
from _state_persistence.autogen_internals.teams import (
    max_turns_of,
    participant_names_of,
    termination_of,
)
from _state_persistence.blocks import open_block
from _state_persistence.locks import check_not_nested, locked
from _state_persistence.memories import update_facts
from _state_persistence.sharing import counting_conditions
from _state_persistence.targets import AnyTarget, Build
from state_persistence import StandIn, StateError, ask, build_agent, load, run_program, save

from ._approvals.steps import pausing_agents, unfinished_agents
from ._shared.stopping import stoppable, until_cancelled

_NAME = re.compile(r"checkpoint-[0-9]{6,}(?:-ended)?\.json")
# Only the text of a stop_reason tells a pause from an end.
_TURN_IS_OVER = "Maximum number of turns 1 reached."
_STOP_BUTTON = "External termination requested"
_Task = str | BaseChatMessage | Sequence[BaseChatMessage] | None


@asynccontextmanager
async def checkpointed(
    build: Build[AnyTarget],
    folder: str | Path,
    *,
    at: str | Path | None = None,
    keep: int | None = None,
    allow_changes: bool = False,
) -> AsyncIterator[AnyTarget]:
    """Yield build() at the newest checkpoint, and add one if the block raises no error.

    `at` is another checkpoint to start from, for an undo or a fork. `keep` is how many checkpoints
    stay. `allow_changes` and the errors are as in session().
    """
    folder = _checked(folder, keep)
    unfinished: Path | None = None  # A turn is one checkpoint, so each save replaces this one.

    async def store_within(data: bytes) -> None:
        nonlocal unfinished
        unfinished = unfinished or _next_path(folder)
        await disk.store(unfinished, data)

    async with _lock(folder):
        source = _newest(folder) if at is None else Path(at)
        async with open_block(build, folder, source is None, store_within) as target:
            if source:
                await load(target, source, allow_changes=allow_changes)
                update_facts(target, allow_changes=allow_changes)
                unfinished = _if_newest(source, folder) if unfinished_agents(target) else None
            # A look at a run that has ended, or a fork of it, must not make run_turns go on.
            last_state = await target.save_state() if _has_ended(source) else None
            yield target
            ended = last_state is not None and last_state == await target.save_state()
            await save(target, unfinished or _next_path(folder, ended))
            _prune(folder, keep)


def history(folder: str | Path) -> list[Path]:
    """Return the folder's checkpoints, oldest first. A folder that does not exist has none."""
    try:
        names = os.listdir(Path(folder))  # Path.glob() would take an error for an empty folder.
    except FileNotFoundError:
        return []
    return sorted((Path(folder, name) for name in names if _NAME.fullmatch(name)), key=_number)


async def run_turns(
    build: Build[Team],
    folder: str | Path,
    task: _Task = None,
    *,
    limit: int = 20,
    keep: int | None = None,
    allow_changes: bool = False,
    cancellation_token: CancellationToken | None = None,
) -> AsyncGenerator[TaskResult, None]:
    """Run a team that has max_turns=1, and yield each turn's result once it is a checkpoint.

    With no task, go on with the folder's run. It ends by itself, or after `limit` turns. The other
    arguments are as in checkpointed(). Raise StateError for a team that cannot run in this way.
    """
    folder = _checked(folder, keep)
    if limit < 1:
        raise ValueError("limit must be at least 1")
    if task is None and not history(folder):
        raise StateError(f"{folder} holds no run to continue. Pass a task to start one.")

    async def take_turn(task: _Task, is_first: bool) -> tuple[TaskResult | None, bool]:
        """Return the turn's result, if the run had one left, and whether the run has ended."""
        async with _lock(folder):
            source = _newest(folder)
            # A new team for each turn, since another process may have taken the last one.
            async with open_block(build, folder, is_new=source is None) as team:
                if is_first:
                    _check_team(team)
                if task is None and _has_ended(source):
                    return None, True
                if source:
                    await load(team, source, allow_changes=allow_changes)
                    update_facts(team, allow_changes=allow_changes)
                result = await stoppable(team, lambda t: team.run(task=task, cancellation_token=t))
                ended = _is_the_end(team, result)
                await save(team, _next_path(folder, ended))
                _prune(folder, keep)
                return result, ended

    for number in range(limit):
        check_not_nested(folder)  # Here, since the turn is a task of its own.
        turn = take_turn(None if number else task, is_first=number == 0)
        result, ended = await until_cancelled(turn, cancellation_token)
        if result is None:
            return
        yield result
        if ended or result.stop_reason != _TURN_IS_OVER:
            return


# ---- The folder ----


def _checked(folder: str | Path, keep: int | None) -> Path:
    if keep is not None and keep < 1:
        raise ValueError("keep must be at least 1, or None to keep every checkpoint")
    folder = Path(folder).resolve()
    if folder.is_file():
        raise StateError(f"{folder} is a file, but checkpoints need a folder.")
    return folder


def _lock(folder: Path) -> AbstractAsyncContextManager[None]:
    return locked(folder, folder / "checkpoints.lock")


def _next_path(folder: Path, ended: bool = False) -> Path:
    newest = _newest(folder)
    number = _number(newest) + 1 if newest else 1
    # The mark is in the name, so that one rename stores both the turn and the end of the run.
    return folder / f"checkpoint-{number:06}{'-ended' if ended else ''}.json"


def _prune(folder: Path, keep: int | None) -> None:
    for old in history(folder)[:-keep] if keep else []:
        old.unlink(missing_ok=True)


def _if_newest(unfinished: Path, folder: Path) -> Path:
    newest = _newest(folder)
    if newest is None or newest.resolve() != unfinished.resolve():
        raise StateError(
            f"{unfinished} holds an unfinished turn, and is not the newest checkpoint of {folder}. "
            "Its tools could run twice, so pass a finished one."
        )
    return newest.resolve()


def _newest(folder: Path) -> Path | None:
    paths = history(folder)
    return paths[-1] if paths else None


def _number(path: Path) -> int:
    return int(path.stem.split("-")[1])


def _has_ended(path: Path | None) -> bool:
    return path is not None and path.stem.endswith("-ended")


# ---- The team ----


def _check_team(team: Any) -> None:
    for agent in pausing_agents(team):
        raise StateError(f"{agent.name} can pause, and run_turns cannot. Use checkpointed.")
    if isinstance(team, MagenticOneGroupChat):
        raise StateError(f"{team.name} is Magentic-One, which cannot go on without a new task.")
    if not isinstance(team, BaseGroupChat) or max_turns_of(team) != 1:
        raise StateError(f"run_turns needs a team built with max_turns=1, and {team.name} is not.")
    for condition in counting_conditions(termination_of(team)):
        raise StateError(
            f"{team.name}'s {type(condition).__name__} counts across turns, but AutoGen resets it "
            "at each turn, so it would never fire. Remove it, and bound the run with limit."
        )


def _is_the_end(team: Team, result: TaskResult) -> bool:
    reasons = set(str(result.stop_reason).split(", "))  # Conditions that fire together are joined.
    is_pause = reasons in ({_TURN_IS_OVER}, {_STOP_BUTTON})
    return not is_pause or _waits_for_the_user(team, result)


def _waits_for_the_user(team: Team, result: TaskResult) -> bool:
    """Return whether a swarm has handed off to an outsider. It cannot go on after that."""
    last = result.messages[-1] if result.messages else None
    if not (isinstance(team, Swarm) and isinstance(last, HandoffMessage)):
        return False
    return last.target not in participant_names_of(team)


# ---- The demo ----


async def _undo(model: StandIn, folder: Path) -> None:
    print("--- Undo: the second color is taken back ---")
    for color in ("teal", "red"):
        async with checkpointed(lambda: build_agent(model), folder) as agent:
            print(f"user: My favorite color is {color}.")
            await ask(agent, f"My favorite color is {color}.")
    async with checkpointed(lambda: build_agent(model), folder, at=history(folder)[-2]) as agent:
        print(f"assistant, after the undo: {await ask(agent, 'What is my favorite color?')}")


async def _long_run(model: StandIn, folder: Path) -> None:
    def build() -> RoundRobinGroupChat:
        return RoundRobinGroupChat(
            [AssistantAgent(name, model) for name in ("writer", "critic", "editor")],
            termination_condition=conditions.SourceMatchTermination(["editor"]),
            max_turns=1,
        )

    for title in ("A team's run stops after two turns", "The same lines, started again"):
        print(f"\n--- {title} ---")
        task = None if history(folder) else "My favorite color is teal."
        async for result in run_turns(build, folder, task, limit=2):
            said = result.messages[-1]
            print(f"{said.source}: {said.to_text()} [{history(folder)[-1].name}]")


async def _main() -> None:
    print("Using an offline stand-in, not a real model.")
    with tempfile.TemporaryDirectory() as folder:
        await _undo(StandIn([]), Path(folder, "chat"))
        await _long_run(StandIn([]), Path(folder, "run"))


if __name__ == "__main__":
    run_program(_main())
