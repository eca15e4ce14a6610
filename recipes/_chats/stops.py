"""Stop a chat's turn, on whichever worker it runs."""

from typing import NoReturn

from _state_persistence.snapshots import snapshot

from .._approvals.decisions import abandon_in_the_snapshot, abandon_turn
from .._database.chats import Chat, Json, Row
from .._database.holds import Hold, holding, stop_holder
from .._database.writes import OvertakenError, Served, Writer, close_open_keys
from .errors import ChatError, UnfitTurnError, as_chat_error
from .service import Service, found
from .states import messages_in_the_state

STOPPED = "The turn was stopped."


async def stop_turn(service: Service, chat: Chat, row: Row) -> None:
    """End the turn that runs or is unfinished in this row, and never a later one."""
    ours = {row.holder, row.saved_by} - {None}
    if row.holder:
        await stop_holder(chat, row.holder)
    if (await found(chat)).saved_by in ours:
        async with holding(chat) as hold:
            if (row := await found(chat, with_state=True)).saved_by in ours:
                await _give_up(service, chat, row, hold)


async def end_a_stopped_turn(service: Service, chat: Chat, hold: Hold) -> NoReturn:
    """Abandon what the turn has stored, if the chat is still its own, and raise its answer."""
    row = await found(chat, with_state=True)
    if row.holder != hold.holder:
        raise as_chat_error(OvertakenError())
    await _give_up(service, chat, row, hold)
    raise ChatError(409, STOPPED)


async def _give_up(service: Service, chat: Chat, row: Row, hold: Hold) -> None:
    """Abandon the row's unfinished turn, if it has one."""
    if row.pending is None:
        return
    if service.has_approvers and any(call["may_have_run"] for call in row.pending):
        return await close_open_keys(hold)  # Only they can tell what became of that call.
    writer = Writer(chat, row, hold)
    try:
        async with service.built(chat, row.state) as target:
            earlier = [] if row.is_recorded else await messages_in_the_state(target)
            await abandon_turn(target)
            await writer.save(await snapshot(target), None, Served(earlier, gives_up=True))
    except UnfitTurnError:
        news: list[Json] | None = [] if row.is_recorded else None
        await writer.save_a_block(abandon_in_the_snapshot(row.state), None, news, is_last=True)
