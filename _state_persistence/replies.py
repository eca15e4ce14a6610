"""Refuse a model's reply that is empty or broken."""

import re
from collections.abc import Sequence

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import BaseChatMessage, BaseMessage


class BrokenReplyError(ValueError):
    """The model's reply is empty, or holds half an emoji."""


async def ask(agent: AssistantAgent, text: str) -> str:
    """Say the text to the agent, and return its reply. Raise ValueError for a broken one."""
    _task, *said = (await agent.run(task=text)).messages
    check_reply(said)
    return said[-1].to_text()


def check_reply(said: Sequence[BaseMessage], what: str = "the reply") -> None:
    """Raise ValueError for a reply that is empty or broken. AutoGen counts both as a success."""
    if isinstance(said[-1], BaseChatMessage) and not said[-1].to_text().strip():
        raise BrokenReplyError("the model sent an empty reply")
    # A reply that was cut within an emoji ends in a lone surrogate, which UTF-8 cannot hold.
    if any(re.search(r"[\ud800-\udfff]", message.to_text()) for message in said):
        raise BrokenReplyError(f"{what} holds half an emoji, which no later request could carry")
