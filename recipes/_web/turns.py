"""A turn of the web service: wait, load, run, save. And the request that stops one."""

import asyncio
from typing import NoReturn

from autogen_agentchat import messages as chat
from autogen_agentchat.base import TaskResult
from autogen_agentchat.teams import Swarm
from autogen_core import CancellationToken
from autogen_core.models import FunctionExecutionResult

from _state_persistence.autogen_internals.teams import participant_names_of, thread_of
from _state_persistence.errors import StateError
from _state_persistence.snapshots import snapshot
from _state_persistence.targets import Target
from _state_persistence.text import reject_lone_surrogates
from state_persistence import check_reply

from .._approvals.decisions import abandon_turn, deny_call, waiting_call
from .._approvals.steps import pending_if_unfinished, unfinished_agents
from .._approvals.turns import take_turn
from .._database.chats import Chat, Json, Row
from .._database.holds import Hold, holding, stop_holder
from .._database.writes import OvertakenError, Served, Writer, close_open_keys
from .._shared.stopping import until_cancelled
from .api_keys import calls_without_keys, error_without_keys, log_failure, words_without_keys
from .errors import Refusal, as_http_errors, as_refusal
from .old_rows import messages_in_the_state
from .requests import Request
from .service import Service, found, with_pending
from .speakers import Audience, Emit

_STOPPED = "The turn was stopped."


async def answer(service: Service, chat: Chat, request: Request, emit: Emit) -> Json:
    """Wait for the chat's turn, and take it."""
    stop = CancellationToken()
    try:
        async with holding(chat, stop.cancel) as hold:
            row = await found(chat, with_state=True, key=request.key)
            if (known := request.answer_without_a_turn(row)) is not None:
                return known
            try:
                return await _ServedTurn(Writer(chat, row, hold), request, emit).take(
                    service, row, stop
                )
            except Refusal as refusal:
                if refusal.status_code == 409 and stop.is_cancelled():
                    await _end_a_stopped_turn(service, chat, hold)
                raise
    except Refusal as refusal:
        if refusal.status_code not in (409, 502):
            raise
        # The chat may have been deleted, or another try with the same key may have been stored.
        if (known := request.earlier_reply(await found(chat, key=request.key))) is None:
            raise
        return known


async def stop_turn(service: Service, chat: Chat) -> None:
    """End the turn that runs or is unfinished now, and never a later one."""
    row = await found(chat)
    ours = {row.holder, row.saved_by} - {None}
    if row.holder:
        await stop_holder(chat, row.holder)
    if (await found(chat)).saved_by in ours:
        async with holding(chat) as hold:
            if (row := await found(chat, with_state=True)).saved_by in ours:
                await _give_up(service, chat, row, hold)


async def _end_a_stopped_turn(service: Service, chat: Chat, hold: Hold) -> NoReturn:
    """Abandon what the turn has stored, if the chat is still its own, and raise its answer."""
    row = await found(chat, with_state=True)
    if row.holder != hold.holder:
        raise as_refusal(OvertakenError())
    await _give_up(service, chat, row, hold)
    raise Refusal(409, _STOPPED)


async def _give_up(service: Service, chat: Chat, row: Row, hold: Hold) -> None:
    """Abandon the row's unfinished turn, if it has one."""
    if row.pending is None:
        return
    if service.has_approvers and any(call["may_have_run"] for call in row.pending):
        return await close_open_keys(hold)  # Only they can tell what became of that call.
    async with service.built(chat, row.state) as target:
        earlier = [] if row.is_recorded else await messages_in_the_state(target)
        await abandon_turn(target)
        served = Served(earlier, gives_up=True)
        await Writer(chat, row, hold).save(await snapshot(target), None, served)


