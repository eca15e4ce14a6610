"""The boundary of what a block watches in a class of the user's own."""

import asyncio
import os
import queue
import sys
import threading
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from types import SimpleNamespace
from typing import Generic, TypeVar

import httpx
import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_core.models import SystemMessage
from autogen_core.tools import BaseTool
from desk import Desk
from pydantic import BaseModel
from stateful import Basket, Diary, Stateless, Task, fact, notes
from stuck import calling
from support import FakeModel, Notebook, agent, blocks, run_block, talked, team

from recipes import approvals
from state_persistence import StateError, save, session, snapshot


class Own(AssistantAgent):
    def __init__(self, **attributes):
        super().__init__("own", FakeModel())
        vars(self).update(attributes)


class Cart:
    def __init__(self, inner=None):
        self.items, self.inner = [], inner


class Slotted:
    __slots__ = ("items", "unset")

    def __init__(self):
        self.items = []


class Typed(Cart, Generic[TypeVar("Item")]):
    pass


@dataclass
class Order:
    cart: Cart = field(default_factory=Cart)


class Private(BaseModel):
    _items: list = []


class Log(BaseTool):
    """Keeps each task in a list, and returns the list."""

    def __init__(self, name="log", **attributes):
        super().__init__(Task, str, name, "Keeps tasks.")
        self.items = []
        vars(self).update(attributes)

    async def run(self, args, cancellation_token):
        self.items.append(args.task)
        return str(self.items)


def chain(length):
    first = last = Cart()
    for _ in range(length):
        last.inner = Cart()
        last = last.inner
    first.find_last = lambda: last
    return first


# ---- What is watched ----

CHANGES = {
    "plain class": (Cart, lambda cart: cart.items),
    "slots": (Slotted, lambda cart: cart.items),
    "generic": (Typed, lambda cart: cart.items),
    "within a dataclass": (Order, lambda order: order.cart.items),
    "within containers": (lambda: {"a": [Cart()]}, lambda data: data["a"][0].items),
    "private field": (Private, lambda model: model._items),
    "a tool that no agent has": (Log, lambda log: log.items),
    "deeper than the stack": (lambda: chain(5_000), lambda first: first.find_last().items),
}


@pytest.mark.parametrize(("make", "list_within"), CHANGES.values(), ids=CHANGES)
async def test_a_change_within_an_object_of_ones_own_is_refused(make, list_within):
    with pytest.raises(StateError, match="own has changed its data,"):
        async with session(lambda: Own(data=make()), "chat") as own:
            list_within(own.data).append("tea")


async def test_a_private_boolean_is_watched():
    with pytest.raises(StateError, match="own has changed its _done,"):
        async with session(lambda: Own(_done=False), "chat") as own:
            own._done = True


async def test_a_sub_agent_that_is_made_on_first_use_is_refused():
    with pytest.raises(StateError, match="own has changed its helper,"):
        async with session(lambda: Own(helper=None), "chat") as own:
            own.helper = agent("helper")


async def test_a_list_in_a_tool_is_refused():
    with pytest.raises(StateError, match="a's tool log has changed its items,.* class Log a"):
        async with session(lambda: calling("log", tools=[Log()]), "chat") as target:
            await talked(target)


async def test_a_list_in_a_workbench_that_says_it_keeps_nothing_is_refused():
    with pytest.raises(StateError, match="a's workbench Stateless has changed its items,"):
        async with session(lambda: calling("add", workbench=Stateless()), "chat") as target:
            await talked(target)


async def test_a_tool_that_holds_an_unsaved_agent_is_refused_before_the_run():
    with pytest.raises(StateError, match="tool log holds helper in inner, and nothing saves"):
        async with session(lambda: agent(tools=[Log(inner=agent("helper"))]), "chat"):
            pytest.fail("the block must not run")


async def test_a_change_stops_the_further_run_of_a_chat_loop():
    with pytest.raises(StateError, match="own has changed its visits,"):
        async with session(lambda: Own(visits=0), "chat") as own:
            await talked(own)
            own.visits += 1
            await talked(own)
            pytest.fail("the second run must not start")


