"""A block within a block of the same conversation is refused, where it would wait forever."""

import asyncio
import os

import pytest
from support import agent, talked, team, user_texts

from recipes.checkpoints import checkpointed, run_turns
from state_persistence import StateError, session

NESTED = "this task already has a block open on .*chat"
stores = pytest.mark.parametrize("store", [session, checkpointed])


async def turn(store, path, text):
    async with store(agent, path) as target:
        return await user_texts(await talked(target, text))


@stores
async def test_a_nested_block_is_refused_and_the_outer_one_goes_on(store):
    async def nest():
        async with store(agent, "chat") as outer:
            for spelling in ("chat", os.path.abspath("chat")):
                with pytest.raises(StateError, match=NESTED):
                    await turn(store, spelling, "Inner.")
            await turn(store, "other", "Elsewhere.")
            await talked(outer, "Outer.")
        return await turn(store, "chat", "Later.")

    assert await asyncio.wait_for(nest(), 30) == ["Outer.", "Later."]


@stores
async def test_a_task_that_the_block_starts_waits_for_its_turn(store):
    async with store(agent, "chat") as outer:
        child = asyncio.create_task(turn(store, "chat", "Child."))
        done, _ = await asyncio.wait([child], timeout=0.1)
        await talked(outer, "Outer.")
    assert not done and await child == ["Outer.", "Child."]


async def test_run_turns_within_a_block_of_its_folder_is_refused():
    async def nest():
        async with checkpointed(lambda: team(max_turns=1), "chat"):
            await anext(run_turns(lambda: team(max_turns=1), "chat", "Begin."))

    with pytest.raises(StateError, match=NESTED):
        await asyncio.wait_for(nest(), 30)
