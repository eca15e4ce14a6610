"""One served turn that has its chat: load, run and save."""

import asyncio

from autogen_agentchat.base import TaskResult
from autogen_agentchat.messages import (
    BaseChatMessage,
    HandoffMessage,
    MultiModalMessage,
    TextMessage,
    ToolCallRequestEvent,
)
from autogen_agentchat.teams import Swarm
from autogen_core import Image
from autogen_core.models import FunctionExecutionResult, UserMessage

from _state_persistence.autogen_internals.stopping import uninterrupted
from _state_persistence.autogen_internals.teams import thread_of
from _state_persistence.errors import StateError
from _state_persistence.live_tree import Node
from _state_persistence.repair import reject_lone_surrogates, without_surrogates
from _state_persistence.replies import check_reply
from _state_persistence.saved_tree import Json, packed
from _state_persistence.snapshot import snapshot
from _state_persistence.validation import check_can_go_back

from .._approvals import unfinished_turn
from .._approvals.guarded_run import run_guarded
from .._approvals.unfinished_turn import pending_if_unfinished, unfinished_agents, waiting_call
from .._database.chat_store import ChatStore
from .._database.record import BEGINS_A_TURN
from .._database.request_state import ChatRow, RequestState, StoredRequest
from .._database.writer import SaveDetails, Writer
from .builder import Builder
from .chat_errors import ChatError, as_chat_error, as_chat_errors, failure_of_a_run, logged
from .edits import check_edit, starting_state
from .public_state import NO_CAPTION, messages_in_the_state
from .public_stream import Emit, PublicMessageFilter, public_message, without_images
from .reasoning import without_reasoning
from .redaction import calls_without_api_keys, error_without_api_keys, words_without_api_keys
from .requests import Request, answer_of, closed_request
from .stops import ended_calls


class ServedRun:
    """Runs a request on a fresh target, and keeps the public words that are not saved yet."""

    tree: Node
    writer: Writer

    def __init__(self, request: Request, emit: Emit) -> None:
        self.request = request
        self.emit = emit
        # Held by a save and by a write of the words, so that no words are stored twice.
        self.saving = asyncio.Lock()
        self.has_saved = False
        self.answer: Json | None = None  # None until the answer is stored.
        self._unsaved: list[Json] = []  # The person's message, and any that the record lacks.
        self._said: list[Json] = []  # The agents' messages since the last save.
        self._drafts: dict[str, str] = {}  # The chunks so far, by speaker.
        self._reply = ""
        self._is_cut_off = False

    def words(self) -> list[Json]:
        """Return what the agents have said since the last save, with the text that is streaming."""
        return self._said + self._streaming()

    async def run(self, builder: Builder, writer: Writer, stored: StoredRequest) -> None:
        """Load, run and save. The block's end calls _write(), which saves and sets self.answer."""
        self.writer = writer
        # The saved state of an unfinished request has its message or its decisions already.
        goes_on = stored.state_at_rest is RequestState.UNFINISHED
        self.has_saved = goes_on
        is_an_edit = self.request.replaces is not None and not goes_on
        try:
            if writer.state is None:
                await self._save_an_empty_state(builder)
            if is_an_edit:
                await self._go_back(builder, stored.row)
            async with builder.block(ChatStore(writer.chat, writer.state, self._write)) as tree:
                self.tree = tree
                if is_an_edit:
                    _check_can_be_edited(tree)
                if not stored.row.is_recorded:
                    self._unsaved = await messages_in_the_state(tree)
                if writer.is_unfinished and not unfinished_agents(tree):
                    await self._abandon()  # `load` has dropped the turn, with its agent.
                    if goes_on:
                        raise closed_request()
                task = None if goes_on else await self._begin()
                await self._run(task)
        except ChatError:
            raise
        except Exception as error:
            raise as_chat_error(error, self.has_saved) from error

    async def _save_an_empty_state(self, builder: Builder) -> None:
        """Save the state from which an edit of the chat's first message starts."""

        async def write(state: bytes) -> None:
            details = SaveDetails(pending=None, messages=[])
            await uninterrupted(self.writer.save(state, details, is_last=False))

        await builder.store_empty(self.writer.chat, write)

    async def _go_back(self, builder: Builder, row: ChatRow) -> None:
        """Start from the state before the message that the request replaces."""
        chat = self.writer.chat
        edit = await check_edit(builder, chat, row, self.request)
        self.writer.go_back(edit, await starting_state(chat, row, edit))
        self._unsaved = edit.unsaved

    async def _begin(self) -> BaseChatMessage | None:
        """Apply the request to the target, and return the task, if it is a message."""
        tree = self.tree
        request = self.request
        request.check_fits(pending_if_unfinished(tree) or [])
        for decision in request.decisions:
            call = waiting_call(tree, decision.id)
            if decision.approve:
                call.approve()
            else:
                unfinished_turn.deny_call(call, decision.reason)
        if request.message is None:
            return None
        if unfinished_agents(tree):
            await self._abandon()
        images = list(request.images or ())
        message = public_message("user", request.message, images)
        self._unsaved.append({**message, BEGINS_A_TURN: True})
        return await _task(tree, request.message, images)

    async def _abandon(self) -> None:
        """End the unfinished turn of an earlier request, in a save of its own."""
        await unfinished_turn.abandon_turn(self.tree)
        state = packed(await snapshot(self.tree.target))
        await uninterrupted(self._save(state, is_last=False, abandons=True))

    # ---- The run ----

    async def _run(self, task: BaseChatMessage | None) -> None:
        has_decided = bool(self.request.decisions)
        try:
            with PublicMessageFilter(self.tree, self._show, has_decided) as public:
                await public.attach()
                result = await run_guarded(
                    self.tree, task, public.take, _censored, output_task_messages=False
                )
                public.end(result.messages, result.stop_reason)
            _check_has_an_outcome(result, goes_on=task is None, has_words=bool(self._reply))
        except StateError:  # Of a save or a check, and not of the model.
            raise
        except Exception as error:
            raise failure_of_a_run(error, self.has_saved) from error

    def _show(self, name: str, data: Json) -> None:
        source = data["source"]
        if name == "chunk":
            self._drafts[source] = self._drafts.get(source, "") + data["content"]
        else:
            self._drafts.pop(source, None)
            is_empty = not (data["content"].strip() or "images" in data)
            if is_empty:
                self._is_cut_off |= "cut_off" in data  # A reply can end before its first word.
                return
            reject_lone_surrogates(data["content"])
            self._reply = data["content"]
            self._is_cut_off = "cut_off" in data
            # A user proxy can have the person's name.
            self._said.append({**data, BEGINS_A_TURN: False} if source == "user" else data)
        self.emit(name, without_images(data))

    def _streaming(self) -> list[Json]:
        messages = []
        for source, draft in self._drafts.items():
            text = without_surrogates(without_reasoning(draft))
            if text.strip():
                messages.append(public_message(source, text))
        return messages

    # ---- Saves ----

    async def _write(self, state: bytes, is_last: bool) -> None:
        with as_chat_errors():
            # After a cancel within the save, nobody would know whether the state was stored.
            await uninterrupted(self._save(state, is_last))

    async def _save(self, state: bytes, is_last: bool, abandons: bool = False) -> None:
        """Store the state. A save that `abandons` an earlier turn has nothing of this request."""
        pending = pending_if_unfinished(self.tree)
        async with self.saving:
            said = self._said.copy()
            details = SaveDetails(
                pending=pending and calls_without_api_keys(pending),
                messages=self._unsaved + said,
                calls=ended_calls(self.writer, None if pending is None else state),
                closes_open_requests=abandons,
                tool_has_begun=unfinished_turn.has_begun_a_guarded_tool(self.tree),
                words=self._streaming(),
            )
            if is_last:
                details.content_hash = self.request.content_hash
                details.reply = self._reply
                details.is_cut_off = self._is_cut_off
            elif not abandons:  # A retry needs the request's row, also with no idempotency key.
                details.content_hash = self.request.content_hash or ""
            await self.writer.save(state, details, is_last=is_last)
            self._unsaved = []
            self._said = self._said[len(said) :]
        if not abandons:
            self.has_saved = True
        if is_last:
            self.answer = answer_of(self._reply, self._is_cut_off, pending)


