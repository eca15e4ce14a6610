"""What AutoGen's state leaves out is a warning that names the cure. All else is quiet."""

import json
import sys
from pathlib import Path

import pytest
from autogen_agentchat.agents import (
    BaseChatAgent,
    CodeExecutorAgent,
    MessageFilterAgent,
    SocietyOfMindAgent,
)
from autogen_agentchat.teams import GraphFlow, MagenticOneGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.tools import FunctionTool, StaticWorkbench
from autogen_ext.memory.canvas import TextCanvasMemory
from stateful import (
    Basket,
    Counter,
    Counting,
    SavedCounting,
    Unsaveable,
    coder,
    full_agent,
    loop,
    only_tasks,
)
from support import FakeModel, Notebook, agent, result, talked, team, weather

from state_persistence import restore, snapshot


class Forgetful(Notebook):
    save_state, load_state = BaseChatAgent.save_state, BaseChatAgent.load_state


class Wrapper(Basket):
    async def save_state(self):
        return await StaticWorkbench([FunctionTool(weather, "")]).save_state()


ASSISTANT = "Import AssistantAgent from state_persistence_recipes.full_state"
CONTEXT = "Give its model context a save_state"
LOSSY = {
    "tool": (lambda: agent("lossy", tools=[Counter()]), ASSISTANT),
    "agent tool": (lambda: agent("lossy", tools=[AgentTool(Forgetful())]), ASSISTANT),
    "team tool": (lambda: agent("lossy", tools=[TeamTool(team(), "ask", "Ask.")]), ASSISTANT),
    "workbench": (lambda: agent("lossy", workbench=Basket()), ASSISTANT),
    "workbench that raises": (lambda: agent("lossy", workbench=Unsaveable()), ASSISTANT),
    "canvas": (lambda: agent("lossy", memory=[TextCanvasMemory()]), ASSISTANT),
    "code": (lambda: coder("lossy", FakeModel(), CodeExecutorAgent), "Import CodeExecutorAgent"),
    "filter": (lambda: only_tasks("lossy", agent(), MessageFilterAgent), "Import MessageFilter"),
    "society": (lambda: SocietyOfMindAgent("lossy", team(), FakeModel()), "Import SocietyOfMind"),
    "graph": (lambda: loop(FakeModel(), GraphFlow, name="lossy", max_turns=1), "Import GraphFlow"),
    "custom agent": (lambda: Forgetful("lossy"), "Give its class a save_state"),
    "context": (lambda: agent("lossy", model_context=Counting()), CONTEXT),
    "context, full agent": (lambda: full_agent("lossy", model_context=Counting()), CONTEXT),
    "context, full coder": (lambda: coder("lossy", FakeModel(), model_context=Counting()), CONTEXT),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("make", "cure"), LOSSY.values(), ids=LOSSY)
async def test_what_autogen_leaves_out_is_a_warning_by_name_with_its_cure(make, cure, nested):
    saved, target = (team([make(), "boss"]) if nested else make() for _ in range(2))
    opening = "^AutoGen's state leaves out part of lossy, so a resume may not be exact"
    with pytest.warns(UserWarning, match=rf"{opening}\. {cure}") as caught:
        data = await snapshot(saved)
    assert [warning.filename for warning in caught] == [__file__]
    await restore(target, data)


async def test_a_workbench_of_plain_functions_is_quiet():
    assert b"add" in await snapshot(agent(workbench=Wrapper()))


@pytest.mark.parametrize("make", [agent, full_agent])
async def test_an_mcp_workbench_is_quiet(make):
    mcp = pytest.importorskip("autogen_ext.tools.mcp", exc_type=ImportError)
    Path("server.py").write_text("""
from mcp.server.fastmcp import FastMCP
server = FastMCP(log_level="ERROR")
server.tool(name="ping")(lambda: "pong")
server.run()
""")
    command = mcp.StdioServerParams(
        command=sys.executable, args=["server.py"], read_timeout_seconds=60
    )
    async with mcp.McpWorkbench(command) as workbench:
        data = await snapshot(make(workbench=workbench))
        await restore(agent(workbench=workbench), data)
    await restore(make(), data, allow_changes=True)
    assert b"ping" in data


async def test_a_context_that_saves_itself_is_quiet_and_another_context_is_told_of_the_loss():
    data = await snapshot(await talked(agent(model_context=SavedCounting())))
    await restore(agent(model_context=(context := SavedCounting())), data)
    assert context.count == 2
    with pytest.warns(UserWarning, match="count of assistant's model context has no place"):
        await restore(agent(), data)


class Planner(FakeModel):
    """Also answers Magentic-One's question on progress, from the request alone."""

    async def create(self, messages, **options):
        reply = await super().create(messages)
        if "is_request_satisfied" not in messages[-1].content:
            return reply
        answers = {
            "is_request_satisfied": len(messages) > 4,
            "is_progress_being_made": True,
            "is_in_loop": False,
            "instruction_or_question": reply.content,
            "next_speaker": "writer",
        }
        return result(json.dumps({k: {"reason": "", "answer": v} for k, v in answers.items()}))


async def test_magentic_one_resumes_exactly_and_quietly():
    def build(model):
        return MagenticOneGroupChat([agent("writer", model), agent("critic", model)], model)

    whole, parts = Planner(), Planner()
    await talked(await talked(build(whole), "One."), "Two.")
    await restore(second := build(parts), await snapshot(await talked(build(parts), "One.")))
    await talked(second, "Two.")
    assert parts.requests == whole.requests
    assert any(r["messages"][0]["content"] == "You are writer." for r in whole.requests)
