"""The facts that build() gives stay current, and the conversation's own stay as they are."""

import gc
import json
import weakref
from pathlib import Path

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.tools import AgentTool
from autogen_core.memory import ListMemory, MemoryContent
from blocks import every_store, in_a_database
from stateful import fact, full_agent, notes
from support import FIXTURES, FakeModel, agent, blocks, run_block, talked, team

from _state_persistence.snapshot import reload
from recipes.change_team import carry_over
from recipes.checkpoints import run_turns
from recipes.full_state import SocietyOfMindAgent
from state_persistence import StateError, load, restore, save, session, snapshot


def on(items, model=None):
    return lambda: agent(model=model, memory=[ListMemory(memory_contents=items)])


def texts(memory):
    return [item.content for item in memory.content]


async def block(given, add="", remove="", store=session, place=None, **options):
    """Open a block whose build() gives a fact for each letter. Return the facts at its start."""
    memory = notes(*given)
    async with store(lambda: (place or alone)(memory), "chat", **options):
        at_the_start = "".join(texts(memory))
        for letter in add:
            await memory.add(fact(letter))
        for letter in remove:
            memory.content.remove(fact(letter))
    return at_the_start


def alone(memory):
    return agent(memory=[memory])


PLACES = {
    "two members": lambda memory: team([agent(name, memory=[memory]) for name in "ab"]),
    "sub-agent": lambda memory: agent("boss", tools=[AgentTool(alone(memory))]),
    "full_state's sub-agent": lambda memory: full_agent("boss", tools=[AgentTool(alone(memory))]),
    "full_state's society": lambda m: SocietyOfMindAgent("s", team([alone(m)]), FakeModel()),
}

# ---- Facts that change ----


@every_store
async def test_a_new_fact_arrives_and_a_deleted_one_leaves(store):
    assert await block("ab", add="x", store=store) == "ab"
    assert await block("bcc", store=store) == "bxc"
    assert await block("cb", store=store) == "bxc"
    assert await block("a", store=store) == "xa"


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
async def test_that_holds_at_any_depth(place):
    await block("ab", add="x", place=place)
    assert await block("bc", place=place) == "bxc"
    assert await block("", place=place) == "bxc"
    assert await block("d", place=place) == "xd"


async def test_what_the_conversation_removed_stays_removed():
    await block("ab", remove="a")
    assert [await block("ab"), await block("abc")] == ["b", "bc"]


async def test_the_conversations_own_copy_of_a_given_fact_stays():
    await block("ab", add="a")
    assert await block("b") == "ba"


async def test_a_fact_that_a_tool_also_wrote_to_the_table_is_there_once_and_can_be_deleted():
    await block("a", add="x")
    assert [await block("ax"), await block("a")] == ["ax", "a"]


@every_store
async def test_to_give_none_counts_only_with_allow_changes(store):
    await block("a", add="x", store=store)
    assert await block("", store=store) == "ax"
    assert await block("", store=store, allow_changes=True) == "x"


async def test_a_memory_that_an_earlier_block_used_gives_nothing():
    kept = alone(memory := notes("a"))
    for letter in "xy":
        async with session(lambda: kept, "chat", allow_changes=True):
            await memory.add(fact(letter))
    assert await block("b") == "xyb"  # As after a restart.


async def test_a_memory_that_was_restored_before_its_first_block_gives_nothing():
    await restore(kept := alone(notes()), await snapshot(alone(notes("x"))))
    async with session(lambda: kept, "chat"):
        pass
    assert await block("a") == "xa"


async def test_given_facts_join_a_snapshot_that_has_no_note():
    await save(alone(notes("x", "a")), "chat")
    assert b"given" not in Path("chat").read_bytes()
    assert [await block("ab"), await block("b")] == ["xab", "xb"]


async def test_a_plain_restore_changes_no_facts_and_keeps_the_note():
    await block("a", add="x")
    await load(target := alone(memory := notes("b")), "chat", allow_changes=True)
    assert texts(memory) == ["a", "x"]
    await save(target, "chat")
    assert await block("c") == "xc"


@pytest.mark.parametrize(("given", "facts"), [("b", "xb"), ("", "ax")])
async def test_each_save_within_a_block_has_the_note_also_after_a_reload(given, facts):
    await block("a", add="x")
    memory = notes(*given)
    async with session(lambda: alone(memory), "chat") as target:
        await reload(target, await snapshot(target))
        assert "".join(texts(memory)) == facts
        within = await snapshot(target)
    Path("chat").write_bytes(within)
    assert await block("c") == "xc"


@pytest.mark.parametrize(("given", "facts"), [("b", "xb"), ("", "ax")])
async def test_facts_are_brought_up_to_date_after_load(given, facts):
    def renamed(memory):
        return agent("new", memory=[memory])

    async def convert(target, data):
        return await carry_over(target, data, renamed={"assistant": "new"})

    await block("a", add="x", store=in_a_database)
    assert await block(given, store=in_a_database, place=renamed, load=convert) == facts


async def test_an_outer_block_leaves_the_facts_of_a_sub_agent_with_its_own_block_alone():
    await block("a")
    memory = notes()
    async with session(lambda: alone(memory), "chat") as helper:
        for _ in range(2):
            async with session(
                lambda: agent("boss", tools=[AgentTool(helper)]), "boss", allow_changes=True
            ):
                assert texts(memory) == ["a"]


