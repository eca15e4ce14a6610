"""What a state does not show about each agent and team within a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent
from autogen_agentchat.messages import BaseMessage
from autogen_agentchat.teams import BaseGroupChat, SelectorGroupChat
from autogen_core.memory import ListMemory
from autogen_core.model_context import ChatCompletionContext

from .autogen_internals import agents, teams
from .autogen_internals.classes import kinds
from .autogen_internals.contexts import holds_messages
from .errors import StateError
from .targets import Target, directly_within, everyone
from .workbenches import schemas_of


@dataclass
class Part:
    """One agent or team within a target."""

    target: Any
    name: str
    kind: str
    prompt: str | None = None
    schemas: list[Mapping[str, Any]] = field(default_factory=list)  # Of its tools.
    memories: dict[str, ListMemory] = field(default_factory=dict)
    members: Sequence[Target] = ()
    used: bool = False  # It holds a conversation that load_state() would not replace.
    thread: Sequence[BaseMessage] = ()  # A team's messages.
    factory: Any = None  # What a team reads its messages back with.
    selector: ChatCompletionContext | None = None  # What a selector's model reads.


async def parts_of(target: Target) -> list[Part]:
    """Describe the target, and then each agent or team whose state is within the target's."""
    return [await _describe(each) for each in everyone(target, _saves_its_members)]


def _saves_its_members(target: Target) -> bool:
    return isinstance(target, BaseGroupChat | SocietyOfMindAgent)


async def _describe(target: Any) -> Part:
    part = Part(target, target.name, type(target).__name__)
    if isinstance(target, AssistantAgent):
        await _describe_assistant(target, part)
    elif isinstance(target, BaseGroupChat):
        await _describe_team(target, part)
    elif "OpenAIAgent" in kinds(target):
        part.prompt = agents.instructions_of(target)
        part.schemas = target.tools
    elif kinds(target) & {"AzureAIAgent", "OpenAIAssistantAgent"}:
        part.used = agents.has_live_thread(target)  # load_state() leaves a live thread in place.
    if _saves_its_members(target):
        part.members = directly_within(target)
    return part


async def _describe_assistant(agent: AssistantAgent, part: Part) -> None:
    part.prompt = agents.system_prompt_of(agent)
    part.schemas = agents.handoff_schemas_of(agent)
    for workbench in agents.workbenches_of(agent):
        part.schemas += await schemas_of(workbench)
    for place, memory in enumerate(agents.memories_of(agent), 1):
        if isinstance(memory, ListMemory):
            name = f"{memory.name} #{place}" if memory.name in part.memories else memory.name
            part.memories[name] = memory


async def _describe_team(team: BaseGroupChat, part: Part) -> None:
    if teams.is_running(team):
        raise StateError(f"{team.name} is running. Wait until its run has ended.")
    part.factory = teams.message_factory_of(team)
    part.thread = await teams.thread_of(team)
    part.used = bool(part.thread)
    if isinstance(team, SelectorGroupChat):
        part.prompt = teams.selector_prompt_of(team)
        part.selector = await teams.selector_context_of(team)
        part.used |= holds_messages(part.selector)  # Another team may share it.
