"""Stop a chat's turn, on whichever worker it runs."""

from typing import NoReturn

from _state_persistence.saved_tree import Json

from .._approvals.unfinished_turn import abandon_in_the_snapshot, abandon_turn
from .._database.holds import Hold, holding, stop_holder
from .._database.reads import Chat, ChatRow
from .._database.writes import ChatStore, OvertakenError, SaveDetails, Writer, close_open_keys
from .builder import Builder
from .chat_errors import ChatError, UnfitTurnError, as_chat_error, found
from .public_state import messages_in_the_state

STOPPED = "The turn was stopped."


async def stop_turn(builder: Builder, chat: Chat, row: ChatRow) -> None:
    """End the turn that runs or is unfinished in this row, and never a later one."""
    ours = {row.holder, row.saved_by} - {None}
    if row.holder:
        await stop_holder(chat, row.holder)
    if (await found(chat)).saved_by in ours:
        async with holding(chat) as hold:
            if (row := await found(chat, with_state=True)).saved_by in ours:
                await _give_up(builder, chat, row, hold)


async def end_a_stopped_turn(builder: Builder, chat: Chat, hold: Hold) -> NoReturn:
    """Abandon what the turn has stored, if the chat is still its own, and raise its answer."""
    row = await found(chat, with_state=True)
    if row.holder != hold.holder:
        raise as_chat_error(OvertakenError())
    await _give_up(builder, chat, row, hold)
    raise ChatError(409, STOPPED)


async def _give_up(builder: Builder, chat: Chat, row: ChatRow, hold: Hold) -> None:
    """Abandon the row's unfinished turn, if it has one."""
    if row.pending is None:
        return
    if builder.has_approvers and any(call["may_have_run"] for call in row.pending):
        return await close_open_keys(hold)  # Only they can tell what became of that call.
    writer, outcome = Writer(chat, row, hold), SaveDetails(gives_up=True)

    async def write(data: bytes, _is_last: bool) -> None:
        await writer.save(data, None, outcome)

    try:
        async with builder.block(ChatStore(chat, row.state, write)) as tree:
            outcome.messages = [] if row.is_recorded else await messages_in_the_state(tree)
            await abandon_turn(tree)
    except UnfitTurnError:
        news: list[Json] | None = [] if row.is_recorded else None
        await writer.save_a_block(abandon_in_the_snapshot(row.state), None, news, is_last=True)
