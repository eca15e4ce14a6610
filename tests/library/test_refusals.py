"""The wrong state is refused, by name, and nothing is lost."""

import json
from pathlib import Path
from unittest import mock

import pydantic_core
import pytest
from autogen_core.tools import FunctionTool, StaticWorkbench
from autogen_ext.agents.openai import OpenAIAssistantAgent
from openai import AsyncOpenAI
from support import Notebook, agent, talked, team, weather

from state_persistence import StateError, load, restore, save, session, snapshot

HELLO = {"type": "UserMessage", "source": "user", "content": "Hello."}
CALLS = {
    "type": "AssistantMessage",
    "source": "assistant",
    "content": [{"id": f"c{n}", "name": "weather", "arguments": "{}"} for n in (1, 2)],
}


def results(*ids):
    content = [{"call_id": each, "name": "weather", "content": "Sunny"} for each in ids]
    return {"type": "FunctionExecutionResultMessage", "content": content}


def bare(*messages, **extra):
    state = {"type": "AssistantAgentState", "version": "1.0.0"}
    return json.dumps({**state, "llm_context": {"messages": messages}, **extra}).encode()


BAD_FILES = {
    "empty": (b"", "empty"),
    "cut short": (bare(HELLO)[:-9], "cut short"),
    "not JSON": (b"hello", "not JSON"),
    "not UTF-8": (bare(HELLO).replace(b"Hello", b"H\xe9llo"), "utf-8"),
    "empty object": (b"{}", "not the state"),
    "list": (b"[1]", "not the state"),
    "other JSON": (b'{"name": "app"}', "needs a state of type AssistantAgentState"),
    "other kind": (b'{"type": "OpenAIAgentState"}', "its type is OpenAIAgentState"),
    "no context": (b'{"type": "AssistantAgentState", "version": "1.0.0"}', "no llm_context"),
    "no messages": (bare(llm_context={}), "malformed.*messages"),
    "message is a number": (bare(7), "malformed"),
    "message has no source": (
        bare({"type": "UserMessage", "content": "x"}),
        "0.UserMessage.source",
    ),
    "unknown message": (bare({**HELLO, "type": "Poem"}), "malformed.*Poem"),
    "AutoGen's version": (bare(version="2.0.0"), "version 2.0.0"),
    "newer format": (bare(state_persistence={"format": 2}), "format 2 is newer"),
    "damaged key": (bare(state_persistence=None), "state_persistence key is malformed"),
    "no setup": (bare(state_persistence={"format": 1, "setup": []}), "no setup"),
    "too deep": (b"[" * 1_000_000, "nested too deeply"),
    "call at the end": (bare(HELLO, CALLS), "tool call c1 has no result"),
    "one result of two": (bare(CALLS, results("c1"), HELLO), "tool call c2 has no result"),
    "id used again": (bare(CALLS, HELLO, CALLS, results("c1", "c2")), "c1 has no result"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_FILES.values(), ids=BAD_FILES)
async def test_a_bad_file_is_named_and_changes_neither_the_agent_nor_itself(data, cause):
    Path("chat.json").write_bytes(data)
    target = await talked(agent())
    before = await target.save_state()

    with pytest.raises(StateError, match=f"chat.json: .*{cause}") as caught:
        await load(target, "chat.json", allow_changes=True)
    assert "\n" not in str(caught.value)
    assert await target.save_state() == before

    with pytest.raises(StateError):
        async with session(agent, "chat.json"):
            pytest.fail("the block must not run")
    assert Path("chat.json").read_bytes() == data


@pytest.mark.parametrize("data", [json.loads(bare()), None, Path("chat.json")], ids=repr)
async def test_data_that_is_not_bytes_is_named(data):
    with pytest.raises(StateError, match=f"as bytes, but it was given a {type(data).__name__}"):
        await restore(agent(), data)


@pytest.mark.parametrize(("module", "step"), [(json, "loads"), (pydantic_core, "to_json")])
async def test_too_little_memory_is_not_blamed_on_the_state(module, step):
    target = agent()
    with (
        mock.patch.object(module, step, side_effect=MemoryError),
        pytest.raises(StateError, match="^there is too little free memory"),
    ):
        await (restore(target, b'{"a": 1}') if step == "loads" else snapshot(target))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("service", ["azure", "openai"])
async def test_an_agent_with_a_live_thread_at_its_service_is_refused(service):
    async def hosted(thread=None):
        client = mock.AsyncMock(spec=AsyncOpenAI if service == "openai" else None)
        client.beta = client.agents = api = mock.AsyncMock()
        api.threads.create.return_value.id = thread
        api.threads.messages.list.return_value = mock.Mock(data=[], has_next_page=lambda: False)
        api.create_agent.return_value.id = api.assistants.create.return_value.id = "agent"
        if service == "azure":
            kind = pytest.importorskip(
                "autogen_ext.agents.azure", exc_type=ImportError
            ).AzureAIAgent
        else:
            kind = OpenAIAssistantAgent
        target = kind("hosted", "Hosted.", client, "any", "Be brief.")
        if thread:
            await target._ensure_initialized()  # The first step of a run.
        return target

    data, used, fresh = await snapshot(await hosted("ann")), await hosted("bob"), await hosted()
    with pytest.raises(StateError, match="hosted already holds a conversation"):
        await restore(used, data)
    await restore(fresh, data)
    assert [(await each.save_state())["thread_id"] for each in (used, fresh)] == ["bob", "ann"]


async def test_a_missing_file_is_not_found():
    with pytest.raises(FileNotFoundError):
        await load(agent(), "missing.json")


async def test_a_huge_file_is_refused_before_it_is_read(monkeypatch):
    with open("huge.json", "wb") as file:
        file.truncate(256 * 2**20 + 1)
    monkeypatch.setattr(Path, "read_bytes", lambda path: pytest.fail("the file was read"))
    with pytest.raises(StateError, match="huge.json.*256 MiB"):
        await load(agent(), "huge.json")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: agent("bob"), "'bob'"),
        (team, "RoundRobin"),
        (lambda: Notebook("assistant"), "Note"),
    ],
)
async def test_another_targets_state_is_refused_even_when_changes_are_allowed(other, cause):
    with pytest.raises(StateError, match=f"belongs to .*{cause}"):
        await restore(agent(), await snapshot(other()), allow_changes=True)