def _check_can_be_edited(tree: Node) -> None:
    try:
        check_can_go_back(tree)
    except StateError as error:
        # The cause names an agent, which may be private.
        refusal = ChatError(409, "Messages in this chat cannot be edited.")
        raise logged(refusal, "The edit", error) from error


async def _task(tree: Node, text: str, images: list[Image]) -> BaseChatMessage:
    """Return the person's message. A swarm that has handed off to them needs a handoff back."""
    if isinstance(tree.target, Swarm):
        thread = reversed(await thread_of(tree.target))
        names = [each.name for each in tree.members]
        last = next((each for each in thread if isinstance(each, HandoffMessage)), None)
        if last and last.target not in names:
            photos = [UserMessage(source="user", content=[*images])] if images else []
            # A deploy can have removed the agent that handed off.
            target = last.source if last.source in names else names[0]
            text = text if text.strip() else NO_CAPTION
            return HandoffMessage(source="user", target=target, content=text, context=[*photos])
    if images:  # Providers reject an empty part of text.
        caption = [text] if text.strip() else []
        return MultiModalMessage(source="user", content=[*caption, *images])
    return TextMessage(source="user", content=text)


def _censored(result: FunctionExecutionResult) -> FunctionExecutionResult:
    """Mend a result that would fail the turn, since a guarded tool's result must be stored."""
    without_api_keys = error_without_api_keys if result.is_error else words_without_api_keys
    content = without_api_keys(result.content).encode(errors="replace").decode()
    return result.model_copy(update={"content": content})


def _check_has_an_outcome(result: TaskResult, goes_on: bool, has_words: bool) -> None:
    """Fail the turn for an empty reply, but only if there is nothing else to lose."""
    ran_a_tool = any(isinstance(each, ToolCallRequestEvent) for each in result.messages)
    if result.messages and not (goes_on or has_words or ran_a_tool):
        check_reply(result.messages)
