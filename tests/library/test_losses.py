"""What cannot be saved is refused before the turn, and an edit never discards data."""

import json
from pathlib import Path

import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent, CodeExecutorAgent
from autogen_agentchat.state import BaseState
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.memory import ListMemory
from autogen_core.model_context import BufferedChatCompletionContext
from autogen_ext.memory.canvas import TextCanvasMemory
from blocks import every_store
from stateful import (
    Basket,
    Counter,
    Counting,
    SavedCounting,
    Stateless,
    canvas,
    coder,
    fact,
    full_agent,
    loop,
    notes,
    only_tasks,
    panel,
)
from support import FakeModel, Notebook, agent, talked, team, user_texts

from recipes.long_history import RecentTurns
from state_persistence import StateError, restore, save, session, snapshot

# ---- What cannot be saved ----


class Plain(BaseChatAgent):
    """A custom agent with no save_state. It has the attributes that it is given."""

    GREETING = "Hi."
    produced_message_types = []
    on_messages, on_reset = Notebook.on_messages, Notebook.on_reset

    def __init__(self, name="lossy", **attributes):
        super().__init__(name, "Plain.")
        vars(self).update(attributes)


def with_class_body(**body):
    return type("Plain", (Plain,), body)


class Broken(Basket):
    async def save_state(self):
        raise OSError("Bad key SECRET")


class Shouting(BufferedChatCompletionContext):
    async def add_message(self, message):
        await super().add_message(message.model_copy(update={"content": message.content.upper()}))


CURE = r"would be lost\. Give the class \w+ a save_state and a load_state.*saves_full_state = True"
UNSAVABLE = {
    "agent": (lambda: Plain(seen=[]), f"lossy has no save_state.* seen {CURE}"),
    "class attribute": (with_class_body(count=0), f"lossy .* count {CURE}"),
    "slot": (with_class_body(__slots__=("last",)), f"lossy .* last {CURE}"),
    "context": (
        lambda: agent("lossy", model_context=Counting()),
        f"lossy's model context .* count {CURE}",
    ),
    "coder's context": (
        lambda: coder("lossy", FakeModel(), CodeExecutorAgent, model_context=Counting()),
        f"lossy's model context .* count {CURE}",
    ),
    "workbench": (
        lambda: agent("lossy", workbench=Broken()),
        "lossy's workbench Broken .* raised OSError.* raise NotImplementedError",
    ),
}
DEPTHS = {
    "alone": lambda inner: inner,
    "member": lambda inner: team([inner, "boss"]),
    "deep": lambda inner: agent(tools=[TeamTool(team([only_tasks("f", inner)]), "ask", ".")]),
}


@pytest.mark.parametrize("place", DEPTHS.values(), ids=DEPTHS)
@pytest.mark.parametrize(("make", "cause"), UNSAVABLE.values(), ids=UNSAVABLE)
async def test_outside_a_block_what_may_remember_is_refused_by_name(make, cause, place):
    with pytest.raises(StateError, match=cause):
        await snapshot(place(make()))


@pytest.mark.parametrize("place", DEPTHS.values(), ids=DEPTHS)
async def test_a_workbench_whose_save_state_raises_is_refused_before_the_turn(place):
    make, cause = UNSAVABLE["workbench"]
    with pytest.raises(StateError, match=cause) as caught:
        async with session(lambda: place(make()), "chat"):
            pytest.fail("the block must not run")
    assert "SECRET" not in str(caught.value) and not Path("chat").exists()


@pytest.mark.parametrize(
    "build",
    [
        Plain,
        lambda: Plain(_client=FakeModel()),
        lambda: with_class_body(saves_full_state=True)(prompt="Hi."),
        with_class_body(component_provider_override="my.Plain", total=property(lambda _: 1)),
        lambda: agent(model_context=Shouting(5)),
        lambda: agent(model_context=type("Sure", (Counting,), {"not_saved": ["count"]})()),
        lambda: full_agent(workbench=Stateless()),
    ],
)
async def test_what_remembers_nothing_is_accepted(build):
    for _ in range(2):
        async with session(build, "chat") as target:
            assert len((await target.run(task="Hi.")).messages) > 1


@pytest.mark.parametrize("place", DEPTHS.values(), ids=DEPTHS)
@pytest.mark.parametrize("labels", [{}, BaseState().model_dump(), {"type": "PlainState"}])
async def test_a_file_from_before_an_agent_had_the_two_methods_opens(place, labels):
    async def save_state(self):
        return {**labels, "seen": self.seen}

    async def load_state(self, state):
        self.seen = state["seen"]

    mended = with_class_body(save_state=save_state, load_state=load_state)
    await restore(place(first := mended(seen=["built"])), await snapshot(place(Plain())))
    assert first.seen == ["built"]
    await restore(place(second := mended(seen=[])), await snapshot(place(first)))
    assert second.seen == ["built"]


async def test_a_team_that_hides_its_members_states_is_refused_only_if_they_have_extras():
    class Wrapping(RoundRobinGroupChat):
        async def save_state(self):
            return {"inner": await super().save_state()}

        async def load_state(self, state):
            await super().load_state(state["inner"])

    with pytest.raises(StateError, match="assistant cannot be saved whole"):
        async with session(lambda: Wrapping([agent(tools=[Counter()])]), "chat"):
            pytest.fail("the block must not run")
    data = await snapshot(Wrapping([full_agent(tools=[Counter(count=3)], memory=[notes("a")])]))
    await restore(Wrapping([full_agent(tools=[tool := Counter()], memory=[kept := notes()])]), data)
    assert (tool.state.count, kept.content) == (3, [fact("a")])


