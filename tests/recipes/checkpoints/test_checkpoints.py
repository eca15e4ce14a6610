"""Undo, fork and runs of one turn at a time. test_checkpoint_kills.py has the kills."""

import asyncio
import errno
import os
import shutil
from pathlib import Path

import pytest
from autogen_agentchat import conditions
from autogen_agentchat.teams import MagenticOneGroupChat
from autogen_core.memory import MemoryContent
from blocks import checkpointed_turn as turn
from filelock import FileLock
from hosted import Hosted
from stateful import notes
from support import (
    FIXTURES,
    FakeModel,
    agent,
    call,
    finish,
    posix_only,
    run,
    start,
    talked,
    team,
    user_texts,
)

from recipes.checkpoints import checkpointed, history, run_turns
from state_persistence import StateError, load


async def said(path):
    await load(assistant := agent(), path)
    return await user_texts(assistant)


def trio(model=None, condition=None):
    condition = condition or conditions.SourceMatchTermination(["c"])
    return team(["a", "b", "c"], model, max_turns=1, termination_condition=condition)


async def speakers(*args, **options):
    return [result.messages[-1].source async for result in run_turns(*args, **options)]


async def test_undo_and_fork_add_checkpoints_and_change_none():
    assert history("chat") == [] and os.listdir() == []
    for text in "ab":
        await turn(text)
    await turn("c", at=history("chat")[-2])
    await turn("d")
    await turn("e", "fork", at=str(history("chat")[1]))
    assert ["".join(await said(path)) for path in history("chat")] == ["a", "ab", "ac", "acd"]
    assert [await said(path) for path in history("fork")] == [list("abe")]


async def test_an_undo_takes_back_what_the_memory_learned():
    for fact in ("one", "two"):
        async with checkpointed(lambda: agent(memory=[notes()]), "chat") as assistant:
            await assistant._memory[0].add(MemoryContent(content=fact, mime_type="text/plain"))
    memory = notes()
    async with checkpointed(lambda: agent(memory=[memory]), "chat", at=history("chat")[-2]):
        assert memory.content == notes("one").content


async def test_a_failed_block_or_a_refused_load_adds_and_deletes_nothing():
    for text in "ab":
        await turn(text)
    before = history("chat")
    with pytest.raises(ZeroDivisionError):
        async with checkpointed(agent, "chat", keep=1):
            raise ZeroDivisionError
    with pytest.raises(StateError, match="system message changed"):
        async with checkpointed(lambda: agent(system_message="New."), "chat", keep=1):
            pytest.fail("the block must not run")
    with pytest.raises(FileNotFoundError):
        await turn("c", at="missing.json")
    with pytest.raises(ValueError, match="keep must be at least 1"):
        await turn("c", keep=0)
    with pytest.raises(StateError, match="is a file"):
        await turn("c", before[0])
    assert history("chat") == before
    async with checkpointed(
        lambda: agent(system_message="New."), "chat", allow_changes=True
    ) as new:
        assert await user_texts(new) == ["a", "b"]


async def test_keep_deletes_only_old_checkpoints_and_the_order_outlasts_six_digits():
    await turn("a")
    [first] = history("chat")
    first.rename("chat/checkpoint-999999.json")
    others = ["notes.json", "checkpoint-1.json", "checkpoint-000001 copy.json", "000002.json"]
    for name in others:
        Path("chat", name).write_text("mine")
    for text in "bcd":
        await turn(text, keep=2)
    assert ["".join(await said(path)) for path in history("chat")] == ["abc", "abcd"]
    assert [Path("chat", name).read_text() for name in others] == ["mine"] * 4


async def test_racing_tasks_and_processes_lose_no_turn():
    code = """
import asyncio, sys
from blocks import checkpointed_turn as turn
print(flush=True)
input()
for number in range(8):
    asyncio.run(turn(f"{sys.argv[1]}{number}", keep=3))
"""
    racers = [start("-c", code, name) for name in "ab"]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    await asyncio.gather(*[turn(f"c{number}", keep=3) for number in range(8)])
    assert [finish(racer).stderr for racer in racers] == ["", ""]
    assert sorted(await said(history("chat")[-1])) == [f"{n}{i}" for n in "abc" for i in range(8)]


async def test_a_run_stops_at_the_limit_goes_on_ends_and_starts_again_with_a_task():
    with pytest.raises(StateError, match="no run to continue"):
        await speakers(trio, "run")
    assert await speakers(trio, "run", "Begin.", limit=2) == ["a", "b"]
    assert await speakers(trio, "run") == ["c"]
    assert await speakers(trio, "run") == [] and len(history("run")) == 3
    assert await speakers(trio, "run", "Again.", keep=1) == ["a", "b", "c"]
    assert [path.name for path in history("run")] == ["checkpoint-000006-ended.json"]


async def test_a_fork_of_a_run_goes_on_only_if_the_run_had_not_ended():
    await speakers(trio, "run", "Begin.")
    for place, rest in [(0, ["b", "c"]), (-1, [])]:
        async with checkpointed(trio, f"fork{place}", at=history("run")[place]):
            pass
        assert await speakers(trio, f"fork{place}") == rest
    async with checkpointed(trio, "run") as target:
        await talked(target)
    assert await speakers(trio, "run") == ["b", "c"]


