"""Every Python block of the README and the manual runs."""

import ast
import inspect
import re
import shutil
from pathlib import Path

import PIL.Image
import pytest
from autogen_agentchat.messages import MultiModalMessage
from autogen_core import FunctionCall, Image
from support import ROOT, SCRIPT, FakeModel, agent, run, scripted, talked, team, weather

from state_persistence import save


def blocks(*pages):
    text = "\n".join((ROOT / page).read_text(encoding="utf-8") for page in pages)
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


async def execute(block, **names):
    code = compile(block, "<docs>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(running := eval(code, names)):
        await running
    return names


MANUAL = blocks("docs/reference.md", "docs/recipes.md")
[MOVING] = [block for block in MANUAL if "agent_framework" in block]


def test_the_readmes_programs_recall_the_color_beside_the_script_alone():
    shutil.copy(SCRIPT, ".")
    plain, with_session = blocks("README.md")
    assert "load_state(" in plain and "session(" in with_session
    for program in (plain, with_session):
        Path("program.py").write_text(program, encoding="utf-8")
        done = run("program.py", PYTHONPATH="")
        assert done.stderr == "" and done.stdout.endswith("\nYour favorite color is teal.\n")


@pytest.mark.parametrize("number", [n for n, block in enumerate(MANUAL) if block != MOVING])
async def test_a_block_of_the_manual_runs_without_an_error_or_a_warning(number):
    await save(await talked(team()), "team.json")
    model = FakeModel(parallel_calls=False)
    await execute(MANUAL[number], model=model, agent=agent(), build=lambda: agent(model=model))


async def test_agent_frameworks_own_client_sends_the_earlier_conversation(server, monkeypatch):
    pytest.importorskip("agent_framework_openai")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "not-needed")
    server.answer = lambda request: (200, {"id": "r", "model": "m", "created_at": 0, "output": []})

    model = scripted([FunctionCall("c1", '{"city": "Oslo"}', "weather")], "It is sunny.")
    old = agent(model=model, tools=[weather], reflect_on_tool_use=True)
    task = MultiModalMessage(source="ann", content=["Here?", Image(PIL.Image.new("RGB", (1, 1)))])
    await save(await talked(old, task), "chat.json")
    await execute(MOVING)

    asked, call, result, reply, new = server.requests[-1]["input"]
    text, image = asked["content"]
    assert (asked["role"], text["text"]) == ("user", "Here?")
    assert image["image_url"].startswith("data:image/png")
    assert (call["call_id"], call["name"]) == (result["call_id"], "weather") == ("c1", "weather")
    assert (call["arguments"], result["output"]) == ('{"city": "Oslo"}', "Sunny in Oslo")
    assert (reply["role"], reply["content"][0]["text"]) == ("assistant", "It is sunny.")
    assert new["content"][0]["text"] == "What did we talk about?"
