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
from _state_persistence.errors import StateError
from _state_persistence.snapshots import snapshot
from _state_persistence.targets import Target, call_build

from .._approvals.steps import pending_if_unfinished
from .._database.chats import Chat, Json, Row, read_record, read_row
from .._database.migrations import open_engine
from .._database.writes import create_under_a_random_id, delete
from .._shared.loading import Load, restore_or_load
from .api_keys import calls_without_keys, error_without_keys, hide_keys, log_failure
from .checks import check_build, check_servable
from .errors import Refusal, as_http_errors
from .old_rows import messages_in_the_state

Build = Callable[..., Target | Awaitable[Target] | AbstractAsyncContextManager[Target]]
_NO_SESSION = "No such session."


@dataclass
class Service:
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
        """Yield a fresh target with the state loaded. Each error leaves this as a Refusal."""
        with as_http_errors():
            async with AsyncExitStack() as stack:
                try:
                    target = await stack.enter_async_context(self._building(chat.user))
                except Exception as error:
                    log_failure("build()", error)
                    raise StateError("build() failed. The server's log has the cause.") from None
                if not self._is_checked:
                    await self._check(target, chat.user)
                async with open_block(lambda: target, chat.conversation, state is None, store):
                    if state is not None:  # With allow_changes, since prompts get edited.
                        await restore_or_load(target, state, self.load, allow_changes=True)
                    yield target

    async def check_at_the_start(self) -> None:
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
        chat = await self.chat(secrets.token_urlsafe(32), user)
        async with self.built(chat, None) as target:
            check_servable(target)  # build() can differ from one user to the next.
            await create_under_a_random_id(chat, await snapshot(target))
        return chat.id

    async def read(self, chat: Chat) -> Json:
        messages = None
        while messages is None:  # Again, if the record was replaced between the two queries.
            row = await found(chat)
            if row.is_recorded:
                messages = await read_record(chat, row.revision)
            else:
                row, messages = await self._read_the_state(chat)
        if row.is_running:
            return {"messages": messages, "running": True}
        return with_pending({"messages": messages}, row.pending)

    async def _read_the_state(self, chat: Chat) -> tuple[Row, list[Json]]:
        async with self._reading_a_state:
            row = await found(chat, with_state=True)
            async with self.built(chat, row.state) as target:
                row.pending = pending_if_unfinished(target)
                return row, await messages_in_the_state(target)

    async def delete(self, chat: Chat) -> None:
        if not await delete(chat):
            raise Refusal(404, _NO_SESSION)


async def found(chat: Chat, *, with_state: bool = False, key: str | None = None) -> Row:
    if (row := await read_row(chat, with_state=with_state, key=key)) is None:
        raise Refusal(404, _NO_SESSION)
    return row


def with_pending(answer: Json, pending: list[Json] | None) -> Json:
    return {**answer, "pending": calls_without_keys(pending)} if pending else answer


async def _leave(entered: AsyncExitStack, error: BaseException | None) -> None:
    """It can neither hide the turn's error, nor fail a turn that is stored."""
    try:
        if error is None:
            await entered.aclose()
        else:
            await entered.__aexit__(type(error), error, error.__traceback__)
    except Exception as failure:
        log_failure("Leaving build()", failure)
