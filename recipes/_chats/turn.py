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

from _state_persistence.autogen_internals.stopping import until_cancelled
from _state_persistence.autogen_internals.teams import participant_names_of, thread_of
from _state_persistence.command_line import check_reply
from _state_persistence.errors import StateError
from _state_persistence.live_tree import Node, Target
from _state_persistence.repair import reject_lone_surrogates
from _state_persistence.saved_tree import Json
from _state_persistence.snapshot import snapshot
from _state_persistence.validation import check_can_go_back

from .._approvals.guarded_run import run_guarded
from .._approvals.unfinished_turn import (
    abandon_turn,
    deny_call,
    has_begun_a_guarded_tool,
    pending_if_unfinished,
    unfinished_agents,
    waiting_call,
)
from .._database.holds import holding
from .._database.reads import Chat, ChatRow, read_record, read_row
from .._database.writes import ChatStore, SaveDetails, Writer
from .builder import Builder
from .chat_errors import ChatError, as_chat_error, as_chat_errors, found, logged
from .edits import BEGINS_A_TURN, check_edit, starting_state
from .public_state import messages_in_the_state
from .public_stream import Emit, PublicMessageFilter, public_message, without_images
from .redaction import calls_without_keys, error_without_keys, words_without_keys
from .requests import CLOSED_KEY, Request, answer_of
from .stops import STOPPED, end_a_stopped_turn


@dataclass
class QueuedRequest:
    """A request that waits for its chat's turn, or has it."""

    chat: Chat
    request: Request
    creates: bool  # Whether a chat that does not exist is first stored empty.
    on_created: Callable[[], None]
    stop: CancellationToken = field(default_factory=CancellationToken)


async def known_answer(builder: Builder, chat: Chat, request: Request) -> Json | None:
    """Answer or refuse what needs no wait. Return None if answer() has to decide."""
    row = await found(chat, key=request.key)
    if row.is_running:
        known = request.earlier_answer(row)
        return known if row.pending is None else None  # A call that runs looks like a pending one.
    known = request.answer_without_a_turn(row)
    if request.replaces is not None and row.status is None:
        await check_edit(builder, chat, row, request)
    return known


async def answer(builder: Builder, queued: QueuedRequest, emit: Emit) -> Json:
    """Wait for the chat's turn, and take it."""
    chat, request, stop = queued.chat, queued.request, queued.stop
    try:
        async with holding(chat, stop.cancel) as hold:
            row = await read_row(chat, with_state=True, key=request.key)
            if row is None and queued.creates:
                save = Writer(chat, None, hold).save
                await builder.store_empty(
                    chat, lambda data: save(data, None, SaveDetails(), is_last=False)
                )
                queued.on_created()
            row = row or await found(chat, with_state=True)
            if (known := request.answer_without_a_turn(row)) is not None:
                return known
            try:
                return await _ServedTurn(Writer(chat, row, hold), request, emit).take(
                    builder, row, stop
                )
            except ChatError as error:
                if error.status == 409 and stop.is_cancelled():
                    await end_a_stopped_turn(builder, chat, hold)
                raise
    except ChatError as error:
        if error.status not in (409, 502):
            raise
        # The chat may have been deleted, or another try with the same key may have been stored.
        if (known := request.earlier_answer(await found(chat, key=request.key))) is None:
            raise
        return known


class _ServedTurn:
    """Load, run and save, with the hold already taken."""

    tree: Node

    def __init__(self, writer: Writer, request: Request, emit: Emit) -> None:
        self.writer, self.request, self.emit = writer, request, emit
        self.unsaved: list[Json] = []  # The public messages that the record lacks.
        self.reply, self.is_cut_off = "", False

    async def take(self, builder: Builder, row: ChatRow, stop: CancellationToken) -> Json:
        is_a_retry = row.status == "open"  # Then the state has its message or its decisions.
        if self.request.replaces is not None and not is_a_retry:
            state = await self._go_back(builder, row)
        else:
            state = row.state
            await self._find_a_missing_title(row)
        try:
            async with builder.block(ChatStore(self.writer.chat, state, self._write)) as self.tree:
                if self.request.replaces is not None and not is_a_retry:
                    check_can_go_back(self.tree)
                if not row.is_recorded:
                    self.unsaved = await messages_in_the_state(self.tree)
                if self.writer.is_unfinished and not unfinished_agents(self.tree):
                    await self._give_up()  # `load` has dropped the turn, with its agent.
                    if is_a_retry:
                        raise ChatError(409, CLOSED_KEY)
                await self._run(None if is_a_retry else await self._begin(), stop)
        except ChatError:
            raise
        except Exception as error:
            raise as_chat_error(error, self.writer.revision != row.revision) from error
        return answer_of(self.reply, self.is_cut_off, pending_if_unfinished(self.tree))

    # ---- Before the run ----

    async def _go_back(self, builder: Builder, row: ChatRow) -> bytes:
        """Return the state from which an edit starts. The chat stays as it is until a save."""
        edit = await check_edit(builder, self.writer.chat, row, self.request)
        state = await starting_state(self.writer.chat, row, edit)
        self.writer.go_back(edit.revision, state)
        self.writer.note_title(edit.earlier)
        self.unsaved = edit.unsaved
        return state

    async def _find_a_missing_title(self, row: ChatRow) -> None:
        """Read the title from the record, for a chat that was migrated or begun by db_session."""
        if row.is_recorded and row.title is None:
            saves = await read_record(self.writer.chat, row.revision) or []
            self.writer.note_title([message for save in saves for message in save.messages])

    async def _begin(self) -> BaseChatMessage | None:
        """Apply the request to the target, and return the task, if it is a message."""
        tree, request = self.tree, self.request
        request.check_fits(pending_if_unfinished(tree) or [])
        for decision in request.decisions:
            if decision.approve:
                waiting_call(tree, decision.id).approve()
            else:
                deny_call(waiting_call(tree, decision.id), decision.reason)
        if request.message is None:
            return None
        if unfinished_agents(tree):
            await self._give_up()
        message = public_message("user", request.message, request.images)
        self.unsaved.append({**message, BEGINS_A_TURN: True})
        return await _task(tree.target, request.message, list(request.images))

    async def _give_up(self) -> None:
        await abandon_turn(self.tree)
        await self._save(
            await snapshot(self.tree.target), SaveDetails(gives_up=True), is_last=False
        )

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
        with PublicMessageFilter(self.tree, self._show, bool(self.request.decisions)) as public:
            await public.attach()
            result = await run_guarded(
                self.tree, task, public.take, _censored, output_task_messages=False
            )
            public.end(result.messages, result.stop_reason)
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

    async def _write(self, state: bytes, is_last: bool) -> None:
        served = SaveDetails(key=self.request.stored_key)
        if is_last:
            served.reply, served.is_cut_off = self.reply, self.is_cut_off
        with as_chat_errors():
            await self._save(state, served, is_last)

    async def _save(self, state: bytes, served: SaveDetails, is_last: bool) -> None:
        served.messages = self.unsaved
        served.tool_has_begun = has_begun_a_guarded_tool(self.tree)
        if pending := pending_if_unfinished(self.tree):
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
