"""Logs of messages, and what an agent makes of them."""

import ast

import pytest
from autogen_agentchat.messages import TextMessage

from recipes.message_log import read_log, record
from recipes.replay import replay
from state_persistence import StateError


async def log(*texts, db="log.db", conversation="chat"):
    async def stream():
        for text in texts:
            yield TextMessage(source="user", content=text)

    async for _ in record(stream(), db, conversation):
        pass


def texts(db="log.db", conversation="chat"):
    return [row["content"] for row in read_log(db, conversation)]


async def history(target):
    return [(m.type, m.source, m.content) for m in await target.model_context.get_messages()]


async def dumps(target, task="Hello."):
    return [message.dump() for message in (await target.run(task=task)).messages]


async def replay_in_doubt(target, rows, cause):
    """Expect a refusal that changes nothing. Then replay with the argument that it ends in."""
    before = await target.save_state()
    with pytest.raises(StateError, match=cause) as caught:
        await replay(target, rows)
    assert await target.save_state() == before
    await replay(target, rows, accept=ast.literal_eval(str(caught.value).rpartition("accept=")[2]))
