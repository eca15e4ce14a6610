"""Stop a team, save it, and go on in a new one.

python -m state_persistence_recipes.resume_team [--offline]
"""

import argparse
import logging
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import TaskResult
from autogen_agentchat.conditions import HandoffTermination
from autogen_agentchat.messages import BaseChatMessage, HandoffMessage, ThoughtEvent
from autogen_agentchat.teams import RoundRobinGroupChat, Swarm
from autogen_core import FunctionCall
from autogen_core.models import ChatCompletionClient, CreateResult, LLMMessage

from state_persistence import StandIn, choose_model, run_program, session


async def group_chat(model: ChatCompletionClient, path: Path) -> None:
    """Let two of three agents speak, and a new team go on with the third."""

    def build() -> RoundRobinGroupChat:
        prompt = "You are the {} in a small team. Be brief."
        return RoundRobinGroupChat(
            [
                AssistantAgent(name, model, system_message=prompt.format(name))
                for name in ("writer", "critic", "editor")
            ],
            max_turns=2,
        )

    print("--- A group chat stops after two turns, and is saved ---")
    async with session(build, path) as team:
        _show(await team.run(task="Suggest a slogan. My favorite color is vermilion."))

    print("\n--- A new team goes on, and it is the editor's turn ---")
    async with session(build, path) as team:
        _show(await team.run())  # With no task, a team picks up where it stopped.


async def handoff(model: ChatCompletionClient, path: Path) -> None:
    """Let a swarm ask the user a question, and a new swarm take the answer."""

    def build() -> Swarm:
        prompt = "You take orders. If you lack a detail, ask for it and transfer to the user."
        clerk = AssistantAgent("clerk", model, handoffs=["user"], system_message=prompt)
        return Swarm([clerk], termination_condition=HandoffTermination("user"), max_turns=1)

    print("\n--- A swarm hands off to the user, and is saved while it waits ---")
    async with session(build, path) as team:
        result = await team.run(task="Order a scarf in my favorite color.")
        _show(result)
    question = result.messages[-1]
    if not isinstance(question, HandoffMessage):
        raise RuntimeError("the model did not hand off. This scene needs one that calls tools.")

    print("\n--- A new swarm resumes with the answer ---")
    # After a handoff to the user, the next task has to be a handoff back.
    answer = HandoffMessage(
        source="user", target=question.source, content="My favorite color is vermilion."
    )
    async with session(build, path) as team:
        _show(await team.run(task=answer))


def _show(result: TaskResult) -> None:
    for message in result.messages:
        if isinstance(message, BaseChatMessage | ThoughtEvent):
            print(f"{message.source}: {message.to_text()}")


class _HandoffStandIn(StandIn):
    """Hands off when no message names a color, and confirms an order that it finds in them."""

    async def create(self, messages: Collection[LLMMessage], **options: Any) -> CreateResult:
        result = await super().create(messages)
        text = " ".join(str(message.content) for message in messages)
        order = re.search(r"Order (.+?) in", text)
        if options.get("tools") and "favorite color" not in result.content:
            result.thought = "Which color is that?"
            result.content = [FunctionCall(f"call_{len(messages)}", "{}", "transfer_to_user")]
        elif order:
            result.content = f"{result.content} I have ordered {order[1]}."
        return result


async def _main() -> None:
    parser = argparse.ArgumentParser(description="Stop a team, save it, and go on in a new one.")
    parser.add_argument("--offline", action="store_true", help="use the stand-in model")
    model = choose_model(parser.parse_args().offline)
    if isinstance(model, StandIn):
        model = _HandoffStandIn([])
    # A team logs each error's traceback, which can hold the API key, before it raises the error.
    logging.getLogger("autogen_core").setLevel(logging.CRITICAL)
    try:
        with tempfile.TemporaryDirectory() as folder:
            await group_chat(model, Path(folder, "group.json"))
            await handoff(model, Path(folder, "swarm.json"))
    finally:
        await model.close()


if __name__ == "__main__":
    run_program(_main())
