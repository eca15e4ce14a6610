"""Stop or dismiss a chat's turn, on whichever worker it runs, and abandon what it has left."""

import asyncio
from contextlib import suppress

from _state_persistence.autogen_internals.stopping import uninterrupted
from _state_persistence.saved_tree import Json

from .._approvals.unfinished_turn import abandon_in_the_snapshot, abandon_turn, calls_ended_between
from .._database.engine_state import state_of
from .._database.holds import Hold, holding, wait_for_holder
from .._database.ordered_lock import OrderedLock
from .._database.reads import Chat, ChatRow
from .._database.stored_turns import StoredTurn
from .._database.writes import ChatStore, SaveDetails, Writer, close_open_keys
from .builder import Builder
from .chat_errors import ChatError, UnfitTurnError, no_such_turn, row_or_404, turns_or_404
from .public_state import messages_in_the_state
from .redaction import calls_without_keys
from .view import is_shown

_BUILD_SECONDS = 5  # Then a turn is abandoned without an agent, since build() may hang.


async def stop_turn(builder: Builder, chat: Chat) -> None:
    """End the turn that runs, waits first or is unfinished now, and never a later one."""
    await asyncio.sleep(0)  # A request that has just been started takes its place first.
    async with arrivals(chat).acquired():
        row, *_ = rows = await turns_or_404(chat)
    turns = [each for each in rows if each.turn_id and each.turn_holder == row.holder]
    if not row.is_running:  # No turn has the chat, though a dead worker's hold may be left.
        turns += [each for each in rows if each.is_live][:1]
    for turn in turns:
        await StoredTurn(chat, str(turn.turn_id), str(turn.turn_holder)).stop()
    ours = {row.holder, *(turn.turn_holder for turn in turns)} - {None}
    for holder in ours:
        await wait_for_holder(chat, str(holder))
    is_an_edit = any(each.edit_position is not None for each in turns)
    if row.saved_by and not is_an_edit:  # One that has saved nothing leaves the chat as it was.
        ours.add(row.saved_by)
    if (await row_or_404(chat)).saved_by in ours:
        async with holding(chat) as hold:
            if (row := await row_or_404(chat, with_state=True)).saved_by in ours:
                await give_up(builder, row, hold)


async def dismiss_turn(builder: Builder, chat: Chat, id: str) -> None:
    """Remove a turn that has ended, and abandon what it has left unfinished."""
    row = await shown_turn(chat, id)
    if row.turn_is_running or not await StoredTurn(chat, id, str(row.turn_holder)).dismiss():
        raise ChatError(409, "This is still being answered. Stop it first.")
    if (await row_or_404(chat, turn=id)).key_status == "open":
        async with holding(chat) as hold:
            if (row := await row_or_404(chat, with_state=True, turn=id)).key_status == "open":
                await give_up(builder, row, hold)


async def shown_turn(chat: Chat, id: str) -> ChatRow:
    """Return the row of one of the view's turns, or raise a 404."""
    for row in await turns_or_404(chat):
        if row.turn_id == id and is_shown(row):
            return row
    raise no_such_turn()


def arrivals(chat: Chat) -> OrderedLock:
    """Return the queue in which this process stores the chat's requests, in their order."""
    return state_of(chat.engine).lock("arrivals", chat.id_hash)


async def give_up(builder: Builder, row: ChatRow, hold: Hold) -> None:
    """Abandon the row's unfinished turn, if it has one."""
    if row.pending is None:
        return
    if builder.has_approvers and any(call["may_have_run"] for call in row.pending):
        return await close_open_keys(hold)  # Only they can tell what became of that call.
    writer = Writer(hold, row)
    calls = ended_calls(writer, None)
    details = SaveDetails(None, [] if row.is_recorded else None, calls, gives_up=True)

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
        await write(abandon_in_the_snapshot(row.state))


def ended_calls(writer: Writer, unfinished_state: bytes | None) -> list[Json]:
    """Return the calls that have ended since the writer's last save."""
    earlier = writer.state if writer.is_unfinished else None
    return calls_without_keys(calls_ended_between(earlier, unfinished_state))
