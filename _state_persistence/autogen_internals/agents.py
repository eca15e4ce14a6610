"""What an agent was built with: its classes, its model, its context, its tools and its memories.

An agent that has no such thing gives None or an empty list.
"""

import copy
import dis
import inspect
from abc import ABC
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, Generic, Protocol

from autogen_agentchat.agents import AssistantAgent, MessageFilterAgent, SocietyOfMindAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_core.memory import Memory
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import ChatCompletionClient, LLMMessage
from autogen_core.tools import BaseTool, Workbench
from autogen_ext.memory.canvas import TextCanvas

# ---- Classes ----

WITH_A_CONTEXT = {"CodeExecutorAgent", "SocietyOfMindAgent"}
SURFERS = {"FileSurfer", "MultimodalWebSurfer"}
_WITH_EXTRAS = {"AssistantAgent", "MessageFilterAgent", "GraphFlow", *WITH_A_CONTEXT, *SURFERS}
AUTOGENS_PACKAGES = ("autogen_core.", "autogen_agentchat.", "autogen_ext.")


def is_autogens(class_or_method: object) -> bool:
    return str(getattr(class_or_method, "__module__", "")).startswith(AUTOGENS_PACKAGES)


def kinds(value: object) -> frozenset[str]:
    """Return the AutoGen classes of a value, by name. Some need extra packages to be imported."""
    return _kinds_in(type(value).__mro__)


@lru_cache
def _kinds_in(classes: tuple[type, ...]) -> frozenset[str]:
    return frozenset(each.__name__ for each in classes if is_autogens(each))


def can_have_extras(target: object) -> bool:
    """Return whether it is, or derives from, one of AutoGen's classes that leave something out."""
    return bool(kinds(target) & _WITH_EXTRAS)


def is_the_users(kind: type) -> bool:
    """Return whether the class is neither Python's, nor AutoGen's, nor marked as ours."""
    is_pythons = kind in (object, ABC, Generic, Protocol)
    return not (is_pythons or is_autogens(kind) or vars(kind).get("is_library_class"))


@lru_cache
def attributes_set_by(kind: type) -> frozenset[str]:
    """Return the names in the class's body, and the attributes that its own methods assign."""
    methods = filter(inspect.isfunction, vars(kind).values())
    steps = [step for method in methods for step in dis.get_instructions(method)]
    return frozenset([*vars(kind), *(step.argval for step in steps if step.opname == "STORE_ATTR")])


def inherits(value: object, method: Callable[..., Any]) -> bool:
    """Return whether the value's class uses this method of a base class, and none of its own."""
    return getattr(type(value), method.__name__) is method


# ---- Agents ----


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


def memories_of(agent: object) -> list[Memory]:
    return list(agent._memory or []) if isinstance(agent, AssistantAgent) else []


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


def browser_of(file_surfer: Any) -> object:
    return file_surfer._browser


async def save_open_page(browser: Any) -> dict[str, Any]:
    search = [browser._find_on_page_query, browser._find_on_page_last_result]
    return {"path": browser.path, "page": browser.viewport_current_page, "search": search}


async def load_open_page(browser: Any, state: dict[str, Any]) -> None:
    browser.set_path(state["path"])  # It reads the file again, unless that is outside base_path.
    browser.viewport_current_page = min(state["page"], len(browser.viewport_pages) - 1)
    browser._find_on_page_query, browser._find_on_page_last_result = state["search"]


def session_tag_of(redis_memory: Any) -> str:
    return str(redis_memory.message_history._session_tag)


def set_session_tag(redis_memory: Any, tag: str) -> None:
    from redisvl.query.filter import Tag  # type: ignore  # It needs an extra.

    history = redis_memory.message_history
    history._session_tag, history._default_session_filter = tag, Tag("session_tag") == tag


def inner_team_of(society: SocietyOfMindAgent) -> Team:
    return society._team


def wrapped_agent_of(message_filter: MessageFilterAgent) -> ChatAgent:
    return message_filter._wrapped_agent


