"""A served turn: wait, load, run, save."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from autogen_agentchat.base import TaskResult
from autogen_agentchat.messages import (
    BaseChatMessage,
    HandoffMessage,
    MultiModalMessage,
    TextMessage,
    ToolCallRequestEvent,
)
from autogen_agentchat.teams import Swarm
from autogen_core import CancellationToken, Image
from autogen_core.models import FunctionExecutionResult, UserMessage

from _state_persistence.autogen_internals.teams import participant_names_of, thread_of
from _state_persistence.errors import StateError
from _state_persistence.snapshots import snapshot
from _state_persistence.targets import Target
from _state_persistence.text import reject_lone_surrogates
from state_persistence import check_reply

from .._approvals.decisions import abandon_turn, deny_call, waiting_call
from .._approvals.steps import has_begun_a_guarded_tool, pending_if_unfinished, unfinished_agents
from .._approvals.turns import take_turn
from .._database.chats import Chat, Json, Row, read_row
from .._database.holds import holding
from .._database.records import read_record
from .._database.writes import Served, Writer
from .._shared.stopping import until_cancelled
from .api_keys import calls_without_keys, error_without_keys, words_without_keys
from .edits import BEGINS_A_TURN, check_edit, starting_state
from .errors import ChatError, as_chat_error, as_chat_errors, logged
from .messages import public_message, without_images
from .requests import CLOSED_KEY, Request, answer_of
from .service import Service, found
from .speakers import Audience, Emit
from .states import messages_in_the_state
from .stops import STOPPED, end_a_stopped_turn


@dataclass
class Ticket:
    """A request that waits for its chat's turn, or has it."""

    chat: Chat
    request: Request
    creates: bool  # Whether a chat that does not exist is first stored empty.
    on_created: Callable[[], None]
    stop: CancellationToken = field(default_factory=CancellationToken)


async def known_answer(service: Service, chat: Chat, request: Request) -> Json | None:
    """Answer or refuse what needs no wait. Return None if answer() has to decide."""
    row = await found(chat, key=request.key)
    if row.is_running:
        known = request.earlier_answer(row)
        return known if row.pending is None else None  # A call that runs looks like a pending one.
    known = request.answer_without_a_turn(row)
    if request.replaces is not None and row.status is None:
        await check_edit(service, chat, row, request)
    return known


async def answer(service: Service, ticket: Ticket, emit: Emit) -> Json:
    """Wait for the chat's turn, and take it."""
    chat, request, stop = ticket.chat, ticket.request, ticket.stop
    try:
        async with holding(chat, stop.cancel) as hold:
            row = await read_row(chat, with_state=True, key=request.key)
            if row is None and ticket.creates:
                async with service.empty_state(chat) as empty:
                    await Writer(chat, None, hold).save(empty, None, Served(), is_last=False)
                ticket.on_created()
            row = row or await found(chat, with_state=True)
            if (known := request.answer_without_a_turn(row)) is not None:
                return known
            try:
                return await _Turn(Writer(chat, row, hold), request, emit).take(service, row, stop)
            except ChatError as error:
                if error.status == 409 and stop.is_cancelled():
                    await end_a_stopped_turn(service, chat, hold)
                raise
    except ChatError as error:
        if error.status not in (409, 502):
            raise
        # The chat may have been deleted, or another try with the same key may have been stored.
        if (known := request.earlier_answer(await found(chat, key=request.key))) is None:
            raise
        return known