async def test_the_caller_holds_no_lock_and_a_turn_by_another_is_not_repeated():
    async for _ in (turns := run_turns(trio, "run", "Begin.")):
        with FileLock("run/checkpoints.lock", timeout=0):
            assert len(history("run")) == 1
        assert await speakers(trio, "run", limit=1) == ["b"]
        assert [result.messages[-1].source async for result in turns] == ["c"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda model: team(model=model, max_turns=2), "max_turns=1"),
        (lambda model: team(model=model, max_turns=None), "max_turns=1"),
        (lambda model: agent(model=model), "max_turns=1"),
        (lambda model: MagenticOneGroupChat([agent()], model, max_turns=1), "Magentic-One"),
    ],
)
async def test_a_team_that_cannot_run_turn_by_turn_is_refused_before_a_model_call(make, cause):
    model = FakeModel()
    with pytest.raises(StateError, match=cause):
        await speakers(lambda: make(model), "run", "Begin.")
    assert model.requests == [] and history("run") == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: conditions.MaxMessageTermination(3),
        lambda: conditions.TextMentionTermination("END") | conditions.TokenUsageTermination(99),
        lambda: conditions.SourceMatchTermination(["a"]) & conditions.MaxMessageTermination(3),
        lambda: conditions.TimeoutTermination(999),
    ],
)
async def test_a_condition_that_counts_across_turns_is_refused_before_a_model_call(make):
    model = FakeModel()
    with pytest.raises(StateError, match="counts across turns.*limit"):
        await speakers(lambda: trio(model, make()), "run", "Begin.")
    assert model.requests == [] and history("run") == []


async def test_two_conditions_that_do_not_count_may_be_joined():
    def build():
        by_b = conditions.SourceMatchTermination(["b"])
        return trio(None, by_b & conditions.TextMentionTermination("✓"))

    assert await speakers(build, "run", "Begin.") == ["a", "b"]


@pytest.mark.parametrize("condition", ['HandoffTermination("user")', "None"])
def test_a_swarm_waits_for_the_user_and_goes_on_in_another_process(condition):
    code = f"""
import asyncio, sys
from autogen_agentchat.conditions import HandoffTermination
from autogen_agentchat.messages import HandoffMessage
from autogen_agentchat.teams import Swarm
from autogen_core import FunctionCall
from recipes.checkpoints import history, run_turns
from state_persistence import StandIn
from support import FakeModel, agent, scripted

async def main(answer=None):
    model = StandIn([], FakeModel().model_info)
    if not answer:
        model = scripted([FunctionCall("c", "{{}}", "transfer_to_user")])
    def build():
        clerk = agent("clerk", model, handoffs=["user"])
        return Swarm([clerk], termination_condition={condition}, max_turns=1)
    task = None if history("run") else "My favorite color is teal."
    if answer:
        task = HandoffMessage(source="user", target="clerk", content=answer)
    async for result in run_turns(build, "run", task, limit=1 if answer else 9):
        print(result.messages[-1].content[:27])

asyncio.run(main(*sys.argv[1:]))
"""
    outputs = [run("-c", code, *answer) for answer in ([], [], ["Go on."])]
    assert [done.stderr for done in outputs] == [""] * 3
    asked, waiting, answered = (done.stdout for done in outputs)
    assert asked.startswith("Transferred to user") and asked.count("\n") == 1
    assert (waiting, answered) == ("", "Your favorite color is teal\n")


def test_the_program_shows_an_undo_and_a_run_that_goes_on():
    done = call("recipes.checkpoints")
    notice, undo, first, second = done.stdout.split("\n--- ")
    assert (done.returncode, done.stderr) == (0, "") and "stand-in" in notice
    assert undo.endswith("Your favorite color is teal.\n")
    assert "critic:" in first and "editor:" not in first and "editor:" in second


@pytest.mark.parametrize("code", [errno.EACCES, errno.EMFILE])
async def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    await turn("kept")
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "listdir", refuse)
        patch.setattr(os, "scandir", refuse)
        await turn("blank", keep=1)
    assert [await said(path) for path in history("chat")] == [["kept"]]


@posix_only
async def test_a_new_folders_name_is_flushed(monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda handle: flushed.append(os.fstat(handle).st_ino))
    await turn("a", "users/ann")
    assert flushed[:2] == [os.stat(".").st_ino, os.stat("users").st_ino]


async def test_the_stop_button_pauses_a_run():
    button = conditions.ExternalTermination()

    def build():
        return trio(condition=button | conditions.SourceMatchTermination(["c"]))

    async for _ in run_turns(build, "run", "Begin."):
        if len(history("run")) == 1:
            button.set()  # As in AutoGen, it is read when the next turn ends.
    assert history("run")[-1].name == "checkpoint-000002.json"
    button.set()  # Now it fires together with the other condition.
    assert await speakers(build, "run") == ["c"]
    assert await speakers(build, "run") == []


async def test_a_turn_with_no_message_is_stored_and_the_run_goes_on():
    def build():
        silent = conditions.SourceMatchTermination(["a"])  # It ends on what it is told.
        return team(["a", team(name="inner", termination_condition=silent), "b"], max_turns=1)

    results = [result async for result in run_turns(build, "run", "Begin.", limit=3)]
    assert results[1].messages == [] and results[2].messages[-1].source == "b"


async def test_the_released_names_of_checkpoints_keep_their_meaning():
    os.mkdir("run")
    shutil.copy(FIXTURES / "format-1-team.json", "run/checkpoint-000007.json")
    assert len(await speakers(lambda: team(max_turns=1), "run", limit=1)) == 1
    shutil.copy(FIXTURES / "format-1-team.json", "run/checkpoint-000009-ended.json")
    assert await speakers(lambda: team(max_turns=1), "run") == []


async def test_an_agent_with_a_hosted_thread_cannot_go_back():
    for _ in range(2):
        async with checkpointed(Hosted, "chat") as hosted:
            await hosted.run(task="Hi.")
    with pytest.raises(StateError, match="hosted cannot go back .* later messages"):
        async with checkpointed(Hosted, "chat", at=history("chat")[0]):
            pytest.fail("the block must not run")