# ---- Model contexts ----


def messages_of(context: ChatCompletionContext) -> list[LLMMessage]:
    """Return the context's own list of all its messages. A custom context may have none."""
    return getattr(context, "_messages", [])


def initial_messages_of(context: ChatCompletionContext) -> list[LLMMessage]:
    return list(getattr(context, "_initial_messages", None) or [])


def holds_messages(context: ChatCompletionContext) -> bool:
    """Return whether the context has other messages than those that it was built with."""
    messages = messages_of(context)
    return bool(messages) and messages != initial_messages_of(context)


async def reset_context(context: ChatCompletionContext) -> None:
    """Make the context as it was built. clear() alone also erases its initial messages."""
    await context.clear()
    context._messages = initial_messages_of(context)


# ---- Workbenches, tools and canvases ----


def stateful_tools_of(workbench: Workbench) -> list[BaseTool[Any, Any]]:
    """Return the workbench's tools that save a state, such as an AgentTool."""
    listed = getattr(workbench, "_tools", None) or ()
    tools = [tool for tool in listed if isinstance(tool, BaseTool)]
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


# ---- Model clients ----


def clients_within(model: Any) -> Iterator[Any]:
    """Yield the model client, and each one that it wraps, as a ChatCompletionCache does."""
    yield model
    if inner := getattr(model, "__dict__", {}).get("client"):
        yield from clients_within(inner)


def api_key_of(client: object) -> object:
    """Return the API key of an OpenAI or Anthropic client, or None."""
    return getattr(getattr(client, "_client", None), "api_key", None)


def is_anthropics(client: object) -> bool:
    return "BaseAnthropicChatCompletionClient" in kinds(client)


def thinking_of(client: object) -> str | None:
    """Return the type of thinking that an Anthropic client asks for, such as "disabled"."""
    thinking = getattr(client, "_create_args", {}).get("thinking")
    return str(thinking.get("type")) if thinking else None


def remind_of_tools(client: Any, schemas: Sequence[Mapping[str, Any]]) -> None:
    """Set the tools that Anthropic's client repeats in a request that has none of its own."""
    from autogen_ext.models.anthropic._anthropic_client import convert_tools  # It needs an extra.

    client._last_used_tools = convert_tools(schemas)  # type: ignore[arg-type]


def with_own_last_tools(model: Any) -> Any:
    """Return a copy of Anthropic's client, also within a cache, or any other client as it is.

    That client repeats the tools of its last request, which may have been another chat's. The copy
    has its own note of those. It shares all other attributes, such as the count of tokens.
    """
    if "ChatCompletionCache" in kinds(model) and any(map(is_anthropics, clients_within(model))):
        cache = copy.copy(model)
        cache.client = with_own_last_tools(model.client)
        return cache
    if not is_anthropics(model):
        return model
    duplicate: Any = object.__new__(_with_own_slots(model.__class__))
    duplicate.__dict__ = vars(model)
    duplicate._client, duplicate._last_used_tools = model._client, []
    return duplicate


def with_raw_replies(client: Any, listener: Callable[[Any], None]) -> Any:
    """Return a copy of Anthropic's client that shows each raw message or event to a listener.

    The client mixes thinking with text, and drops the reason for a refusal.
    """

    async def events(stream: Any) -> AsyncIterator[Any]:
        async for event in stream:
            listener(event)
            yield event

    async def create(**request: Any) -> Any:
        reply = await client._client.messages.create(**request)
        if request.get("stream"):
            return events(reply)
        listener(reply)
        return reply

    duplicate = with_own_last_tools(client)
    duplicate._client = SimpleNamespace(messages=SimpleNamespace(create=create))
    return duplicate


@cache
def _with_own_slots(kind: type) -> type:
    """Return a subclass that keeps two attributes in slots, and so outside the shared ones."""
    return type(kind.__name__, (kind,), {"__slots__": ("_client", "_last_used_tools")})