async def test_run_turns_sends_the_current_facts():
    model = FakeModel()
    for given in ("Tea.", "Milk."):
        build = on([fact(given)], model)
        await anext(run_turns(lambda b=build: team([b()], max_turns=1), "run", "Hi."))
    newest = model.requests[-1]["messages"][-1]["content"]
    assert "Milk." in newest and "Tea." not in newest


async def test_a_file_with_sorted_keys_still_knows_its_given_facts():
    given = [{"b": 1, "a": "世界"}]
    async with session(lambda: alone(notes(*given)), "chat"):
        pass
    Path("chat").write_text(json.dumps(json.loads(Path("chat").read_bytes()), sort_keys=True))
    assert await block("c") == "c"


async def test_a_format_1_file_with_given_facts_keeps_opening():
    Path("chat").write_bytes((FIXTURES / "format-1-given.json").read_bytes())
    assert await block("bc") == "bxc"  # It was given a and b, and it added x.


@pytest.mark.parametrize("note", ["a", [], {"default_list_memory": "a"}, {"other": [1]}])
async def test_a_damaged_note_is_refused(note):
    document = json.loads(await snapshot(alone(notes("a"))))
    document["state_persistence"]["setup"][0]["given"] = note
    with pytest.raises(StateError, match="malformed"):
        await restore(alone(notes()), json.dumps(document).encode())


async def test_a_given_fact_that_json_cannot_carry_is_refused_before_the_turn():
    with pytest.raises(StateError, match="memory default_list_memory would not come back"):
        async with session(on([MemoryContent(content=b"\xff", mime_type="image/png")]), "chat"):
            pytest.fail("the block must not run")


# ---- A list that all chats get ----


@every_store
async def test_each_block_has_its_own_copy_of_the_list(store):
    build = on(defaults := [fact("Be kind.")], model := FakeModel())
    for _ in range(2):
        async with store(build, "ann") as ann:
            await ann._memory[0].add(fact("PIN 1234"))
            ann._memory[0].content[0].content = "Be kind to 1234."
        async with store(build, "bob") as bob, store(build, "ann") as ann:
            await talked(bob)
    assert texts(ann._memory[0]) == ["Be kind to 1234.", "PIN 1234", "PIN 1234"]
    assert "1234" not in str(model.requests) and defaults == [fact("Be kind.")]


async def test_a_plain_restore_writes_into_no_list():
    await restore(target := on(defaults := [])(), await snapshot(alone(notes("a"))))
    assert (defaults, texts(target._memory[0])) == ([], ["a"])


@every_store
@pytest.mark.parametrize("change", [list.clear, lambda own: setattr(own[0], "content", "x")])
async def test_a_change_of_the_original_list_within_the_block_is_refused(store, change):
    with pytest.raises(StateError, match=r"has changed during the block.*memory\.add.*new list"):
        async with store(on(own := [fact("a")]), "chat") as target:
            change(own)
    await snapshot(target)  # The block is over, so the list is the program's again.


async def test_no_fact_is_kept_alive():
    async with session(on([given := fact("a")]), "ann") as ann:
        await ann._memory[0].add(own := fact("PIN 1234"))
    alive = [weakref.ref(given), weakref.ref(own)]
    del ann, given, own
    gc.collect()
    assert [each() for each in alive] == [None, None]


async def test_the_manuals_example_sends_only_the_current_fact():
    [example] = [each for each in blocks("docs/changes.md") if "Ann eats fish." in each]
    model = FakeModel()
    await run_block(example, model=model, AssistantAgent=AssistantAgent, session=session)
    first, second, third = map(str, model.requests)
    assert "vegan" in first and "vegan" not in second and "fish" in second and "fish" not in third


@every_store
@pytest.mark.parametrize(
    "place",
    [lambda a: a, lambda a: team([a, "b"]), lambda a: team([team([a], name="inner")], max_turns=1)],
)
async def test_a_fact_that_was_taken_away_is_in_no_request_and_no_file(store, place):
    async def turn(*facts):
        model.requests.clear()
        async with store(
            lambda: place(agent("a", model, memory=[notes(*facts)])), "chat"
        ) as target:
            await talked(target)
        return target

    model, steps = FakeModel(), "Steps:\n2. Boil.\n3. Serve."
    for _ in range(2):
        await turn("Vegan.\n2. No eggs.", steps, "Vegan since May.", "Likes tea.")
    target = await turn(steps, "Likes tea.")
    assert "Vegan" not in str(model.requests) and b"Vegan" not in await snapshot(target)
    copies = {m["content"] for m in model.requests[0]["messages"] if "Relevant" in m["content"]}
    assert [each.partition(":\n")[2] for each in copies] == [f"1. {steps}\n2. Likes tea.\n"]


async def test_a_copy_that_loses_its_last_fact_goes_and_another_agents_copy_stays():
    def build(*facts):
        members = [agent("a", memory=[notes(*facts)]), agent("b", memory=[notes("Vegan.")])]
        return lambda: team(members, max_turns=2)

    async with session(build("Vegan."), "chat") as target:
        await talked(target)
    async with session(build(), "chat", allow_changes=True) as target:
        a, b, _ = (await target.save_state())["agent_states"].values()
    assert "SystemMessage" not in str(a) and "1. Vegan." in str(b)