class _Turn:
    """Load, run and save, with the hold already taken."""

    target: Target

    def __init__(self, writer: Writer, request: Request, emit: Emit) -> None:
        self.writer, self.request, self.emit = writer, request, emit
        self.unsaved: list[Json] = []  # The public messages that the record lacks.
        self.reply, self.is_cut_off = "", False

    async def take(self, service: Service, row: Row, stop: CancellationToken) -> Json:
        is_a_retry = row.status == "open"  # Then the state has its message or its decisions.
        if self.request.replaces is not None and not is_a_retry:
            state = await self._go_back(service, row)
        else:
            state = row.state
            await self._find_a_missing_title(row)
        async with service.built(self.writer.chat, state, self._save_within) as self.target:
            if not row.is_recorded:
                self.unsaved = await messages_in_the_state(self.target)
            if self.writer.is_unfinished and not unfinished_agents(self.target):
                await self._give_up()  # `load` has dropped the turn, with its agent.
                if is_a_retry:
                    raise ChatError(409, CLOSED_KEY)
            task = None if is_a_retry else await self._begin()
            try:
                await self._run(task, stop)
                state = await snapshot(self.target)
            except ChatError:
                raise
            except StateError as error:
                raise as_chat_error(error, self.writer.revision != row.revision) from error
            served = Served(
                key=self.request.stored_key, reply=self.reply, is_cut_off=self.is_cut_off
            )
            await self._save(state, served)
            return answer_of(self.reply, self.is_cut_off, pending_if_unfinished(self.target))

    # ---- Before the run ----

    async def _go_back(self, service: Service, row: Row) -> bytes:
        """Return the state from which an edit starts. The chat stays as it is until a save."""
        edit = await check_edit(service, self.writer.chat, row, self.request)
        state = await starting_state(self.writer.chat, row, edit)
        self.writer.go_back(edit.revision, state)
        self.writer.note_title(edit.earlier)
        self.unsaved = edit.unsaved
        return state

    async def _find_a_missing_title(self, row: Row) -> None:
        """Read the title from the record, for a chat that was migrated or begun by db_session."""
        if row.is_recorded and row.title is None:
            saves = await read_record(self.writer.chat, row.revision) or []
            self.writer.note_title([message for save in saves for message in save.messages])

    async def _begin(self) -> BaseChatMessage | None:
        """Apply the request to the target, and return the task, if it is a message."""
        target, request = self.target, self.request
        request.check_fits(pending_if_unfinished(target) or [])
        for decision in request.decisions:
            if decision.approve:
                waiting_call(target, decision.id).approve()
            else:
                deny_call(waiting_call(target, decision.id), decision.reason)
        if request.message is None:
            return None
        if unfinished_agents(target):
            await self._give_up()
        message = public_message("user", request.message, request.images)
        self.unsaved.append({**message, BEGINS_A_TURN: True})
        return await _task(target, request.message, list(request.images))

    async def _give_up(self) -> None:
        await abandon_turn(self.target)
        await self._save(await snapshot(self.target), Served(gives_up=True), is_last=False)

    # ---- The run ----

    async def _run(self, task: BaseChatMessage | None, stop: CancellationToken) -> None:
        try:
            result = await until_cancelled(self._watch_a_run(task), stop)
            _check_has_an_outcome(result, goes_on=task is None, has_words=bool(self.reply))
        except asyncio.CancelledError:
            if not stop.is_cancelled():
                raise
            raise ChatError(409, STOPPED) from None
        except StateError:  # Of a save or a check, and not of the model.
            raise
        except Exception as error:
            failure = ChatError(502, f"The model call failed. {self._what_is_stored()}")
            raise logged(failure, "The model call", error) from error

    def _what_is_stored(self) -> str:
        if not self.writer.is_unfinished:
            return "Nothing was stored."
        if self.request.key is None:
            return "The turn is stored as unfinished. The next message abandons it."
        return "The turn is stored as unfinished. To go on, send the same request with its key."

    async def _watch_a_run(self, task: BaseChatMessage | None) -> TaskResult:
        with Audience(self.target, self._show, bool(self.request.decisions)) as audience:
            await audience.listen()
            result = await take_turn(
                self.target, task, audience.hear, _censored, output_task_messages=False
            )
            audience.end(result.messages, result.stop_reason)
            return result

    def _show(self, name: str, data: Json) -> None:
        if name == "message":
            if not (data["content"].strip() or "images" in data):
                self.is_cut_off |= "cut_off" in data  # It may have ended before its first word.
                return
            reject_lone_surrogates(data["content"])
            self.reply, self.is_cut_off = data["content"], "cut_off" in data
            # A user proxy can have the person's name.
            self.unsaved.append(
                {**data, BEGINS_A_TURN: False} if data["source"] == "user" else data
            )
        self.emit(name, without_images(data))

    # ---- Saves ----

    async def _save_within(self, state: bytes) -> None:
        with as_chat_errors():
            await self._save(state, Served(key=self.request.stored_key), is_last=False)

    async def _save(self, state: bytes, served: Served, is_last: bool = True) -> None:
        served.messages = self.unsaved
        served.tool_has_begun = has_begun_a_guarded_tool(self.target)
        if pending := pending_if_unfinished(self.target):
            pending = calls_without_keys(pending)
        await self.writer.save(state, pending, served, is_last=is_last)
        self.unsaved = []


async def _task(target: Target, text: str, images: list[Image]) -> BaseChatMessage:
    """Return the person's message. A swarm that has handed off to them needs a handoff back."""
    if isinstance(target, Swarm):
        thread = reversed(await thread_of(target))
        last = next((each for each in thread if isinstance(each, HandoffMessage)), None)
        if last and last.target not in participant_names_of(target):
            photos = [UserMessage(source="user", content=[*images])] if images else []
            return HandoffMessage(
                source="user", target=last.source, content=text, context=[*photos]
            )
    if images:  # Providers reject an empty part of text.
        return MultiModalMessage(
            source="user", content=[text, *images] if text.strip() else [*images]
        )
    return TextMessage(source="user", content=text)


def _censored(result: FunctionExecutionResult) -> FunctionExecutionResult:
    """Mend a result that would fail the turn, since a guarded tool's has to be stored."""
    without_keys = error_without_keys if result.is_error else words_without_keys
    content = without_keys(result.content).encode(errors="replace").decode()
    return result.model_copy(update={"content": content})


def _check_has_an_outcome(result: TaskResult, goes_on: bool, has_words: bool) -> None:
    """Fail the turn for an empty reply, but only if there is nothing else to lose."""
    ran_a_tool = any(isinstance(each, ToolCallRequestEvent) for each in result.messages)
    if result.messages and not (goes_on or has_words or ran_a_tool):
        check_reply(result.messages)
