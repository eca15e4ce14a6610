"""The classes for plain save_state() and load_state(). test_exactness.py has whole chats."""

import json

import pytest
from autogen_agentchat import teams
from autogen_agentchat.tools import AgentTool
from autogen_core import ComponentLoader
from autogen_ext.code_executors.local import LocalCommandLineCodeExecutor
from stateful import AUTOGEN, coder, full_agent, loop, notes, only_tasks
from support import FakeModel, agent, call, talked, team, user_texts

from recipes import full_state
from state_persistence import StateError, restore, snapshot

TWINS = {
    "AssistantAgent": lambda kind: kind("ann", FakeModel(False), tools=[AgentTool(agent())]),
    "CodeExecutorAgent": lambda kind: coder("ann", FakeModel(), kind),
    "SocietyOfMindAgent": lambda kind: kind("ann", team(), FakeModel()),
    "MessageFilterAgent": lambda kind: only_tasks("ann", agent(), kind),
    "GraphFlow": lambda kind: loop(FakeModel(), kind, name="ann", max_turns=1),
}


@pytest.mark.parametrize("name", TWINS)
async def test_files_of_both_kinds_of_class_open_in_both(name):
    def build(classes):
        return team([TWINS[name](getattr(classes, name)), "bob"])

    theirs = await snapshot(await talked(build(AUTOGEN)))
    await restore(ours := build(full_state), theirs)
    await restore(back := build(AUTOGEN), await snapshot(ours))
    assert await snapshot(back) == theirs and b"full_state" in theirs


@pytest.mark.parametrize("name", TWINS)
async def test_plain_load_state_reads_a_snapshot_and_only_these_classes_read_all_of_it(name):
    data = await snapshot(saved := await talked(TWINS[name](getattr(AUTOGEN, name))))
    theirs, ours = (TWINS[name](getattr(classes, name)) for classes in (AUTOGEN, full_state))
    for each in (theirs, ours):
        await each.load_state(document := json.loads(data))
        assert document == json.loads(data)
    assert await theirs.save_state() == await saved.save_state()
    assert (await ours.save_state())["full_state"] == document["full_state"]


async def test_plain_load_state_accepts_an_inner_edit_but_no_loss():
    def build(**options):
        return full_agent(tools=[AgentTool(helper := agent("helper", **options))]), helper

    saved, helper = build(memory=[notes("Tea.")])
    await talked(helper)
    edited, helper = build(memory=[notes()], system_message="New.")
    await edited.load_state(state := await saved.save_state())
    assert await user_texts(helper) == ["Hello."]
    with pytest.raises(StateError, match="no place for the saved memory .* of helper"):
        await build()[0].load_state(state)


async def test_a_society_of_mind_keeps_an_inner_memory_through_plain_save_state():
    def build(memory):
        return full_state.SocietyOfMindAgent("s", team([agent(memory=[memory])]), FakeModel())

    state = await build(notes("Tea.")).save_state()
    await build(loaded := notes()).load_state(state)
    await restore(build(restored := notes()), json.dumps(state).encode())
    assert loaded.content == restored.content == notes("Tea.").content


def test_the_program_shows_a_sub_agent_that_forgets_and_one_that_remembers():
    done = call("recipes.full_state")
    notice, autogens, ours = done.stdout.split("\n--- ")
    assert (done.returncode, done.stderr) == (0, "") and "stand-in" in notice
    assert "I do not know." in autogens and "vermilion" in ours


@pytest.mark.filterwarnings("ignore:.*approval", "ignore:Using LocalCommandLineCodeExecutor")
@pytest.mark.parametrize(
    "make",
    [
        lambda: full_agent(),
        lambda: full_state.CodeExecutorAgent("c", LocalCommandLineCodeExecutor(work_dir="code")),
        lambda: full_state.SocietyOfMindAgent("s", team(), FakeModel()),
        lambda: only_tasks("f", agent()),
        lambda: full_state.GraphFlow([a := agent()], teams.DiGraphBuilder().add_node(a).build()),
    ],
)
def test_these_classes_come_back_from_a_component(make):
    original = make()
    assert type(ComponentLoader.load_component(original.dump_component())) is type(original)
