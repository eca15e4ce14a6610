"""What an agent was built with: its prompt, its handoffs, and the agents within it."""

from collections.abc import Mapping
from typing import Any

from autogen_agentchat.agents import AssistantAgent, MessageFilterAgent, SocietyOfMindAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_core.models import LLMMessage


def system_prompt_of(agent: AssistantAgent) -> str:
    return "\n".join(message.content for message in agent._system_messages)


def instructions_of(openai_agent: Any) -> str:
    """Return an OpenAIAgent's system message."""
    return str(openai_agent._instructions)


def has_live_thread(hosted_agent: Any) -> bool:
    """Return whether an AzureAIAgent or an OpenAIAssistantAgent has opened its thread."""
    return hosted_agent._thread is not None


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


def browser_of(file_surfer: Any) -> object:
    return file_surfer._browser


async def save_open_page(browser: Any) -> dict[str, Any]:
    search = [browser._find_on_page_query, browser._find_on_page_last_result]
    return {"path": browser.path, "page": browser.viewport_current_page, "search": search}


async def load_open_page(browser: Any, state: dict[str, Any]) -> None:
    browser.set_path(state["path"])  # It reads the file again, unless that is outside base_path.
    browser.viewport_current_page = min(state["page"], len(browser.viewport_pages) - 1)
    browser._find_on_page_query, browser._find_on_page_last_result = state["search"]


def inner_team_of(society: SocietyOfMindAgent) -> Team:
    return society._team


def wrapped_agent_of(message_filter: MessageFilterAgent) -> ChatAgent:
    return message_filter._wrapped_agent
