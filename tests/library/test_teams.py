"""What is refused for a team, and each row of the table in docs/reference.md."""

import asyncio
import json

import pytest
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.messages import StructuredMessage
from autogen_agentchat.teams import (
    SelectorGroupChat,
    Swarm,
)
from autogen_core.memory import ListMemory, MemoryContent
from autogen_core.model_context import BufferedChatCompletionContext
from autogen_core.tools import FunctionTool
from autogen_ext.models.replay import ReplayChatCompletionClient
from pydantic import BaseModel, Field
from support import (
    FIXTURES,
    FakeModel,
    Notebook,
    agent,
    talked,
    team,
    user_texts,
    weather,
)

from recipes.replay import replay
from state_persistence import StateError, load, restore, session, snapshot


def selector(model, **options):
    members = [agent(name, model) for name in ("a", "b", "c")]
    return SelectorGroupChat(members, model, max_turns=2, **options)


async def bare(target):
    return json.dumps(await target.save_state(), sort_keys=True).encode()


async def test_a_team_that_holds_a_conversation_is_refused_until_it_is_reset():
    data, used = await snapshot(saved := await talked(team())), await talked(team(), "Private.")
    with pytest.raises(StateError, match="already holds a conversation"):
        await restore(used, data)
    await used.reset()
    await restore(used, data)
    assert await used.save_state() == await saved.save_state()


async def test_a_used_team_inside_a_new_one_is_refused():
    data = await snapshot(team([team(name="inner"), "boss"]))
    with pytest.raises(StateError, match="already holds a conversation"):
        await restore(team([await talked(team(name="inner")), "boss"]), data)


async def test_a_running_team_is_neither_saved_nor_restored():
    target, data = team(), await snapshot(team())
    stream = target.run_stream(task="Hello.")
    await anext(stream)
    for attempt in (snapshot(target), restore(target, data)):
        with pytest.raises(StateError, match="is running"):
            await attempt
    await stream.aclose()


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["writer", "critic", "editor"], "editor was added"),
        (["writer"], "critic was removed"),
        (["writer", "judge"], "critic was removed, participant judge was added"),
        (["critic", "writer"], "writer was moved, critic was moved"),
    ],
)
async def test_other_participants_are_named_even_when_changes_are_allowed(names, cause):
    saved = await talked(team())
    with pytest.raises(StateError, match=cause):
        await restore(team(names), await snapshot(saved), allow_changes=True)
    if set(names) != {"writer", "critic"}:  # A bare state has the names, but not their order.
        with pytest.raises(StateError, match=cause):
            await restore(team(names), await bare(saved), allow_changes=True)


async def test_a_bare_state_loads_whatever_the_order_of_its_keys():
    await restore(target := team(), await bare(saved := await talked(team())))
    assert await target.save_state() == await saved.save_state()


@pytest.mark.parametrize(
    ("saved", "target", "cause"),
    [
        (agent, team, "needs a state of type TeamState"),
        (team, agent, "needs a state of type AssistantAgentState"),
        (team, lambda: Swarm([agent("writer"), agent("critic")]), "SwarmGroupChatManager"),
        (lambda: team(["writer", Notebook("critic")]), team, "critic needs a state of type"),
    ],
)
async def test_a_bare_state_of_another_kind_is_refused(saved, target, cause):
    with pytest.raises(StateError, match=cause):
        await restore(target(), await bare(saved()))


async def test_a_refusal_half_way_leaves_no_trace_even_in_a_nested_selector():
    def build(model):
        return team([selector(model), "boss"], model)

    document = json.loads(await snapshot(await talked(build(FakeModel()), "Private.")))
    document["agent_states"]["RoundRobinGroupChatManager"]["message_thread"].append({"type": "?"})
    target = build(model := FakeModel())
    with pytest.raises(StateError, match="malformed"):
        await restore(target, json.dumps(document).encode())

    await talked(target)
    await talked(build(untouched := FakeModel()))
    assert model.requests == untouched.requests


