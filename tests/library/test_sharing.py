"""An object that is made outside build() never carries one chat into another."""

import asyncio
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest
from autogen_agentchat.agents import SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.conditions import TextMentionTermination
from autogen_agentchat.teams import SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.memory import Memory
from autogen_core.model_context import UnboundedChatCompletionContext as Context
from autogen_core.tools import FunctionTool, StaticWorkbench, ToolResult
from autogen_ext.memory.canvas import TextCanvas, TextCanvasMemory
from blocks import every_store
from stateful import Basket, Counter, Stateless, coder, full_agent, notes, only_tasks
from support import FakeModel, Notebook, agent, talked, team, user_texts, weather

from recipes.checkpoints import checkpointed, history, run_turns
from recipes.replay import replay
from state_persistence import StateError, save, session

END = TextMentionTermination("END")
PIN = "My PIN is 1234."
REFUSED = r" belongs to another conversation\. Make .* inside build\(\)\."


async def turn(build, name, text="Hello.", store=session):
    async with store(build, name) as target:
        await talked(target, text)


def selector(context):
    return SelectorGroupChat(
        [agent("a"), agent("b")], FakeModel(), model_context=context, max_turns=1
    )


def boss(*tools, **options):
    return agent(model=FakeModel(parallel_calls=False), tools=list(tools) or None, **options)


class Lazy(Basket):
    async def save_state(self):
        return {"items": self.items} if self.items else {}

    async def load_state(self, state):
        self.items = state.get("items", [])


# The name in the error, what is made once, and how build() uses it.
SHARED = [
    ("assistant's model context", agent, lambda shared: shared),
    ("RoundRobinGroupChat's state", team, lambda shared: shared),
    ("assistant's model context", Context, lambda shared: agent(model_context=shared)),
    ("assistant's model context", agent, lambda s: team([team([s], name="inner"), "boss"])),
    ("SelectorGroupChat's model context", Context, selector),
    ("c's model context", Context, lambda s: coder("c", FakeModel(), model_context=s)),
    ("assistant's model context", agent, lambda shared: only_tasks("filter", shared)),
    ("s's model context", lambda: SocietyOfMindAgent("s", team(), FakeModel()), lambda s: s),
    ("helper's model context", lambda: agent("helper"), lambda s: boss(AgentTool(s))),
    ("a's model context", lambda: agent("a"), lambda s: boss(TeamTool(team([s]), "ask", "."))),
    ("assistant's memory default_list_memory", notes, lambda shared: agent(memory=[shared])),
    ("a's memory default_list_memory", notes, lambda s: boss(AgentTool(agent("a", memory=[s])))),
    ("assistant's canvas", TextCanvas, lambda shared: agent(memory=[TextCanvasMemory(shared)])),
    ("assistant's tool counter", Counter, boss),
    ("assistant's workbench Basket", Basket, lambda shared: agent(workbench=shared)),
    ("assistant's workbench Lazy", Lazy, lambda shared: agent(workbench=shared)),
    ("notebook's state", Notebook, lambda shared: team([shared])),
]


@every_store
@pytest.mark.parametrize(("name", "make", "use"), SHARED, ids=[name for name, *_ in SHARED])
async def test_what_we_save_is_refused_for_a_second_chat_on_every_try(name, make, use, store):
    shared = make()
    await turn(lambda: use(shared), "ann", PIN, store)
    for _ in range(2):
        with pytest.raises(StateError, match=f"^{name}{REFUSED}") as caught:
            async with store(lambda: use(shared), "bob"):
                pytest.fail("the block must not run")
    assert "1234" not in str(caught.value) and "ann" not in str(caught.value)
    assert ("NotImplementedError" in str(caught.value)) == ("workbench" in name)
    assert not os.path.isfile("bob") and history("bob") == []


async def test_a_chat_that_has_a_file_is_refused_too_and_the_first_goes_on():
    await turn(lambda: agent(memory=[notes()]), "bob")
    shared = notes()
    for _ in range(2):
        await turn(lambda: agent(memory=[shared]), "ann", PIN)
        with pytest.raises(StateError, match=REFUSED):
            await turn(lambda: agent(memory=[shared]), "bob")


async def test_run_turns_refuses_a_used_member_before_a_model_call():
    shared = agent(model=(model := FakeModel()))

    async def run(folder):
        turns = run_turns(lambda: team([shared], max_turns=1), folder, PIN, limit=2)
        return [result async for result in turns]

    assert len(await run("ann")) == 2
    with pytest.raises(StateError, match=REFUSED):
        await run("bob")
    assert len(model.requests) == 2 and history("bob") == []


async def test_a_turn_that_raised_counts_as_a_use():
    shared = agent()
    with pytest.raises(ZeroDivisionError):
        async with session(lambda: shared, "ann"):
            await talked(shared, PIN)
            raise ZeroDivisionError
    with pytest.raises(StateError, match=REFUSED):
        await turn(lambda: shared, "bob")


