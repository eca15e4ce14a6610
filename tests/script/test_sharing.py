"""An object that is made outside build() never carries one chat into another without a word."""

import asyncio
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.teams import SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.model_context import UnboundedChatCompletionContext as Context
from autogen_core.models import UserMessage
from autogen_core.tools import FunctionTool, StaticWorkbench
from autogen_ext.memory.canvas import TextCanvas, TextCanvasMemory
from stateful import Basket, Counter, coder, full_agent, notes, only_tasks
from support import FakeModel, Notebook, agent, talked, team, user_texts, weather

from recipes.checkpoints import checkpointed, history, run_turns
from recipes.full_state import SocietyOfMindAgent
from recipes.replay import replay
from state_persistence import StateError, save, session

PIN = "My PIN is 1234."
REFUSED = r"model context belongs to another conversation\. Make .* inside build\(\)\.$"
stores = pytest.mark.parametrize("store", [session, checkpointed])


async def turn(build, name, text="Hello.", store=session):
    async with store(build, name) as target:
        await talked(target, text)


def selector(context):
    return SelectorGroupChat(
        [agent("a"), agent("b")], FakeModel(), model_context=context, max_turns=1
    )


# What is made once, and how build() uses it.
CERTAIN = {
    "agent": (agent, lambda shared: shared),
    "team": (team, lambda shared: shared),
    "context": (Context, lambda shared: agent(model_context=shared)),
    "member": (agent, lambda shared: team([team([shared], name="inner"), "boss"])),
    "selector's context": (Context, selector),
    "coder's context": (Context, lambda shared: coder("c", FakeModel(), model_context=shared)),
    "wrapped agent": (agent, lambda shared: only_tasks("filter", shared)),
    "society": (lambda: SocietyOfMindAgent("s", team(), FakeModel()), lambda shared: shared),
}
POSSIBLE = {
    "assistant's memory": (notes, lambda shared: agent(memory=[shared])),
    "assistant's canvas": (TextCanvas, lambda c: full_agent(memory=[TextCanvasMemory(c)])),
    "assistant's tool counter": (Counter, lambda shared: full_agent(tools=[shared])),
    "assistant's workbench": (Basket, lambda shared: full_agent(workbench=shared)),
    "notebook's state": (Notebook, lambda shared: team([shared])),
}


@stores
@pytest.mark.parametrize(("make", "use"), CERTAIN.values(), ids=CERTAIN)
async def test_a_used_context_is_refused_for_a_new_chat_on_every_try(make, use, store):
    shared = make()
    await turn(lambda: use(shared), "ann", PIN, store)
    for _ in range(2):
        with pytest.raises(StateError, match=REFUSED) as caught:
            async with store(lambda: use(shared), "bob"):
                pytest.fail("the block must not run")
    assert "1234" not in str(caught.value) and "ann" not in str(caught.value)
    assert not os.path.isfile("bob") and history("bob") == []


@pytest.mark.parametrize("tool", [AgentTool, lambda inner: TeamTool(team([inner]), "ask", "Ask.")])
async def test_a_used_sub_agent_of_full_states_class_is_refused(tool):
    helper = agent("helper")
    async with session(lambda: full_agent(tools=[tool(helper)]), "ann"):
        await talked(helper, PIN)
    with pytest.raises(StateError, match=f"^helper's {REFUSED}"):
        await turn(lambda: full_agent(tools=[tool(helper)]), "bob")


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


@stores
@pytest.mark.parametrize("name", POSSIBLE)
async def test_any_other_shared_part_is_one_warning_that_names_it(name, store):
    make, use = POSSIBLE[name]
    shared = make()
    await turn(lambda: use(shared), "ann", PIN, store)
    with pytest.warns(UserWarning, match=rf"has used {name}, so .* inside build\(\)") as caught:
        await turn(lambda: use(shared), "bob", store=store)
    assert [warning.filename for warning in caught] == [__file__]


async def test_a_team_that_was_reset_and_files_that_are_used_in_turn_only_warn():
    shared = team([writer := agent("writer")], max_turns=1)
    await turn(lambda: shared, "ann", PIN)
    for name, said in [("bob", ["Hello."]), ("ann", [PIN, "Hello."])]:
        await shared.reset()
        with pytest.warns(UserWarning, match="RoundRobinGroupChat's state, writer's model context"):
            await turn(lambda: shared, name)
        assert await user_texts(writer) == said


async def test_a_context_with_only_its_initial_messages_only_warns():
    context = Context([UserMessage(content="An example.", source="user")])
    async with session(lambda: agent(model_context=context), "ann"):
        pass
    with pytest.warns(UserWarning, match="assistant's model context"):
        await turn(lambda: agent(model_context=context), "bob")


async def test_one_agent_for_one_path_and_a_replayed_agent_are_quiet():
    await replay(shared := agent(), [{"role": "user", "content": "Seed."}])
    for path in ("chat.json", os.path.abspath("chat.json")):
        await turn(lambda: shared, path)
    assert await user_texts(shared) == ["Seed.", "Hello.", "Hello."]


async def test_shared_models_plain_tools_and_user_proxies_are_quiet():
    model, proxy = FakeModel(), UserProxyAgent("person", input_func=lambda _: "Go on.")
    tools = StaticWorkbench([FunctionTool(weather, "Weather.")])
    for name in ("ann", "bob"):
        await turn(lambda: team([full_agent("a", model, workbench=tools), proxy]), name, name)
    assert "ann" not in str(model.requests[-1])


@pytest.mark.filterwarnings("ignore:AutoGen's state leaves out")
async def test_a_sub_agent_of_autogens_class_may_have_a_session_of_its_own():
    async with (
        session(lambda: agent("helper"), "helper.json") as helper,
        session(lambda: agent("boss", tools=[AgentTool(helper)]), "boss.json"),
    ):
        await talked(helper)
    assert os.path.isfile("helper.json") and os.path.isfile("boss.json")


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