async def test_a_custom_agent_that_fails_half_way_is_put_back():
    target = Notebook(notes="mine")
    with pytest.raises(StateError, match="notes"):
        await restore(target, b'{"other": 1}')
    assert target.state == {"notes": "mine"}


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"tools": [weather], "system_message": "New."}, "system message changed"),
        ({}, "tool weather was removed"),
        ({"tools": [FunctionTool(weather, "New.")]}, "tool weather changed"),
        ({"workbench": StaticWorkbench([FunctionTool(weather, "New.")])}, "tool weather changed"),
        ({"tools": [weather], "handoffs": ["bob"]}, "tool transfer_to_bob was added"),
    ],
)
async def test_a_changed_setup_is_named_and_needs_consent(options, change):
    first, second = await talked(agent(tools=[weather])), agent(**options)
    await save(first, "chat.json")

    with pytest.raises(StateError, match=f"setup: assistant's {change}. Pass allow_changes=True"):
        await load(second, "chat.json")
    assert await second.model_context.get_messages() == []

    await load(second, "chat.json", allow_changes=True)
    assert await second.save_state() == await first.save_state()


@pytest.mark.parametrize(
    "damage",
    [
        lambda state, text: state.update(type=f"{text}State"),
        lambda state, text: state.update(version=text),
        lambda state, text: state["state_persistence"]["setup"][0].update(kind=text),
        lambda state, text: state["state_persistence"]["setup"][0].update(tools={text: ""}),
        lambda state, text: state["state_persistence"]["setup"][0].update(participants=[text]),
        lambda state, text: state["llm_context"].update({text: 1}),
    ],
)
async def test_control_codes_from_a_file_reach_no_error(damage):
    damage(state := json.loads(await snapshot(agent())), "世界\x1b[2J\n\x9b\u202e\ud83d")
    with pytest.raises(StateError) as caught:
        await restore(agent(), json.dumps(state).encode())
    assert r"世界\x1b[2J\n\x9b\u202e\ud83d" in str(caught.value)
