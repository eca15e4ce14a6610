"""carry_over is the one way to move the data of a memory, a sub-agent or a tool, or to drop it."""

from pathlib import Path

import pytest
from autogen_agentchat.agents import CodeExecutorAgent, MessageFilterAgent
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.memory import ListMemory
from stateful import Basket, Counter, SavedCounting, canvas, coder, fact, notes, only_tasks
from support import FakeModel, Notebook, agent, talked, team, user_texts

from recipes.change_team import carry_over
from state_persistence import StateError, restore, session, snapshot


def keeper(name, texts):
    return agent(name, memory=[notes(*texts)])


# An agent that has one thing of this kind, from that thing's name and what it holds.
KINDS = {
    "memory": lambda name, *texts: agent(memory=[notes(*texts, name=name)]),
    "agent": lambda name, *texts: agent(tools=[AgentTool(keeper(name, texts))]),
    "team": lambda name, *texts: agent(tools=[TeamTool(team([keeper("a", texts)]), name, ".")]),
    "tool": lambda name, *texts: agent(tools=[Counter(name, len(texts))]),
    "workbench": lambda name, *texts: agent(workbench=type(name, (Basket,), {})(items=texts)),
}
DEPTHS = {
    "alone": lambda inner: inner,
    "deep": lambda inner: team([agent("boss", tools=[AgentTool(inner)])]),
}
kinds = pytest.mark.parametrize("kind", KINDS)


def words(kind, name):
    return f"{kind.replace('team', 'agent')} {name} of assistant"


@kinds
@pytest.mark.parametrize("place", DEPTHS.values(), ids=DEPTHS)
async def test_renamed_moves_the_data_and_a_second_conversion_changes_nothing(kind, place):
    data, renamed = await snapshot(place(KINDS[kind]("old", "Tea."))), {"old": "new"}
    changes = await carry_over(target := place(KINDS[kind]("new")), data, renamed=renamed)
    assert changes == [f"{words(kind, 'old')} was renamed to new"]
    assert (data := await snapshot(target)) == await snapshot(place(KINDS[kind]("new", "Tea.")))
    assert await carry_over(place(KINDS[kind]("new")), data, renamed=renamed) == []


@kinds
async def test_data_goes_only_if_no_rename_can_have_been_forgotten(kind):
    data, target = await snapshot(KINDS[kind]("old", "Tea.")), KINDS[kind]("new")
    fresh, dropped = await snapshot(target), [f"{words(kind, 'old')} was dropped"]
    with pytest.raises(StateError, match=f"{words(kind, 'new')} is new.*{{'old': None}}"):
        await carry_over(target, data)
    with pytest.raises(StateError, match=f"{words(kind, 'old')} cannot become typo"):
        await carry_over(target, data, renamed={"old": "typo"})
    assert await snapshot(target) == fresh
    assert await carry_over(target, data, renamed={"old": None}) == dropped
    assert await carry_over(agent(memory=[canvas()]), data) == dropped


async def test_a_canvas_and_what_a_context_kept_are_dropped_and_listed():
    saved = await talked(agent(memory=[canvas("Draft.")], model_context=SavedCounting()))
    assert await carry_over(target := agent(), await snapshot(saved)) == [
        "canvas of assistant was dropped",
        "field count of assistant's model context was dropped",
    ]
    assert await user_texts(target) == ["Hello."]


async def test_a_refusal_leaves_the_history_as_it_was():
    data = await snapshot(await talked(KINDS["memory"]("old", "Tea.")))
    with pytest.raises(StateError, match="is new"):
        await carry_over(target := KINDS["memory"]("new"), data)
    assert await user_texts(target) == []


async def test_a_renamed_sub_agent_keeps_its_words_as_its_own():
    data = await snapshot(agent(tools=[AgentTool(await talked(agent("old")))]))
    await carry_over(agent(tools=[AgentTool(new := agent("new"))]), data, renamed={"old": "new"})
    assert [each.source for each in await new.model_context.get_messages()] == ["user", "new"]


async def test_wrapped_agents_swap_names_with_their_filters():
    def build(*inner):
        return team([only_tasks(each.name, each, MessageFilterAgent) for each in inner])

    data = await snapshot(build(await talked(agent("a"), "To a."), agent("b")))
    await carry_over(build(b := agent("b"), agent("a")), data, renamed={"a": "b", "b": "a"})
    assert [each.source for each in await b.model_context.get_messages()] == ["user", "b"]


async def test_memories_may_swap_names_but_none_is_overwritten():
    data = await snapshot(agent(memory=[notes("A.", name="a"), notes("B.", name="b")]))
    a, b = notes(name="a"), notes(name="b")
    with pytest.raises(StateError, match="memory a of assistant cannot become b"):
        await carry_over(agent(memory=[b]), data, renamed={"a": "b"})
    await carry_over(agent(memory=[a, b]), data, renamed={"a": "b", "b": "a"})
    assert (a.content, b.content) == ([fact("B.")], [fact("A.")])


async def test_an_owners_name_tells_two_memories_of_one_name_apart():
    data = await snapshot(team([keeper("a", ["A."]), keeper("b", ["B."])]))
    x, y = ListMemory("x"), ListMemory("y")
    renamed = {"a.default_list_memory": "x", "b.default_list_memory": "y"}
    await carry_over(team([agent("a", memory=[x]), agent("b", memory=[y])]), data, renamed=renamed)
    assert (x.content, y.content) == ([fact("A.")], [fact("B.")])


async def test_a_renamed_memory_still_knows_its_given_facts():
    async with session(lambda: KINDS["memory"]("old", "Given."), "chat"):
        pass
    data = Path("chat").read_bytes()
    await carry_over(target := KINDS["memory"]("new"), data, renamed={"old": "new"})
    assert target._memory[0].content == [fact("Given.")]
    await restore(agent(), await snapshot(target), allow_changes=True)  # So they are no loss.


async def test_a_custom_class_does_not_take_over_a_coders_context_and_lose_it():
    custom = Notebook("c")
    custom.state.update(type="BaseState", version="1.0.0")
    saved = await talked(coder("c", FakeModel(), CodeExecutorAgent))
    with pytest.raises(StateError, match="belongs to CodeExecutorAgent"):
        await carry_over(custom, await snapshot(saved))
