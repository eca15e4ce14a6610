"""What an agent was built with: its prompt, its handoffs, and the agents within it."""

from collections.abc import Mapping
from typing import Any

from autogen_agentchat.agents import (
    AssistantAgent,
    CodeExecutorAgent,
    MessageFilterAgent,
    SocietyOfMindAgent,
)
from autogen_agentchat.base import ChatAgent, Team

PROMPT_ATTRIBUTE = "_system_messages"


def system_prompt_of(agent: AssistantAgent | CodeExecutorAgent) -> str:
    return "\n".join(message.content for message in agent._system_messages)


def handoff_schemas_of(agent: AssistantAgent) -> list[Mapping[str, Any]]:
    return [tool.schema for tool in agent._handoff_tools]


def handoff_targets_of(agent: object) -> dict[str, str]:
    """Return whom each of the agent's handoffs leads to, by the name of its tool."""
    return {name: each.target for name, each in getattr(agent, "_handoffs", {}).items()}


def handoff_texts_of(agent: AssistantAgent, target: str) -> list[str]:
    """Return the message of each of the agent's handoffs that leads to this target."""
    return [each.message for each in agent._handoffs.values() if each.target == target]


def inner_team_of(society: SocietyOfMindAgent) -> Team:
    return society._team


def wrapped_agent_of(message_filter: MessageFilterAgent) -> ChatAgent:
    return message_filter._wrapped_agent
