"""A memory, an agent or a context of the user's own class is saved or refused."""

import os
import re
from dataclasses import dataclass, field

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.tools import AgentTool
from autogen_core.model_context import UnboundedChatCompletionContext
from blocks import every_store
from stateful import Diary, fact
from support import FakeModel, Notebook, agent, talked, team

from recipes import approvals, full_state
from state_persistence import StateError, save, session


class SavedDiary(Diary):
    async def save_state(self):
        return {"said": self.said}

    async def load_state(self, state):
        self.said = state["said"]


class SyncDiary(Diary):
    def save_state(self):
        return {"said": self.said}

    def load_state(self, state):
        self.said = state["said"]


def counting(base):
    class Visited(base):
        visits = 0

        def on_messages_stream(self, *arguments):
            self.visits += 1
            return super().on_messages_stream(*arguments)

    return Visited


class Reading(UnboundedChatCompletionContext):
    reads = 0

    async def get_messages(self):
        self.reads += 1
        return await super().get_messages()


async def turn(build, name="chat", text="Hello.", store=session):
    async with store(build, name) as target:
        await approvals.run(target, text)


FORGETFUL = [
    ("assistant's memory Diary", "said", lambda: agent(memory=[Diary()])),
    ("a's memory Diary", "said", lambda: team([agent("a", memory=[Diary()])])),
    ("a", "visits", lambda: counting(AssistantAgent)("a", FakeModel())),
    ("a", "visits", lambda: counting(full_state.AssistantAgent)("a", FakeModel())),
    ("a", "visits", lambda: counting(approvals.AssistantAgent)("a", FakeModel())),
    ("assistant's model context", "reads", lambda: agent(model_context=Reading())),
]


@every_store
@pytest.mark.parametrize(("name", "attribute", "build"), FORGETFUL)
async def test_data_that_changed_and_would_be_lost_is_refused(store, name, attribute, build):
    cures = re.escape(f"a load_state. If that may be lost, set not_saved = ('{attribute}',) on")
    with pytest.raises(StateError, match=f"{name} has changed its {attribute}, .*{cures}"):
        await turn(build, store=store)
    assert not os.path.isfile("chat")


@pytest.mark.parametrize("kind", [SavedDiary, SyncDiary])
async def test_a_memory_with_the_two_methods_resumes_exactly(kind):
    resumed, never_stopped = FakeModel(), FakeModel()
    oracle = agent(model=never_stopped, memory=[kind()])
    for text in ("One.", "Two.", "Three."):
        await turn(lambda: agent(model=resumed, memory=[kind()]), text=text)
        await talked(oracle, text)
    assert resumed.requests == never_stopped.requests and "One." in str(
        resumed.requests[-1]["messages"][-1]
    )


@pytest.mark.parametrize("kind", [Diary, SavedDiary])
async def test_such_a_memory_belongs_to_one_conversation_also_after_a_failure(kind):
    shared = kind()
    with pytest.raises(ZeroDivisionError):
        async with session(lambda: agent(memory=[shared]), "ann") as ann:
            await talked(ann, "My PIN is 1234.")
            raise ZeroDivisionError
    with pytest.raises(StateError, match=f"memory {kind.__name__} belongs to another conversation"):
        await turn(lambda: agent(memory=[shared]), "bob")


async def test_not_saved_names_what_may_be_lost_and_sub_agents_are_still_saved():
    kind = type("Visited", (counting(AssistantAgent),), {"not_saved": ("visits",)})
    async with session(
        lambda: kind("a", FakeModel(False), tools=[AgentTool(agent("b"))]), "c"
    ) as a:
        await talked(a)
    with open("c") as file:
        assert a.visits == 1 and '"agent b"' in file.read()


@dataclass
class Profile:
    names: list = field(default_factory=list)


def with_attributes(**attributes):
    target = type("Own", (AssistantAgent,), {})("own", FakeModel())
    vars(target).update(attributes)
    return target


@pytest.mark.parametrize(
    ("before", "change"),
    [
        (None, lambda old: "text"),
        (False, lambda old: True),
        ({"a": [1]}, lambda old: old["a"].append(2) or old),
        ({1}, lambda old: old.add(2) or old),
        (Profile(), lambda old: old.names.append("Ann") or old),
        (fact("Old."), lambda old: setattr(old, "content", "New.") or old),
        ([0] * 1001, lambda old: old.append(0) or old),
    ],
)
async def test_each_kind_of_plain_data_counts_also_at_a_save_within_the_block(before, change):
    with pytest.raises(StateError, match="own has changed its data,"):
        async with session(lambda: with_attributes(data=before), "chat") as own:
            own.data = change(own.data)
            await save(own, "other")
            pytest.fail("the save went through")


async def test_what_does_not_count():
    (loop := []).append(loop)
    settings = {"limit": 3, "nan": float("nan"), "loop": loop, "handbook": [{"a": 1}] * 1001}
    async with session(lambda: with_attributes(client=None, **settings), "c") as own:
        await talked(own)
        own.client, own.pool, own.handbook[0] = object(), object(), {"a": 2}
    assert os.path.isfile("c")


@pytest.mark.parametrize("inner", [agent, team, lambda: {"helpers": [agent()]}])
async def test_a_subclass_that_holds_an_unsaved_agent_is_refused_before_the_turn(inner):
    with pytest.raises(StateError, match=r"own holds \w+ in helper, and nothing saves that"):
        async with session(lambda: with_attributes(helper=inner()), "chat"):
            pytest.fail("the block must not run")


async def test_a_subclass_may_hold_an_agent_that_is_saved():
    await turn(lambda: team([with_attributes(peer=(peer := agent())), peer]))
    assert os.path.isfile("chat")


async def test_a_fresh_state_that_holds_a_set_is_refused_before_the_turn():
    with pytest.raises(StateError, match="would not come back"):
        async with session(lambda: Notebook(notes={1}), "chat"):
            pytest.fail("the block must not run")
