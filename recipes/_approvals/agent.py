"""An AssistantAgent that runs its own tool calls, and can leave and enter AutoGen's tool loop.

It wraps _process_model_result and _execute_tool_call, and copies neither.
"""

import asyncio
import json
import uuid
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from typing import Any, NoReturn

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import BaseChatMessage, ThoughtEvent, ToolCallRequestEvent
from autogen_core import CancellationToken
from autogen_core.models import ChatCompletionClient, CreateResult, RequestUsage

from _state_persistence.autogen_internals.agents import handoff_schemas_of
from _state_persistence.autogen_internals.clients import (
    clients_within,
    is_anthropics,
    remind_of_tools,
)
from _state_persistence.autogen_internals.runs import Pause
from _state_persistence.blocks import Block
from _state_persistence.documents import UNFINISHED_FIELD, UNFINISHED_TYPE
from _state_persistence.errors import RECIPES, StateError
from _state_persistence.targets import directly_within
from _state_persistence.workbenches import tool_schemas_of

from .checks import check_places
from .steps import WAITING, Call, CanPause, Step
from .turns import Run

_Rule = bool | Callable[[Any], object]
_Items = AsyncGenerator[Any, None]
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
# AutoGen's load_state() ignores a state's type, but it fails on a context that is no mapping.
_NO_CONTEXT = "This turn is unfinished. Only the AssistantAgent of the approvals recipe loads it."


