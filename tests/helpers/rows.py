"""Turns on a row of a database."""

import asyncio

from support import agent, talked, user_texts

from recipes.database import db_session


async def turn(engine, text, id="chat", build=agent):
    async with db_session(build, engine, id) as target:
        await asyncio.sleep(0.005)  # Time for a rival to load the same state, if it could.
        await talked(target, text)


async def said(engine, id="chat"):
    async with db_session(agent, engine, id, allow_changes=True) as target:
        return await user_texts(target)
