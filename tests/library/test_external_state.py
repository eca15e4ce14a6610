"""AutoGen's classes whose data is in a service, a folder, or an object that two agents have."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import openai
import pytest
from autogen_agentchat.agents import CodeExecutorAgent
from autogen_agentchat.tools import TeamTool
from autogen_core import FunctionCall
from autogen_core.memory import Memory, MemoryContent, MemoryMimeType
from autogen_ext.agents.openai import OpenAIAgent
from hosted import Hosted
from stateful import coder, fact, full_agent, notes
from support import FakeModel, agent, scripted, talked, team

from state_persistence import StateError, restore, save, session, snapshot

# ---- OpenAIAgent ----


def forgetful_service(code):
    def answer(request):
        if "previous_response_id" in request:
            return 400, {"error": {"message": "Not found.", "code": code}}
        text = {"type": "output_text", "text": f"{len(request['input'])} items", "annotations": []}
        message = {"type": "message", "id": "m", "role": "assistant", "content": [text]}
        return 200, {"id": "resp_1", "model": "m", "created_at": 0, "output": [message]}

    return answer


async def second_reply(server):
    async with openai.AsyncOpenAI(api_key="not-needed", base_url=server.url) as client:
        for _ in range(2):
            async with session(lambda: OpenAIAgent("a", ".", client, "m", "Hi."), "chat") as target:
                result = await target.run(task="Hello.")
    return result.messages[-1].to_text()


async def test_an_openai_agent_goes_on_with_its_whole_history_after_its_id_has_expired(server):
    server.answer = forgetful_service("previous_response_not_found")
    assert await second_reply(server) == "4 items"
    _, refused, repeated = server.requests
    assert refused == {**repeated, "previous_response_id": "resp_1"}


async def test_an_openai_agent_does_not_ask_again_after_another_error(server):
    server.answer = forgetful_service("another_cause")
    assert "Error generating response" in await second_reply(server) and len(server.requests) == 2


# ---- RedisMemory ----


@pytest.fixture
def redis_memory():
    """AutoGen's class over RedisVL's. Only the index, which needs Redis Search, is a list."""
    module = pytest.importorskip("autogen_ext.memory.redis", exc_type=ImportError)
    rows = []

    def query(filter_query):
        tag = re.search(r"@session_tag:{(\w+)}", str(filter_query.filter))[1]
        return [dict(row) for row in reversed(rows) if row["session_tag"] == tag]

    index = mock.Mock(load=lambda data, **_: rows.extend(data), query=query)
    with mock.patch("redisvl.extensions.message_history.message_history.SearchIndex") as kind:
        kind.return_value = index
        yield lambda: module.RedisMemory(module.RedisMemoryConfig(sequential=True))


async def with_fact(memory, text):
    await memory.add(MemoryContent(content=text, mime_type=MemoryMimeType.TEXT))
    return memory


async def remembered(memory, name, new=None):
    async with session(lambda: agent(memory=[memory]), name):
        if new:
            await with_fact(memory, new)
        return [each.content for each in (await memory.query("")).results]


async def test_a_redis_memory_finds_its_own_facts_after_a_resume(redis_memory):
    await remembered(redis_memory(), "ann", "Ann's.")
    assert await remembered(redis_memory(), "bob", "Bob's.") == ["Bob's."]
    assert await remembered(redis_memory(), "ann") == ["Ann's."]


async def test_a_redis_memory_gets_its_saved_tag_although_build_has_added_a_fact(redis_memory):
    await remembered(await with_fact(redis_memory(), "Given."), "ann", "Ann's.")
    assert await remembered(await with_fact(redis_memory(), "Given."), "ann") == [
        "Given.",
        "Ann's.",
    ]


async def test_a_redis_memory_belongs_to_one_conversation(redis_memory):
    await remembered(shared := redis_memory(), "ann", "Ann's.")
    with pytest.raises(StateError, match="another conversation.* wrap it in a Memory class"):
        await remembered(shared, "bob")


async def test_a_redis_memory_within_a_memory_of_ones_own_may_be_shared(redis_memory):
    class Handbook(Memory):
        inner = redis_memory()
        add, query, update_context = inner.add, inner.query, inner.update_context
        clear, close = inner.clear, inner.close

    await remembered(shared := Handbook(), "ann", "For all.")
    assert await remembered(shared, "bob") == ["For all."]


# ---- Mem0Memory, and prompts ----


@pytest.fixture
def with_mem0():
    """An agent with AutoGen's class. Only Mem0's client, which calls its service, is a mock."""
    with mock.patch.dict(sys.modules, {"mem0": mock.MagicMock()}):
        kind = importlib.import_module("autogen_ext.memory.mem0").Mem0Memory
    return lambda user_id=None: agent(memory=[kind(user_id=user_id)])


@pytest.mark.parametrize("allow_changes", [False, True])
async def test_a_mem0_memory_with_no_user_id_is_refused(with_mem0, allow_changes):
    data = await snapshot(with_mem0())
    with pytest.raises(StateError, match="Mem0Memory has another user_id.* Pass user_id="):
        await restore(with_mem0(), data, allow_changes=allow_changes)


async def test_the_user_id_that_the_error_names_opens_the_chat(with_mem0):
    data = await snapshot(with_mem0())
    with pytest.raises(StateError) as caught:
        await restore(with_mem0(), data)
    named = with_mem0(re.search(r"user_id='(.*)'", str(caught.value))[1])
    await restore(named, data)
    assert await snapshot(named) == data


async def test_a_mem0_memory_that_was_removed_is_a_change(with_mem0):
    with pytest.raises(StateError, match="Mem0Memory was removed.*allow_changes"):
        await restore(agent(), await snapshot(with_mem0("ann")))


async def test_an_older_file_with_no_user_id_opens(with_mem0):
    older = await snapshot(await talked(agent()))
    await restore(target := with_mem0(), older)
    assert b"Hello." in await snapshot(target)


def hosted(prompt):
    target = Hosted()
    target._instructions = prompt
    return target


def azure(prompt, **options):
    module = pytest.importorskip("autogen_ext.agents.azure", exc_type=ImportError)
    return module.AzureAIAgent("hosted", ".", mock.Mock(), "model", prompt, **options)


with_a_prompt = pytest.mark.parametrize(
    "make",
    [lambda text: coder("c", FakeModel(), CodeExecutorAgent, system_message=text), hosted, azure],
    ids=["coder", "assistant", "azure"],
)


@with_a_prompt
async def test_a_changed_prompt_is_refused(make):
    with pytest.raises(StateError, match="system message changed"):
        await restore(make("New."), await snapshot(make("Old.")))


@with_a_prompt
async def test_an_older_file_with_no_prompt_opens(make):
    older = json.loads(await snapshot(make("Old.")))
    older["state_persistence"]["setup"][0]["system_message"] = None
    await restore(target := make("New."), json.dumps(older).encode())
    assert b'"New."' in await snapshot(target)


# ---- A service's thread ----


@pytest.mark.parametrize("place", [lambda inner: inner, lambda inner: team([inner])])
async def test_db_write_refuses_to_fork_a_services_thread(place):
    database = pytest.importorskip("recipes.database", reason='install ".[web]"')
    data = await snapshot(place(azure("Be brief.", thread_id="thread_1")))
    engine = await database.open_database("sqlite:///sessions.db")
    try:
        with pytest.raises(StateError, match="AzureAIAgent cannot be copied"):
            await database.db_write(engine, "fork", data)
        assert await database.db_read(engine, "fork") is None
    finally:
        await engine.dispose()


# ---- FileSurfer ----


def file_surfer(folder, opens=None):
    module = pytest.importorskip("autogen_ext.agents.file_surfer", exc_type=ImportError)
    model = scripted([FunctionCall("c", json.dumps({"path": opens}), "open_path")])
    return module.FileSurfer("surfer", model, base_path=folder)


async def saved_at(page):
    Path("old").mkdir()
    Path("old", "notes.txt").write_text("Tea.")
    await save(await talked(file_surfer("old", opens=page)), "chat")


async def open_page(folder):
    async with session(lambda: file_surfer(folder), "chat") as surfer:
        return Path(surfer._browser.path).relative_to(Path.cwd()).as_posix()


async def test_a_file_surfer_finds_its_page_after_its_folder_has_moved():
    await saved_at("notes.txt")
    shutil.move("old", "new")
    assert await open_page("new") == "new/notes.txt"


async def test_a_file_surfer_goes_on_from_its_start_page_if_its_page_is_gone():
    await saved_at("notes.txt")
    Path("old", "notes.txt").unlink()
    assert await open_page("old") == "old"


async def test_a_file_surfer_goes_on_from_its_start_page_if_its_page_is_unreadable(monkeypatch):
    await saved_at("notes.txt")
    monkeypatch.setattr("markitdown.MarkItDown.convert_local", mock.Mock(side_effect=OSError))
    assert await open_page("old") == "old"


async def test_a_file_surfer_that_showed_an_error_shows_it_again():
    await saved_at("missing.txt")
    assert await open_page("old") == "old/missing.txt"


async def test_a_file_surfer_opens_the_absolute_path_of_an_older_file():
    await saved_at("notes.txt")
    older = json.loads(Path("chat").read_bytes())
    page = {"path": str(Path("old/notes.txt").resolve()), "page": 0, "search": [None, None]}
    older["full_state"]["open_page"] = page
    Path("chat").write_text(json.dumps(older))
    assert await open_page("old") == "old/notes.txt"


# ---- A team in a tool ----


@pytest.mark.parametrize("make", [agent, full_agent])
async def test_a_failed_team_takes_back_only_what_no_agent_outside_it_has(make):
    shared, own = notes(name="shared"), notes(name="own")

    class Failing(FakeModel):
        async def create(self, *arguments, **options):
            await shared.add(fact("From another tool."))
            await own.add(fact("From the failed run."))
            raise ConnectionError

    inner = team([make("a", Failing(), memory=[shared, own])])
    model = scripted([FunctionCall("c", '{"task": "Go."}', "ask")])
    boss = make("boss", model, tools=[TeamTool(inner, "ask", ".")], memory=[shared])
    async with session(lambda: boss, "chat"):
        await talked(boss)
    assert (shared.content, own.content) == ([fact("From another tool.")], [])
