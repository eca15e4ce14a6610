"""One served turn that has its chat: load, run and save."""

import asyncio
from functools import partial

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
from _state_persistence.saved_tree import Json
from _state_persistence.snapshot import snapshot
from _state_persistence.validation import check_can_go_back

from .._approvals import unfinished_turn
from .._approvals.guarded_run import run_guarded
from .._approvals.unfinished_turn import pending_if_unfinished, unfinished_agents, waiting_call
from .._database.reads import ChatRow
from .._database.writes import BEGINS_A_TURN, ChatStore, SaveDetails, Writer
from .builder import Builder
from .chat_errors import ChatError, as_chat_error, as_chat_errors, failure_of_a_run
from .edits import check_edit, starting_state
from .public_state import NO_CAPTION, messages_in_the_state
from .public_stream import Emit, PublicMessageFilter, public_message, without_images
from .reasoning import without_reasoning
from .redaction import calls_without_keys, error_without_keys, words_without_keys
from .requests import Request, answer_of, closed_key
from .stops import ended_calls


class ServedRun:
    """Runs a request on a fresh target, and keeps the public words that are not saved yet."""

    tree: Node

    def __init__(self, request: Request, emit: Emit) -> None:
        self.request, self.emit = request, emit
        self.saving = asyncio.Lock()  # A late write of the words would double what a save took.
        self.has_saved = False
        self.answer: Json | None = None  # Once it is stored.
        self._unsaved: list[Json] = []  # The person's message, and any that the record lacks.
        self._said: list[Json] = []  # The agents' messages since the last save.
        self._drafts: dict[str, str] = {}  # The chunks so far, by speaker.
        self._reply, self._is_cut_off = "", False

    def words(self) -> list[Json]:
        """Return what the agents have said since the last save, with the text that is streaming."""
        return self._said + self._streaming()

    async def run(self, builder: Builder, writer: Writer, row: ChatRow) -> None:
        self.writer, chat = writer, writer.chat
        self.has_saved = goes_on = row.key_status == "open"  # Then the state has the request in it.
        is_an_edit = self.request.replaces is not None and not goes_on
        try:
            if writer.state is None:  # So that the first message can be edited.
                save = partial(writer.save, details=SaveDetails(None, []), is_last=False)
                await builder.store_empty(chat, lambda data: uninterrupted(save(data)))
            if is_an_edit:
                edit = await check_edit(builder, chat, row, self.request)
                writer.go_back(edit, await starting_state(chat, row, edit))
                self._unsaved = edit.unsaved
            async with builder.block(ChatStore(chat, writer.state, self._write)) as self.tree:
                if is_an_edit:
                    _check_can_be_edited(self.tree)
                if not row.is_recorded:
                    self._unsaved = await messages_in_the_state(self.tree)
                if writer.is_unfinished and not unfinished_agents(self.tree):
                    await self._give_up()  # `load` has dropped the turn, with its agent.
                    if goes_on:
                        raise closed_key()
                await self._run(None if goes_on else await self._begin())
        except ChatError:
            raise
        except Exception as error:
            raise as_chat_error(error, self.has_saved) from error

    async def _begin(self) -> BaseChatMessage | None:
        """Apply the request to the target, and return the task, if it is a message."""
        tree, request = self.tree, self.request
        request.check_fits(pending_if_unfinished(tree) or [])
        for decision in request.decisions:
            if decision.approve:
                waiting_call(tree, decision.id).approve()
            else:
                unfinished_turn.deny_call(waiting_call(tree, decision.id), decision.reason)
        if request.message is None:
            return None
        if unfinished_agents(tree):
            await self._give_up()
        images = list(request.images or ())
        message = public_message("user", request.message, images)
        self._unsaved.append({**message, BEGINS_A_TURN: True})
        return await _task(tree, request.message, images)

    async def _give_up(self) -> None:
        await unfinished_turn.abandon_turn(self.tree)
        await uninterrupted(self._save(await snapshot(self.tree.target), False, gives_up=True))

    # ---- The run ----

    async def _run(self, task: BaseChatMessage | None) -> None:
        try:
            with PublicMessageFilter(self.tree, self._show, bool(self.request.decisions)) as public:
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
            if not (data["content"].strip() or "images" in data):
                self._is_cut_off |= "cut_off" in data  # It may have ended before its first word.
                return
            reject_lone_surrogates(data["content"])
            self._reply, self._is_cut_off = data["content"], "cut_off" in data
            # A user proxy can have the person's name.
            self._said.append({**data, BEGINS_A_TURN: False} if source == "user" else data)
        self.emit(name, without_images(data))

    def _streaming(self) -> list[Json]:
        drafts = {s: without_surrogates(without_reasoning(t)) for s, t in self._drafts.items()}
        return [public_message(source, text) for source, text in drafts.items() if text.strip()]

    # ---- Saves ----

    async def _write(self, state: bytes, is_last: bool) -> None:
        with as_chat_errors():
            await uninterrupted(self._save(state, is_last))  # Else nobody knows if it was stored.

    async def _save(self, state: bytes, is_last: bool, gives_up: bool = False) -> None:
        pending, content_hash = pending_if_unfinished(self.tree), self.request.content_hash
        async with self.saving:
            details = SaveDetails(
                pending=pending and calls_without_keys(pending),
                messages=self._unsaved + (said := self._said.copy()),
                calls=ended_calls(self.writer, None if pending is None else state),
                gives_up=gives_up,
                tool_has_begun=unfinished_turn.has_begun_a_guarded_tool(self.tree),
                words=self._streaming(),
            )
            if not gives_up:  # A retry finds its turn by this, also if the request had no key.
                details.content_hash = content_hash if is_last else content_hash or ""
            if is_last:
                details.reply, details.is_cut_off = self._reply, self._is_cut_off
            await self.writer.save(state, details, is_last=is_last)
            self._unsaved, self._said = [], self._said[len(said) :]
        self.has_saved |= not gives_up
        if is_last:
            self.answer = answer_of(self._reply, self._is_cut_off, pending)


def _check_can_be_edited(tree: Node) -> None:
    try:
        check_can_go_back(tree)
    except StateError as error:
        raise ChatError(409, "Messages in this chat cannot be edited.", str(error)) from error


async def _task(tree: Node, text: str, images: list[Image]) -> BaseChatMessage:
    """Return the person's message. A swarm that has handed off to them needs a handoff back."""
    if isinstance(tree.target, Swarm):
        thread, names = reversed(await thread_of(tree.target)), [each.name for each in tree.members]
        last = next((each for each in thread if isinstance(each, HandoffMessage)), None)
        if last and last.target not in names:
            photos = [UserMessage(source="user", content=[*images])] if images else []
            target = last.source if last.source in names else names[0]  # A deploy can remove it.
            text = text if text.strip() else NO_CAPTION
            return HandoffMessage(source="user", target=target, content=text, context=[*photos])
    if images:  # Providers reject an empty part of text.
        caption = [text] if text.strip() else []
        return MultiModalMessage(source="user", content=[*caption, *images])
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
