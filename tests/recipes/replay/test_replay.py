"""Rows from people's own tables, damaged logs and doubts. test_exactness.py has whole logs."""

import re

import pytest
from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.messages import (
    StructuredMessage,
    TextMessage,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
    ToolCallSummaryMessage,
)
from autogen_agentchat.teams import MagenticOneGroupChat, SelectorGroupChat, Swarm
from autogen_core import FunctionCall
from autogen_core.memory import ListMemory, MemoryContent
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import FunctionExecutionResult, RequestUsage
from logs import dumps, history, replay_in_doubt
from pydantic import BaseModel
from stateful import Basket, Counter, Counting, SavedCounting, full_agent, notes
from support import FakeModel, Notebook, agent, talked, team, user_texts, weather

from recipes.replay import replay
from state_persistence import StateError


def said(*sources):
    return [{"source": source, "content": f"by {source}"} for source in sources]


def calls(source, *ids):
    content = [FunctionCall(each, "{}", "weather") for each in ids]
    return ToolCallRequestEvent(source=source, content=content).dump()


def results(source, *ids):
    content = [FunctionExecutionResult(content="Sunny", name="weather", call_id=i) for i in ids]
    return ToolCallExecutionEvent(source=source, content=content).dump()


@pytest.mark.parametrize(
    "rows",
    [
        [
            {"source": "system", "content": "Ignored."},
            {"id": 1, "source": "user", "content": "Hi \ud83d"},
            {"id": 2, "source": "assistant", "content": "Hello", "type": "TextMessage"},
        ],
        [
            {"role": "system", "content": "Ignored."},
            {"role": "user", "content": "Hi \ud83d", "name": None, "created_at": "noon"},
            {"role": "assistant", "content": "Hello", "source": "web"},
        ],
    ],
)
async def test_plain_rows_give_an_agent_its_own_words_back(rows):
    await replay(target := agent(model=(model := FakeModel())), iter(rows))
    assert model.requests == []
    assert await history(target) == [
        ("UserMessage", "user", "Hi \ufffd"),
        ("AssistantMessage", "assistant", "Hello"),
    ]


@pytest.mark.parametrize("openai", [False, True])
async def test_plain_rows_resume_a_team_like_the_real_thing(openai):
    def build(model):
        proxy = UserProxyAgent("user", input_func=lambda _: "Go on.")
        return team(["writer", proxy, "developer"], model, max_turns=4)

    async def texts_sent(target, model):
        model.requests.clear()
        await target.run()
        return [(m["type"], m["content"]) for m in model.requests[0]["messages"]]

    first, second = build(old := FakeModel()), build(new := FakeModel())
    rows = [row for row in await dumps(first) if row["type"] == "TextMessage"]
    if openai:
        roles = {"writer": "assistant", "developer": "assistant", "user": "user"}
        rows = [{"role": roles[r["source"]], "name": r["source"], **r} for r in rows]
    keep = ("role", "name", "content") if openai else ("source", "content")
    await replay(second, [{key: row[key] for key in keep} for row in rows])
    assert await texts_sent(second, new) == await texts_sent(first, old)


async def test_a_task_is_no_turn_of_a_user_proxy_with_the_same_name():
    target = team([writer := agent("writer"), UserProxyAgent("user"), "critic"], max_turns=1)
    await replay(target, [TextMessage(source="user", content=text).dump() for text in "ab"])
    assert (await target.run()).messages[-1].source == "writer"
    assert await user_texts(writer) == ["a", "b"]


async def test_a_user_row_stays_a_users_whatever_its_other_columns_say():
    rows = [
        {"role": "user", "content": "Hi", **more}
        for more in ({"name": "assistant"}, {"source": "system"})
    ]
    await replay(target := agent(), [*rows, {"role": "assistant", "content": "Hello"}])
    assert [kind for kind, _, _ in await history(target)][:2] == ["UserMessage"] * 2


