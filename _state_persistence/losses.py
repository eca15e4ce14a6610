"""What a snapshot leaves out, and what a restore has no place for."""

from typing import Any

from autogen_agentchat.agents import BaseChatAgent
from autogen_core.model_context import ChatCompletionContext

from .autogen_internals.agents import memories_of, workbenches_of
from .autogen_internals.classes import inherits, kinds
from .documents import State
from .errors import RECIPES
from .states import holds_data, side_by_side
from .text import printable
from .workbenches import has_state


class LostPartWarning(UserWarning):
    """The target cannot hold a part that was saved, so the next save will erase it."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The saved {printable(what)} has no place to go, and is lost.")
        self.what = what


def left_out(name: str) -> str:
    return f"AutoGen's state leaves out part of {name}, so a resume may not be exact."


def saves_full_state(target: object) -> bool:
    """Return whether its state also holds what AutoGen leaves out."""
    return bool(getattr(target, "saves_full_state", False))


async def cures_for_losses(target: Any) -> list[str]:
    """Say what to do about each thing that the target's own save_state() leaves out."""
    cures = []
    if kind := await _incomplete_kind(target):
        cures.append(f"Import {kind} from {RECIPES}.full_state, which saves the rest.")
    elif inherits(target, BaseChatAgent.save_state) and "UserProxyAgent" not in kinds(target):
        cures.append("Give its class a save_state and a load_state.")
    if kinds(target) & {"AssistantAgent", "CodeExecutorAgent", "SocietyOfMindAgent"}:
        context = target.model_context
        keeps_more = not inherits(context, ChatCompletionContext.add_message)
        if keeps_more and inherits(context, ChatCompletionContext.save_state):
            cures.append("Give its model context a save_state and a load_state.")
    return cures


def unplaced_keys(name: str, state: State, like: State) -> list[str]:
    """Return what full_state or a custom model context saved, and `like` has no field for."""
    unplaced = []
    for member, saved, own in side_by_side(name, state, like):
        if "full_state" not in own and holds_data(saved.get("full_state")):
            unplaced.append(f"full_state of {member}")
        if saved.get("type") == "AssistantAgentState":
            for field, value in saved["llm_context"].items():
                if field not in own["llm_context"] and holds_data(value):
                    unplaced.append(f"{field} of {member}'s model context")
    return unplaced


async def _incomplete_kind(target: Any) -> str | None:
    """Return the name of the target's AutoGen class, if that class saves only a part of it."""
    if saves_full_state(target):
        return None
    if "AssistantAgent" in kinds(target):
        has_canvas = any("TextCanvasMemory" in kinds(memory) for memory in memories_of(target))
        has_tool_state = any([await has_state(workbench) for workbench in workbenches_of(target)])
        return "AssistantAgent" if has_canvas or has_tool_state else None
    incomplete = ["GraphFlow", "SocietyOfMindAgent"]
    if inherits(target, BaseChatAgent.save_state):
        incomplete += ["CodeExecutorAgent", "MessageFilterAgent"]
    return next((kind for kind in incomplete if kind in kinds(target)), None)
