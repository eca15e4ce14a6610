"""What AutoGen's state leaves out is saved too. test_exactness.py has whole conversations."""

import asyncio
import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import strict
from autogen_agentchat.agents import CodeExecutorAgent, SocietyOfMindAgent
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import FunctionCall
from autogen_core.models import AssistantMessage
from autogen_core.tools import StaticWorkbench, ToolOverride
from autogen_ext.memory.canvas import TextCanvasMemory
from autogen_ext.models.cache import ChatCompletionCache
from pydantic import BaseModel, Field
from stateful import Basket, Counter, Stateless, coder, full_agent, notes, panel
from support import (
    FIXTURES,
    FakeModel,
    Notebook,
    agent,
    scripted,
    talked,
    team,
    user_texts,
    weather,
)

from state_persistence import StateError, load, restore, session, snapshot


async def test_tools_keep_their_state_when_others_are_added_removed_or_moved():
    saved = [
        StaticWorkbench([Counter("a", 1), Counter("gone", 2)]),
        StaticWorkbench([Counter("b", 3)]),
    ]
    data = await snapshot(agent(workbench=saved))
    tools = [Counter("new", 9), Counter("b"), Counter("a")]
    with pytest.raises(StateError, match="tool gone was removed"):
        await restore(agent(tools=tools), data)
    assert [tool.state.count for tool in tools] == [9, 0, 0]

    await restore(agent(tools=[weather, *tools, Counter("gone")]), data, allow_changes=True)
    assert [tool.state.count for tool in tools] == [9, 3, 1]


async def test_workbenches_of_one_class_are_told_apart_by_their_tools():
    saved = [Basket("a", items=[1]), Basket("b", "c", items=[2]), Basket("gone")]
    loaded = [Basket("new"), Basket("c", "d"), Basket("a")]
    data = await snapshot(agent(workbench=saved))
    await restore(agent(workbench=loaded), data, allow_changes=True)
    assert [basket.items for basket in loaded] == [[], [2], [1]]


async def test_tools_of_one_name_are_told_apart_by_their_overrides():
    def build(**counters):
        benches = [
            StaticWorkbench([counter], {"counter": ToolOverride(name=name)})
            for name, counter in counters.items()
        ]
        return agent(workbench=benches)

    data = await snapshot(build(a=Counter(count=1), b=Counter(count=2)))
    await restore(build(b=(b := Counter()), a=(a := Counter())), data)
    assert (a.state.count, b.state.count) == (1, 2)


async def test_a_typed_state_whose_alias_is_only_for_output_is_saved_too():
    class Aliased(BaseModel):
        count: int = Field(serialization_alias="Count")

    saved, loaded = Counter(), Counter()
    saved.state = Aliased(count=5)
    await restore(agent(tools=[loaded]), await snapshot(agent(tools=[saved])))
    assert loaded.state.count == 5


async def test_each_canvas_keeps_its_revisions_and_a_removed_one_is_refused():
    saved, loaded = ([TextCanvasMemory(), TextCanvasMemory()] for _ in range(2))
    for text in ("one", "two"):
        saved[1].canvas.add_or_update_file("a.txt", text)
    loaded[0].canvas.add_or_update_file("stale.txt", "")
    await restore(agent(memory=loaded), data := await snapshot(agent(memory=saved)))
    assert [memory.canvas.list_files() for memory in loaded] == [{}, {"a.txt": 2}]
    assert loaded[1].canvas.get_revision_content("a.txt", 1) == "one"
    with pytest.raises(StateError, match="no place for the saved canvas' of assistant"):
        await restore(agent(memory=loaded[:1]), data)


async def test_a_workbench_that_keeps_nothing_is_left_out_also_where_a_file_notes_it():
    def build(basket):
        return agent(workbench=[Stateless("plain"), basket])

    document = json.loads(await snapshot(build(Basket(items=[1]))))
    assert list(document["full_state"]) == ["Basket add"]
    document["full_state"]["Stateless plain"] = None
    await restore(build(basket := Basket()), json.dumps(document).encode())
    assert basket.items == [1]


async def test_an_inner_setup_is_checked_like_the_outer_one():
    def build(helper, names=("a", "b")):
        return agent(tools=[AgentTool(helper), TeamTool(team(names), "ask", "Ask.")])

    data = await snapshot(build(await talked(agent("helper"))))
    edited = build(helper := agent("helper", system_message="New.", tools=[weather]))
    with pytest.raises(StateError, match="helper's tool weather was added, helper's system mess"):
        await restore(edited, data)
    await restore(edited, data, allow_changes=True)
    assert await user_texts(helper) == ["Hello."]
    with pytest.raises(StateError, match="belongs to AssistantAgent 'helper'"):
        await restore(build(Notebook("helper")), data, allow_changes=True)
    with pytest.raises(StateError, match="participant b was removed"):
        await restore(build(agent("helper"), ["a"]), data, allow_changes=True)