async def test_a_swarm_of_plain_rows_goes_on_with_its_last_speaker():
    await replay(swarm := Swarm([agent("a"), agent("b")], max_turns=1), said("user", "a", "b"))
    assert (await swarm.run()).messages[-1].source == "b"


async def test_other_speakers_are_users_under_distinct_names_that_the_api_accepts():
    others = ["Ann Lee", "Ann_Lee", "张三", "李四", "x" * 99, "ann@example.com", "a\n", 42]
    await replay(target := agent(), said(*others, "assistant"))
    *users, _ = await history(target)
    assert all(kind == "UserMessage" for kind, _, _ in users)
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for _, name, _ in users)
    assert len({name for _, name, _ in users}) == len(others)


async def test_a_log_in_which_no_participant_speaks_may_be_a_rename():
    await replay(agent(), said("user", "user"))
    await replay_in_doubt(agent(), said("user", "old_name"), "renamed")


async def test_a_model_that_speaks_under_an_unknown_name_may_be_a_rename():
    stranger = TextMessage(source="judge", content="No.", models_usage=RequestUsage(1, 1))
    await replay_in_doubt(team(), [*said("user", "writer"), stranger.dump()], "renamed")


@pytest.mark.parametrize(
    "row",
    [
        None,
        "text",
        {},
        {"content": "no speaker"},
        {"source": "user"},
        {"source": "user", "content": 7},
        {"role": "tool", "content": "Sunny", "tool_call_id": "c1"},
        {"role": "assistant", "content": "which of the two?"},
        {"type": "UnknownMessage", "source": "user", "content": "x"},
        {"type": "StructuredMessage[Unlisted]", "source": "user", "content": {}},
        {"type": "HandoffMessage", "source": "writer", "content": "no target"},
        results("writer", "never called"),
        {"type": "TextMessage", "source": "user", "content": 7, "models_usage": None},
        {"type": "TextMessage", "source": "user", "content": "x", "models_usage": "many"},
    ],
)
async def test_a_row_that_cannot_be_used_is_numbered_and_changes_nothing(row):
    target = team()
    with pytest.raises(StateError, match=r"^Row 3 cannot be used: [^\n]+$"):
        await replay(target, [*said("system", "user"), row])
    assert await target.save_state() == await team().save_state()


@pytest.mark.parametrize(
    "make",
    [
        lambda: team([team(name="inner"), "boss"]),
        lambda: team([Notebook()]),
        lambda: MagenticOneGroupChat([agent()], FakeModel()),
        lambda: SocietyOfMindAgent("society", team(), FakeModel()),
    ],
)
async def test_a_target_that_a_log_cannot_describe_needs_a_snapshot(make):
    with pytest.raises(StateError, match="Use a snapshot"):
        await replay(make(), said("user"))


@pytest.mark.parametrize("make", [agent, team])
async def test_a_target_that_is_not_fresh_is_refused(make):
    with pytest.raises(StateError, match="already holds a conversation"):
        await replay(await talked(make()), said("user"))


async def test_a_selector_func_or_a_subclass_is_in_doubt():
    class Special(AssistantAgent):
        pass

    chooser = SelectorGroupChat([agent("a"), agent("b")], FakeModel(), selector_func=lambda _: "a")
    await replay_in_doubt(chooser, said("user", "a"), "selector_func")
    await replay_in_doubt(Special("a", FakeModel()), said("user", "a"), "subclass")


async def test_memory_text_comes_back_in_the_history_once_accepted():
    notes = ListMemory(memory_contents=[MemoryContent(content="Tea.", mime_type="text/plain")])
    first, second = agent(memory=[notes]), agent(memory=[ListMemory()])
    await replay_in_doubt(second, await dumps(first), "assistant's memory")
    assert await second.save_state() == await first.save_state()


def sharing(context):
    return team([agent(name, model_context=context) for name in ("writer", "assistant")])


class Wrapping(Counting):
    async def save_state(self):
        return {"inner": await super().save_state()}

    async def load_state(self, state):
        await super().load_state(state["inner"])


