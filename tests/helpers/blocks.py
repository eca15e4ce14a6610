"""Each store, as a function of build and a conversation's name."""

from contextlib import asynccontextmanager

import pytest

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
