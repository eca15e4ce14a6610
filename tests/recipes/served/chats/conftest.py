import pytest
from slow_turns import Slow

from recipes.chats import Chats


@pytest.fixture
async def slow():
    return Slow()


@pytest.fixture
async def workers(engines, slow):
    async with Chats(slow.build, engines[0]) as one, Chats(slow.build, engines[1]) as two:
        yield one, two
        slow.gate.set()


@pytest.fixture
async def desks(engines, desk):
    async with Chats(desk.clerk, engines[0]) as one, Chats(desk.clerk, engines[1]) as two:
        yield one, two
        desk.gate.set()
