"""What a snapshot holds, and that it all comes back."""

import functools
import json
from datetime import date
from pathlib import Path
from unittest import mock

import PIL.Image
import pytest
from autogen_agentchat.messages import StructuredMessage
from autogen_core import FunctionCall, Image
from autogen_core.memory import ListMemory, MemoryContent, MemoryMimeType
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import AssistantMessage
from autogen_core.tools import FunctionTool
from autogen_ext.agents.openai import OpenAIAgent
from openai import AsyncOpenAI
from pydantic import BaseModel
from support import FIXTURES, Notebook, agent, scripted, talked, team, user_texts, weather

from _state_persistence import saved_tree
from state_persistence import StateError, load, restore, save, snapshot

TEXT = 'Grüße, 世界, привет 🎨 "quoted" \\ \0 \u2028'


def memory(*contents, name=None):
    items = [MemoryContent(content=c, mime_type=MemoryMimeType.TEXT) for c in contents]
    return ListMemory(name, items)


async def test_plain_autogen_reads_our_files():
    first, second = await talked(agent(), TEXT), agent()
    await save(first, "chat.json")
    document = json.loads(Path("chat.json").read_bytes())
    await second.load_state(document)

    assert await second.save_state() == await first.save_state()
    del document["state_persistence"]
    assert document == await first.save_state()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("bare", [True, False])
async def test_a_file_that_an_editor_saved_again_loads(encoding, bare):
    first, second = await talked(agent(tools=[weather]), TEXT), agent(tools=[weather])
    document = await first.save_state() if bare else json.loads(await snapshot(first))
    text = json.dumps(document, indent=4, sort_keys=True, ensure_ascii=False)
    Path("chat.json").write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
    await load(second, "chat.json")
    assert await second.save_state() == await first.save_state()


async def test_other_scripts_stay_readable_and_half_an_emoji_is_saved():
    data = await snapshot(await talked(agent(), "世界 \ud83d"))
    await restore(second := agent(), data)
    assert r"世界 \ud83d" in data.decode()
    assert await user_texts(second) == ["世界 \ufffd"]


async def test_a_custom_agent_gets_its_own_state_back():
    await restore(second := Notebook(), await snapshot(Notebook(notes={"a": [1, None]})))
    assert second.state == {"notes": {"a": [1, None]}}


async def test_each_list_memory_is_replaced_by_the_saved_one():
    first = [memory("likes tea"), memory()]
    await first[1].add(MemoryContent(content={"n": 1}, mime_type="text/plain", metadata={"k": 2}))
    second = [memory("stale"), memory("stale")]
    await restore(agent(memory=second), await snapshot(agent(memory=first)))
    assert [m.content for m in second] == [m.content for m in first]


async def test_a_bare_state_leaves_the_memory_alone():
    kept = memory("likes tea")
    data = json.dumps(await (await talked(agent())).save_state()).encode()
    await restore(target := agent(memory=[kept]), data)
    assert await user_texts(target) == ["Hello."]
    assert kept.content == memory("likes tea").content


async def test_memories_are_matched_by_name_when_one_is_removed():
    data = await snapshot(agent(memory=[memory(name="old"), memory("b", name="kept")]))
    target = agent(memory=[kept := memory(name="kept")])
    with pytest.raises(StateError, match="assistant's memory old was removed"):
        await restore(target, data)
    assert kept.content == []
    await restore(target, data, allow_changes=True)
    assert kept.content == memory("b").content


async def test_a_class_that_shares_a_name_with_one_of_autogens_is_a_custom_agent():
    namesake = type("OpenAIAgent", (Notebook,), {})
    await restore(second := namesake(), await snapshot(namesake(notes="kept")))
    assert second.state == {"notes": "kept"}


def hosted(server, instructions="Be brief.", token="SECRET"):
    tool = {
        "type": "mcp",
        "server_label": "docs",
        "server_url": f"{server.url}?key=SECRET",
        "headers": {"Authorization": token},
    }
    client = AsyncOpenAI(base_url=server.url, api_key="SECRET")
    return OpenAIAgent("hosted", "Hosted.", client, "any", instructions, tools=[tool])


async def test_a_service_side_conversation_id_survives(server):
    server.answer = lambda request: (200, {"id": f"resp_{len(request['input'])}", "output": []})
    first = await talked(hosted(server))
    data = await snapshot(first)
    await restore(second := hosted(server, token="rotated"), data)
    await talked(second, "And then?")

    assert server.requests[-1]["previous_response_id"] == "resp_2"
    assert b"SECRET" not in data
    with pytest.raises(StateError, match="hosted's system message changed"):
        await restore(hosted(server, "Be kind."), data)


async def test_a_key_bound_into_a_tool_is_not_written():
    def search(query: str, key: str) -> str:
        return query

    data = await snapshot(agent(tools=[functools.partial(search, key="SECRET")]))
    assert b"search" in data and b"SECRET" not in data


