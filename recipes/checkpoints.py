"""Undo, fork, and long team runs that survive a kill: python -m recipes.checkpoints

A conversation is a folder of numbered snapshots, and the newest is its present state.
"""

import re
import tempfile
import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from autogen_agentchat import conditions
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import (
    AndTerminationCondition,
    ChatAgent,
    OrTerminationCondition,
    TaskResult,
    Team,
)
from autogen_agentchat.messages import BaseChatMessage, HandoffMessage
from autogen_agentchat.teams import BaseGroupChat, MagenticOneGroupChat, RoundRobinGroupChat, Swarm
from filelock import AsyncFileLock

from state_persistence import StandIn, StateError, ask, build_agent, load, run_program, save

_NAME = re.compile(r"checkpoint-([0-9]{6,})(-ended)?\.json")
_PAUSED = "Maximum number of turns 1 reached."  # Only this text tells a pause from an end.
_COUNTING = (
    AndTerminationCondition,
    conditions.MaxMessageTermination,
    conditions.TimeoutTermination,
    conditions.TokenUsageTermination,
)
_Target = TypeVar("_Target", bound=ChatAgent | Team)


@asynccontextmanager
async def checkpointed(
    build: Callable[[], _Target],
    folder: str | Path,
    *,
    at: str | Path | None = None,
    keep: int | None = None,
    allow_changes: bool = False,
) -> AsyncIterator[_Target]:
    """Yield build() at the newest checkpoint, or `at`. Add one if the block raises no error."""
    folder = _checked(folder, keep)
    async with _lock(folder):
        target = build()
        source = _newest(folder) if at is None else Path(at)
        if source:
            await load(target, source, allow_changes=allow_changes)
        # A look at a run that has ended, or a fork of it, must not make run_turns go on.
        last_state = await target.save_state() if _has_ended(source) else None
        yield target
        ended = last_state is not None and last_state == await target.save_state()
        await _add(target, folder, ended, keep)


def history(folder: str | Path) -> list[Path]:
    """The folder's checkpoints, in order of writing. A folder that does not exist has none."""
    paths = Path(folder).glob("checkpoint-*.json")
    return sorted((path for path in paths if _NAME.fullmatch(path.name)), key=_number)


async def run_turns(
    build: Callable[[], Team],
    folder: str | Path,
    task: str | BaseChatMessage | Sequence[BaseChatMessage] | None = None,
    *,
    limit: int = 20,
    keep: int | None = None,
    allow_changes: bool = False,
) -> AsyncGenerator[TaskResult, None]:
    """Run a team that has max_turns=1 until it ends, with a checkpoint after each turn."""
    folder = _checked(folder, keep)
    if limit < 1:
        raise ValueError("limit must be at least 1")
    if task is None and not history(folder):
        raise StateError(f"{folder} holds no run to continue. Pass a task to start one.")

    for turn in range(limit):
        async with _lock(folder):
            # A new team for each turn, since another process may have taken the last one.
            team = build()
            if turn == 0:
                _check_team(team)
            source = _newest(folder)
            if task is None and _has_ended(source):
                return
            if source:
                await load(team, source, allow_changes=allow_changes)
            result = await team.run(task=task)
            ended = result.stop_reason != _PAUSED or _waits_for_the_user(team, result)
            await _add(team, folder, ended, keep)
        yield result
        if ended:
            return
        task = None


# ---- The folder ----


def _checked(folder: str | Path, keep: int | None) -> Path:
    if keep is not None and keep < 1:
        raise ValueError("keep must be at least 1, or None to keep every checkpoint")
    folder = Path(folder).resolve()
    if folder.is_file():
        raise StateError(f"{folder} is a file, but checkpoints need a folder.")
    return folder


def _lock(folder: Path) -> AsyncFileLock:
    folder.mkdir(parents=True, exist_ok=True)
    return AsyncFileLock(folder / "checkpoints.lock", run_in_executor=False)


async def _add(target: ChatAgent | Team, folder: Path, ended: bool, keep: int | None) -> None:
    earlier = history(folder)
    number = _number(earlier[-1]) + 1 if earlier else 1
    # The mark is in the name, so that one rename stores both the turn and the end of the run.
    path = folder / f"checkpoint-{number:06}{'-ended' if ended else ''}.json"
    await save(target, path)
    if keep is not None:
        for old in [*earlier, path][:-keep]:
            old.unlink(missing_ok=True)


def _newest(folder: Path) -> Path | None:
    paths = history(folder)
    return paths[-1] if paths else None


def _number(path: Path) -> int:
    return int(path.stem.split("-")[1])


def _has_ended(path: Path | None) -> bool:
    return path is not None and path.stem.endswith("-ended")


# ---- The team. AutoGen has no public way to ask: all private reads are here. ----


def _check_team(team: Any) -> None:
    if isinstance(team, MagenticOneGroupChat):
        raise StateError(f"{team.name} is Magentic-One, which cannot go on without a new task.")
    if not isinstance(team, BaseGroupChat) or team._max_turns != 1:
        raise StateError(f"run_turns needs a team built with max_turns=1, and {team.name} is not.")
    for name in _counting(team._termination_condition):
        warnings.warn(
            f"{team.name}'s {name} counts across turns, but AutoGen resets it at each turn, "
            "so it may never fire. Use limit to bound the run.",
            stacklevel=3,
        )


def _counting(condition: Any) -> list[str]:
    if isinstance(condition, OrTerminationCondition):
        return [name for each in condition._conditions for name in _counting(each)]
    return [type(condition).__name__] if isinstance(condition, _COUNTING) else []


def _waits_for_the_user(team: Team, result: TaskResult) -> bool:
    """A swarm cannot go on after a handoff to an outsider, even with no HandoffTermination."""
    last = result.messages[-1]
    if not (isinstance(team, Swarm) and isinstance(last, HandoffMessage)):
        return False
    return last.target not in team._participant_names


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
