"""The test to copy: a resumed agent sends the model the earlier conversation.

Put it beside state_persistence.py. It needs pytest, and no plug-in.
"""

import asyncio
import json

from autogen_agentchat.agents import AssistantAgent
from autogen_core.models import AssistantMessage, SystemMessage, UserMessage
from autogen_ext.models.replay import ReplayChatCompletionClient

from state_persistence import session

# Assert on the request, not on the reply: a mock would answer "Blue." with no state at all.
EXPECTED_REQUEST = [
    SystemMessage(content="Be brief."),
    UserMessage(content="My favorite color is blue.", source="user"),
    AssistantMessage(content="Noted.", source="assistant"),
    UserMessage(content="What is my favorite color?", source="user"),
]


def build(model):
    return AssistantAgent("assistant", model_client=model, system_message="Be brief.")


def test_load_state_gives_a_fresh_agent_the_conversation():
    model = ReplayChatCompletionClient(["Noted.", "Blue."])

    async def talk():
        first = build(model)
        await first.run(task="My favorite color is blue.")
        text = json.dumps(await first.save_state())

        second = build(model)
        await second.load_state(json.loads(text))
        await second.run(task="What is my favorite color?")

    asyncio.run(talk())
    assert model.create_calls[1]["messages"] == EXPECTED_REQUEST


def test_a_second_session_goes_on_from_the_first(tmp_path):
    model = ReplayChatCompletionClient(["Noted.", "Blue."])

    async def talk(task):
        async with session(lambda: build(model), tmp_path / "chat.json") as agent:
            await agent.run(task=task)

    asyncio.run(talk("My favorite color is blue."))
    asyncio.run(talk("What is my favorite color?"))
    assert model.create_calls[1]["messages"] == EXPECTED_REQUEST
