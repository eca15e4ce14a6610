"""A turn that has ended is saved, even if its tool server has died."""

import os
import signal
from pathlib import Path

import pytest
import tool_server
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall
from blocks import every_store
from stateful import Basket, full_agent
from support import FakeModel, agent, posix_only, scripted, talked, team, user_texts

from state_persistence import StateError, session, snapshot


class Mortal(Basket):
    is_dead = False

    async def list_tools(self):
        if self.is_dead:
            raise ConnectionError("The server is gone.")
        return await super().list_tools()

    async def save_state(self):
        return {}

    async def load_state(self, state):
        pass


PLACES = {
    "agent": lambda tools: agent(workbench=tools),
    "team": lambda tools: team([agent(workbench=tools)], max_turns=1),
    "sub-agent": lambda tools: agent(
        model=FakeModel(parallel_calls=False), tools=[AgentTool(agent("spy", workbench=tools))]
    ),
}


@every_store
@pytest.mark.parametrize("place", PLACES)
async def test_a_new_and_a_resumed_turn_are_saved_with_the_tools_as_last_listed(store, place):
    for text in ("One.", "Two."):
        tools = Mortal()
        async with store(lambda tools=tools: PLACES[place](tools), "chat") as target:
            await talked(target, text)
            tools.is_dead = True
    async with store(lambda: PLACES[place](Mortal()), "chat") as target:
        state = str(await snapshot(target))
    assert "One." in state and "Two." in state


@every_store
async def test_a_new_chat_whose_server_is_down_never_starts(store):
    tools = Mortal()
    tools.is_dead = True
    with pytest.raises(ConnectionError):
        async with store(lambda: agent(workbench=tools), "chat"):
            pytest.fail("the block must not run")


async def test_a_server_that_lives_is_asked_again_at_the_save():
    tools = Mortal("old")
    async with session(lambda: agent(workbench=tools), "chat"):
        tools.tools = ["new"]
    with pytest.raises(StateError, match="tool new was removed"):
        async with session(lambda: agent(workbench=Mortal("old")), "chat"):
            pass


@posix_only
async def test_a_real_mcp_server_may_die_after_its_tool():
    pytest.importorskip("autogen_ext.tools.mcp", exc_type=ImportError)
    model = scripted([FunctionCall("c", "{}", "refund")])
    async with (
        tool_server.workbench(read_timeout_seconds=10) as tools,
        session(lambda: agent(model=model, workbench=tools), "chat") as clerk,
    ):
        await talked(clerk, "Refund it.")
        os.kill(*tool_server.servers(), signal.SIGKILL)
    async with session(agent, "chat", allow_changes=True) as clerk:
        assert await user_texts(clerk) == ["Refund it."] and Path("refunds").read_text() == "A1\n"


async def test_a_real_mcp_workbench_is_shared_quietly_and_may_go():
    pytest.importorskip("autogen_ext.tools.mcp", exc_type=ImportError)
    async with (
        tool_server.workbench(read_timeout_seconds=60) as tools,
        session(lambda: agent(workbench=tools), "ann"),
        session(lambda: full_agent(workbench=tools), "bob"),
    ):
        pass
    for name in ("ann", "bob"):
        assert b"refund" in Path(name).read_bytes()
        async with session(agent, name, allow_changes=True):
            pass