async def test_a_class_in_the_objects_own_package_is_watched_also_if_that_is_installed(monkeypatch):
    package = Path("site-packages", "shop_app")
    package.mkdir(parents=True)
    (package / "carts.py").write_text("class Cart:\n    total = 0\n")
    source = "import autogen_agentchat.agents as a\nclass Clerk(a.AssistantAgent): pass\n"
    (package / "clerks.py").write_text(source)
    monkeypatch.syspath_prepend(package.parent.resolve())
    from shop_app import carts, clerks

    clerk = clerks.Clerk("clerk", FakeModel())
    clerk.cart = carts.Cart()
    with pytest.raises(StateError, match="clerk has changed its cart,"):
        async with session(lambda: clerk, "chat"):
            clerk.cart.total = 1
    del sys.modules["shop_app"]


# ---- What is not watched ----


class OwnQueue(queue.Queue):
    pass


class Answering:
    def __getattr__(self, name):
        raise RuntimeError("a proxy must not be asked")


async def test_objects_of_libraries_are_not_looked_into():
    client, jobs, cart = httpx.Client(), OwnQueue(), Cart()
    within = Cart(SimpleNamespace(model=FakeModel()))
    own = Own(client=client, jobs=jobs, read=lambda: cart, within=within, proxy=Answering())
    async with session(lambda: own, "chat"):
        client.close()
        jobs.put("job")
        cart.items.append("tea")
        within.lock = threading.Lock()
        within.inner.model.requests.append("request")
    assert os.path.isfile("chat")


async def test_a_tool_may_hold_a_memory_that_its_agent_saves():
    memory = notes()
    async with session(lambda: agent(memory=[memory], tools=[Log(memory=memory)]), "chat"):
        await memory.add(fact("Ann is vegan."))
    assert "Ann is vegan." in Path("chat").read_text("utf-8")


async def test_the_tools_of_a_workbench_that_saves_itself_are_its_own_matter():
    basket = Basket()
    basket._tools = [log := Log()]
    async with session(lambda: agent(workbench=basket), "chat"):
        log.items.append("tea")
    assert os.path.isfile("chat")


async def test_a_nested_class_may_name_what_it_does_not_save():
    cart = type("Cache", (Cart,), {"not_saved": ("items",)})()
    async with session(lambda: Own(cart=cart), "chat"):
        cart.items.append("tea")
    assert os.path.isfile("chat")


# ---- A prompt that the agent changes ----


class Moody(Own):
    def on_messages_stream(self, *arguments):
        self._system_messages = [SystemMessage(content=self._system_messages[0].content + " More.")]
        return super().on_messages_stream(*arguments)


class SavedMoody(Moody):
    async def save_state(self):
        return {**await super().save_state(), "prompt": self._system_messages[0].content}

    async def load_state(self, state):
        await super().load_state(state)
        self._system_messages = [SystemMessage(content=state["prompt"])]


async def prompt_after_two_blocks(kind):
    for _ in range(2):
        async with session(kind, "chat") as moody:
            await talked(moody)
    return moody._system_messages[0].content


async def test_a_prompt_that_the_agent_changes_is_refused():
    with pytest.raises(StateError, match="own has changed its _system_messages,"):
        await prompt_after_two_blocks(Moody)


async def test_such_a_prompt_resumes_if_the_class_saves_it():
    assert (await prompt_after_two_blocks(SavedMoody)).count("More.") == 2


async def test_such_a_prompt_starts_afresh_if_it_is_in_not_saved():
    kind = type("Forgetful", (Moody,), {"not_saved": ("_system_messages",)})
    assert (await prompt_after_two_blocks(kind)).count("More.") == 1


# ---- An object that several chats have ----


def with_tool(tool):
    return lambda: agent(tools=[tool])


@pytest.mark.parametrize("ann_has_left", [False, True])
async def test_a_change_reaches_no_later_chat_although_another_block_ended_before_it(ann_has_left):
    async def open_chat(name):
        async with session(lambda: agent(memory=[shared]), name):
            pass

    shared = Diary()
    with pytest.raises(StateError, match="memory Diary"):
        async with session(lambda: agent(memory=[shared]), "ann"):
            await open_chat("bob")
            shared.said["pin"] = "1234"
            if not ann_has_left:
                await open_chat("cat")
                pytest.fail("cat's block must not run")
    with pytest.raises(StateError, match="memory Diary belongs to another conversation"):
        await open_chat("cat")


async def test_a_shared_tool_may_get_a_new_setting_between_two_blocks():
    shared = Log(limit=1)
    for name in ("ann", "bob"):
        async with session(with_tool(shared), name):
            pass
        shared.limit += 1
    assert os.path.isfile("bob")


# ---- Guarded tools ----


class Refund(Log):
    count = 0

    async def run(self, args, cancellation_token):
        self.count += 1
        return "Paid."


