"""Changed setups and refusals. test_exactness.py has whole conversations with these classes."""

import json

import pytest
from autogen_agentchat import agents, teams
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import ComponentLoader
from autogen_core.tools import StaticWorkbench, ToolOverride
from autogen_ext.code_executors.local import LocalCommandLineCodeExecutor
from autogen_ext.memory.canvas import TextCanvasMemory
from pydantic import BaseModel, Field
from stateful import (
    Basket,
    Counter,
    Unsaveable,
    coder,
    full_agent,
    loop,
    notes,
    only_tasks,
    panel,
)
from support import (
    FIXTURES,
    FakeModel,
    Notebook,
    agent,
    call,
    talked,
    team,
    user_texts,
    weather,
)

from recipes import full_state
from state_persistence import StateError, load, restore, snapshot

TWINS = {
    "AssistantAgent": lambda kind: kind("ann", FakeModel(False), tools=[AgentTool(agent())]),
    "CodeExecutorAgent": lambda kind: coder("ann", FakeModel(), kind),
    "SocietyOfMindAgent": lambda kind: kind("ann", team(), FakeModel()),
    "MessageFilterAgent": lambda kind: only_tasks("ann", agent(), kind),
    "GraphFlow": lambda kind: loop(FakeModel(), kind, name="ann", max_turns=1),
}


@pytest.mark.parametrize("name", TWINS)
async def test_autogens_files_load_into_these_and_the_other_way_warns(name):
    def build(module):
        return team([TWINS[name](getattr(module, name)), "bob"])

    autogen = teams if name == "GraphFlow" else agents
    with pytest.warns(UserWarning, match="leaves out part of ann"):
        theirs = await snapshot(await talked(build(autogen)))
    await restore(ours := build(full_state), theirs)
    saved, loaded = json.loads(theirs), await ours.save_state()
    assert loaded["agent_states"]["bob"] == saved["agent_states"]["bob"]

    with pytest.warns(UserWarning, match="The saved full_state of ann has no place to go"):
        await restore(build(autogen), await snapshot(ours))


async def test_tools_keep_their_state_when_others_are_added_removed_or_moved():
    saved = [
        StaticWorkbench([Counter("a", 1), Counter("gone", 2)]),
        StaticWorkbench([Counter("b", 3)]),
    ]
    data = await snapshot(full_agent(workbench=saved))
    tools = [Counter("new", 9), Counter("b"), Counter("a")]
    with pytest.raises(StateError, match="tool gone was removed"):
        await restore(full_agent(tools=tools), data)
    assert [tool.state.count for tool in tools] == [9, 0, 0]

    with pytest.warns(UserWarning, match="tool gone of assistant has no place"):
        await restore(full_agent(tools=[weather, *tools]), data, allow_changes=True)
    assert [tool.state.count for tool in tools] == [9, 3, 1]


async def test_workbenches_of_one_class_are_told_apart_by_their_tools():
    saved = [Basket("a", items=[1]), Basket("b", "c", items=[2]), Basket("gone", items=[3])]
    loaded = [Basket("new"), Basket("c", "d"), Basket("a")]
    data = await snapshot(full_agent(workbench=saved))
    with pytest.warns(UserWarning, match="Basket gone of assistant has no place"):
        await restore(full_agent(workbench=loaded), data, allow_changes=True)
    assert [basket.items for basket in loaded] == [[], [2], [1]]


async def test_tools_of_one_name_are_told_apart_by_their_overrides():
    def build(**counters):
        benches = [
            StaticWorkbench([counter], {"counter": ToolOverride(name=name)})
            for name, counter in counters.items()
        ]
        return full_agent(workbench=benches)

    data = await snapshot(build(a=Counter(count=1), b=Counter(count=2)))
    await restore(build(b=(b := Counter()), a=(a := Counter())), data)
    assert (a.state.count, b.state.count) == (1, 2)


async def test_a_typed_state_whose_alias_is_only_for_output_is_saved_too():
    class Aliased(BaseModel):
        count: int = Field(serialization_alias="Count")

    saved, loaded = Counter(), Counter()
    saved.state = Aliased(count=5)
    await restore(full_agent(tools=[loaded]), await snapshot(full_agent(tools=[saved])))
    assert loaded.state.count == 5


