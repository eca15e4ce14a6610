"""A request from its arrival to its end: store it, wait for the chat, run it, note a failure."""

import asyncio
from contextlib import AsyncExitStack, suppress

from autogen_core import CancellationToken

from _state_persistence.autogen_internals.stopping import until_cancelled
from _state_persistence.images import KeptImage
from _state_persistence.saved_tree import Json

from .._database.connections import POLL_SECONDS
from .._database.holds import A_DELETE, Hold, holding
from .._database.outages import OUTAGES
from .._database.reads import Chat, ChatRow, read_row
from .._database.stored_turns import MAX_ENDED_TURNS, StoredTurn, remove_old_turns
from .._database.writes import OvertakenError, Writer, create, set_title, title_of
from .builder import Builder
from .chat_errors import ChatError, as_chat_error, no_such_chat, no_such_turn, row_or_404
from .edits import check_edit
from .public_stream import Emit
from .requests import Request
from .served_run import ServedRun
from .stops import arrivals, give_up

_WORDS_SECONDS = 1  # How often the words so far are stored.
ACCEPTED = "accepted"  # The first event. A request that is refused at once does not get it.


class ServedTurn:
    """One try of a request, in this process."""

    def __init__(self, builder: Builder, chat: Chat, request: Request, emit: Emit) -> None:
        self.builder, self.chat, self.request, self.emit = builder, chat, request, emit
        self.stop = CancellationToken()
        self.hold = Hold(chat, self.stop.cancel)
        self.stored = StoredTurn(chat, request.id, self.hold.holder)
        self.run = ServedRun(request, emit)
        self.other_turns = 0

    async def answer(self, creates: bool) -> Json:
        """Return the request's answer. With `creates`, a chat that does not exist is made."""
        if (known := await self._arrive(creates)) is not None:
            return known
        self.emit(ACCEPTED, {})
        async with AsyncExitStack() as stack:
            try:
                wait = self.stored.wait_for_earlier_ones if self.other_turns else None
                waiting = stack.enter_async_context(holding(self.chat, self.hold, wait))
                await until_cancelled(waiting, self.stop)
                return await self._take_the_turn()
            except (Exception, asyncio.CancelledError) as error:
                return self.run.answer or await self._end(error)  # Before the hold is let go.

    # ---- The arrival ----

    async def _arrive(self, creates: bool) -> Json | None:
        """Store the request, or return the answer that it has already. A refusal leaves nothing."""
        queue, has_waited = arrivals(self.chat), False
        while True:
            async with queue.acquired():
                if not (has_waited or self.request.is_a_retry):
                    await self._prepare()
                with queue.sharing_outages():
                    row = await self._read_or_create(creates and not has_waited)
                    if has_waited and self.request.is_a_retry and row.error:
                        raise ChatError(**row.error)  # Two retries at once are one turn.
                    if (known := await self._known_answer(row)) is not None:
                        return known
                    if self.request.is_a_retry and row.turn_id is None:
                        raise no_such_turn()
                    if await self._store(row):
                        return None
            self.emit(ACCEPTED, {})
            has_waited = True
            while (await row_or_404(self.chat, turn=self.request.id)).is_live:  # Another try of it.
                await asyncio.sleep(POLL_SECONDS)

    async def _prepare(self) -> None:
        if self.request.images:
            await asyncio.to_thread(self.request.prepare)
        else:
            self.request.prepare()

    async def _read_or_create(self, creates: bool) -> ChatRow:
        row = await read_row(self.chat, turn=self.request.id)
        if row is None and creates:
            # With no state yet, since build() can fail or hang.
            await create(self.chat, b"", title_of(self.request.message or ""))
        return row or await row_or_404(self.chat, turn=self.request.id)

    async def _known_answer(self, row: ChatRow) -> Json | None:
        """Answer or refuse what needs no wait. Return None if the turn has to decide."""
        request = self.request
        if request.replaces is not None and row.key_status is None:
            edit = await check_edit(self.builder, self.chat, row, request)
            if request.images is None:
                urls = edit.replaced.get("images", [])
                request.images = [KeptImage(url.partition(",")[2]) for url in urls]
                request.check_is_not_empty()
        if not row.is_running:
            return request.answer_without_a_turn(row)
        known = request.earlier_answer(row)
        return known if row.pending is None else None  # A call that runs looks like a pending one.

    async def _store(self, row: ChatRow) -> bool:
        self.other_turns = row.turn_count
        if row.turn_count > MAX_ENDED_TURNS:
            await remove_old_turns(self.chat)
        if self.request.message is not None and row.title is None and row.message_count == 0:
            await set_title(self.chat, title_of(self.request.message), only_if_missing=True)
        return await self.stored.begin(self.request.as_stored(), self.request.is_a_retry)

    # ---- With the hold ----

    async def _take_the_turn(self) -> Json:
        row = await row_or_404(self.chat, with_state=True, turn=self.request.id)
        if (row.turn_holder, row.turn_status) != (self.hold.holder, "live"):
            raise OvertakenError
        if (known := self.request.answer_without_a_turn(row)) is not None:
            await self.stored.remove()
            return known
        storing_words = asyncio.create_task(self._store_words())
        try:
            writer = Writer(self.hold, row, self.stored)
            await until_cancelled(self.run.run(self.builder, writer, row), self.stop)
        finally:
            storing_words.cancel()
        assert self.run.answer
        return self.run.answer

    async def _store_words(self) -> None:
        stored: list[Json] = []
        while True:
            await asyncio.sleep(_WORDS_SECONDS)
            async with self.run.saving:
                if (words := self.run.words()) != stored:
                    with suppress(*OUTAGES):  # The turn's save reports an outage that lasts.
                        await self.stored.write_words(words)
                        stored = words

    # ---- A turn that ends with no answer ----

    async def _end(self, cause: BaseException) -> Json:
        """Note what became of the request, and raise that, unless another try has answered it."""
        was_told_to_stop = isinstance(cause, asyncio.CancelledError) and self.stop.is_cancelled()
        error, known = as_chat_error(OvertakenError() if was_told_to_stop else cause), None
        try:
            if error.status in (409, 502):
                row = await row_or_404(self.chat, with_state=True, turn=self.request.id)
                if (known := self.request.earlier_answer(row)) is not None:
                    return known
                if row.holder == A_DELETE or (row.turn_id is None and not self.hold.is_held):
                    raise no_such_chat()  # It is being deleted, or was deleted and made again.
                if (row.turn_holder, row.turn_status) == (self.hold.holder, "stopped"):
                    error = ChatError(409, "The answer was stopped.", "The turn was stopped.")
                    await self._give_up(row)
            raise error
        finally:
            await (self.stored.remove() if known else self._store_the_failure(error))

    async def _give_up(self, row: ChatRow) -> None:
        is_an_edit = self.request.replaces is not None and not self.run.has_saved
        if row.holder == self.hold.holder and not is_an_edit:
            await give_up(self.builder, row, self.hold)

    async def _store_the_failure(self, error: ChatError) -> None:
        has_saved = self.run.has_saved or (self.request.is_a_retry and self.request.message is None)
        if self.request.message is None and not has_saved:  # A decision is no message.
            return await self.stored.remove()
        stored = {"status": error.status, "words": str(error), "detail": error.detail}
        replaces = None if has_saved else self.request.replaces
        await self.stored.fail(stored, self.run.words(), replaces)
        if self.other_turns >= MAX_ENDED_TURNS:
            await remove_old_turns(self.chat)
