"""Every Python block of the README and the manual runs."""

import re
from pathlib import Path

import PIL.Image
import pytest
from autogen_agentchat.messages import MultiModalMessage
from autogen_core import FunctionCall, Image
from support import (
    ROOT,
    FakeModel,
    agent,
    blocks,
    copy_the_script_and_the_library,
    run_alone,
    run_block,
    scripted,
    talked,
    team,
    weather,
)

from state_persistence import save

PAGES = sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))
# The examples of the other pages need the web extra, so tests/web/test_service_docs.py runs them.
ELSEWHERE = "chainlit|chats|database|web_service|streaming|tool_servers"
MANUAL = blocks(*(page for page in PAGES if not re.search(ELSEWHERE, page)))
[MOVING] = [block for block in MANUAL if "agent_framework" in block]


def test_the_readmes_first_program_needs_nothing_of_ours(server):
    program = blocks("README.md")[0]
    assert "load_state(" in program and "state_persistence" not in program
    Path("program.py").write_text(program, encoding="utf-8")
    Path(".env").write_text("OPENAI_API_KEY=any\nOPENAI_MODEL=another-name\n")
    done = run_alone("program.py", OPENAI_BASE_URL=server.url)
    assert (done.stdout, done.stderr) == ("It is teal.\n", "")


def test_the_readmes_second_program_prints_what_it_shows_beside_a_copy():
    copy_the_script_and_the_library()
    _, program = blocks("README.md")
    Path("program.py").write_text(program, encoding="utf-8")
    done = run_alone("program.py")
    assert done.stderr == "" and [done.stdout] == blocks("README.md", language="text")


def test_the_examples_name_the_recipes_as_they_are_installed():
    for page in ["README.md", "CHANGELOG.md", *PAGES]:
        assert not re.search(r"(from|import|-m) recipes\b", (ROOT / page).read_text("utf-8")), page


def test_every_link_leads_to_a_file_and_a_heading():
    for page in ["README.md", "CHANGELOG.md", *PAGES]:
        links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text("utf-8"))
        for name, anchor in links:
            target = (ROOT / page).parent / name if name else ROOT / page
            text = target.read_text("utf-8", errors="replace")  # It may be an image.
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in ["", *anchors], (page, name)


@pytest.mark.parametrize("number", [n for n, block in enumerate(MANUAL) if block != MOVING])
async def test_a_block_of_the_manual_runs_without_an_error_or_a_warning(number):
    await save(await talked(team()), "team.json")
    model = FakeModel(parallel_calls=False)
    await run_block(MANUAL[number], model=model, agent=agent(), build=lambda: agent(model=model))


async def test_agent_frameworks_own_client_sends_the_earlier_conversation(server, monkeypatch):
    pytest.importorskip("agent_framework_openai")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "not-needed")
    server.answer = lambda request: (200, {"id": "r", "model": "m", "created_at": 0, "output": []})

    model = scripted([FunctionCall("c1", '{"city": "Oslo"}', "weather")], "It is sunny.")
    old = agent(model=model, tools=[weather], reflect_on_tool_use=True)
    task = MultiModalMessage(source="ann", content=["Here?", Image(PIL.Image.new("RGB", (1, 1)))])
    await save(await talked(old, task), "chat.json")
    await run_block(MOVING)

    asked, call, result, reply, new = server.requests[-1]["input"]
    text, image = asked["content"]
    assert (asked["role"], text["text"]) == ("user", "Here?")
    assert image["image_url"].startswith("data:image/png")
    assert (call["call_id"], call["name"]) == (result["call_id"], "weather") == ("c1", "weather")
    assert (call["arguments"], result["output"]) == ('{"city": "Oslo"}', "Sunny in Oslo")
    assert (reply["role"], reply["content"][0]["text"]) == ("assistant", "It is sunny.")
    assert new["content"][0]["text"] == "What did we talk about?"