async def test_each_canvas_keeps_its_revisions_and_a_removed_one_warns():
    saved, loaded = ([TextCanvasMemory(), TextCanvasMemory()] for _ in range(2))
    for text in ("one", "two"):
        saved[1].canvas.add_or_update_file("a.txt", text)
    loaded[0].canvas.add_or_update_file("stale.txt", "")
    await restore(full_agent(memory=loaded), data := await snapshot(full_agent(memory=saved)))
    assert [memory.canvas.list_files() for memory in loaded] == [{}, {"a.txt": 2}]
    assert loaded[1].canvas.get_revision_content("a.txt", 1) == "one"
    with pytest.warns(UserWarning, match="canvas' of assistant has no place"):
        await restore(full_agent(memory=loaded[:1]), data)


async def test_a_workbench_whose_save_state_raises_warns_and_the_rest_is_saved():
    def build(basket):
        return full_agent(workbench=[Unsaveable("broken"), basket])

    with pytest.warns(UserWarning, match="part of Unsaveable.*raised NotImplementedError"):
        await restore(build(basket := Basket()), await snapshot(build(Basket(items=[1]))))
    assert basket.items == [1]


async def test_what_an_inner_agent_still_leaves_out_is_a_warning_by_its_name():
    with pytest.warns(UserWarning, match="leaves out part of helper"):
        await snapshot(full_agent(tools=[AgentTool(agent("helper", tools=[Counter()]))]))


async def test_an_inner_prompt_may_change_but_not_an_inner_kind_or_team():
    def build(helper, names=("a", "b")):
        return full_agent(tools=[AgentTool(helper), TeamTool(team(names), "ask", "Ask.")])

    data = await snapshot(build(await talked(agent("helper"))))
    await restore(build(helper := agent("helper", system_message="New.")), data)
    assert await user_texts(helper) == ["Hello."]
    with pytest.raises(StateError, match="belongs to AssistantAgent 'helper'"):
        await restore(build(Notebook("helper")), data, allow_changes=True)
    with pytest.raises(StateError, match="participant b was removed"):
        await restore(build(agent("helper"), ["a"]), data, allow_changes=True)


async def test_a_society_of_mind_keeps_an_inner_memory_through_plain_save_state():
    def build(memory):
        return full_state.SocietyOfMindAgent("s", team([agent(memory=[memory])]), FakeModel())

    await build(memory := notes()).load_state(await build(notes("Tea.")).save_state())
    assert memory.content == notes("Tea.").content


async def office(model, task=None):
    """An agent with inner parts of each kind, and the two teams that it can ask."""
    inner = [team([panel(model), agent("w", model, memory=[notes(task or "Fresh.")])], model)]
    inner.append(panel(model))
    tools = [TeamTool(each, f"ask{n}", "Ask.") for n, each in enumerate(inner)]
    for each in inner if task else []:
        await talked(each, task)
    return full_agent("boss", model, tools=[*tools, Counter(count=len(task or ""))]), inner


async def next_requests(model, inner):
    model.requests.clear()
    for each in inner:
        await talked(each, "Go on.")
    return model.requests


@pytest.mark.parametrize("task", [None, "Mine."], ids=["fresh", "used"])
async def test_a_refused_restore_changes_no_inner_part(task):
    document = json.loads(await snapshot((await office(FakeModel(), "Private."))[0]))
    document["full_state"]["tool counter"]["count"] = "damaged"  # It is loaded last.
    target, inner = await office(model := FakeModel(), task)
    before = await target.save_state()
    with pytest.raises(StateError, match="malformed"):
        await restore(target, json.dumps(document).encode())

    assert await target.save_state() == before
    _, untouched = await office(other := FakeModel(), task)
    assert await next_requests(model, inner) == await next_requests(other, untouched)


async def test_a_restore_replaces_the_conversation_of_a_used_inner_team():
    saved, never_stopped = await office(other := FakeModel(), "Saved.")
    target, inner = await office(model := FakeModel(), "Private.")
    await restore(target, await snapshot(saved))
    assert await next_requests(model, inner) == await next_requests(other, never_stopped)


def archive(helper, counter, basket, memory):
    tools = StaticWorkbench([AgentTool(helper), counter])
    return full_agent(workbench=[tools, basket], memory=[memory])


async def test_a_format_1_file_keeps_opening():
    helper, counter, basket, memory = agent("helper"), Counter(), Basket(), TextCanvasMemory()
    await load(archive(helper, counter, basket, memory), FIXTURES / "format-1-full-state.json")
    assert (await user_texts(helper), counter.state.count, basket.items) == (["Hello."], 7, ["tea"])
    assert memory.canvas.get_latest_content("a.txt") == "Draft."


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