class PausingAgent(CanPause, AssistantAgent):
    def __init__(
        self,
        name: str,
        model_client: ChatCompletionClient,
        *,
        needs_approval: Mapping[str, _Rule] = {},
        runs_once: Collection[str] = (),
        **options: Any,
    ) -> None:
        if not isinstance(needs_approval, Mapping):
            raise TypeError('needs_approval must be a dict, such as {"refund": True}')
        if isinstance(runs_once, str):
            raise TypeError('runs_once must be a list of names, such as ["send_mail"]')
        super().__init__(name, model_client, **options)
        self.rules: dict[str, _Rule] = dict.fromkeys(runs_once, False) | dict(needs_approval)
        self.step: Step | None = None
        self.current_run: Run | None = None  # Only while our run() is at work.

    def enter_block(self, block: Block) -> None:
        assert block.target
        check_places(block.target)  # Within a tool, a later refusal would become the tool's result.
        super().enter_block(block)

    async def on_messages_stream(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> _Items:
        if self.current_run is None:
            cure = f"Use run or run_stream from {RECIPES}.approvals."
            raise StateError(
                f"{self.name} has to be able to pause, and AutoGen's run cannot. {cure}"
            )
        if self.step:  # A team hands over the same messages again, and the context has them.
            self.current_run.heard = self.step.heard
            items = self._go_on(self.step, self.current_run, cancellation_token)
        else:
            self.current_run.heard = len(messages)
            items = super().on_messages_stream(messages, cancellation_token)
        async with aclosing(items):
            async for item in items:
                yield item

    def _go_on(self, step: Step, run: Run, cancellation_token: CancellationToken) -> _Items:
        reply = CreateResult(
            content=[call.request for call in step.calls],
            thought=step.thought,
            finish_reason="function_calls",
            usage=RequestUsage(prompt_tokens=0, completion_tokens=0),
            cached=False,
        )
        return self._process_model_result(
            **{name: getattr(self, f"_{name}") for name in _SETTINGS},
            model_result=reply,
            inner_messages=run.parse(step.events),
            max_tool_iterations=max(1, self._max_tool_iterations - step.iteration),
            cancellation_token=cancellation_token,
            agent_name=self.name,
            message_id=str(uuid.uuid4()),
            format_string=self._output_content_type_format,
        )

    # ---- The tool loop ----

    async def _process_model_result(self, **arguments: Any) -> _Items:  # type: ignore[override]
        """Run AutoGen's loop. Each time it is about to call tools, get their results first."""
        assert self.current_run
        run, events = self.current_run, arguments["inner_messages"]
        iteration = self.step.iteration if self.step else 0
        async for item in _tool_loop(self, **arguments):
            if not isinstance(item, ToolCallRequestEvent):
                yield item
                continue
            is_resumed = self.step is not None
            step = self.step = self.step or _new_step(events, iteration, run)
            self._judge(step, run)
            if is_resumed:
                events.pop()  # It was announced before the pause.
            else:
                yield item
            async for event in self._run_calls(
                step, run, is_resumed, arguments["cancellation_token"]
            ):
                events.append(event)
                step.events += run.dump([event])
                yield event
            if run.error or step.with_status("waiting"):
                raise Pause(WAITING)
            self.step, self._results, iteration = None, iter(step.results()), iteration + 1

    async def _execute_tool_call(self, tool_call: Any, **_: Any) -> Any:  # type: ignore[override]
        return tool_call, next(self._results)

    async def _reflect_on_tool_use_flow(self, **arguments: Any) -> _Items:  # type: ignore[override]
        """Reflect as AutoGen does. After a pause, Anthropic's client lacks its last tools."""
        for client in filter(is_anthropics, clients_within(self._model_client)):
            remind_of_tools(client, await tool_schemas_of(self) + handoff_schemas_of(self))
        async for item in super()._reflect_on_tool_use_flow(**arguments):
            yield item

    def _judge(self, step: Step, run: Run) -> None:
        for call in step.with_status("free"):
            call.is_handoff = call.request.name in self._handoffs
            if call.request.name in self.rules:
                call.tool_hash = run.tool_hashes[self.name][call.request.name]
                if _must_ask(self.rules[call.request.name], call.request.arguments):
                    call.wait()

    async def _run_calls(
        self, step: Step, run: Run, is_resumed: bool, cancellation_token: CancellationToken
    ) -> _Items:
        """Run the calls that may run, all at once, and yield what their sub-agents say."""
        calls = step.with_status("free", "approved")
        is_guarded = any(call.tool_hash for call in calls)
        is_decided = is_resumed and not step.with_status("waiting")  # A denial is kept too.
        if (is_guarded or is_decided) and not await _save_as_started(step, calls, run):
            return

        news: asyncio.Queue[Any] = asyncio.Queue()  # Events, and tasks that have ended.
        tasks = {asyncio.create_task(self._call(c, news, cancellation_token)): c for c in calls}
        for task in tasks:
            task.add_done_callback(news.put_nowait)
        running = dict(tasks)
        while running:
            if not isinstance(item := await news.get(), asyncio.Task):
                yield item
                continue
            # A sub-agent that is at work cannot be saved.
            saves_early = running.pop(item).tool_hash and not directly_within(self)
            if is_guarded and (saves_early or not running):
                await run.save()
        await _raise_for_failures(tasks)

    async def _call(
        self, call: Call, news: asyncio.Queue[Any], cancellation_token: CancellationToken
    ) -> None:
        assert self.current_run
        _, result = await super()._execute_tool_call(
            call.request, self._workbench, self._handoff_tools, self.name, cancellation_token, news
        )
        call.finish(self.current_run.censor(result))

    # ---- The state ----

    async def save_state(self) -> Mapping[str, Any]:
        state = await super().save_state()
        if self.step is None:
            return {**state, UNFINISHED_FIELD: None}  # The key tells restore() that one may load.
        turn = {"llm_context": state["llm_context"], "step": self.step.model_dump()}
        return {
            **state,
            "type": UNFINISHED_TYPE,
            "llm_context": _NO_CONTEXT,
            UNFINISHED_FIELD: turn,
        }

    async def load_state(self, state: Mapping[str, Any]) -> None:
        step = None
        if turn := state.get(UNFINISHED_FIELD):
            step = Step.model_validate(turn["step"])
            for call in step.calls:
                call.is_handoff |= call.request.name in self._handoffs
            state = {**state, "llm_context": turn["llm_context"]}
        await super().load_state(state)
        self.step = step

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        await super().on_reset(cancellation_token)
        self.step = None

    def _to_config(self) -> Any:
        if self.rules:
            raise StateError(f"{self.name} cannot be dumped: its tools would come back unguarded.")
        return super()._to_config()


def _new_step(events: list[Any], iteration: int, run: Run) -> Step:
    """Return the step for the calls at the end of `events`, with the thought just before them."""
    has_thought = len(events) > 1 and isinstance(events[-2], ThoughtEvent)
    return Step(
        calls=[Call(request=request) for request in events[-1].content],
        thought=events[-2].content if has_thought else None,
        iteration=iteration,
        heard=run.heard,
        events=run.dump(events),
        batches=run.batches,
    )


def _must_ask(rule: _Rule, arguments: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)  # NaN > 100 is false, so a rule would let it pass.

    try:
        verdict = rule(json.loads(arguments, parse_constant=refuse)) if callable(rule) else rule
    except Exception:
        return True
    return verdict is not False


async def _save_as_started(step: Step, calls: list[Call], run: Run) -> bool:
    """Save the guarded calls as started. If that fails, put them back and return False."""
    before = [call.model_copy() for call in step.calls]
    for call in calls:
        if call.tool_hash:
            call.start()
    await run.save()
    if run.error:
        step.calls = before
    return not run.error


async def _raise_for_failures(tasks: Collection[asyncio.Task[None]]) -> None:
    """Raise an error that is no tool's own, such as that of a workbench that cannot list."""
    for task in tasks:
        if task.cancelled():
            raise RuntimeError("a tool call was cancelled from within")
        await task
