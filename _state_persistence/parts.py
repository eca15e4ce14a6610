"""The one walk over a target. Saving, loading and the rule for sharing all read its result."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent
from autogen_agentchat.teams import BaseGroupChat, SelectorGroupChat
from autogen_core.memory import ListMemory

from .autogen_internals import agents, teams
from .autogen_internals.classes import kinds
from .claims import has_own_block
from .extras import Extra, extras_of
from .memories import list_memories_of
from .targets import Target, directly_within
from .workbenches import tool_schemas_of


@dataclass
class Part:
    """An agent or a team, with all that belongs to its conversation."""

    target: Any
    name: str
    kind: str
    prompt: str | None = None
    schemas: list[Mapping[str, Any]] = field(default_factory=list)  # Of its tools.
    memories: dict[str, ListMemory] = field(default_factory=dict)
    members: list["Part"] = field(default_factory=list)  # AutoGen's state of it holds theirs.
    extras: dict[str, "Extra | Part"] = field(default_factory=dict)  # That state leaves these out.
    guests: list[Target] = field(default_factory=list)  # Sub-agents that their own block saves.

    def with_members(self) -> Iterator["Part"]:
        """Yield this part, and each one whose state is within AutoGen's state of it."""
        yield self
        for member in self.members:
            yield from member.with_members()

    def with_all_within(self) -> Iterator["Part"]:
        """Yield this part, its members and the parts among their extras, at any depth."""
        for part in self.with_members():
            yield part
            for extra in part.extras.values():
                if isinstance(extra, Part):
                    yield from extra.with_all_within()


async def part_of(target: Target, *, lists_tools: bool = True) -> Part:
    """Describe the target and all within it. To list tools takes time, so it can be left out."""
    part = await with_only_extras(target, lists_tools=lists_tools)
    part.prompt, part.memories = _prompt_of(target), list_memories_of(target)
    if lists_tools:
        part.schemas = await _schemas_of(target)
    if isinstance(target, BaseGroupChat | SocietyOfMindAgent):
        within = directly_within(target)
        part.members = [await part_of(each, lists_tools=lists_tools) for each in within]
    return part


async def with_only_extras(target: Target, *, lists_tools: bool = True) -> Part:
    """Describe no more of the target than its extras."""
    part = Part(target, target.name, type(target).__name__)
    for label, extra in (await extras_of(target)).items():
        if isinstance(extra, Extra):
            part.extras[label] = extra
        elif isinstance(target, AssistantAgent) and has_own_block(extra):
            part.guests.append(extra)
        else:
            part.extras[label] = await part_of(extra, lists_tools=lists_tools)
    return part


def _prompt_of(target: Target) -> str | None:
    if isinstance(target, AssistantAgent):
        return agents.system_prompt_of(target)
    if isinstance(target, SelectorGroupChat):
        return teams.selector_prompt_of(target)
    return agents.instructions_of(target) if "OpenAIAgent" in kinds(target) else None


async def _schemas_of(target: Any) -> list[Mapping[str, Any]]:
    if not isinstance(target, AssistantAgent):
        return target.tools if "OpenAIAgent" in kinds(target) else []
    return agents.handoff_schemas_of(target) + await tool_schemas_of(target)
