"""What an agent was built with. An agent that has no such thing gives None or an empty list."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from autogen_agentchat.agents import AssistantAgent, MessageFilterAgent, SocietyOfMindAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_core.memory import Memory
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import ChatCompletionClient, LLMMessage
from autogen_core.tools import Workbench


def system_prompt_of(agent: AssistantAgent) -> str:
    return "\n".join(message.content for message in agent._system_messages)


def instructions_of(openai_agent: Any) -> str:
    """Return an OpenAIAgent's system message."""
    return str(openai_agent._instructions)


def has_live_thread(hosted_agent: Any) -> bool:
    """Return whether an AzureAIAgent or an OpenAIAssistantAgent has opened its thread."""
    return hosted_agent._thread is not None


def model_client_of(agent: object) -> ChatCompletionClient | None:
    return getattr(agent, "_model_client", None)


@contextmanager
def using_model_client(agent: Any, client: object) -> Iterator[None]:
    """Give an agent, or Magentic-One's manager, another model client for a while."""
    own, agent._model_client = agent._model_client, client
    try:
        yield
    finally:
        agent._model_client = own


def model_context_of(target: object) -> ChatCompletionContext | None:
    """Return an agent's model context, or the one that a selector team was given."""
    context = getattr(target, "_model_context", None)
    return context if isinstance(context, ChatCompletionContext) else None


def memories_of(agent: AssistantAgent) -> list[Memory]:
    return list(agent._memory or [])


def workbenches_of(agent: object) -> list[Workbench]:
    """Return an AssistantAgent's workbenches. Its plain tools are in one that AutoGen made."""
    return list(agent._workbench) if isinstance(agent, AssistantAgent) else []


def handoff_schemas_of(agent: AssistantAgent) -> list[Mapping[str, Any]]:
    return [tool.schema for tool in agent._handoff_tools]


def handoff_targets_of(agent: object) -> dict[str, str]:
    """Return whom each of the agent's handoffs leads to, by the name of its tool."""
    return {name: each.target for name, each in getattr(agent, "_handoffs", {}).items()}


def handoff_texts_of(agent: AssistantAgent, target: str) -> list[str]:
    """Return the message of each of the agent's handoffs that leads to this target."""
    return [each.message for each in agent._handoffs.values() if each.target == target]


def chat_history_of(surfer: Any) -> list[LLMMessage]:
    """Return a FileSurfer's or a MultimodalWebSurfer's own list of its messages."""
    history: list[LLMMessage] = surfer._chat_history
    return history


def inner_team_of(society: SocietyOfMindAgent) -> Team:
    return society._team


def wrapped_agent_of(message_filter: MessageFilterAgent) -> ChatAgent:
    return message_filter._wrapped_agent
