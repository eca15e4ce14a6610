"""A ListMemory keeps the very list that it is given. No store mixes users through that list."""

import gc
import weakref

import pytest
from autogen_core.memory import ListMemory, MemoryContent
from blocks import every_store
from stateful import notes
from support import FakeModel, agent, talked, team

from recipes.checkpoints import run_turns
from state_persistence import StateError, session

COPY_IT = r"memory has a list that another conversation has changed\. Copy the list"


def fact(text):
    return MemoryContent(content=text, mime_type="text/plain")


def on(items, model=None):
    return lambda: agent(model=model, memory=[ListMemory(memory_contents=items)])


def facts(target):
    return [item.content for item in target._memory[0].content]


async def saved_with(store, name, *texts):
    async with store(lambda: agent(memory=[notes(*texts)]), name):
        pass


@every_store
@pytest.mark.parametrize("anns", [["Be kind.", "PIN 1234"], []], ids=["more", "emptied"])
async def test_after_anns_restore_bob_is_refused_and_ann_goes_on(store, anns):
    await saved_with(store, "ann", *anns)
    build = on([fact("Be kind.")])  # As after a restart.
    for _ in range(2):
        async with store(build, "ann") as ann:
            assert facts(ann) == anns
        del ann
        gc.collect()
        with pytest.raises(StateError, match=COPY_IT):
            async with store(build, "bob"):
                pytest.fail("the block must not run")


@every_store
async def test_a_block_that_is_open_keeps_the_defaults(store):
    await saved_with(store, "ann", "PIN 1234")
    build = on([fact("Be kind.")], model := FakeModel())
    async with store(build, "bob") as bob, store(build, "ann") as ann:
        await talked(bob)
        assert (facts(bob), facts(ann)) == (["Be kind."], ["PIN 1234"])
    assert "1234" not in str(model.requests)


@every_store
async def test_a_write_within_an_open_block_is_refused_too(store):
    build = on([])
    async with store(build, "ann") as ann:
        await ann._memory[0].add(fact("PIN 1234"))
        with pytest.raises(StateError, match=COPY_IT):
            async with store(build, "bob"):
                pass


async def test_run_turns_refuses_such_a_list_in_a_member():
    async def run(items, folder):
        turns = run_turns(lambda: team([on(items)()], max_turns=1), folder, "Hi.", limit=1)
        return [result async for result in turns]

    await run([fact("PIN 1234")], "ann")
    await run(defaults := [], "ann")
    with pytest.raises(StateError, match=COPY_IT):
        await run(defaults, "bob")


@every_store
async def test_a_list_that_no_conversation_changes_is_quiet(store):
    build = on(defaults := [fact("Be kind.")])
    for name in ("ann", "bob", "ann"):
        async with store(build, name) as target:
            assert facts(await talked(target)) == ["Be kind."]
    defaults.append(fact("We close at six."))  # By the program, between two blocks.
    async with store(build, "cy") as target:
        assert facts(target) == ["Be kind.", "We close at six."]


@every_store
async def test_a_tool_that_holds_its_own_memorys_list_keeps_working(store):
    for name, known in [("ann", ["1"]), ("bob", ["1"]), ("ann", ["1", "1"])]:
        async with store(on(own := []), name) as target:
            own.append(fact("1"))
        assert facts(target) == known


async def test_a_list_that_was_changed_is_not_kept_alive():
    async with session(on([]), "ann") as ann:
        await ann._memory[0].add(item := fact("PIN 1234"))
    alive = weakref.ref(item)
    del ann, item
    gc.collect()
    async with session(agent, "bob"):
        pass
    assert alive() is None
