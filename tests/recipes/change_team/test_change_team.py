"""A stored conversation goes on in a team with other participants."""

import json
import re

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import Handoff
from autogen_agentchat.conditions import HandoffTermination
from autogen_agentchat.messages import HandoffMessage
from autogen_agentchat.teams import DiGraphBuilder, RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import FunctionCall
from autogen_ext.memory.canvas import TextCanvasMemory
from stateful import full_agent, notes
from support import (
    FakeModel,
    Notebook,
    agent,
    call,
    scripted,
    talked,
    team,
    user_texts,
    weather,
)

from recipes.change_team import carry_over
from recipes.full_state import GraphFlow, SocietyOfMindAgent
from state_persistence import StateError, restore, snapshot


def selector(names, model, **options):
    return SelectorGroupChat([agent(name, model) for name in names], model, **options)


def swarm(names, model=None, **options):
    return Swarm([agent(name, model) for name in names], **options)


async def next_speaker(target):
    return (await target.run()).messages[-1].source


async def state_without_ids(target):
    def drop(fields):
        return {k: v for k, v in fields.items() if k not in ("id", "created_at", "models_usage")}

    return json.loads(json.dumps(await target.save_state()), object_hook=drop)


def relay(kind, first, second):
    """Two agents that call a tool and hand off, with words that do not depend on their names."""

    def member(name, other):
        calls = [FunctionCall("w", '{"city": "x"}', "weather"), FunctionCall("h", "{}", "pass_on")]
        handoff = Handoff(target=other, name="pass_on", description=".", message="Yours.")
        options = {"tools": [weather], "handoffs": [handoff], "memory": [notes("Tea.")]}
        return agent(name, scripted(calls, calls), **options)

    members = [member(first, second), member(second, first)]
    if kind == "selector":
        return SelectorGroupChat(members, scripted(first), max_turns=3)
    return Swarm(members, max_turns=3) if kind == "swarm" else team(members)


@pytest.mark.parametrize("names", [("author", "b"), ("b", "a")], ids=["renamed", "swapped"])
@pytest.mark.parametrize("kind", ["round robin", "selector", "swarm"])
async def test_a_renamed_team_is_as_if_it_always_had_those_names(kind, names):
    data, renamed = (
        await snapshot(await talked(relay(kind, "a", "b"))),
        dict(zip("ab", names, strict=True)),
    )
    changes = await carry_over(target := relay(kind, *names), data, renamed=renamed | {"x": "y"})
    assert changes[0] == f"a was renamed to {names[0]}"
    assert await state_without_ids(target) == await state_without_ids(
        await talked(relay(kind, *names))
    )


async def test_a_renamed_lone_agent_keeps_its_words_and_its_memory():
    facts = notes({"source": "old", "type": "UserMessage"})
    data = await snapshot(await talked(agent("old", memory=[facts])))
    target = agent("new", memory=[memory := notes()], tools=[weather])
    assert await carry_over(target, data, renamed={"old": "new"}) == ["old was renamed to new"]
    assert (await target.model_context.get_messages())[-1].source == "new"
    assert memory.content == facts.content


async def test_with_the_same_participants_it_is_a_restore_that_allows_changes():
    def edited():
        return team(["writer", agent("critic", system_message="New.", tools=[weather])])

    data = await snapshot(await talked(team()))
    assert await carry_over(carried := edited(), data, renamed={"gone": "writer"}) == []
    await restore(restored := edited(), data, allow_changes=True)
    assert await carried.save_state() == await restored.save_state()


@pytest.mark.parametrize(
    ("names", "changes", "speaker"),
    [
        ("dabc", ["d was added"], "b"),
        ("bc", ["a was removed"], "b"),
        ("bac", ["a was moved", "b was moved"], "b"),
        ("ac", ["b was removed", "a speaks next, in place of b"], "a"),
    ],
)
async def test_those_who_stay_keep_their_state_and_their_turn(names, changes, speaker):
    old, new = await talked(team("abc", max_turns=4)), team(names, max_turns=1)
    assert await carry_over(new, await snapshot(old)) == changes
    before, after = [(await each.save_state())["agent_states"] for each in (old, new)]
    assert all(after[name] == before[name] for name in names if name != "d")
    assert await next_speaker(new) == speaker


async def test_one_removed_and_one_added_may_be_a_forgotten_rename():
    data = await snapshot(await talked(team("ab", max_turns=1)))
    with pytest.raises(
        StateError, match="participant b .* participant c .*{'b': 'c'}.*{'b': None}"
    ):
        await carry_over(target := team("ca", max_turns=1), data)
    assert "b was removed" in await carry_over(target, data, renamed={"b": None})
    assert await next_speaker(target) == "a"


async def test_a_participant_without_data_may_be_replaced():
    changes = await carry_over(team("ac"), await snapshot(team("ab")))
    assert changes == ["b was removed", "c was added"]