@pytest.mark.parametrize("default", [..., 1], ids=["fails to read", "reads as the default"])
async def test_a_structured_message_that_does_not_read_back_is_neither_saved_nor_replayed(default):
    class Order(BaseModel):
        count: int = Field(default, alias="Count")

    first, second = (team(custom_message_types=[StructuredMessage[Order]]) for _ in range(2))
    await talked(first, task := StructuredMessage[Order](source="user", content=Order(Count=7)))
    with pytest.raises(StateError, match="would not come back"):
        await snapshot(first)
    with pytest.raises(StateError, match="Row 1"):
        await replay(second, [task.dump()])


async def test_a_selectors_context_that_another_team_has_used_is_refused():
    shared = BufferedChatCompletionContext(9)
    await talked(selector(FakeModel(), model_context=shared), "Private.")
    with pytest.raises(StateError, match="already holds a conversation"):
        await restore(
            selector(FakeModel(), model_context=shared), await bare(selector(FakeModel()))
        )


async def test_a_participants_memory_is_saved():
    def build(memory):
        return team([team([agent("writer", memory=[memory])], name="inner"), "boss"])

    saved = ListMemory(memory_contents=[MemoryContent(content="Tea.", mime_type="text/plain")])
    await restore(build(restored := ListMemory()), await snapshot(await talked(build(saved))))
    assert restored.content == saved.content


async def test_a_participants_prompt_and_a_selectors_prompt_are_checked():
    with pytest.raises(StateError, match="critic's system message changed"):
        edited = team(["writer", agent("critic", system_message="New.")])
        await restore(edited, await snapshot(team()))
    with pytest.raises(StateError, match="SelectorGroupChat's system message changed"):
        edited = selector(FakeModel(), selector_prompt="Pick from {participants}.")
        await restore(edited, await snapshot(selector(FakeModel())))


async def test_the_termination_condition_and_max_turns_are_neither_saved_nor_checked():
    data = await snapshot(await talked(team(termination_condition=MaxMessageTermination(2))))
    target = team(max_turns=9, termination_condition=MaxMessageTermination(4))
    await restore(target, data)
    speakers = [m.source for m in (await target.run()).messages if m.type == "TextMessage"]
    assert speakers == ["critic", "writer"] * 2


async def test_the_model_is_neither_saved_nor_checked():
    target = agent(model=ReplayChatCompletionClient(["Another model."]))
    await restore(target, await snapshot(await talked(agent())))
    assert (await target.run(task="Who?")).messages[-1].content == "Another model."
    assert await user_texts(target) == ["Hello.", "Who?"]


async def test_the_context_window_is_neither_saved_nor_checked():
    narrow = await talked(agent(model_context=BufferedChatCompletionContext(1)))
    await restore(wide := agent(), await snapshot(narrow))
    assert len(await wide.model_context.get_messages()) == 2


async def test_other_options_and_a_tools_code_and_place_are_neither_saved_nor_checked():
    async def storm(city: str) -> str:
        return "Storm"

    other = FunctionTool(weather, "Other.", name="other")
    saved = await talked(agent(tools=[weather, other]))
    tools = [other, FunctionTool(storm, weather.__doc__, name="weather")]
    target = agent(tools=tools, description="New.", reflect_on_tool_use=True)
    await restore(target, await snapshot(saved))
    assert await target.save_state() == await saved.save_state()


async def test_other_memory_is_neither_saved_nor_checked():
    class Elsewhere:
        content = "in a database"

    data = await snapshot(agent(memory=[Elsewhere()]))
    assert data == await snapshot(agent())


async def test_after_a_run_that_raised_a_session_gives_the_failed_speaker_its_turn():
    def build(*replies):
        return team(model=ReplayChatCompletionClient(replies), max_turns=1)

    async with session(lambda: build("Draft."), "team.json") as target:
        await talked(target)
    with pytest.raises(RuntimeError, match="No more mock responses"):
        async with session(build, "team.json") as target:
            await asyncio.wait_for(target.run(), 30)
    async with session(lambda: build("Fine."), "team.json") as target:
        assert (await target.run()).messages[-1].source == "critic"


async def test_a_format_1_team_file_keeps_opening():
    await load(target := team(), FIXTURES / "format-1-team.json")
    stored = json.loads((FIXTURES / "format-1-team.json").read_bytes())
    assert (await target.save_state())["agent_states"] == stored["agent_states"]