async def office(model, task=None):
    """An agent with inner parts of each kind, and the two teams that it can ask."""
    inner = [team([panel(model), agent("w", model, memory=[notes(task or "Fresh.")])], model)]
    inner.append(panel(model))
    tools = [TeamTool(each, f"ask{n}", "Ask.") for n, each in enumerate(inner)]
    for each in inner if task else []:
        await talked(each, task)
    return agent("boss", model, tools=[*tools, Counter(count=len(task or ""))]), inner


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


@pytest.mark.parametrize("make", [agent, full_agent])
async def test_a_format_1_file_keeps_opening(make):
    helper, counter, basket, memory = agent("helper"), Counter(), Basket(), TextCanvasMemory()
    tools = StaticWorkbench([AgentTool(helper), counter])
    await load(
        make(workbench=[tools, basket], memory=[memory]), FIXTURES / "format-1-full-state.json"
    )
    assert (await user_texts(helper), counter.state.count, basket.items) == (["Hello."], 7, ["tea"])
    assert memory.canvas.get_latest_content("a.txt") == "Draft."


@pytest.fixture(params=["FileSurfer", "MultimodalWebSurfer"])
def surfer(request):
    """Make AutoGen's own class. Only its browser is a mock, since that needs large packages."""
    absent = ["markitdown", "aiofiles", "playwright", "playwright.async_api"]
    absent += ["playwright._impl", "playwright._impl._errors"]
    with mock.patch.dict(sys.modules, {name: mock.MagicMock() for name in absent}):
        module = "file_surfer" if request.param == "FileSurfer" else "web_surfer"
        kind = getattr(importlib.import_module(f"autogen_ext.agents.{module}"), request.param)

    async def recite(self, cancellation_token):
        reply = str([message.content for message in self._chat_history])
        return (False, reply) if request.param == "FileSurfer" else reply

    with mock.patch.object(kind, "_generate_reply", recite):
        yield lambda: kind("surfer", FakeModel())


async def test_a_surfer_keeps_its_history(surfer):
    never_stopped = await talked(surfer(), "One.")
    await restore(resumed := surfer(), await snapshot(never_stopped))
    replies = [(await each.run(task="Two.")).messages[-1] for each in (never_stopped, resumed)]
    assert replies[0].content == replies[1].content == str(["One.", "['One.']", "Two."])


async def test_a_surfers_history_is_mended(surfer):
    await restore(resumed := surfer(), await snapshot(await talked(surfer(), "Half \ud83d")))
    assert "['Half \ufffd', " in (await resumed.run(task="Two.")).messages[-1].content


async def test_a_format_1_file_of_a_surfer_keeps_opening(surfer):
    data = (FIXTURES / "format-1-surfer.json").read_bytes()
    target = surfer()
    await restore(target, data.replace(b"FileSurfer", type(target).__name__.encode()))
    assert "One." in (await target.run(task="Two.")).messages[-1].content


WITH_A_CONTEXT = {
    "agent": lambda: agent("deep"),
    "coder": lambda: coder("deep", FakeModel(), CodeExecutorAgent),
    "society": lambda: SocietyOfMindAgent("deep", team(), FakeModel()),
}


@pytest.mark.parametrize("make", WITH_A_CONTEXT.values(), ids=WITH_A_CONTEXT)
async def test_each_history_is_checked_and_mended_at_any_depth(make):
    def build(inner):
        return team([agent(tools=[TeamTool(team([inner]), "ask", ".")])])

    saved = make()
    await saved.model_context.add_message(AssistantMessage(content="", source="deep"))
    await restore(build(loaded := make()), data := await snapshot(build(saved)))
    assert (await loaded.model_context.get_messages())[0].content.strip()

    call = {"id": "c1", "name": "weather", "arguments": "{}"}
    stuck = data.replace(b'"content":""', b'"content":%s' % json.dumps([call]).encode())
    with pytest.raises(StateError, match="deep's tool call c1 has no result"):
        await restore(build(make()), stuck)
    calls = AssistantMessage(content=[FunctionCall(**call)], source="deep")
    await saved.model_context.add_message(calls)
    with pytest.raises(StateError, match="deep's tool call c1 has no result"):
        await snapshot(build(saved))


async def test_a_team_in_two_tools_reads_its_messages_once():
    def build(inner):
        return agent(tools=[TeamTool(inner, name, ".") for name in ("ask", "tell")])

    never_stopped = await talked(panel(other := FakeModel()))
    await restore(build(inner := panel(model := FakeModel())), await snapshot(build(never_stopped)))
    assert await next_requests(model, [inner]) == await next_requests(other, [never_stopped])


