"""States that real AutoGen releases wrote. Each file's name starts with its release."""

import copy
import json
import os
from pathlib import Path
from unittest import mock

import pytest
from autogen_agentchat.agents import SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, SelectorGroupChat, Swarm
from support import FIXTURES, FakeModel, Notebook, agent, call, team

from recipes.upgrade_state import upgrade
from state_persistence import StateError, load, restore, save

OLD = FIXTURES / "old-states"


def sample(name):
    return json.loads((OLD / f"{name}.json").read_bytes())


async def upgraded(name, target):
    await restore(target, json.dumps(upgrade(sample(name))).encode())
    return target


def essence(value):
    """A state without what old releases did not record."""
    if isinstance(value, list):
        return [essence(each) for each in value]
    if not isinstance(value, dict):
        return value
    unknown = {"created_at", "is_error", "id" if "source" in value else None}
    return {key: essence(each) for key, each in value.items() if key not in unknown}


def trio():
    return [agent(name) for name in ("writer", "critic", "third")]


@pytest.mark.parametrize("scene", ["agent", "team", "team-tool"])
@pytest.mark.parametrize("release", ["0.4.2", "0.5.7"])
async def test_an_old_state_loads_as_the_same_scene_saved_today(release, scene):
    target = await upgraded(f"{release}-{scene}", agent() if scene == "agent" else team())
    assert essence(await target.save_state()) == essence(sample(f"0.7.5-{scene}"))


@pytest.mark.parametrize("scene", ["agent", "team", "team-tool"])
def test_a_current_state_comes_back_unchanged(scene):
    assert upgrade(sample(f"0.7.5-{scene}")) == sample(f"0.7.5-{scene}")


def test_the_argument_is_not_modified():
    old = sample("0.4.2-team-tool")
    before = copy.deepcopy(old)
    assert upgrade(old) != old == before


async def test_equal_summaries_in_a_buffer_get_their_own_call_ids():
    state = await (await upgraded("0.4.9-twice", team(trio()))).save_state()
    [summary] = state["agent_states"]["third"]["message_buffer"]
    assert [call["id"] for call in summary["tool_calls"]] == ["c3", "c4"]


async def test_an_old_swarm_keeps_its_speaker_and_its_handoff_context():
    states = (await (await upgraded("0.4.5-swarm", Swarm(trio()))).save_state())["agent_states"]
    assert states["SwarmGroupChatManager"]["current_speaker"] == "critic"
    assert states["third"]["message_buffer"][1]["context"][1]["content"][0]["name"] == "weather"


async def test_an_old_selector_keeps_its_previous_speaker():
    target = await upgraded("0.4.2-selector", SelectorGroupChat(trio(), FakeModel()))
    states = (await target.save_state())["agent_states"]
    assert states["SelectorGroupChatManager"]["previous_speaker"] == "writer"


async def test_a_team_inside_a_society_of_mind_is_upgraded_too():
    society = SocietyOfMindAgent("som", team(["writer"]), FakeModel())
    target = await upgraded("0.4.2-society", team([society, UserProxyAgent("critic")], max_turns=1))
    [old] = [s for s in sample("0.4.2-society")["agent_states"].values() if "message_thread" in s]
    thread = (await target.save_state())["agent_states"]["RoundRobinGroupChatManager"][
        "message_thread"
    ]
    assert [m["content"] for m in thread] == [m["content"] for m in old["message_thread"]] != []
    assert (await target.run()).messages[-1].source == "som"


async def test_a_graph_goes_on_with_its_next_node_or_says_why_it_cannot():
    builder = DiGraphBuilder().add_node(agent("a")).add_node(agent("b")).add_node(agent("c"))
    builder.add_edge("a", "b").add_edge("b", "c")
    flow = await upgraded("0.6.1-graph", GraphFlow(builder.get_participants(), builder.build()))
    assert [m.source for m in (await flow.run()).messages if m.type == "TextMessage"] == ["b", "c"]

    with pytest.raises(StateError, match="GraphFlow"):
        upgrade(sample("0.5.7-graph"))


@pytest.mark.parametrize("name", ["0.4.2-agent", "0.4.2-team", "0.5.7-team-tool"])
async def test_the_script_points_an_old_file_to_the_recipe(name):
    with pytest.raises(StateError, match="python -m state_persistence_recipes.upgrade_state"):
        await load(agent() if "agent" in name else team(), OLD / f"{name}.json")


async def test_the_program_writes_a_new_file_and_overwrites_nothing():
    old = json.dumps(sample("0.4.2-team"), indent=2).encode("utf-8-sig")
    Path("old.json").write_bytes(old)
    assert call("recipes.upgrade_state", "old.json", "new.json").returncode == 0
    await load(target := team(max_turns=1), "new.json")
    assert (await target.run()).messages[-1].source == "critic"

    assert "exists" in call("recipes.upgrade_state", "old.json", "./old.json").stderr
    assert Path("old.json").read_bytes() == old


