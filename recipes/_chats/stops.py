"""End a chat's turn on whichever worker it runs, by a stop, a dismissal or the chat's delete."""

import asyncio
from contextlib import suppress

from _state_persistence.autogen_internals.stopping import uninterrupted
from _state_persistence.saved_tree import Json, packed

from .._approvals.ended_calls import calls_ended_between
from .._approvals.unfinished_turn import abandon_in_the_snapshot, abandon_turn
from .._database.chat import Chat
from .._database.chat_store import ChatStore
from .._database.deletes import delete_if_unchanged
from .._database.engine_state import state_of
from .._database.holds import Hold, holding, wait_for_holder
from .._database.ordered_lock import OrderedLock
from .._database.request_state import ChatRow, ListedRequest, RequestState
from .._database.stored_turns import StoredTurn
from .._database.writer import SaveDetails, Writer
from .._database.writes import close_open_requests
from .builder import Builder
from .chat_errors import ChatError, UnfitTurnError
from .lookups import request_or_404, row_or_404, shown_turn_or_404, turns_or_404
from .public_state import messages_in_the_state
from .redaction import calls_without_api_keys

_BUILD_SECONDS = 5  # build() may hang. After this time, a stop abandons the turn without an agent.


async def stop_turn(builder: Builder, chat: Chat) -> None:
    """End the turn that runs, waits first or is unfinished now, and never a later one."""
    await asyncio.sleep(0)  # A request that has just been started takes its place first.
    async with arrival_lock(chat).acquired():
        row, requests = await turns_or_404(chat)
    stopped = _requests_to_stop(row, requests)
    for stored in stopped:
        await StoredTurn(chat, stored.turn.id, stored.turn.holder).stop()

    holders = {stored.turn.holder for stored in stopped}
    if row.holder:
        holders.add(row.holder)
    for holder in holders:
        await wait_for_holder(chat, holder)

    # Stopping an unsaved edit keeps the call that waited before it.
    stops_an_edit = any(stored.edit_position is not None for stored in stopped)
    if row.saved_by and not stops_an_edit:
        holders.add(row.saved_by)
    if (await row_or_404(chat)).saved_by in holders:
        async with holding(chat) as hold:
            row = await row_or_404(chat, with_state=True)
            if row.saved_by in holders:
                await give_up(builder, row, hold)


def _requests_to_stop(row: ChatRow, requests: list[ListedRequest]) -> list[ListedRequest]:
    """Return the holder's request, even if its hold has expired, and else the first that waits."""
    of_the_holder = [stored for stored in requests if stored.turn.holder == row.holder]
    if row.is_held:
        return of_the_holder
    waiting = [stored for stored in requests if stored.state is RequestState.WAITING]
    return of_the_holder + waiting[:1]


async def dismiss_turn(builder: Builder, chat: Chat, request_id: str) -> None:
    """Remove a turn that has ended, and abandon what it has left unfinished."""
    shown = await shown_turn_or_404(chat, request_id)
    turn = StoredTurn(chat, request_id, shown.turn.holder)
    if shown.state.is_under_way or not await turn.dismiss():
        raise ChatError(409, "This is still being answered. Stop it first.")
    if (await request_or_404(chat, request_id)).state_at_rest.is_open:
        async with holding(chat) as hold:
            stored = await request_or_404(chat, request_id, with_state=True)
            if stored.state_at_rest.is_open:
                await give_up(builder, stored.row, hold)


async def delete_unless_a_call_is_in_doubt(chat: Chat) -> None:
    """Delete the chat, or raise a 409 and stop nothing. Approvers have to learn of such a call."""
    is_deleted = False
    while not is_deleted:  # Again after each save, since a save can start a guarded tool.
        row = await row_or_404(chat)
        if row.has_a_call_in_doubt:
            words = "This chat cannot be deleted yet, since a tool is running or may have run."
            detail = "A guarded call is running, or may have run and waits for an approver."
            raise ChatError(409, words, detail)
        is_deleted = await delete_if_unchanged(chat, row.revision)


def arrival_lock(chat: Chat) -> OrderedLock:
    """Return the lock under which this process stores the chat's requests, in their order."""
    return state_of(chat.engine).lock("arrivals", chat.id_hash)


async def give_up(builder: Builder, row: ChatRow, hold: Hold) -> None:
    """Abandon the row's unfinished turn, if it has one."""
    if row.pending is None:
        return
    if builder.has_approvers and row.has_a_call_in_doubt:
        await close_open_requests(hold)  # Only an approver can tell what became of the call.
        return
    writer = Writer(hold, row)
    details = SaveDetails(
        pending=None,
        messages=[] if row.is_recorded else None,
        calls=ended_calls(writer, None),
        closes_open_requests=True,
    )

    async def write(data: bytes, _is_last: bool = True) -> None:
        await uninterrupted(writer.save(data, details))

    async def abandon() -> None:
        async with builder.block(ChatStore(hold.chat, row.state, write)) as tree:
            if not row.is_recorded:
                details.messages = await messages_in_the_state(tree)
            await abandon_turn(tree)

    with suppress(UnfitTurnError, asyncio.TimeoutError):
        await asyncio.wait_for(abandon(), _BUILD_SECONDS)
    if writer.is_unfinished:
        await write(packed(abandon_in_the_snapshot(row.state)))


def ended_calls(writer: Writer, unfinished_state: bytes | None) -> list[Json]:
    """Return the calls that have ended since the writer's last save."""
    earlier = writer.state if writer.is_unfinished else None
    return calls_without_api_keys(calls_ended_between(earlier, unfinished_state))