async def test_a_subclass_of_agent_tool_keeps_its_own_state_too():
    class Metered(AgentTool):
        calls = 0

        async def save_state_json(self):
            return {"calls": self.calls}

        async def load_state_json(self, state):
            self.calls = state["calls"]

    saved, loaded = Metered(await talked(agent("helper"))), Metered(helper := agent("helper"))
    saved.calls = 4
    await restore(agent(tools=[loaded]), await snapshot(agent(tools=[saved])))
    assert (loaded.calls, await user_texts(helper)) == (4, ["Hello."])


async def test_a_file_without_the_extras_opens_and_they_start_afresh():
    data = await snapshot(await talked(agent(model=scripted("Hi."), tools=[Counter(count=1)])))
    document = {key: value for key, value in json.loads(data).items() if key != "full_state"}
    await restore(target := agent(tools=[tool := Counter(count=9)]), json.dumps(document).encode())
    assert (await user_texts(target), tool.state.count) == (["Hello."], 9)


@pytest.mark.parametrize("damage", [None, [], 7, {"agent helper": 7}, {"agent helper": {}}])
async def test_damaged_extras_are_refused(damage):
    document = json.loads(await snapshot(agent(tools=[AgentTool(agent("helper"))])))
    data = json.dumps({**document, "full_state": damage}).encode()
    with pytest.raises(StateError, match="malformed|needs a state of type"):
        await restore(agent(tools=[AgentTool(agent("helper"))]), data)


async def test_two_calls_of_one_sub_agent_that_mix_its_history_are_refused_at_the_save():
    async def meet() -> str:
        """Return once both calls are here, so that neither has a result before the other began."""
        arrived.append(True)
        if len(arrived) == 2:
            both.set()
        await both.wait()
        return "Met."

    arrived, both = [], asyncio.Event()
    helper = agent(
        "helper", scripted(*([FunctionCall(n, "{}", "meet")] for n in "ab")), tools=[meet]
    )
    twice = scripted([FunctionCall(n, '{"task": "Meet."}', "helper") for n in "xy"])
    with pytest.raises(StateError, match="helper's tool call a has no result"):
        await snapshot(await talked(agent(model=twice, tools=[AgentTool(helper)])))


class Portal(Basket):
    """It lists login first, and only search after that."""

    def __init__(self):
        super().__init__()
        self._tools = None

    async def list_tools(self):
        return [{"name": "search" if self.items else "login"}]


async def test_a_workbench_whose_tools_follow_its_state_resumes():
    first = agent(
        model=scripted([FunctionCall("c", '{"task": "ann"}', "login")]), workbench=Portal()
    )
    data = await snapshot(await talked(first))
    await restore(agent(workbench=(portal := Portal())), data)
    assert portal.items == ["ann"]

    (changed := Portal()).list_tools = Basket("find").list_tools
    with pytest.raises(StateError, match="tool search was removed"):
        await restore(agent(workbench=changed), data)
    assert changed.items == []


async def test_a_file_surfer_keeps_its_open_page():
    module = pytest.importorskip("autogen_ext.agents.file_surfer", exc_type=ImportError)
    Path("long.txt").write_text(" ".join(f"word{number}" for number in range(3000)))

    def surfer(*steps):
        model = scripted(*([FunctionCall("c", json.dumps(args), name)] for name, args in steps))
        return module.FileSurfer("surfer", model, base_path=".")

    down = ("page_down", {})
    never_stopped = await talked(
        await talked(surfer(("open_path", {"path": "long.txt"}), down, down))
    )
    await restore(resumed := surfer(down), await snapshot(never_stopped))
    replies = [
        (await each.run(task="On.")).messages[-1].content for each in (never_stopped, resumed)
    ]
    assert replies[0] == replies[1] and "page 3 of" in replies[1]


@pytest.mark.parametrize("is_cached", [False, True])
async def test_a_shared_anthropic_client_sends_each_agents_own_tools(claude, server, is_cached):
    async def slow(city: str) -> str:
        async with session(lambda: agent(model=model, tools=[weather]), "bob") as bob:
            await talked(bob, "Bob.")
        return "Done."

    model = ChatCompletionCache(claude) if is_cached else claude
    server.answer = strict.anthropic([strict.tool_use("slow", city="Oslo")])
    async with session(
        lambda: agent(model=model, tools=[slow], reflect_on_tool_use=True), "ann"
    ) as ann:
        await talked(ann)
    assert [each["tools"][0]["name"] for each in server.requests] == ["slow", "weather", "slow"]
