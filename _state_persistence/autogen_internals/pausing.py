"""Leave an agent's tool loop and a team's run at a tool call, and enter them again later."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.messages import StopMessage
from autogen_agentchat.teams import BaseGroupChat, RoundRobinGroupChat, SelectorGroupChat
from autogen_agentchat.teams._group_chat._events import GroupChatPause
from autogen_core import CancellationToken, FunctionCall, MessageContext
from autogen_core.models import CreateResult, FunctionExecutionResult

from ..tool_state import tool_schemas_of
from .agents import handoff_schemas_of
from .model_clients import clients_within, is_anthropics, remind_of_tools
from .runs import Handler, forget_the_run, intercepting, replacing
from .teams import containers_of, manager_of

_tool_loop = vars(AssistantAgent)["_process_model_result"].__func__
# The arguments of the tool loop that are the agent's private attributes of the same name.
_SETTINGS = (
    "system_messages",
    "model_context",
    "workbench",
    "handoff_tools",
    "handoffs",
    "model_client",
    "model_client_stream",
    "reflect_on_tool_use",
    "tool_call_summary_format",
    "tool_call_summary_formatter",
    "output_content_type",
)


class Pause(BaseException):
    """Ends a run with its text as the reason. A team would log an Exception as a failure."""


# ---- An agent ----


class ToolLoopAgent(AssistantAgent):
    """Lets a subclass run the tool calls itself. It wraps AutoGen's loop, and copies none of it."""

    is_library_class = True

    def wrap_tool_loop(
        self, loop: AsyncIterator[Any], events: list[Any], cancellation_token: CancellationToken
    ) -> AsyncIterator[Any]:
        """Pass the loop's items on, and call use_results() after each ToolCallRequestEvent.

        `events` is the loop's own list of what the agent has said in this turn.
        """
        raise NotImplementedError

    def use_results(self, results: list[FunctionExecutionResult]) -> None:
        """Give the loop these results for the calls that it has just announced."""
        self._results = iter(results)

    def enter_tool_loop(
        self, reply: CreateResult, events: list[Any], iteration: int, token: CancellationToken
    ) -> AsyncGenerator[Any, None]:
        """Go on with a turn from this reply of the model, after `iteration` earlier replies."""
        return self._process_model_result(
            **{name: getattr(self, f"_{name}") for name in _SETTINGS},
            model_result=reply,
            inner_messages=events,
            max_tool_iterations=max(1, self._max_tool_iterations - iteration),
            cancellation_token=token,
            agent_name=self.name,
            message_id=str(uuid.uuid4()),
            format_string=self._output_content_type_format,
        )

    def start_call(
        self,
        call: FunctionCall,
        events: asyncio.Queue[Any],
        on_result: Callable[[FunctionExecutionResult], None],
        token: CancellationToken,
    ) -> asyncio.Task[None]:
        """Run the tool in a new task. What its sub-agents say goes into `events`."""
        execute = super()._execute_tool_call

        # A stop finds the task by the name of this argument.
        async def run(cancellation_token: CancellationToken) -> None:
            tools = self._workbench, self._handoff_tools
            _, result = await execute(call, *tools, self.name, cancellation_token, events)
            on_result(result)

        return asyncio.create_task(run(token))

    async def _process_model_result(self, **arguments: Any) -> AsyncGenerator[Any, None]:  # type: ignore[override]
        events = arguments["inner_messages"]
        token = arguments["cancellation_token"]
        async for item in self.wrap_tool_loop(_tool_loop(self, **arguments), events, token):
            yield item

    async def _execute_tool_call(self, tool_call: Any, **_: Any) -> Any:  # type: ignore[override]
        return tool_call, next(self._results)

    async def _reflect_on_tool_use_flow(self, **arguments: Any) -> AsyncGenerator[Any, None]:  # type: ignore[override]
        """Reflect as AutoGen does. After a pause, Anthropic's client lacks its last tools."""
        for client in filter(is_anthropics, clients_within(self._model_client)):
            remind_of_tools(client, await tool_schemas_of(self) + handoff_schemas_of(self))
        async for item in super()._reflect_on_tool_use_flow(**arguments):
            yield item


# ---- A team ----


@asynccontextmanager
async def pausable(
    team: BaseGroupChat, first_speaker: str | None, batches: list[int]
) -> AsyncIterator[None]:
    """Let the team's run end at a Pause, and go on with the speaker who paused an earlier run.

    `batches` has the sizes in which the run's messages went to the termination condition. It
    begins with those from before the pause, and it grows as the run goes on.
    """
    containers = await containers_of(team)
    manager = await manager_of(team)
    methods = {"_apply_termination_condition": _counting_across_pauses(manager, batches)}
    if first_speaker:
        methods["select_speaker"] = _selecting_once(manager, first_speaker)
    end_at_a_pause = partial(_end_the_run_at_a_pause, manager)
    try:
        with replacing(manager, **methods), intercepting(containers, end_at_a_pause):
            yield
    finally:
        await forget_the_run(team)


async def _end_the_run_at_a_pause(
    manager: Any, container: Any, handle: Handler, message: Any, ctx: MessageContext
) -> Any:
    try:
        return await handle(message, ctx)
    except Pause as pause:
        # The manager ignores this message, but answers only after passing on the agent's events.
        await container.send_message(GroupChatPause(), manager.id)
        await manager._signal_termination(StopMessage(content=str(pause), source=manager._name))


def _selecting_once(manager: Any, name: str) -> Callable[..., Any]:
    async def select_speaker(thread: object) -> list[str]:
        del manager.select_speaker
        return [name]

    return select_speaker


def _counting_across_pauses(manager: Any, batches: list[int]) -> Callable[..., Any]:
    """Give the condition the earlier messages once more, since it starts again at each run."""
    apply = manager._apply_termination_condition
    thread = manager._message_thread
    earlier = []
    start = len(thread) - sum(batches)
    for size in batches:
        earlier.append(thread[start : start + size])
        start += size

    async def apply_termination_condition(delta: Any, increment_turn_count: bool = False) -> Any:
        while earlier:
            if await apply(earlier.pop(0)):
                return True
        batches.append(len(delta))
        return await apply(delta, increment_turn_count)

    return apply_termination_condition


@contextmanager
def as_if_idle(target: ChatAgent | Team) -> Iterator[None]:
    """Let snapshot() take a running team. While its speaker waits for us, nothing else moves."""
    if not isinstance(target, BaseGroupChat):
        yield
        return
    target._is_running = False
    try:
        yield
    finally:
        target._is_running = True


async def restart_at(team: BaseGroupChat, name: str) -> None:
    """End the run that paused, so that this participant may answer the next task."""
    manager = await manager_of(team)
    manager._current_turn = 0
    if isinstance(team, RoundRobinGroupChat):
        manager._next_speaker_index = team._participant_names.index(name)
    elif isinstance(team, SelectorGroupChat):
        manager._previous_speaker = None
