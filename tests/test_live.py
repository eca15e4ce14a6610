"""The demo and a tool call, with the model that you have configured. They run only when LIVE=1."""

import os

import pytest
from support import finish, start

from state_persistence import choose_model, demo

pytestmark = pytest.mark.skipif(os.getenv("LIVE") != "1", reason="set LIVE=1 to call a real model")


async def test_a_real_model_recalls_a_color_that_it_would_not_guess(capsys):
    model = choose_model(required=True)
    assert await demo(model, "vermilion") == 0
    await model.close()
    assert capsys.readouterr().out.splitlines()[-1].startswith("PASS")


ORDERS = """
import sys
from autogen_agentchat.agents import AssistantAgent
from state_persistence import ask, choose_model, run_program, session

async def look_up_order(order_id: str) -> str:
    "Look up an order by its id."
    print("The tool ran.")
    return f"Order {order_id} was shipped to {sys.argv[3]}."

async def main():
    model = choose_model(required=True)
    prompt = "You are a helpful assistant. Be brief."
    def build():
        return AssistantAgent("assistant", model, tools=[look_up_order], system_message=prompt)
    async with session(build, sys.argv[1]) as agent:
        print(await ask(agent, sys.argv[2]))
    await model.close()

run_program(main())
"""


def test_a_second_process_recalls_what_a_real_models_tool_call_returned(tmp_path):
    chat = tmp_path / "chat.json"
    first = finish(start("-c", ORDERS, chat, "Look up order A17.", "Tromsø"), timeout=300)
    assert first.stderr == "" and "The tool ran." in first.stdout
    # In this process the tool names another city, so only the saved result can give the answer.
    question = "Which city did you say it was shipped to?"
    second = finish(start("-c", ORDERS, chat, question, "Lima"), timeout=300)
    assert second.stderr == "" and "Troms" in second.stdout
