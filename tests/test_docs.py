"""Each example of the README and the manual runs, and prints what its page shows."""

import asyncio
import re
import shlex
import shutil
from pathlib import Path

import PIL.Image
import pytest
from autogen_agentchat.messages import MultiModalMessage
from autogen_core import FunctionCall, Image
from support import (
    ROOT,
    agent,
    blocks,
    call,
    copy_the_script_and_the_library,
    run_alone,
    run_block,
    scripted,
    talked,
    weather,
)

from state_persistence import save

PAGES = sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))
# Other tests run the examples that are to be saved as a file, and those that need a server.
ELSEWHERE = re.compile(r"\A# \w+\.py\n|agent_framework|McpWorkbench|asyncpg")
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
[MOVING] = [block for block in blocks(*PAGES) if "agent_framework" in block]


def examples_of(page):
    """The page's examples that run on their own, each with the output that is shown below it."""
    text = (ROOT / page).read_text("utf-8").replace("state_persistence_recipes", "recipes")
    return [each for each in EXAMPLE.findall(text) if not ELSEWHERE.search(each[0])]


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


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)])
def test_each_example_prints_what_its_page_shows(page, capsys):
    (program, shown), *later = examples_of(page)
    if re.search("chats|database", program):
        pytest.importorskip("recipes.chats", reason='install ".[web]"')
    exec(program, names := {})
    assert capsys.readouterr() == (shown, "") and shown
    for example, shown in later:
        names = asyncio.run(run_block(example, **names))
        assert capsys.readouterr() == (shown, "")


def test_each_command_of_a_recipe_that_ends_by_itself_succeeds():
    shutil.copytree(ROOT / "tests" / "fixtures", "tests/fixtures")
    lines = "".join(blocks(*PAGES, language="sh")).splitlines()
    commands = [shlex.split(line)[2:] for line in lines if line.startswith("python -m")]
    results = [call(*each) for each in commands if "--port" not in each]
    assert len(results) == 9 and all(done.returncode == 0 and done.stdout for done in results)


def test_each_page_is_in_the_readmes_table():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert sorted(re.findall(r"^\| \[.*\]\((docs/.*)\)", readme, re.MULTILINE)) == PAGES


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
