"""A request from its arrival to its end: store it, wait for the chat, run it, note a failure."""

import asyncio
from contextlib import AsyncExitStack, suppress

from autogen_core import CancellationToken

from _state_persistence.autogen_internals.stopping import until_cancelled
from _state_persistence.images import KeptImage
from _state_persistence.saved_tree import Json

from .._database.chat import Chat
from .._database.holds import A_DELETE, Hold, holding
from .._database.outages import OUTAGES
from .._database.polling import poll_while
from .._database.reads import read_request
from .._database.request_state import ChatRow, StoredRequest, TurnRow
from .._database.stored_turns import MAX_ENDED_TURNS, StoredTurn, remove_old_turns
from .._database.titles import replace_title, title_of, updating_the_title
from .._database.writer import Writer
from .._database.writes import OvertakenError, create
from .builder import Builder
from .chat_errors import ChatError, as_chat_error, no_such_chat, no_such_turn
from .edits import check_edit
from .lookups import request_or_404
from .public_stream import Emit
from .requests import Request
from .served_run import ServedRun
from .stops import arrival_lock, give_up

_WORDS_SECONDS = 1  # How often the words so far are stored.
# An internal event, which can repeat. It says that the request was not refused at once.
ACCEPTED = "accepted"
_EXPIRED = (
    "This message was interrupted while it waited. Reload the chat.",
    "The turn expired while it waited, so it did not start. Retry it, or repeat its key.",
)