class _ServedTurn:
    """Load, run and save, with the hold already taken."""

    target: Target

    def __init__(self, writer: Writer, request: Request, emit: Emit) -> None:
        self.writer, self.request, self.emit = writer, request, emit
        self.unsaved: list[Json] = []  # The public messages that the record lacks.
        self.reply = ""

    async def take(self, service: Service, row: Row, stop: CancellationToken) -> Json:
        async with service.built(self.writer.chat, row.state, self._save_within) as self.target:
            if not row.is_recorded:
                self.unsaved = await messages_in_the_state(self.target)
            is_a_retry = row.status == "open"  # Then the state has its message or its decisions.
            task = None if is_a_retry else await self._begin()
            try:
                await self._run(task, stop)
                state = await snapshot(self.target)
            except StateError as error:
                raise as_refusal(error, self.writer.revision != row.revision) from None
            await self._save(state, Served(key=self.request.stored_key(), reply=self.reply))
            return with_pending({"reply": self.reply}, pending_if_unfinished(self.target))

    async def _begin(self) -> chat.BaseChatMessage | None:
        """Apply the request to the target, and return the task, if it is a message."""
        target, message = self.target, self.request.message
        self.request.check_fits(pending_if_unfinished(target) or [])
        for decision in self.request.decisions:
            if decision.approve:
                waiting_call(target, decision.id).approve()
            else:
                deny_call(waiting_call(target, decision.id), decision.reason or "")
        if message is None:
            return None
        if unfinished_agents(target) or self.writer.is_unfinished:
            await abandon_turn(target)
            await self._save(await snapshot(target), Served(gives_up=True), is_last=False)
        self.unsaved.append({"source": "user", "content": message})
        return await _task(target, message)

    async def _run(self, task: chat.BaseChatMessage | None, stop: CancellationToken) -> None:
        try:
            result = await until_cancelled(self._watch_a_run(task), stop)
            _check_has_an_outcome(result, goes_on=task is None, has_words=bool(self.reply))
        except asyncio.CancelledError:
            if not stop.is_cancelled():
                raise
            raise Refusal(409, _STOPPED) from None
        except (Refusal, StateError):  # Of a save or a check, and not of the model.
            raise
        except Exception as error:
            log_failure("The model call", error)
            raise Refusal(502, f"The model call failed. {self._what_is_stored()}") from None

    def _what_is_stored(self) -> str:
        if not self.writer.is_unfinished:
            return "Nothing was stored."
        if self.request.key is None:
            return "The turn is stored as unfinished. The next message abandons it."
        return "The turn is stored as unfinished. To go on, send the same request with its key."

    async def _watch_a_run(self, task: chat.BaseChatMessage | None) -> TaskResult:
        with Audience(self.target, self._show, bool(self.request.decisions)) as audience:
            await audience.listen()
            result = await take_turn(
                self.target, task, audience.hear, _censored, output_task_messages=False
            )
            audience.end(result.messages, result.stop_reason)
            return result

    def _show(self, name: str, data: Json) -> None:
        if name == "message":
            if not data["content"].strip():
                return
            self.reply = data["content"]
            reject_lone_surrogates(self.reply)
            self.unsaved.append(data)
        self.emit(name, data)

    async def _save_within(self, state: bytes) -> None:
        with as_http_errors():
            await self._save(state, Served(key=self.request.stored_key()), is_last=False)

    async def _save(self, state: bytes, served: Served, is_last: bool = True) -> None:
        served.messages = self.unsaved
        if pending := pending_if_unfinished(self.target):
            pending = calls_without_keys(pending)
        await self.writer.save(state, pending, served, is_last=is_last)
        self.unsaved = []


async def _task(target: Target, content: str) -> chat.BaseChatMessage:
    """A swarm that has handed off to the person needs the answer as a handoff back."""
    if isinstance(target, Swarm):
        thread = reversed(await thread_of(target))
        last = next((each for each in thread if isinstance(each, chat.HandoffMessage)), None)
        if last and last.target not in participant_names_of(target):
            return chat.HandoffMessage(source="user", target=last.source, content=content)
    return chat.TextMessage(source="user", content=content)


def _censored(result: FunctionExecutionResult) -> FunctionExecutionResult:
    """A guarded tool's result has to be stored, so it is mended where another would fail a turn."""
    without_keys = error_without_keys if result.is_error else words_without_keys
    content = without_keys(result.content).encode(errors="replace").decode()
    return result.model_copy(update={"content": content})


def _check_has_an_outcome(result: TaskResult, goes_on: bool, has_words: bool) -> None:
    """An empty reply fails the turn, but only if there is nothing else to lose."""
    ran_a_tool = any(isinstance(each, chat.ToolCallRequestEvent) for each in result.messages)
    if result.messages and not (goes_on or has_words or ran_a_tool):
        check_reply(result.messages)
