"""The messages with which build() begins a model's context are never shown to the person."""

import json

import pytest
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import UserMessage
from serving import turn_of, viewed
from support import agent, talked

from recipes.chats import Chats
from recipes.database import db_read, db_session, db_write
from state_persistence import restore, snapshot


def with_examples(*texts):
    examples = [UserMessage(source="user", content=text) for text in texts]
    return agent(model_context=UnboundedChatCompletionContext(examples))


async def imported(engine, data, build):
    """Return what the person has said in the chat, by its view."""
    await db_write(engine, "c", data)
    async with Chats(build, engine) as chats:
        return [line for line in await viewed(chats) if line.startswith("user: ")]


@pytest.mark.parametrize("now", [[], ["Edited."], ["Secret 1.", "Edited.", "Added."]])
@pytest.mark.parametrize("has_gone_on", [False, True])
async def test_initial_messages_that_were_edited_are_not_shown(engines, now, has_gone_on):
    data = await snapshot(await talked(with_examples("Secret 1.", "Secret 2."), "Hi."))
    if has_gone_on:
        await restore(target := with_examples(*now), data)
        data = await snapshot(await talked(target, "More."))
    said = await imported(engines[0], data, lambda: with_examples(*now))
    assert said == ["user: Hi."] + ["user: More."] * has_gone_on


async def test_a_context_that_was_cleared_hides_none_of_the_persons_messages(engines):
    await restore(target := with_examples("Secret."), await snapshot(with_examples("Secret.")))
    await target.model_context.clear()
    data = await snapshot(await talked(target, "Hi."))
    assert await imported(engines[0], data, with_examples) == ["user: Hi."]


async def without_the_number():
    """A snapshot as the earlier versions wrote it."""
    document = json.loads(await snapshot(await talked(with_examples("Secret."), "Hi.")))
    document["state_persistence"]["setup"][0].pop("initial_messages", None)
    return json.dumps(document).encode()


async def test_an_earlier_snapshot_gets_the_number_at_its_next_turn(engines):
    await db_write(engines[0], "c", await without_the_number())
    async with Chats(lambda: with_examples("Secret."), engines[0]) as chats:
        await turn_of(chats.send("c", "More."))
    said = await imported(engines[0], await db_read(engines[0], "c"), with_examples)
    assert said == ["user: Hi.", "user: More."]


async def test_a_block_that_only_looks_at_an_earlier_snapshot_does_not_change_it(engines):
    await db_write(engines[0], "c", data := await without_the_number())
    async with db_session(lambda: with_examples("Secret."), engines[0], "c"):
        pass
    assert json.loads(await db_read(engines[0], "c")) == json.loads(data)