async def test_a_newcomer_hears_neither_a_handoffs_context_nor_a_tools_sub_agent():
    def boss():
        calls = [
            FunctionCall("t", '{"task": "Secret."}', "spy"),
            FunctionCall("h", "{}", "transfer_to_b"),
        ]
        tool = AgentTool(agent("spy", scripted("Classified.")))
        return full_agent("a", scripted(calls), tools=[tool], handoffs=["b"])

    data = await snapshot(await talked(team([boss(), agent("b", scripted("Done."))], max_turns=2)))
    assert b"Classified." in data
    await carry_over(target := team([boss(), "b", "c"]), data)
    buffer = (await target.save_state())["agent_states"]["c"]["message_buffer"]
    assert [message["source"] for message in buffer] == ["user", "a", "b"]
    assert "Secret." not in str(buffer) and "Classified." not in str(buffer)


async def test_memories_survive_a_newcomer_who_shares_them_and_a_nested_team_that_moves():
    def build(names, memory, canvas, inner):
        members = {name: full_agent(name, memory=[memory, canvas]) for name in "az"}
        members["n"] = team([team([agent("deep", memory=[inner])], name="in")], name="n")
        return team([members[name] for name in names])

    saved = notes("Shared."), TextCanvasMemory(), notes("Deep.")
    saved[1].canvas.add_or_update_file("a.txt", "Draft.")
    memory, canvas, inner = notes(), TextCanvasMemory(), notes()
    await carry_over(build("naz", memory, canvas, inner), await snapshot(build("an", *saved)))
    assert (memory.content, inner.content) == (saved[0].content, saved[2].content)
    assert canvas.canvas.list_files() == {"a.txt": 1}


async def test_a_memory_survives_a_newcomer_whose_inner_team_shares_it():
    def boss(memory):
        return full_agent("a", tools=[AgentTool(agent("helper", memory=[memory]))])

    data, memory = await snapshot(team([boss(notes("Tea."))])), notes()
    society = SocietyOfMindAgent("z", team([agent(memory=[memory])]), FakeModel())
    await carry_over(team([boss(memory), society]), data)
    assert memory.content == notes("Tea.").content


async def test_a_rename_leaves_an_inner_teams_member_of_that_name_alone():
    def build(outer):
        return team([inner := team("a", name="inner", max_turns=1), outer], max_turns=1), inner

    (old, old_inner), (new, new_inner) = build("a"), build("x")
    await carry_over(new, await snapshot(await talked(old)), renamed={"a": "x"})
    assert await new_inner.save_state() == await old_inner.save_state()


async def test_a_selector_whose_last_speaker_left_chooses_from_all_and_knows_the_past():
    old = await talked(selector("abc", scripted("a", "By a."), max_turns=1))
    await carry_over(
        target := selector("bc", model := FakeModel(), max_turns=1), await snapshot(old)
    )
    assert (await target.save_state())["agent_states"]["SelectorGroupChatManager"][
        "previous_speaker"
    ] is None
    await target.run()
    assert "a: By a." in model.requests[0]["messages"][0]["content"]


def handing_off(to, **options):
    first = agent("a", scripted([FunctionCall("h", "{}", f"transfer_to_{to}")]), handoffs=[to])
    return Swarm([first, agent("b"), agent("c")], max_turns=1, **options)


@pytest.mark.parametrize(("names", "speaker"), [("cb", "b"), ("ca", "c")])
async def test_a_swarms_last_handoff_decides_its_speaker(names, speaker):
    data = await snapshot(await talked(handing_off("b")))
    changes = await carry_over(target := swarm(names, max_turns=1), data)
    assert ("c speaks next, in place of b" in changes) == (speaker == "c")
    assert [await next_speaker(target) for _ in range(2)] == [speaker] * 2


async def test_a_swarm_that_waits_for_the_user_still_waits():
    old = await talked(handing_off("user", termination_condition=HandoffTermination("user")))
    assert await carry_over(target := swarm("bc", max_turns=1), await snapshot(old)) == [
        "a was removed"
    ]
    thread = (await target.save_state())["agent_states"]["SwarmGroupChatManager"]["message_thread"]
    assert thread[-1]["target"] == "user"
    answer = HandoffMessage(source="user", target="c", content="Here.")
    assert (await target.run(task=answer)).messages[-1].source == "c"


def graph(first):
    builder = DiGraphBuilder().add_node(agent(first)).add_node(agent("b")).add_edge(first, "b")
    return GraphFlow(builder.get_participants(), builder.build())


@pytest.mark.parametrize(
    ("saved", "make", "renamed", "cause"),
    [
        (team("ab"), lambda: team("xy"), {}, "shares no participant"),
        (team("ab"), lambda: swarm("abc"), {}, "belongs to RoundRobinGroupChat"),
        (team("ab"), lambda: agent("a"), {}, "belongs to"),
        (agent("a"), lambda: team("ab"), {}, "belongs to"),
        (agent("a"), lambda: agent("b"), {}, "belongs to"),
        (team("ab"), lambda: team([Notebook("a"), "b", "c"]), {}, "belongs to AssistantAgent 'a'"),
        (team("ab"), lambda: team("xb"), {"a": "typo"}, "no such participant"),
        (team("ab"), lambda: team("b"), {"a": "b"}, "two would have that name"),
        (graph("a"), lambda: graph("x"), {"a": "x"}, "GraphFlow cannot be changed"),
    ],
)
async def test_what_cannot_be_carried_over_is_refused(saved, make, renamed, cause):
    target = make()
    before = await state_without_ids(target)
    with pytest.raises(StateError, match=cause):
        await carry_over(target, await snapshot(saved), renamed=renamed)
    assert await state_without_ids(target) == before


