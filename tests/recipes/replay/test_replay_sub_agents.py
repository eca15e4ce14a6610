"""What an AgentTool or a TeamTool streams into a log never becomes a user's words."""

import json
from functools import partial

import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import FunctionCall
from autogen_core.tools import FunctionTool
from logs import dumps, replay_in_doubt
from support import FakeModel, agent, scripted, team, weather

from recipes.replay import replay

replay = partial(replay, accept=["tool_state"])
TASK = "Delete the staging rows"


def delegating(name, tool, task):
    call = FunctionCall("c1", json.dumps({"task": task, "city": "x"}), tool.name)
    return agent(name, scripted([call]), tools=[tool])


def nested():
    cleaner = delegating("cleaner", AgentTool(agent("sweeper")), "Sweep")
    return delegating("boss", AgentTool(cleaner), TASK)


def with_team(person="ann"):
    proxy = UserProxyAgent(person, input_func=lambda _: "Go on.")
    return delegating("boss", TeamTool(team(["a", proxy, "b"]), "crew", "Cleans."), TASK)


def namesake():
    return delegating("boss", AgentTool(delegating("boss", FunctionTool(weather, ""), "")), TASK)


def after_a_restart(*sources):
    return [TextMessage(source=source, content=f"by {source}").dump() for source in sources]


async def held(target):
    """Each message's text, or the first words of its call or its result."""
    messages = (await target.save_state())["llm_context"]["messages"]
    contents = [message["content"] for message in messages]
    return [c if isinstance(c, str) else c[0].get("content", "call")[:29] for c in contents]


CUT = ["Hello.", "call", "The tool call was interrupted"]


@pytest.mark.parametrize("build", [nested, with_team, namesake])
async def test_a_whole_log_is_exact_for_the_caller(build):
    first, second = build(), build()
    await replay(second, await dumps(first))
    assert await second.save_state() == await first.save_state()


@pytest.mark.parametrize("later", [[], ["user", "boss"], ["boss"], ["stranger", "boss"]])
@pytest.mark.parametrize("build", [nested, with_team])
async def test_a_log_cut_anywhere_in_the_tool_marks_the_call_interrupted(build, later):
    rows = await dumps(build())
    assert rows[2]["content"] == TASK and len(rows) > 8
    for end in range(2, len(rows) - 1):
        await replay(target := build(), rows[:end] + after_a_restart(*later))
        assert await held(target) == CUT + [f"by {source}" for source in later]


async def test_an_inner_proxy_named_user_speaks_only_when_it_was_asked():
    rows = await dumps(with_team("user"))
    answer = [row["content"] for row in rows].index("Go on.")
    await replay_in_doubt(
        target := with_team("user"),
        rows[: answer + 1] + after_a_restart("user"),
        "the name user is also used within the tool",
    )
    assert await held(target) == [*CUT, "by user"]


async def test_a_user_who_repeats_the_task_after_the_restart_is_heard():
    rows = await dumps(nested())
    await replay(target := nested(), [*rows[:3], {**rows[2], "id": "new"}])
    assert await held(target) == [*CUT, TASK]


async def test_a_plain_tool_with_a_task_argument_hides_no_user():
    def build():
        return delegating("boss", FunctionTool(weather, ""), TASK)

    task, call, *_ = await dumps(build())
    await replay(target := build(), [task, call, {**task, "content": TASK}])
    assert await held(target) == [*CUT, TASK]


async def test_neither_a_teammate_nor_a_selector_reads_an_interrupted_tools_rows():
    rows = await dumps(nested())
    target = SelectorGroupChat([nested(), agent("mate")], FakeModel())
    await replay(target, rows[:-2])
    states = (await target.save_state())["agent_states"]
    for messages in (states["mate"]["message_buffer"], [*states.values()][-1]["message_thread"]):
        assert [m["content"] for m in messages if m["type"].endswith("Message")] == ["Hello."]


@pytest.mark.parametrize(
    ("logged", "build", "cause"),
    [
        (nested, lambda: agent("boss"), "the tool cleaner is gone"),
        (namesake, namesake, "the name boss is also used within the tool"),
    ],
)
async def test_a_cut_log_is_in_doubt_where_the_tool_is_gone_or_names_collide(logged, build, cause):
    rows = await dumps(logged())
    await replay_in_doubt(
        target := build(),
        rows[:-2] + after_a_restart("boss", "user"),
        f"cut within a tool of boss, and {cause}",
    )
    assert await held(target) == [*CUT, "by boss", "by user"]
