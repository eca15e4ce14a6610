"""What is within a workbench, a tool and a canvas."""

from typing import Any

from autogen_agentchat.base import ChatAgent, Team
from autogen_core.tools import BaseTool, Workbench
from autogen_ext.memory.canvas import TextCanvas

from .classes import inherits, kinds


def stateful_tools_of(workbench: Workbench) -> list[BaseTool[Any, Any]]:
    """Return the workbench's tools that save a state, such as an AgentTool."""
    tools = [tool for tool in getattr(workbench, "_tools", []) if isinstance(tool, BaseTool)]
    return [tool for tool in tools if not inherits(tool, BaseTool.save_state_json)]


def shown_name_of(tool: BaseTool[Any, Any], workbench: Workbench) -> str:
    """Return the name under which the model sees the tool."""
    override = getattr(workbench, "_tool_overrides", {}).get(tool.name)
    return override.name if override and override.name else tool.name


def runner_of(tool: BaseTool[Any, Any]) -> ChatAgent | Team | None:
    """Return the agent or the team that the tool runs, if it runs one."""
    return vars(tool)["_task_runner"] if "TaskRunnerTool" in kinds(tool) else None


def revisions_of(canvas: TextCanvas) -> dict[str, list[str]]:
    """Return the texts that each file of the canvas has had, oldest first."""
    return {name: [each.content for each in texts] for name, texts in canvas._files.items()}


def clear_canvas(canvas: TextCanvas) -> None:
    canvas._files.clear()