# ---- An edit ----


def asking(inner):
    return agent(tools=[AgentTool(inner)])


async def counted():
    return await talked(agent(model_context=SavedCounting()))


async def with_a_used_sub_agent():
    return asking(await talked(agent("helper")))


# What was saved, and its name in the error of an agent that lacks it.
FILLED = {
    "memory default_list_memory of assistant": lambda: agent(memory=[notes("Tea.")]),
    "agent helper of assistant": with_a_used_sub_agent,
    "agent keeper of assistant": lambda: asking(agent("keeper", memory=[notes("Tea.")])),
    "agent boss of assistant": lambda: asking(agent("boss", tools=[Counter()])),
    "tool counter of assistant": lambda: agent(tools=[Counter(count=2)]),
    "workbench Basket of assistant": lambda: agent(workbench=Basket(items=["tea"])),
    "canvas of assistant": lambda: agent(memory=[canvas("Draft.")]),
    "field count of assistant's model context": counted,
}


@pytest.mark.parametrize("place", DEPTHS.values(), ids=DEPTHS)
@pytest.mark.parametrize("what", FILLED)
async def test_data_that_has_no_place_is_refused_and_nothing_changes(what, place):
    saved = FILLED[what]()
    await save(place(saved if isinstance(saved, AssistantAgent) else await saved), "chat")
    before, edited = Path("chat").read_bytes(), agent()
    with pytest.raises(StateError, match=f"no place for the saved {what}, .*change_team"):
        async with session(lambda: place(edited), "chat", allow_changes=True):
            pytest.fail("the block must not run")
    assert Path("chat").read_bytes() == before and await user_texts(edited) == []


@every_store
async def test_a_memory_that_gets_a_name_is_refused_and_a_rollback_has_its_facts(store):
    async with store(lambda: agent(memory=[notes()]), "chat") as target:
        await target._memory[0].add(fact("Tea."))
    with pytest.raises(StateError, match="no place for the saved memory default_list_memory"):
        async with store(lambda: agent(memory=[ListMemory("new")]), "chat", allow_changes=True):
            pytest.fail("the block must not run")
    async with store(lambda: agent(memory=[notes()]), "chat") as target:
        assert target._memory[0].content == [fact("Tea.")]


EMPTY = {
    "memory": lambda: agent(memory=[notes()]),
    "given facts": lambda: agent(memory=[notes("Tea.")]),
    "sub-agent with given facts": lambda: asking(agent("helper", memory=[notes("Tea.")])),
    "team": lambda: agent(tools=[TeamTool(team(), "ask", ".")]),
    "graph": lambda: agent(tools=[TeamTool(loop(FakeModel(), max_turns=1), "ask", ".")]),
    "selector": lambda: agent(tools=[TeamTool(panel(FakeModel()), "ask", ".")]),
    "workbench": lambda: agent(workbench=Basket()),
    "canvas": lambda: agent(memory=[TextCanvasMemory()]),
    "context": lambda: agent(model_context=SavedCounting()),
}


@pytest.mark.parametrize("build", EMPTY.values(), ids=EMPTY)
async def test_an_empty_part_may_go(build):
    async with session(build, "chat"):
        pass
    async with session(agent, "chat", allow_changes=True) as target:
        await talked(target)
    assert "full_state" not in json.loads(Path("chat").read_bytes())


async def test_the_summary_of_recent_turns_may_go():
    first = agent(model_context=RecentTurns(1, FakeModel()))
    data = await snapshot(await talked(await talked(first, "One."), "Two."))
    assert json.loads(data)["llm_context"]["summary"]["text"]
    await restore(second := agent(), data)
    assert await user_texts(second) == ["One.", "Two."]


async def test_a_context_that_leaves_out_an_empty_field_still_has_a_place_for_it():
    await restore(agent(model_context=(kept := SavedCounting())), await snapshot(await counted()))
    assert kept.count == 2


async def test_what_a_coders_custom_context_keeps_is_not_dropped():
    saved = await talked(coder("c", FakeModel(), CodeExecutorAgent, model_context=SavedCounting()))
    with pytest.raises(StateError, match="field count of c's model context"):
        await restore(coder("c", FakeModel(), CodeExecutorAgent), await snapshot(saved))


async def test_what_a_subclass_saved_is_not_dropped_when_its_methods_go():
    async def save_state(self):
        return {**await AssistantAgent.save_state(self), "visits": 3}

    before, after = (type("Host", (AssistantAgent,), b) for b in ({"save_state": save_state}, {}))
    with pytest.raises(StateError, match="field visits of host"):
        await restore(after("host", FakeModel()), await snapshot(before("host", FakeModel())))


async def test_a_workbench_that_stops_saving_is_refused():
    stopped = type("Basket", (Stateless,), {})
    with pytest.raises(StateError, match="workbench Basket of assistant"):
        await restore(
            agent(workbench=stopped()), await snapshot(agent(workbench=Basket(items="a")))
        )


@pytest.mark.parametrize("make", [notes, canvas])
async def test_two_objects_that_become_one_keep_the_data_of_one_or_are_refused(make):
    def build(*memories):
        return team([agent(name, memory=[each]) for name, each in zip("ab", memories, strict=True)])

    both = make()
    with pytest.raises(StateError, match="no place for the saved .* of b,"):
        await restore(build(both, both), await snapshot(build(make("Tea."), make("Milk."))))
    for saved in [(make("Tea."), make()), (make(), make("Tea."))]:
        await restore(build(both := make(), both), await snapshot(build(*saved)))
        assert b"Tea." in await snapshot(agent(memory=[both]))
