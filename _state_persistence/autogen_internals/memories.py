"""An agent's memories, and what a RedisMemory and a canvas hold."""

from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_core.memory import Memory
from autogen_ext.memory.canvas import TextCanvas

from .classes import kinds


def memories_of(agent: object) -> list[Memory]:
    return list(agent._memory or []) if isinstance(agent, AssistantAgent) else []


def mem0_user_ids_of(agent: Any) -> list[str]:
    """Return the user_id of each of the agent's Mem0 memories."""
    memories: list[Any] = memories_of(agent)
    return [str(memory.user_id) for memory in memories if "Mem0Memory" in kinds(memory)]


def session_tag_of(redis_memory: Any) -> str:
    return str(redis_memory.message_history._session_tag)


def set_session_tag(redis_memory: Any, tag: str) -> None:
    from redisvl.query.filter import Tag  # type: ignore  # It needs an extra.

    history = redis_memory.message_history
    history._session_tag = tag
    history._default_session_filter = Tag("session_tag") == tag


def revisions_of(canvas: TextCanvas) -> dict[str, list[str]]:
    """Return the texts that each file of the canvas has had, oldest first."""
    return {name: [each.content for each in texts] for name, texts in canvas._files.items()}


def clear_canvas(canvas: TextCanvas) -> None:
    canvas._files.clear()
