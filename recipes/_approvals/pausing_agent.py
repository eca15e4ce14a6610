"""An AssistantAgent that can pause at a tool call, and go on from there after a restore."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, NoReturn

from autogen_agentchat.messages import BaseChatMessage, ThoughtEvent, ToolCallRequestEvent
from autogen_core import CancellationToken
from autogen_core.models import ChatCompletionClient, CreateResult, RequestUsage

from _state_persistence.autogen_internals.agents import handoff_targets_of
from _state_persistence.autogen_internals.pausing import Pause, ToolLoopAgent
from _state_persistence.block import Block, SavesWithinBlock
from _state_persistence.errors import RECIPES, StateError
from _state_persistence.live_tree import tree_of
from _state_persistence.saved_tree import SavedState

from .guarded_run import GuardedRun, check_places
from .unfinished_turn import WAITING, Call, Step

_Rule = bool | Callable[[Any], object]
_Items = AsyncGenerator[Any, None]


class PausingAgent(SavesWithinBlock, ToolLoopAgent):
    is_library_class = True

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
        self.asks_for = set(needs_approval)
        self.step: Step | None = None
        self.current_run: GuardedRun | None = None  # Only while our run() is at work.

    def enter_block(self, block: Block) -> None:
        check_places(block.tree)  # Within a tool, a later refusal would become the tool's result.
        super().enter_block(block)

    async def on_messages_stream(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> _Items:
        if self.current_run is None:
            fault = f"{self.name} has to be able to pause, and AutoGen's run cannot."
            raise StateError(f"{fault} Use run or run_stream from {RECIPES}.approvals.")
        if self.step:  # A team hands over the same messages again, and the context has them.
            self.current_run.heard = self.step.heard
            items = self._go_on(self.step, self.current_run, cancellation_token)
        else:
            self.current_run.heard = len(messages)
            items = super().on_messages_stream(messages, cancellation_token)
        async with aclosing(items):
            async for item in items:
                yield item

    def _go_on(self, step: Step, run: GuardedRun, cancellation_token: CancellationToken) -> _Items:
        reply = CreateResult(
            content=[call.request for call in step.calls],
            thought=step.thought,
            finish_reason="function_calls",
            usage=RequestUsage(prompt_tokens=0, completion_tokens=0),
            cached=False,
        )
        events = run.parse(step.events)
        return self.enter_tool_loop(reply, events, step.iteration, cancellation_token)

    # ---- The tool loop ----

    async def wrap_tool_loop(
        self, loop: AsyncIterator[Any], events: list[Any], cancellation_token: CancellationToken
    ) -> _Items:
        """Run AutoGen's loop. Each time it is about to call tools, get their results first."""
        assert self.current_run
        run = self.current_run
        iteration = self.step.iteration if self.step else 0
        async for item in loop:
            if not isinstance(item, ToolCallRequestEvent):
                yield item
                continue
            is_resumed = self.step is not None
            step = self.step or _new_step(events, iteration, run)
            self.step = step
            self._apply_the_rules(step, run)
            if is_resumed:
                events.pop()  # It was announced before the pause.
            else:
                yield item
            async for event in self._run_calls(step, run, is_resumed, cancellation_token):
                events.append(event)
                step.events += run.dump([event])
                yield event
            if run.error or step.with_status("waiting"):
                raise Pause(WAITING)
            self.use_results(step.results())
            self.step = None
            iteration += 1

    def _apply_the_rules(self, step: Step, run: GuardedRun) -> None:
        """Mark the calls of guarded tools, and let those wait that need approval."""
        for call in step.with_status("free"):
            call.is_handoff = call.request.name in handoff_targets_of(self)
            call.needs_approval = call.request.name in self.asks_for
            if call.request.name in self.rules:
                call.tool_hash = run.tool_hashes[self.name][call.request.name]
                if _must_ask(self.rules[call.request.name], call.request.arguments):
                    call.wait()

    async def _run_calls(
        self, step: Step, run: GuardedRun, is_resumed: bool, cancellation_token: CancellationToken
    ) -> _Items:
        """Run the calls that may run, all at once, and yield what their sub-agents say."""
        calls = step.with_status("free", "approved")
        is_guarded = any(call.tool_hash for call in calls)
        is_decided = is_resumed and not step.with_status("waiting")
        saves_first = is_guarded or is_decided  # A denial has to outlast a failure too.
        if saves_first and not await _save_as_started(step, calls, run):
            return

        news: asyncio.Queue[Any] = asyncio.Queue()  # Events, and tasks that have ended.
        tasks = {}
        for call in calls:
            on_result = partial(run.finish, call)
            task = self.start_call(call.request, news, on_result, cancellation_token)
            task.add_done_callback(news.put_nowait)
            tasks[task] = call
        running = dict(tasks)
        while running:
            item = await news.get()
            if not isinstance(item, asyncio.Task):
                yield item
                continue
            ended_call = running.pop(item)
            # A sub-agent that is at work cannot be saved.
            saves_early = ended_call.tool_hash and not tree_of(self).sub_agents
            if is_guarded and (saves_early or not running):
                await run.save(is_after_a_tool=True)
        await _raise_for_failures(tasks)

    # ---- The state ----

    async def save_state(self) -> Mapping[str, Any]:
        saved = SavedState(dict(await super().save_state()))
        saved.set_step(self.step.model_dump() if self.step else None)
        return saved.json

    async def load_state(self, state: Mapping[str, Any]) -> None:
        saved = SavedState(dict(state))
        step = None
        if saved.is_unfinished:
            step = Step.model_validate(saved.step)
            for call in step.calls:
                call.is_handoff |= call.request.name in handoff_targets_of(self)
            saved.set_step(None)
        await super().load_state(saved.json)
        self.step = step

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        await super().on_reset(cancellation_token)
        self.step = None

    def dump_component(self) -> Any:
        if self.rules:
            raise StateError(f"{self.name} cannot be dumped: its tools would come back unguarded.")
        return super().dump_component()


def _new_step(events: list[Any], iteration: int, run: GuardedRun) -> Step:
    """Return the step for the calls at the end of `events`, with the thought just before them."""
    has_thought = len(events) > 1 and isinstance(events[-2], ThoughtEvent)
    return Step(
        id=secrets.token_hex(16),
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


async def _save_as_started(step: Step, calls: list[Call], run: GuardedRun) -> bool:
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