@pytest.mark.parametrize("text", ["{", "[]", '{"type": "TeamState"}'])
def test_the_program_names_a_bad_file_in_one_line(text):
    Path("old.json").write_text(text)
    [line] = call("recipes.upgrade_state", "old.json", "new.json").stderr.splitlines()
    assert line.startswith("Error: Cannot upgrade old.json") and not Path("new.json").exists()


WRAPPERS = {
    "a JSON string": json.dumps,
    "the key 'payload'": lambda state: {"id": 7, "type": "chat", "note": "{", "payload": state},
    "a JSON string in the key 'state' in the key 'row'": lambda state: {
        "row": {"state": json.dumps(state)}
    },
}


@pytest.mark.parametrize("place", WRAPPERS)
async def test_the_script_points_a_wrapped_state_to_the_program_which_unwraps_it(place):
    Path("old.json").write_text(json.dumps(WRAPPERS[place](sample("0.4.2-team"))))
    with pytest.raises(StateError, match="python -m state_persistence_recipes.upgrade_state"):
        await load(team(), "old.json")
    done = call("recipes.upgrade_state", "old.json", "new.json")
    assert done.stdout == f"Unwrapped the state from {place}.\nWrote new.json.\n"
    await load(target := team(max_turns=1), "new.json")
    assert (await target.run()).messages[-1].source == "critic"


def test_the_program_refuses_an_envelope_of_several_states():
    state = sample("0.7.5-agent")
    Path("old.json").write_text(json.dumps({"ann": state, "bob": json.dumps(state)}))
    [line] = call("recipes.upgrade_state", "old.json", "new.json").stderr.splitlines()
    assert "several states" in line and "'ann'" in line and "'bob'" in line
    assert not Path("new.json").exists()


async def test_a_custom_agents_state_is_not_taken_for_an_envelope():
    notebook = Notebook(notes=sample("0.7.5-agent"))
    assert upgrade(notebook.state) == notebook.state
    await save(notebook, "old.json")
    assert call("recipes.upgrade_state", "old.json", "new.json").stdout.startswith("Found nothing")
    assert json.loads(Path("new.json").read_bytes()) == json.loads(Path("old.json").read_bytes())


def test_a_full_disk_leaves_no_file_that_blocks_the_retry():
    arguments = ["recipes.upgrade_state", OLD / "0.4.2-team.json", "new.json"]
    with mock.patch.object(os, "fsync", side_effect=OSError("No space left on device")):
        assert "No space left" in call(*arguments).stderr
    assert os.listdir() == [] and call(*arguments).returncode == 0


def test_a_nan_that_the_plain_recipe_stored_is_kept():
    Path("old.json").write_text('{"score": NaN}')
    assert call("recipes.upgrade_state", "old.json", "new.json").returncode == 0
    assert Path("new.json").read_text() == '{"score": NaN}'


METADATA = {"plan": {"steps": ["Köln"]}, "cost": 0.5, "seen": None, "note": "{}"}
AS_TEXT = {"plan": '{"steps": ["Köln"]}', "cost": "0.5", "seen": "null", "note": "{}"}


def with_metadata(state, metadata):
    def add(fields):
        return {**fields, "metadata": metadata} if "models_usage" in fields else fields

    return json.loads(json.dumps(state), object_hook=add)


@pytest.mark.parametrize("name", ["0.4.2-team", "0.5.7-team-tool", "0.7.5-team-tool"])
@pytest.mark.parametrize(("old", "new"), [(METADATA, AS_TEXT), (None, {})])
async def test_metadata_that_is_no_text_is_converted(name, old, new):
    Path("old.json").write_text(json.dumps(with_metadata(sample(name), old)))
    with pytest.raises(StateError, match="upgrade_state"):
        await load(team(), "old.json")
    assert call("recipes.upgrade_state", "old.json", "new.json").stdout == "Wrote new.json.\n"
    await load(target := team(), "new.json")
    expected = with_metadata(await (await upgraded(name, team())).save_state(), new)
    assert essence(await target.save_state()) == essence(expected)


def test_the_program_says_when_it_has_nothing_to_convert():
    done = call("recipes.upgrade_state", OLD / "0.7.5-team.json", "new.json")
    assert done.stdout.startswith("Found nothing to convert") and done.returncode == 0
    assert json.loads(Path("new.json").read_bytes()) == sample("0.7.5-team")


def test_a_file_that_appears_while_the_program_writes_is_not_overwritten():
    def save_a_chat(_):
        Path("new.json").write_text("A chat that has just begun.")

    with mock.patch.object(os, "fsync", side_effect=save_a_chat):
        done = call("recipes.upgrade_state", OLD / "0.4.2-team.json", "new.json")
    assert done.returncode == 1 and "exists" in done.stderr and os.listdir() == ["new.json"]
    assert Path("new.json").read_text() == "A chat that has just begun."
