"""Undo, fork, and long team runs that survive a kill.

python -m state_persistence_recipes.checkpoints

A conversation is a folder of numbered snapshots, and the newest is its present state.
"""

import os
import re
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from autogen_agentchat import conditions
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import AndTerminationCondition, OrTerminationCondition, TaskResult, Team
from autogen_agentchat.messages import BaseChatMessage, HandoffMessage
from autogen_agentchat.teams import BaseGroupChat, MagenticOneGroupChat, RoundRobinGroupChat, Swarm
from autogen_core import CancellationToken

from _state_persistence import files
from _state_persistence.autogen_internals.stopping import stoppable, until_cancelled
from _state_persistence.autogen_internals.teams import (
    conditions_within,
    max_turns_of,
    termination_of,
)
from _state_persistence.block import Store, open_block
from _state_persistence.files import check_not_nested, locked
from _state_persistence.live_tree import AnyTarget, Build, Node, Target, awaited, build_tree
from _state_persistence.validation import check_can_go_back
from state_persistence import StandIn, StateError, ask, build_agent, run_program

from ._approvals.unfinished_turn import pausing_agents, unfinished_agents

_NAME = re.compile(r"checkpoint-[0-9]{6,}(?:-ended)?\.json")
# Only the text of a stop_reason tells a pause from an end.
_TURN_IS_OVER = "Maximum number of turns 1 reached."
_STOP_BUTTON = "External termination requested"
_COUNTING = (
    conditions.MaxMessageTermination,
    conditions.TimeoutTermination,
    conditions.TokenUsageTermination,
)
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
    stay. The further saves, `allow_changes` and the errors are as in session().
    """
    folder = _checked(folder, keep)
    async with _lock(folder):
        store = _FolderStore(folder, _newest(folder) if at is None else Path(at), keep)
        tree = await build_tree(build)
        store.is_an_undo = store.source is not None and not _is_the_newest(store.source, folder)
        if store.is_an_undo:
            check_can_go_back(tree)
        async with open_block(tree, store, allow_changes=allow_changes, keeps_ended_runs=True):
            if store.source and unfinished_agents(tree):
                store.checkpoint = _if_newest(store.source, folder)
            if _has_ended(store.source):
                store.ends_a_run = await _test_for_no_change(tree.target)
            yield tree.target


async def _test_for_no_change(target: Target) -> Callable[[], Awaitable[bool]]:
    """Return a test of whether the target still has its present state.

    A look at a run that has ended, or a fork of that run, must not make run_turns go on.
    """
    state = await target.save_state()

    async def is_unchanged() -> bool:
        return await target.save_state() == state

    return is_unchanged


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
            store = _FolderStore(folder, _newest(folder), keep)
            # A new team for each turn, since another process may have taken the last turn.
            tree = await build_tree(build)
            team = tree.target
            if is_first:
                _check_team(tree)
            if task is None and _has_ended(store.source):
                return None, True
            async with open_block(tree, store, allow_changes=allow_changes):
                result = await stoppable(tree, lambda t: team.run(task=task, cancellation_token=t))
                is_the_end = _is_the_end(tree, result)
                store.ends_a_run = lambda: is_the_end
            return result, is_the_end

    for number in range(limit):
        check_not_nested(folder)  # The lock's own check would run in the turn's new task.
        turn = take_turn(None if number else task, is_first=number == 0)
        result, ended = await until_cancelled(turn, cancellation_token)
        if result is None:
            return
        yield result
        if ended or result.stop_reason != _TURN_IS_OVER:
            return


# ---- The folder ----


@dataclass
class _FolderStore(Store):
    conversation: Path
    source: Path | None  # The checkpoint to start from.
    keep: int | None
    checkpoint: Path | None = None  # A block has one checkpoint, which each of its saves replaces.
    # Says whether a checkpoint's name gets the mark "-ended".
    ends_a_run: Callable[[], bool | Awaitable[bool]] = lambda: False

    def read(self) -> bytes | None:
        return files.read(self.source) if self.source else None

    async def write(self, data: bytes, is_last: bool) -> None:
        number = _number(self.checkpoint) if self.checkpoint else _next_number(self.conversation)
        path = _path_of(self.conversation, number, has_ended=await awaited(self.ends_a_run))
        if self.checkpoint and self.checkpoint != path:  # The mark "-ended" has come or gone.
            self.checkpoint = self.checkpoint.rename(path)
        await files.write_in_a_thread(path, data)
        self.checkpoint = path
        if self.keep:
            for old in history(self.conversation)[: -self.keep]:
                old.unlink(missing_ok=True)

    def error_prefix(self, action: str) -> str:
        return f"Cannot {action} {self.source if action == 'load' else self.conversation}: "


def _checked(folder: str | Path, keep: int | None) -> Path:
    if keep is not None and keep < 1:
        raise ValueError("keep must be at least 1, or None to keep every checkpoint")
    folder = Path(folder).resolve()
    if folder.is_file():
        raise StateError(f"{folder} is a file, but checkpoints need a folder.")
    return folder


def _lock(folder: Path) -> AbstractAsyncContextManager[None]:
    return locked(folder, folder / "checkpoints.lock")


def _next_number(folder: Path) -> int:
    newest = _newest(folder)
    return _number(newest) + 1 if newest else 1


def _path_of(folder: Path, number: int, has_ended: bool) -> Path:
    # The mark is in the name, so that one rename stores both the turn and the end of the run.
    mark = "-ended" if has_ended else ""
    return folder / f"checkpoint-{number:06}{mark}.json"


def _if_newest(unfinished: Path, folder: Path) -> Path:
    if not _is_the_newest(unfinished, folder):
        raise StateError(
            f"{unfinished} holds an unfinished turn, and is not the newest checkpoint of {folder}. "
            "Its tools could run twice, so pass a finished one."
        )
    return unfinished.resolve()


def _is_the_newest(checkpoint: Path, folder: Path) -> bool:
    return checkpoint.resolve() in [newest.resolve() for newest in history(folder)[-1:]]


def _newest(folder: Path) -> Path | None:
    paths = history(folder)
    return paths[-1] if paths else None


def _number(path: Path) -> int:
    return int(path.stem.split("-")[1])


def _has_ended(path: Path | None) -> bool:
    return path is not None and path.stem.endswith("-ended")


# ---- The team ----


def _check_team(tree: Node) -> None:
    team = tree.target
    for agent in pausing_agents(tree):
        raise StateError(f"{agent.name} can pause, and run_turns cannot. Use checkpointed.")
    if isinstance(team, MagenticOneGroupChat):
        raise StateError(f"{team.name} is Magentic-One, which cannot go on without a new task.")
    if not isinstance(team, BaseGroupChat) or max_turns_of(team) != 1:
        raise StateError(f"run_turns needs a team built with max_turns=1, and {team.name} is not.")
    for condition in _counting_conditions(termination_of(team)):
        raise StateError(
            f"{team.name}'s {type(condition).__name__} counts across turns, but AutoGen resets it "
            "at each turn, so it would never fire. Remove it, and bound the run with limit."
        )


def _counting_conditions(condition: object) -> list[object]:
    """Return each part of a termination condition that counts messages, tokens or time."""
    if isinstance(condition, AndTerminationCondition | OrTerminationCondition):
        within = conditions_within(condition)
        return [part for each in within for part in _counting_conditions(each)]
    return [condition] if isinstance(condition, _COUNTING) else []


def _is_the_end(team: Node, result: TaskResult) -> bool:
    # AutoGen joins the reasons of conditions that fire together.
    reasons = set(str(result.stop_reason).split(", "))
    is_pause = reasons in ({_TURN_IS_OVER}, {_STOP_BUTTON})
    return not is_pause or _waits_for_the_user(team, result)


def _waits_for_the_user(team: Node, result: TaskResult) -> bool:
    """Return whether a swarm has handed off to an outsider. The swarm then needs their answer."""
    last = result.messages[-1] if result.messages else None
    if not (isinstance(team.target, Swarm) and isinstance(last, HandoffMessage)):
        return False
    return last.target not in [member.name for member in team.members]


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
