"""What a team was built with, and what it holds between two runs.

A team runs a manager, which has the thread and picks the speakers. It runs each participant in a
container, which has the messages that this participant has not read yet.
"""

from collections.abc import Mapping
from typing import Any

from autogen_agentchat.base import ChatAgent, Team, TerminationCondition
from autogen_agentchat.messages import BaseAgentEvent, BaseChatMessage, MessageFactory
from autogen_agentchat.teams import BaseGroupChat, GraphFlow, SelectorGroupChat
from autogen_core import AgentId, SingleThreadedAgentRuntime
from autogen_core.model_context import ChatCompletionContext

from .contexts import reset_context

# ---- How it was built ----


def participants_of(team: BaseGroupChat) -> list[ChatAgent | Team]:
    return list(team._participants)


def speaking_name_of(target: ChatAgent | Team) -> str:
    """Return the source of the target's own messages. A team's is the name of its manager."""
    return getattr(target, "_group_chat_manager_name", target.name)


def max_turns_of(team: BaseGroupChat) -> int | None:
    return team._max_turns


def termination_of(target: object) -> TerminationCondition | None:
    return getattr(target, "_termination_condition", None)


def conditions_within(condition: Any) -> list[TerminationCondition]:
    return list(condition._conditions)


async def set_termination(team: BaseGroupChat, condition: TerminationCondition) -> None:
    team._termination_condition = (await manager_of(team))._termination_condition = condition


def message_factory_of(team: BaseGroupChat) -> MessageFactory:
    """Return what the team reads its messages back with. Nothing else knows its custom types."""
    return team._message_factory


def message_classes_of(factory: MessageFactory) -> Mapping[str, type]:
    """Return the classes by their names, for a reader that must not unpack each message."""
    return factory._message_types


def selector_prompt_of(team: SelectorGroupChat) -> str:
    return team._selector_prompt


def has_selector_func(target: object) -> bool:
    return bool(getattr(target, "_selector_func", None))


# ---- What it holds ----


def is_running(team: BaseGroupChat) -> bool:
    return team._is_running


async def _set_up(team: BaseGroupChat) -> None:
    """Make the team's manager and its containers, as its first run or save does."""
    if not team._initialized:
        await team._init(team._runtime)


async def manager_of(team: BaseGroupChat) -> Any:
    await _set_up(team)
    address = AgentId(team._group_chat_manager_topic_type, team._team_id)
    return await team._runtime.try_get_underlying_agent_instance(address)


async def containers_of(team: BaseGroupChat) -> list[Any]:
    await _set_up(team)
    addresses = [AgentId(kind, team._team_id) for kind in team._participant_topic_types]
    return [await team._runtime.try_get_underlying_agent_instance(each) for each in addresses]


async def thread_of(team: BaseGroupChat) -> list[BaseAgentEvent | BaseChatMessage]:
    """Return the team's own list of all its messages and events."""
    thread: list[BaseAgentEvent | BaseChatMessage] = (await manager_of(team))._message_thread
    return thread


async def unread_by(team: BaseGroupChat, name: str) -> list[BaseChatMessage]:
    """Return the team's own list of the messages that it hands to this participant next."""
    container = (await containers_of(team))[team._participant_names.index(name)]
    unread: list[BaseChatMessage] = container._message_buffer
    return unread


async def selector_context_of(team: SelectorGroupChat) -> ChatCompletionContext:
    """Return what the selector's model reads."""
    context: ChatCompletionContext = (await manager_of(team))._model_context
    return context


async def fired_groups_of(graph: GraphFlow) -> dict[str, set[str]]:
    """Return the graph's own note of the groups of edges that have fired, by node."""
    fired: dict[str, set[str]] = (await manager_of(graph))._triggered_activation_groups
    return fired


async def empty_thread(team: BaseGroupChat) -> None:
    """Erase the team's thread, what its selector has read of it, and a graph's fired groups.

    reset() would also erase a selector's initial messages, and state that is never saved.
    """
    manager = await manager_of(team)
    if manager._message_thread and isinstance(team, SelectorGroupChat):
        await reset_context(manager._model_context)
    if isinstance(team, GraphFlow):
        manager._triggered_activation_groups.clear()
    manager._message_thread = []
    manager._active_speakers.clear()  # A run that broke off leaves its speakers here.


def release_runtime(team: Any) -> None:
    """Break the reference cycles of a team's own runtime. Its next use would set it up anew."""
    if team._embedded_runtime and not team._is_running:
        vars(team._runtime).clear()
        team._runtime = SingleThreadedAgentRuntime(ignore_unhandled_exceptions=False)
        team._initialized = False