def clerk_with(tool):
    return lambda: Desk().clerk(tools=[tool], needs_approval={}, runs_once=["refund"])


async def test_a_guarded_tools_result_is_stored_although_the_tool_has_changed(caplog):
    with pytest.raises(StateError, match="has changed its count"):  # The turn's last save.
        async with session(clerk_with(Refund("refund")), "chat") as clerk:
            await approvals.run(clerk, "refund:A1")
    assert "tool refund has changed its count" in caplog.text
    async with session(clerk_with(again := Refund("refund")), "chat") as clerk:
        assert approvals.pending(clerk) == []
        assert (await approvals.run(clerk)).messages[-1].to_text() == "Paid."
    assert again.count == 0


async def test_a_guarded_tool_does_not_start_after_a_change():
    refund = Refund("refund")
    with pytest.raises(StateError, match="has changed its items"):
        async with session(clerk_with(refund), "chat") as clerk:
            refund.items.append("tea")
            await approvals.run(clerk, "refund:A1")
    assert refund.count == 0


# ---- A class that saves itself ----


class SavedLog(Log):
    async def save_state(self):
        return {"items": self.items}

    async def load_state(self, state):
        self.items = state["items"]


class SyncLog(Log):
    def save_state(self):
        return {"items": self.items}

    def load_state(self, state):
        self.items = state["items"]


@pytest.mark.parametrize("kind", [SavedLog, SyncLog])
async def test_the_two_methods_save_a_tool(kind):
    for _ in range(2):
        async with session(lambda: calling("log", tools=[kind()]), "chat") as target:
            result = await target.run(task="Go.")
    assert result.messages[-1].to_text() == "['Go.', 'Go.']"


async def test_the_manuals_example_opens_a_chat_from_before_its_two_methods(capsys):
    await save(type("Host", (AssistantAgent,), {})("host", FakeModel()), "host.json")
    example = blocks("docs/own_classes.md")[0]
    await asyncio.to_thread(asyncio.run, run_block(example.replace("asyncio.run(", "await (")))
    assert capsys.readouterr().out.endswith("2\n")


@pytest.mark.parametrize("place", [lambda inner: inner, lambda inner: team([inner])])
async def test_a_load_state_that_raises_is_named(place):
    class Host(Own):
        async def save_state(self):
            return {**await super().save_state(), "visits": 0}

        async def load_state(self, state):
            self.visits = state["visits"]

    await save(place(type("Host", (Own,), {})()), "chat")
    with pytest.raises(StateError, match=r"Host.load_state raised an error \(KeyError: 'visits'"):
        async with session(lambda: place(Host()), "chat"):
            pytest.fail("the block must not run")


def dated_memory():
    memory = notes("Fine.", "Dated.", name="diary")
    memory.content[1].metadata = {"on": date(2026, 1, 1)}
    return agent("a", memory=[memory])


UNSAVABLE = {
    "['notes']['tags'] in notebook's state": lambda: team([Notebook(notes={"tags": {1}})]),
    "['notes'][0] in notebook's state": lambda: Notebook(notes=[(1, 2)]),
    "['notes'][7] in notebook's state": lambda: Notebook(notes={7: "no string"}),
    "['items'][0] in a's tool log": lambda: agent("a", tools=[SavedLog(items=[float("nan")])]),
    "[1]['metadata']['on'] in a's memory diary": dated_memory,
}


@pytest.mark.parametrize(("place", "build"), UNSAVABLE.items(), ids=UNSAVABLE)
async def test_a_value_that_would_not_come_back_is_named(place, build):
    with pytest.raises(StateError) as by_snapshot:
        await snapshot(build())
    with pytest.raises(StateError) as by_a_block:
        async with session(build, "chat"):
            pytest.fail("the block must not run")
    for caught in (by_snapshot, by_a_block):
        assert f"the value at {place} would not come back" in str(caught.value)


async def test_a_served_agent_that_is_made_from_scratch_may_have_a_constant():
    chats = pytest.importorskip("recipes.chats", reason='install ".[web]"')
    methods = {name: getattr(Notebook, name) for name in ("on_messages", "on_reset")}
    kind = type("CountDown", (BaseChatAgent,), {**methods, "produced_message_types": ()})

    def build():
        target = kind("countdown", "Counts down.")
        target._count = 3
        return target

    async with chats.Chats(build, "sqlite:///sessions.db") as served:
        *_, done = [event async for event in served.send("chat", "Go.")]
    assert done.data == {"reply": "Noted."}