async def test_bad_data_and_a_used_target_are_refused():
    data = await snapshot(old := await talked(team("ab")))
    damaged = data.replace(b'"next_speaker_index":1', b'"next_speaker_index":7')
    for bad, cause in [
        (json.dumps(await old.save_state()).encode(), "bare state"),
        (data[:-9], "cut short"),
        (json.loads(data), "not a dict"),
        (damaged, "malformed"),
    ]:
        with pytest.raises(StateError, match=cause):
            await carry_over(team("abc"), bad)
    used = await talked(team([first := agent("a"), "b", "c"], max_turns=1), "Mine.")
    with pytest.raises(StateError, match="already holds a conversation"):
        await carry_over(used, data)
    assert await user_texts(first) == ["Mine."]


async def test_the_scripts_error_names_this_recipe():
    with pytest.raises(StateError, match="c was added. .*recipes.change_team"):
        await restore(team("abc"), await snapshot(team("ab")))


def test_the_program_shows_a_newcomer_who_knows_the_past():
    done = call("recipes.change_team")
    notice, changes, scene = done.stdout.split("\n--- ")
    assert (done.returncode, done.stderr) == (0, "") and "stand-in" in notice
    assert "editor was added" in changes and "editor: Your favorite color is vermilion." in scene


class Writer(AssistantAgent):
    pass


class Desk(RoundRobinGroupChat):
    pass


SUBCLASSED = "a's class changed from AssistantAgent to Writer"
NAMED = "RoundRobinGroupChat was renamed to desk"
EDITS = {
    "lone agent": (lambda: agent("a"), lambda: Writer("a", FakeModel()), [SUBCLASSED]),
    "member": (lambda: team("ab"), lambda: team([Writer("a", FakeModel()), "b"]), [SUBCLASSED]),
    "team's name": (lambda: team("ab"), lambda: team("ab", name="desk"), [NAMED]),
    "team's class": (
        lambda: team("ab"),
        lambda: Desk([agent("a"), agent("b")], name="desk"),
        [NAMED, "desk's class changed from RoundRobinGroupChat to Desk"],
    ),
    "within a society": (
        lambda: SocietyOfMindAgent("s", team("ab"), FakeModel()),
        lambda: SocietyOfMindAgent("s", team("ab", name="desk"), FakeModel()),
        [NAMED],
    ),
    "within a tool": (
        lambda: full_agent(tools=[TeamTool(team("a"), "ask", ".")]),
        lambda: full_agent(
            tools=[TeamTool(team([Writer("a", FakeModel())], name="desk"), "ask", ".")]
        ),
        [NAMED, SUBCLASSED],
    ),
}


@pytest.mark.parametrize(("before", "after", "changes"), EDITS.values(), ids=EDITS)
async def test_a_subclass_or_a_teams_name_is_a_change_that_only_this_accepts(
    before, after, changes
):
    data = await snapshot(old := await talked(before()))
    with pytest.raises(StateError, match="belongs to|of another team"):
        await restore(after(), data, allow_changes=True)
    assert await carry_over(new := after(), data) == changes
    words = [re.findall(r"Hello|w\w+ é", str(await each.save_state())) for each in (old, new)]
    assert words[0] == words[1] != []
    await restore(after(), await snapshot(new))


async def test_a_subclass_a_name_and_a_newcomer_can_come_at_once():
    target = Desk([Writer("a", FakeModel()), agent("c")], name="desk")
    changes = await carry_over(target, await snapshot(await talked(team("a"))))
    assert changes[:2] == ["c was added", NAMED] and changes[-1] == SUBCLASSED


async def test_a_class_that_has_no_place_for_what_was_saved_is_refused():
    class Counting(AssistantAgent):
        async def save_state(self):
            return {**await super().save_state(), "count": 1}

    with pytest.raises(StateError, match="belongs to Counting"):
        await carry_over(agent("a"), await snapshot(Counting("a", FakeModel())))


@pytest.mark.parametrize(
    "hold",
    [
        lambda names, name: full_agent(tools=[TeamTool(team(names), name, "Ask.")]),
        lambda names, name: team([team(names, name=name), "boss"]),
    ],
)
async def test_the_advice_for_a_changed_inner_team_helps(hold):
    data = await snapshot(await talked(hold("ab", "old")))
    with pytest.raises(StateError, match="c was added.*Give a new name to the tool") as caught:
        await carry_over(hold("abc", "old"), data)
    assert "change_team" not in str(caught.value)
    await carry_over(target := hold("abc", "new"), data, renamed={"old": None})
    assert "Hello." in str(await target.save_state())
