"""Each store, as a function of build and a conversation's name."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from support import (
    agent,
    talked,
)

from recipes.checkpoints import checkpointed
from state_persistence import session


@asynccontextmanager
async def in_a_database(build, name, **options):
    database = pytest.importorskip("recipes.database", reason='install ".[web]"')
    engine = await database.open_database("sqlite:///sessions.db")
    try:
        async with database.db_session(build, engine, name, **options) as target:
            yield target
    finally:
        await engine.dispose()


every_store = pytest.mark.parametrize("store", [session, checkpointed, in_a_database])


async def checkpointed_turn(text, folder="chat", **options):
    async with checkpointed(agent, folder, **options) as assistant:
        await asyncio.sleep(0.005)  # Time for a rival to load the same state, if it could.
        await talked(assistant, text)


async def file_turn(text, path="chat.json"):
    async with session(agent, path) as assistant:
        await asyncio.sleep(0.005)  # Time for a rival to load the same state, if it could.
        await assistant.run(task=text)
