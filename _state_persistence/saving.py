"""Put a target's whole conversation into one document."""

from typing import Any

from autogen_agentchat.messages import MultiModalMessage, TextMessage
from autogen_agentchat.teams import BaseGroupChat

from .autogen_internals.teams import is_running, message_factory_of, thread_of
from .custom import saves_full_state
from .documents import EXTRAS_FIELD, Json, with_metadata
from .errors import StateError
from .pairs import state_of
from .parts import Part
from .setups import setup_of
from .states import check_state


async def document_of(part: Part) -> Json:
    """Return AutoGen's state of the part, with the extras and the setups at every depth."""
    check_idle(part)
    state = await whole_state_of(part)
    check_state(part.name, state, like=state)
    for each in part.with_members():
        if isinstance(each.target, BaseGroupChat):
            await _check_thread(each.target)
    return with_metadata(state, list(map(setup_of, part.with_members())))


async def whole_state_of(part: Part) -> Json:
    """Return AutoGen's state of the part, with its own extras and those of its members."""
    state = dict(await part.target.save_state())
    await _add_extras(part, state, is_found=True)
    return state


async def save_extras(part: Part) -> dict[str, Any]:
    """Return the part's extras by label. An agent or a team among them is a document."""
    return {
        label: await (document_of(extra) if isinstance(extra, Part) else extra.save())
        for label, extra in part.extras.items()
    }


def check_idle(outermost: Part) -> None:
    for part in outermost.with_all_within():
        if isinstance(part.target, BaseGroupChat) and is_running(part.target):
            raise StateError(f"{part.name} is running. Wait until its run has ended.")


async def _add_extras(part: Part, state: Json, is_found: bool) -> None:
    # The classes of full_state have added theirs already.
    if part.extras and EXTRAS_FIELD not in state and not saves_full_state(part.target):
        if not is_found:
            raise StateError(
                f"{part.name} cannot be saved whole, as the state around it has a shape of its "
                "own. In that class's save_state, keep the keys that super().save_state() gives."
            )
        state[EXTRAS_FIELD] = await save_extras(part)
    for member in part.members:
        inner = state_of(member, part, state)
        await _add_extras(member, inner, is_found=bool(inner))


async def _check_thread(team: BaseGroupChat) -> None:
    """Refuse a team's message that would read back changed, as a field with an alias can."""
    for message in await thread_of(team):
        if type(message) in (TextMessage, MultiModalMessage):
            continue  # These always read back, and to encode an image again is slow.
        dump = message.dump()
        read_back = message_factory_of(team).create(dump)
        # One match is enough. Equal sets can dump in two orders, and images have no ==.
        if read_back != message and read_back.dump() != dump:
            raise ValueError(f"a {dump['type']} does not read back equal")
