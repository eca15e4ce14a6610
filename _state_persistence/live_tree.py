"""An agent or a team, with all agents and teams within it. The outermost is the target."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from autogen_agentchat.agents import (
    AssistantAgent,
    CodeExecutorAgent,
    MessageFilterAgent,
    SocietyOfMindAgent,
)
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat, SelectorGroupChat
from autogen_core.memory import ListMemory

from .autogen_internals import agents, teams
from .autogen_internals.classes import HOSTED, WITH_A_HOSTED_THREAD, kinds
from .autogen_internals.hosted_agents import instructions_of
from .autogen_internals.memories import memories_of
from .autogen_internals.workbenches import (
    runner_of,
    shown_name_of,
    stateful_tools_of,
    workbenches_of,
)

Target = ChatAgent | Team
AnyTarget = TypeVar("AnyTarget", bound=Target)
Build = Callable[[], AnyTarget | Awaitable[AnyTarget]]
_Kind = TypeVar("_Kind")
_FIXED_LABELS = (
    "canvas",
    "model_context",
    "chat_history",
    "open_page",
    "wrapped_agent",
    "activation_groups",
)


@dataclass
class ExtraState:
    """An object whose state AutoGen leaves out, and how to save that as JSON and load it again."""

    holder: object
    save: Callable[[], Awaitable[Any]]
    load: Callable[[Any], Awaitable[None]]


@dataclass(frozen=True)
class Place:
    """Where a conversation keeps some of its data, such as the memory "notes" of one agent."""

    kind: str
    name: str
    owner: str

    @classmethod
    def of(cls, label: str, owner: str) -> "Place":
        """Return the place of the extra that is stored under this label."""
        first, _, rest = label.partition(" ")
        if first in ("agent", "tool", "memory"):
            return cls(first, rest, owner)
        kind = first.rstrip("'")
        return cls(kind if kind in _FIXED_LABELS else "workbench", first, owner)

    @property
    def words(self) -> str:
        """Return words such as "tool counter", or only "canvas" for a place with no name."""
        if self.kind in _FIXED_LABELS:
            return self.name.replace("_", " ")
        return f"{self.kind} {self.name}"

    def __str__(self) -> str:
        return f"{self.words} of {self.owner}"


@dataclass(eq=False)
class Node:
    """One agent or team in the tree."""

    target: Any
    members: list["Node"]  # The participants or the inner team. AutoGen saves them with this node.
    # A label and a node for each agent or team in the target's tools, or for the agent that a
    # MessageFilterAgent wraps.
    sub_agents: list[tuple[str, "Node"]]
    tool: Any = None  # The AgentTool or TeamTool that runs a sub-agent.
    # tool_state.py fills in these two fields, since that can need a call to a tool server.
    extras: dict[str, "ExtraState | Node"] = field(default_factory=dict)  # By label.
    schemas: list[Mapping[str, Any]] = field(default_factory=list)  # Of the target's tools.

    @property
    def name(self) -> str:
        return str(self.target.name)

    @property
    def kind(self) -> str:
        return type(self.target).__name__

    @property
    def is_team(self) -> bool:
        return isinstance(self.target, BaseGroupChat)

    @property
    def teams(self) -> list[BaseGroupChat]:
        """Return the teams at any depth."""
        return [node.target for node in self.walk() if node.is_team]

    @property
    def children(self) -> list["Node"]:
        return self.members + [node for _label, node in self.sub_agents]

    @property
    def prompt(self) -> str | None:
        if isinstance(self.target, AssistantAgent | CodeExecutorAgent):
            return agents.system_prompt_of(self.target)
        if isinstance(self.target, SelectorGroupChat):
            return teams.selector_prompt_of(self.target)
        return instructions_of(self.target) if kinds(self.target) & HOSTED else None

    @cached_property
    def memories(self) -> dict[str, ListMemory]:
        """Return an agent's list memories by name. A repeated name gets its position added."""
        found: dict[str, ListMemory] = {}
        for place, memory in enumerate(memories_of(self.target), 1):
            if isinstance(memory, ListMemory):
                found[f"{memory.name} #{place}" if memory.name in found else memory.name] = memory
        return found

    @property
    def has_a_hosted_thread(self) -> bool:
        """Return whether a service keeps the agent's messages, and a state only their address."""
        return bool(kinds(self.target) & WITH_A_HOSTED_THREAD)

    def walk(self, enters: Callable[["Node"], bool] = lambda _: True) -> Iterator["Node"]:
        """Yield this node and all nodes within it. Skip the children where `enters` says no."""
        yield self
        for child in self.children if enters(self) else []:
            yield from child.walk(enters)

    def instances(self, kind: type[_Kind]) -> list[_Kind]:
        """Return the agents or teams of this class, at any depth."""
        return [node.target for node in self.walk() if isinstance(node.target, kind)]

    def with_members(self) -> Iterator["Node"]:
        """Yield this node and its members, at any depth. One save_state() covers them all."""
        yield self
        for member in self.members:
            yield from member.with_members()

    def with_all_saved(self) -> Iterator["Node"]:
        """Yield this node, its members and the sub-agents among their extras, at any depth."""
        for node in self.with_members():
            yield node
            for extra in node.extras.values():
                if isinstance(extra, Node):
                    yield from extra.with_all_saved()


def tree_of(target: Target, tool: object = None) -> Node:
    """Find all agents and teams within the target."""
    if isinstance(target, BaseGroupChat):
        participants = [tree_of(each) for each in teams.participants_of(target)]
        return Node(target, members=participants, sub_agents=[], tool=tool)
    if isinstance(target, SocietyOfMindAgent):
        inner_team = tree_of(agents.inner_team_of(target))
        return Node(target, members=[inner_team], sub_agents=[], tool=tool)
    if isinstance(target, MessageFilterAgent):
        wrapped = tree_of(agents.wrapped_agent_of(target))
        return Node(target, members=[], sub_agents=[("wrapped_agent", wrapped)], tool=tool)
    return Node(target, members=[], sub_agents=list(_sub_agents_in_tools(target)), tool=tool)


def _sub_agents_in_tools(agent: Target) -> Iterator[tuple[str, Node]]:
    for workbench in workbenches_of(agent):
        for tool in stateful_tools_of(workbench):
            runner = runner_of(tool)
            if runner is not None:
                yield f"agent {shown_name_of(tool, workbench)}", tree_of(runner, tool)


async def build_tree(build: Build[Any]) -> Node:
    """Call build(), which may be async, and return the tree of its agent or team."""
    if not callable(build):
        raise TypeError("build must be a function that makes a new agent or team on each call")
    target = await awaited(build)
    if not hasattr(target, "save_state"):
        raise TypeError(f"build() must return an agent or a team, not a {type(target).__name__}")
    return tree_of(target)


async def awaited(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of the user's, which may or may not be async."""
    result = function(*arguments)
    return await result if isinstance(result, Awaitable) else result
