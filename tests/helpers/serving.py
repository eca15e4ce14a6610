"""The web service within the test's own process, and agents that follow a script."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from autogen_core import FunctionCall
from fastapi import Header, HTTPException
from stateful import full_agent
from support import FakeModel, result
from workers import client_of

from recipes.chats import ChatError
from recipes.web_service import create_service, open_database


class Script(FakeModel):
    """Gives its replies in turn, each text as one chunk. A pair is a thought and a tool's name."""

    def __init__(self, *replies):
        super().__init__()
        self.replies = iter(replies)

    async def create(self, messages, **options):
        if isinstance(reply := next(self.replies), str):
            return result(reply)
        thought, *tools = reply
        arguments = '{"task": "Secret task.", "city": "Oslo"}'
        return result([FunctionCall(tool, arguments, tool) for tool in tools], thought)

    async def create_stream(self, messages, **options):
        reply = await self.create(messages)
        if isinstance(reply.content, str):
            yield reply.content
        yield reply


def speaker(name, *replies, **options):
    return full_agent(name, Script(*replies), model_client_stream=True, **options)


@asynccontextmanager
async def serving(build, engine=None, **options):
    own = None if engine else await open_database("sqlite:///:memory:")
    app = create_service(build, engine or own, **options)
    try:
        async with app.router.lifespan_context(app), client_of(app) as client:
            yield client
    finally:
        if own:
            await own.dispose()


async def turn_of(events):
    """Read a turn of Chats to its end, and return its answer."""
    *_, done = [event async for event in events]
    assert done.name == "done"
    return done.data


async def refusal_of(events):
    with pytest.raises(ChatError) as caught:
        await turn_of(events)
    return caught.value


async def viewed(chats, id="c", **options):
    return lines((await chats.view(id, **options)).messages)


async def new(client):
    return f"/sessions/{(await client.post('/sessions')).json()['id']}"


async def say(client, chat, text="Hi.", **headers):
    return await client.post(f"{chat}/messages", json={"content": text}, headers=headers)


def lines(rows):
    return [f"{row['source']}: {row['content']}" for row in rows]


async def listed(client, chat):
    return lines((await client.get(chat)).json()["messages"])


def key(text):
    return {"Idempotency-Key": text}


def staff(role: str = Header("")):
    if role != "staff":
        raise HTTPException(403)


async def decide(client, chat, *ids, approve=True, reason=None, **headers):
    decisions = [{"id": id, "approve": approve, "reason": reason} for id in ids]
    return await client.post(f"{chat}/decisions", json={"decisions": decisions}, headers=headers)


async def waiting(client, task="refund:A1", **headers):
    """A new chat, and the ids of the calls that wait in it."""
    answer = await say(client, chat := await new(client), task, **headers)
    return chat, *[call["id"] for call in answer.json()["pending"]]


async def view_with(chats, *statuses, id="c", **options):
    """Wait until the chat's turns have these statuses, and return that view."""
    for _ in range(3000):
        view = await chats.view(id, **options)
        if view and tuple(turn.status for turn in view.turns) == statuses:
            return view
        await asyncio.sleep(0.01)
    pytest.fail(f"the view stayed {view}")
