"""An agent's workbenches, and the tools within them."""

from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_core.tools import BaseTool, Workbench

from .classes import has_save_and_load, inherits, kinds


def workbenches_of(agent: object) -> list[Workbench]:
    """Return an AssistantAgent's workbenches. Its plain tools are in one that AutoGen made."""
    return list(agent._workbench) if isinstance(agent, AssistantAgent) else []


def tools_of(workbench: Workbench) -> list[BaseTool[Any, Any]]:
    """Return the tool objects in the workbench. An MCP server's tools are no such objects."""
    listed = getattr(workbench, "_tools", None) or ()
    return [tool for tool in listed if isinstance(tool, BaseTool)]


def stateful_tools_of(workbench: Workbench) -> list[BaseTool[Any, Any]]:
    """Return the workbench's tools that save a state, such as an AgentTool."""
    return [
        tool
        for tool in tools_of(workbench)
        if not inherits(tool, BaseTool.save_state_json) or has_save_and_load(tool)
    ]


def shown_name_of(tool: BaseTool[Any, Any], workbench: Workbench) -> str:
    """Return the name under which the model sees the tool."""
    override = getattr(workbench, "_tool_overrides", {}).get(tool.name)
    return override.name if override and override.name else tool.name


def runner_of(tool: BaseTool[Any, Any]) -> ChatAgent | Team | None:
    """Return the agent or the team that the tool runs, if it runs one."""
    return vars(tool)["_task_runner"] if "TaskRunnerTool" in kinds(tool) else None
