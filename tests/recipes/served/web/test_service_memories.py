"""A served chat gets the current facts of build(), and no deploy erases its own."""

import logging
from functools import partial

from autogen_core.memory import ListMemory
from serving import Script, new, say, serving
from stateful import fact, notes
from support import FakeModel, agent

from recipes.change_team import carry_over
from recipes.chats import Chats
from recipes.long_history import RecentTurns

URL = "sqlite:///sessions.db"


def noting(name=None):
    """Return an agent that adds a fact to its memory at each turn."""
    memory = notes(name=name)

    async def note() -> str:
        await memory.add(fact("Tea."))
        return str(len(memory.content))

    return agent(model=Script((None, "note")), tools=[note], memory=[memory])


async def test_each_turn_sends_the_facts_that_are_in_the_table():
    def build():
        return agent("a", model, memory=[ListMemory(None, table)], model_context=RecentTurns(9))

    model, table = FakeModel(), [fact("Tea.")]
    async with serving(build) as client:
        chat = await new(client)
        for texts in (["Tea."], ["Milk."], []):
            table[:] = map(fact, texts)
            assert (await say(client, chat)).status_code == 200
            assert [each for each in ("Tea.", "Milk.") if each in str(model.requests[-1])] == texts


async def test_a_deploy_that_names_a_memory_is_refused_until_load_moves_it(caplog):
    async with serving(noting, URL) as client:
        assert (await say(client, chat := await new(client))).json()["reply"] == "1"
    async with serving(lambda: noting("profile"), URL) as client:
        refused = await say(client, chat)
    assert refused.status_code == 500 and "no place for the saved memory" in caplog.text

    load = partial(carry_over, renamed={"default_list_memory": "profile"})
    async with serving(lambda: noting("profile"), URL, load=load) as client:
        assert (await say(client, chat)).json()["reply"] == "2"
    async with serving(agent, URL, load=carry_over) as client:
        assert (await say(client, chat)).status_code == 200
    logged = [text for _, level, text in caplog.record_tuples if level == logging.WARNING]
    assert [text.partition(": ")[2] for text in logged] == [
        "memory default_list_memory of assistant was renamed to profile",
        "memory profile of assistant was dropped",
    ]


async def test_an_edit_starts_from_an_earlier_turn_with_the_facts_of_now():
    def build():
        built.append(memory := notes(*table))
        return agent(memory=[memory])

    async def facts_in(turn):
        async for _ in turn:
            pass
        return [each.content for each in built[-1].content]

    built, table = [], ["Tea."]
    async with Chats(build, URL) as chats:
        assert await facts_in(chats.send("chat", "One.")) == ["Tea."]
        await facts_in(chats.send("chat", "Two."))
        table, version = ["Milk."], (await chats.view("chat")).version
        edit = chats.send("chat", "Again.", replaces=2, version=version)
        assert await facts_in(edit) == ["Milk."]
        table = ["Soda."]
        assert await facts_in(chats.send("chat", "Three.")) == ["Soda."]