@pytest.mark.parametrize(
    "notes", [b"bytes", {1, 2}, date(2026, 1, 1), float("nan"), float("inf"), (1, 2), {1: "one"}]
)
async def test_a_state_that_json_cannot_carry_is_never_written(notes):
    with pytest.raises(StateError, match="Cannot save chat.json.*JSON"):
        await save(Notebook(notes=notes), "chat.json")
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("content", [b"\xff", Image(PIL.Image.new("RGB", (1, 1))), {"a": {1: 2}}])
async def test_a_memory_that_json_cannot_carry_is_never_written(content):
    with pytest.raises(StateError, match="JSON"):
        await snapshot(agent(memory=[memory(content)]))


async def test_a_state_that_restore_would_refuse_is_never_written(monkeypatch):
    waiting = agent()
    call = AssistantMessage(content=[FunctionCall("c1", "{}", "weather")], source="assistant")
    await waiting.model_context.add_message(call)
    with pytest.raises(StateError, match="tool call c1 has no result"):
        await snapshot(waiting)

    call.content = None
    with pytest.raises(StateError, match="no text"):
        await snapshot(waiting)

    # Python 3.14 goes as deep as the stack allows, so this has to be deeper than any stack.
    deep = functools.reduce(lambda inner, _: [inner], range(1_000_000), [])
    with pytest.raises(StateError, match="nested too deeply"):
        await snapshot(Notebook(notes=deep))

    clashing = Notebook()
    clashing.state["state_persistence"] = 1
    with pytest.raises(StateError, match="reserved"):
        await snapshot(clashing)

    monkeypatch.setattr(saved_tree, "MAX_BYTES", 1000)
    with pytest.raises(StateError, match="over the limit"):
        await snapshot(Notebook(notes="x" * 1000))


def documented(description):
    return agent(tools=[FunctionTool(weather, description)])


INDENTED = "Tell the weather.\n\n    Args:\n        city: Where.\n    "  # Up to Python 3.12.
STRIPPED = "Tell the weather.\n\nArgs:\n    city: Where.\n"


@pytest.mark.parametrize(("saved", "loaded"), [(INDENTED, STRIPPED), (STRIPPED, INDENTED)])
async def test_a_tools_docstring_may_be_indented_as_another_python_does(saved, loaded):
    data = await snapshot(await talked(documented(saved)))
    await restore(target := documented(loaded), data)
    assert await user_texts(target) == ["Hello."]
    with pytest.raises(StateError, match="tool weather changed"):
        await restore(documented(loaded.replace("Where", "When")), data)


async def test_a_format_1_file_whose_hash_counts_a_docstrings_spacing_keeps_opening():
    await load(target := documented(INDENTED), FIXTURES / "format-1-docstring.json")
    assert await user_texts(target) == ["Hello."]


async def test_a_teams_reply_with_a_set_is_saved_whatever_order_it_dumps_in():
    class Tags(BaseModel):
        words: set[str]

    def build(*replies):
        tagger = agent("tagger", scripted(*replies), output_content_type=Tags)
        return team([tagger], max_turns=1, custom_message_types=[StructuredMessage[Tags]])

    for size in range(2, 40):
        words = [f"word {number}" for number in range(size)]
        first = await talked(build(json.dumps({"words": words})))
        await restore(second := build(), await snapshot(first))
        manager = (await second.save_state())["agent_states"]["RoundRobinGroupChatManager"]
        assert sorted(manager["message_thread"][-1]["content"]["words"]) == sorted(words)


async def test_a_format_1_file_keeps_opening():
    target = agent(tools=[weather], memory=[notes := memory()])
    await load(target, FIXTURES / "format-1-agent.json")

    stored = json.loads((FIXTURES / "format-1-agent.json").read_bytes())
    assert (await target.save_state())["llm_context"] == stored["llm_context"]
    assert notes.content == memory("Likes tea.").content


async def test_the_history_of_autogens_own_agent_skips_the_slow_encoder():
    target = await talked(agent(memory=[memory("Tea.")]), f"Mine: {TEXT}")
    with mock.patch.object(json, "dumps", wraps=json.dumps) as dumps:
        data = await snapshot(target)
    assert "Mine" not in str(dumps.call_args_list)
    assert json.loads(data)["llm_context"] == (await target.save_state())["llm_context"]


@pytest.mark.parametrize("value", [date(2026, 1, 1), {1}, float("nan"), float("inf")])
async def test_the_fast_encoder_lets_through_nothing_that_json_would_change(value):
    class Stamping(UnboundedChatCompletionContext):
        async def save_state(self):
            return {"messages": [{"type": "SystemMessage", "content": "", "stamp": value}]}

    for target in (agent(model_context=Stamping()), agent(memory=[memory({"stamp": value})])):
        with pytest.raises(StateError, match="would not come back"):
            await snapshot(target)