@pytest.mark.parametrize("in_a_thread", [False, True])
async def test_an_agent_in_an_open_block_is_refused_before_the_load(in_a_thread):
    shared = agent()
    await save(await talked(agent(), "Bob's."), "bob")
    async with session(lambda: shared, "ann"):
        await talked(shared, PIN)
        with pytest.raises(StateError, match=REFUSED), ThreadPoolExecutor(1) as thread:
            if in_a_thread:
                thread.submit(asyncio.run, turn(lambda: shared, "bob")).result()
            else:
                await turn(lambda: shared, "bob")
        assert await user_texts(shared) == [PIN]


async def test_a_team_that_was_reset_is_refused():
    shared = team(max_turns=1)
    await turn(lambda: shared, "ann", PIN)
    await shared.reset()
    with pytest.raises(StateError, match=REFUSED):
        await turn(lambda: shared, "bob")


async def test_one_agent_for_one_path_and_a_replayed_agent_are_quiet():
    await replay(shared := agent(), [{"role": "user", "content": "Seed."}])
    for path in ("chat.json", os.path.abspath("chat.json")):
        await turn(lambda: shared, path)
    assert await user_texts(shared) == ["Seed.", "Hello.", "Hello."]


class Elsewhere(Memory):
    async def update_context(self, *arguments):
        pass

    add = query = clear = close = update_context


class Clock(Stateless):
    async def call_tool(self, name, **_):
        return ToolResult(name=name, result=[])


async def test_what_holds_nothing_that_we_save_is_shared_quietly():
    def build():
        clerk = agent("a", model, workbench=tools, memory=[elsewhere])
        return team([clerk, proxy], termination_condition=END)

    model, proxy = FakeModel(), UserProxyAgent("person", input_func=lambda _: "Go on.")
    tools = [StaticWorkbench([FunctionTool(weather, "Weather.")]), Clock()]
    elsewhere = Elsewhere()
    async with session(build, "ann") as ann, session(build, "bob") as bob:
        await talked(ann, PIN)
        model.requests.clear()
        await talked(bob)
    assert model.requests and PIN not in str(model.requests)


@pytest.mark.parametrize("make", [agent, full_agent])
async def test_a_sub_agent_whose_own_block_came_first_stays_that_blocks(make):
    for said in (["One."], ["One.", "Two."]):
        async with (
            session(lambda: agent("helper"), "helper.json") as helper,
            session(lambda: make("boss", tools=[AgentTool(helper)]), "boss.json"),
        ):
            assert await user_texts(await talked(helper, said[-1])) == said
        assert "One." not in Path("boss.json").read_text()


async def test_such_a_sub_agent_serves_one_outer_conversation():
    async with session(lambda: team(name="helpers"), "helpers.json") as helpers:
        for _ in range(2):
            await turn(lambda: boss(TeamTool(helpers, "ask", ".")), "ann", PIN)
            with pytest.raises(StateError, match="agent helpers belongs to another .* only one"):
                await turn(lambda: boss(TeamTool(helpers, "ask", ".")), "bob")
    with pytest.raises(StateError, match=REFUSED):  # Now nothing would save it.
        await turn(lambda: boss(TeamTool(helpers, "ask", ".")), "ann")


async def test_such_a_sub_agent_stays_out_of_the_outer_file_if_its_block_ends_first():
    async with AsyncExitStack() as own_block:
        helper = await own_block.enter_async_context(session(lambda: agent("helper"), "helper"))
        async with session(lambda: boss(AgentTool(helper)), "boss"):
            await talked(helper, PIN)
            await own_block.aclose()
    assert PIN not in Path("boss").read_text()


async def test_a_sub_agent_cannot_open_its_own_block_second():
    helper = agent("helper")
    async with session(lambda: boss(AgentTool(helper)), "boss"):
        with pytest.raises(StateError, match=REFUSED):
            await turn(lambda: helper, "helper")


async def test_the_mark_keeps_no_object_alive_and_passes_to_no_new_one():
    for number in range(20):  # Python gives a freed address to the next object.
        async with session(agent, f"{number}.json") as target:
            context = weakref.ref((await talked(target)).model_context)
        del target
        gc.collect(0 if number else 2)
    for _ in range(3):  # The event loop has yet to close a generator that AutoGen left open.
        await asyncio.sleep(0)
    gc.collect()
    assert context() is None


@asynccontextmanager
async def one_turn(build, folder):
    built = []

    async def watched():
        built.append(await build())
        return built[-1]

    await anext(run_turns(watched, folder, "Begin."))
    yield built[-1]


@pytest.mark.parametrize("store", [session, checkpointed, one_turn])
async def test_build_may_be_async(store):
    async def build():
        await asyncio.sleep(0)
        return team(max_turns=1)

    for speaker in ("writer", "critic"):
        async with store(build, "chat") as target:
            if store is not one_turn:
                await talked(target)
            *_, manager = (await target.save_state())["agent_states"].values()
            assert manager["message_thread"][-1]["source"] == speaker


@pytest.mark.parametrize("build", [agent(), lambda: None, lambda: (agent(), notes())])
async def test_a_build_that_is_no_function_or_returns_no_agent_is_named(build):
    with pytest.raises(TypeError, match="^build.* must"):
        await turn(build, "chat.json")