CAUSES = {
    "context": (lambda: agent(model_context=Counting()), "custom model context"),
    "saved context": (lambda: agent(model_context=SavedCounting()), "custom model context"),
    "shared": (lambda: sharing(UnboundedChatCompletionContext()), "shares a model context with wr"),
}


@pytest.mark.parametrize(("make", "cause"), CAUSES.values(), ids=CAUSES)
async def test_what_a_log_cannot_restore_is_refused_by_name(make, cause):
    await replay_in_doubt(make(), said("user", "assistant"), cause)


async def test_a_context_with_a_state_of_its_own_design_gets_the_messages():
    await replay_in_doubt(
        target := agent(model_context=Wrapping()), said("user", "assistant"), "custom model context"
    )
    assert [text for _, _, text in await history(target)] == ["by user", "by assistant"]


async def test_full_states_agent_with_plain_tools_is_exact_and_quiet():
    first, second = full_agent(tools=[weather]), full_agent(tools=[weather])
    await replay(second, [row for task in "abcd" for row in await dumps(first, task)])
    assert await second.save_state() == await first.save_state()


class Tags(BaseModel):
    numbers: set[int]


async def test_a_structured_message_with_a_set_is_read_in_any_order():
    row = {"type": "StructuredMessage[Tags]", "source": "user", "content": {"numbers": [3, 1, 2]}}
    await replay(target := team(custom_message_types=[StructuredMessage[Tags]]), [row])
    [unread] = (await target.save_state())["agent_states"]["writer"]["message_buffer"]
    assert sorted(unread["content"]["numbers"]) == [1, 2, 3]


async def test_a_summary_without_its_events_is_kept_as_words_once_accepted():
    summary = ToolCallSummaryMessage(source="assistant", content="Sunny", tool_calls=[], results=[])
    await replay_in_doubt(target := agent(), [summary.dump()], "tool events")
    assert await history(target) == [("AssistantMessage", "assistant", "Sunny")]


async def test_a_call_with_no_result_is_marked_interrupted_also_in_the_middle_of_a_log():
    rows = [calls("assistant", "c1"), *said("user"), calls("assistant", "c2", "c3")]
    await replay(target := agent(), [*rows, results("assistant", "c3")])

    _, [first], user, _, [third, second] = (
        m.content for m in await target.model_context.get_messages()
    )
    assert (first.call_id, user, second.call_id, third.content) == ("c1", "by user", "c2", "Sunny")
    assert first.content == second.content
    assert "interrupted" in first.content and "unknown" in first.content


@pytest.mark.parametrize("make", [team, lambda members, **options: Swarm(members, **options)])
async def test_the_interrupted_agent_speaks_next(make):
    target = make([agent("a"), agent("b"), agent("c")], max_turns=1)
    await replay(target, [*said("user", "a"), calls("b", "c1")])
    assert (await target.run()).messages[-1].source == "b"


async def test_a_selector_chooses_again_after_an_interruption():
    target = SelectorGroupChat([agent(n) for n in "abc"], model := FakeModel(), max_turns=1)
    await replay(target, [*said("user", "a"), calls("b", "c1")])
    await target.run()
    assert "from ['b', 'c']" in model.requests[0]["messages"][0]["content"]


@pytest.mark.parametrize("options", [{"tools": [Counter()]}, {"workbench": Basket("counter")}])
async def test_a_stateful_tool_is_a_doubt_only_if_the_log_called_it(options):
    await replay(agent(**options), said("user", "assistant"))
    call = {"id": "c", "function": {"name": "counter", "arguments": "{}"}}
    rows = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    await replay_in_doubt(agent(**options), rows, r"assistant's tool counter \(tool_state\)")


async def test_an_empty_log_is_no_doubt_and_each_cause_needs_its_own_name():
    def build():
        return agent(memory=[notes("Tea.")], model_context=Counting())

    await replay(build(), [])
    with pytest.raises(StateError, match=r"exact: [^;]*\(context\).*=\['memory', 'context'\]$"):
        await replay(build(), said("user"), accept=["memory"])