class ServedTurn:
    """One try of a request, in this process."""

    def __init__(self, builder: Builder, chat: Chat, request: Request, emit: Emit) -> None:
        self.builder = builder
        self.chat = chat
        self.request = request
        self.emit = emit
        self.stop = CancellationToken()
        self.hold = Hold(chat, self.stop.cancel)
        self.stored_turn = StoredTurn(chat, request.id, self.hold.holder)
        self.run = ServedRun(request, emit)
        self._stored_turns_at_arrival = 0
        self._has_added_a_turn = False  # A retry or a repeat takes over a stored turn instead.

    async def answer(self, creates: bool) -> Json:
        """Return the request's answer. With `creates`, a chat that does not exist is made."""
        if (known := await self._arrive(creates)) is not None:
            return known
        self.emit(ACCEPTED, {})
        async with AsyncExitStack() as stack:
            try:
                is_alone = self._stored_turns_at_arrival == 0
                wait = None if is_alone else self.stored_turn.wait_for_earlier_ones
                waiting = stack.enter_async_context(holding(self.chat, self.hold, wait))
                await until_cancelled(waiting, self.stop)
                return await self._start()
            except (Exception, asyncio.CancelledError) as error:
                return self.run.answer or await self._end(error)  # Before the hold is let go.

    # ---- The arrival ----

    async def _arrive(self, creates: bool) -> Json | None:
        """Store the request, or return the answer that it has already. A refusal leaves nothing."""
        lock = arrival_lock(self.chat)
        has_waited = False
        while True:
            async with lock.acquired():
                if not (has_waited or self.request.is_a_retry):
                    await self._prepare()
                with lock.sharing_outages():
                    stored = await self._read_or_create(creates and not has_waited)
                    if has_waited:
                        self._share_the_failure_of_another_try(stored.turn)
                    if (known := await self._known_answer(stored)) is not None:
                        return known
                    if await self._store(stored):
                        return None
            # Another try of this request is live. Wait until it ends, and then look again.
            self.emit(ACCEPTED, {})
            await poll_while(self._has_another_live_try)
            has_waited = True

    async def _prepare(self) -> None:
        if self.request.images:
            await asyncio.to_thread(self.request.prepare)
        else:
            self.request.prepare()

    async def _read_or_create(self, creates: bool) -> StoredRequest:
        stored = await read_request(self.chat, self.request.id)
        if stored is None and creates:
            # With no state yet, since build() can fail or hang.
            await create(self.chat, b"", title_of(self.request.message or ""))
        return stored or await request_or_404(self.chat, self.request.id)

    async def _has_another_live_try(self) -> bool:
        turn = (await request_or_404(self.chat, self.request.id)).turn
        return turn is not None and turn.is_live

    def _share_the_failure_of_another_try(self, turn: TurnRow | None) -> None:
        """Raise the error of the try for which a retry has waited. Two retries at once are one."""
        if self.request.is_a_retry and turn and turn.error:
            raise ChatError(**turn.error)

    async def _known_answer(self, stored: StoredRequest) -> Json | None:
        """Return an answer that needs no wait, or refuse. With None, the turn needs the hold."""
        if self.request.replaces is not None and not stored.is_saved:
            await self._check_the_edit(stored.row)
        if not stored.row.is_held:
            return self.request.answer_without_a_run(stored)
        known = self.request.earlier_answer(stored)
        # While the chat is held, row.pending may list a running call as waiting. So wait.
        return known if stored.row.pending is None else None

    async def _check_the_edit(self, row: ChatRow) -> None:
        """Refuse an edit that does not fit, and give it the photos that it keeps."""
        edit = await check_edit(self.builder, self.chat, row, self.request)
        if self.request.keeps_the_replaced_photos:
            urls = edit.replaced[0].get("images", [])
            self.request.images = [KeptImage(url.partition(",")[2]) for url in urls]
            self.request.check_is_not_empty()

    async def _store(self, stored: StoredRequest) -> bool:
        """Store the request as waiting. Return False if another try of it is live."""
        self._stored_turns_at_arrival = stored.row.stored_turn_count
        self._has_added_a_turn = stored.turn is None
        if stored.turn:
            async with updating_the_title(self.chat):  # The turn moves to the chat's end.
                return await self._begin()
        if self.request.is_a_retry:
            raise no_such_turn()
        if self._stored_turns_at_arrival > MAX_ENDED_TURNS:
            await remove_old_turns(self.chat)
        await self._give_the_chat_a_title(stored.row)
        return await self._begin()

    async def _begin(self) -> bool:
        return await self.stored_turn.begin(self.request.as_stored(), self.request.is_a_retry)

    async def _give_the_chat_a_title(self, row: ChatRow) -> None:
        # A chat with no count was imported or migrated, and may have earlier messages. Its next
        # save takes the title from the first of those.
        has_no_text = row.title is None and row.message_count is not None
        title = title_of(self.request.message or "")
        if has_no_text and title and self.request.replaces is None:
            await replace_title(self.chat, old=None, new=title)

    # ---- With the hold ----

    async def _start(self) -> Json:
        stored = await request_or_404(self.chat, self.request.id, with_state=True)
        turn = self._own_turn(stored)
        if turn is None or not turn.is_live:
            raise OvertakenError
        self.hold.renewed.has_started = True
        if (known := self.request.answer_without_a_run(stored)) is not None:
            await self.stored_turn.remove()
            return known
        storing_words = asyncio.create_task(self._store_words())
        try:
            writer = Writer(self.hold, stored.row, self.stored_turn)
            await until_cancelled(self.run.run(self.builder, writer, stored), self.stop)
        finally:
            storing_words.cancel()
        assert self.run.answer
        return self.run.answer

    def _own_turn(self, stored: StoredRequest) -> TurnRow | None:
        """Return the stored turn, unless it is gone or another try has taken it over."""
        return stored.turn if stored.turn and stored.turn.holder == self.hold.holder else None

    async def _store_words(self) -> None:
        written: list[Json] = []
        while True:
            await asyncio.sleep(_WORDS_SECONDS)
            async with self.run.saving:
                words = self.run.words()
                if words != written:
                    with suppress(*OUTAGES):  # The turn's save reports an outage that lasts.
                        await self.stored_turn.write_words(words)
                        written = words

    # ---- A turn that ends with no answer ----

    async def _end(self, cause: BaseException) -> Json:
        """Note what became of the request, and raise that, unless another try has answered it."""
        was_told_to_stop = isinstance(cause, asyncio.CancelledError) and self.stop.is_cancelled()
        error = as_chat_error(OvertakenError() if was_told_to_stop else cause)
        known = None
        has_expired = False
        try:
            if error.status not in (409, 502):  # The stored rows explain no other error.
                raise error
            stored = await request_or_404(self.chat, self.request.id, with_state=True)
            known = self.request.earlier_answer(stored)
            if known is not None:
                return known
            if self._is_deleted(stored):
                raise no_such_chat()
            turn = self._own_turn(stored)
            has_expired = self._has_expired_while_waiting(turn)
            if has_expired:
                error = ChatError(409, *_EXPIRED)
            elif turn and turn.status == "stopped":
                error = ChatError(409, "The answer was stopped.", "The turn was stopped.")
                await self._give_up(stored.row)
            raise error
        finally:
            # A failed decision has nothing to show, so its row is deleted.
            if known or not self._is_shown():
                await self.stored_turn.remove()
            elif not has_expired:  # An expired turn goes on showing as interrupted.
                await self._store_the_failure(error)

    def _is_deleted(self, stored: StoredRequest) -> bool:
        """Return whether the chat is being deleted, or was deleted and made again."""
        return stored.row.holder == A_DELETE or (stored.turn is None and not self.hold.is_held)

    def _has_expired_while_waiting(self, turn: TurnRow | None) -> bool:
        if turn is None or self.hold.renewed.has_started:
            return False
        return turn.status == "live" and not turn.is_live

    def _is_shown(self) -> bool:
        """Return whether the view has this turn. A decision is shown only once it is saved."""
        return self.request.message is not None or self.request.is_a_retry or self.run.has_saved

    async def _give_up(self, row: ChatRow) -> None:
        is_an_unsaved_edit = self.request.replaces is not None and not self.run.has_saved
        if row.holder == self.hold.holder and not is_an_unsaved_edit:
            await give_up(self.builder, row, self.hold)

    async def _store_the_failure(self, error: ChatError) -> None:
        failure = {"status": error.status, "words": str(error), "detail": error.detail}
        edit_position = None if self.run.has_saved else self.request.replaces
        await self.stored_turn.fail(failure, self.run.words(), edit_position)
        was_full = self._stored_turns_at_arrival >= MAX_ENDED_TURNS
        has_one_too_many = was_full and self._has_added_a_turn
        if has_one_too_many and error.status != 503:  # In an outage, that is one more long wait.
            await remove_old_turns(self.chat)
