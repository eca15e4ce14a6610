"""The service's database and its build(), and the requests that take no turn."""

import asyncio
import secrets
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy.ext.asyncio import AsyncEngine

from _state_persistence.blocks import Store, open_block
from _state_persistence.documents import parse
from _state_persistence.errors import StateError, as_state_errors
from _state_persistence.snapshots import snapshot
from _state_persistence.targets import Target, call_build

from .._approvals.steps import pausing_agents, pending_if_unfinished
from .._database.chats import Chat, Json, Row, read_row
from .._database.migrations import open_engine
from .._database.records import read_record
from .._database.writes import create_under_a_random_id, delete
from .._shared.loading import Load, restore_or_load
from .._shared.states import unfinished_states
from .api_keys import calls_without_keys, error_without_keys, hide_keys, log_failure
from .checks import check_build, check_servable
from .errors import ChatError, UnfitTurnError, as_chat_errors, logged
from .states import messages_in_the_state

Build = Callable[..., Target | Awaitable[Target] | AbstractAsyncContextManager[Target]]
NO_SESSION = "No such session."
_BUILD_FAILED = "The session was left as it was: build() failed. The server's log has the cause."
_UNFIT_TURN = "The agent of this unfinished turn is gone or cannot pause. Stop it to free the chat."
_PUBLIC_FIELDS = ("source", "content", "cut_off", "images")


@dataclass(frozen=True)
class View:
    """What the person may see of a chat, at one moment."""

    messages: list[Json]  # Each has a source and a content, and may have cut_off and images.
    pending: list[Json]  # The calls that wait for a decision.
    running: bool
    version: int  # An edit has to name it.


@dataclass
class Service:
    """What the class Chats and the routes share: one build(), and one database."""

    build: Build
    database: AsyncEngine | str
    has_approvers: bool = False
    load: Load | None = None
    _is_checked: bool = False
    _own_engine: AsyncEngine | None = None
    _opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    # To read a long state blocks the event loop, so other work gets a turn between two of them.
    _reading_a_state: asyncio.Lock = field(default_factory=asyncio.Lock)

    # ---- The database ----

    async def engine(self) -> AsyncEngine:
        if not isinstance(self.database, str):
            return self.database
        async with self._opening:  # An app that is mounted within another has no start.
            self._own_engine = self._own_engine or await open_engine(self.database)
            return self._own_engine

    async def close(self) -> None:
        if engine := self._own_engine:
            self._own_engine = None
            await engine.dispose()

    async def chat(self, id: str, user: str | None) -> Chat:
        return Chat(await self.engine(), id, user)

    # ---- The target ----

    @asynccontextmanager
    async def built(
        self, chat: Chat, state: bytes | None, store: Store | None = None
    ) -> AsyncIterator[Target]:
        """Yield a fresh target with the state loaded. Each error leaves this as a ChatError."""
        with as_chat_errors():
            async with AsyncExitStack() as stack:
                try:
                    target = await stack.enter_async_context(self._building(chat.user))
                except Exception as error:
                    raise logged(ChatError(500, _BUILD_FAILED), "build()", error) from error
                if not self._is_checked:
                    await self._check(target, chat.user)
                async with open_block(lambda: target, chat.conversation, state is None, store):
                    if state is not None:
                        await self._load(target, state)
                    yield target

    async def _load(self, target: Target, state: bytes) -> None:
        try:  # With allow_changes, since prompts get edited.
            await restore_or_load(target, state, self.load, allow_changes=True)
        except StateError as error:
            if _lacks_the_agent_that_paused(target, state):
                raise UnfitTurnError(409, _UNFIT_TURN) from error
            raise

    async def check_at_the_start(self) -> None:
        """Refuse a build() that cannot be served."""
        if self._is_checked:
            return
        try:
            async with self._building(None) as target:
                await self._check(target, None)
        except Exception as error:  # The server would log it, and it can hold a key.
            report = traceback.format_exc()
            if error_without_keys(report) == report:
                raise
            raise StateError(error_without_keys(f"build() failed: {error!r}")) from None

    async def _check(self, target: Target, user: str | None) -> None:
        async with self._building(user) as other:
            await check_build(target, other)
        self._is_checked = True

    @asynccontextmanager
    async def _building(self, user: str | None) -> AsyncIterator[Target]:
        """Call build(). If it is a context manager, the block is within it."""
        entered = AsyncExitStack()

        async def build() -> Any:
            made: Any = self.build() if user is None else self.build(user)
            if isinstance(made, AbstractAsyncContextManager) and not hasattr(made, "save_state"):
                return await entered.enter_async_context(made)
            return await made if isinstance(made, Awaitable) else made

        try:
            # call_build() has the words for a build that is no function.
            hide_keys(target := await call_build(build if callable(self.build) else self.build))
            yield target
        except BaseException as error:
            await _leave(entered, error)
            raise
        await _leave(entered, None)

    # ---- Requests ----

    async def create(self, user: str | None) -> str:
        """Store an empty chat under a random id, and return that id."""
        chat = await self.chat(secrets.token_urlsafe(32), user)
        async with self.empty_state(chat) as state:
            await create_under_a_random_id(chat, state)
        return chat.id

    @asynccontextmanager
    async def empty_state(self, chat: Chat) -> AsyncIterator[bytes]:
        """Yield the snapshot of a fresh target, to be stored before its build() is left."""
        async with self.built(chat, None) as target:
            check_servable(target)  # build() can differ from one user to the next.
            yield await snapshot(target)

    async def view(self, chat: Chat) -> View:
        """Return what the person may see of the chat. This does not wait for a turn."""
        messages = None
        while messages is None:  # Again, if the record was replaced between the two queries.
            row = await found(chat)
            if not row.is_recorded:
                row, messages = await self._read_the_state(chat)
            elif saves := await read_record(chat, row.revision):
                messages = [_public(message) for save in saves for message in save.messages]
        pending = [] if row.is_running else row.pending  # A call that runs looks like one.
        return View(messages, calls_without_keys(pending or []), bool(row.is_running), row.revision)

    async def _read_the_state(self, chat: Chat) -> tuple[Row, list[Json]]:
        async with self._reading_a_state:
            row = await found(chat, with_state=True)
            async with self.built(chat, row.state) as target:
                row.pending = pending_if_unfinished(target)
                return row, await messages_in_the_state(target)

    async def delete(self, chat: Chat) -> None:
        if not await delete(chat):
            raise ChatError(404, NO_SESSION)


async def found(chat: Chat, *, with_state: bool = False, key: str | None = None) -> Row:
    """Return the chat's row, or raise a 404."""
    if (row := await read_row(chat, with_state=with_state, key=key)) is None:
        raise ChatError(404, NO_SESSION)
    return row


def _public(message: Json) -> Json:
    return {name: message[name] for name in _PUBLIC_FIELDS if name in message}


def _lacks_the_agent_that_paused(target: Target, state: bytes) -> bool:
    can_pause = {"" if agent is target else agent.name for agent in pausing_agents(target)}
    with as_state_errors("the state is malformed"):
        return not unfinished_states(parse(state)[0]).keys() <= can_pause


async def _leave(entered: AsyncExitStack, error: BaseException | None) -> None:
    """Leave a build() that is a context manager. Its own error is only logged."""
    try:
        if error is None:
            await entered.aclose()
        else:
            await entered.__aexit__(type(error), error, error.__traceback__)
    except Exception as failure:
        log_failure("Leaving build()", failure)
