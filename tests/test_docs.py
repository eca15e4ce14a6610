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


async def test_agent_framework_sends_the_earlier_conversation_and_its_tool_call():
    framework = pytest.importorskip("agent_framework")

    class Client(framework.BaseChatClient):
        async def _inner_get_response(self, *, messages, **_):
            sent.extend(messages)
            return framework.ChatResponse(messages=framework.Message("assistant", ["Fine."]))

    model = scripted([FunctionCall("c1", '{"city": "Oslo"}', "weather")], "It is sunny.")
    old = agent(model=model, tools=[weather], reflect_on_tool_use=True)
    task = MultiModalMessage(source="ann", content=["Here?", Image(PIL.Image.new("RGB", (1, 1)))])
    await save(await talked(old, task), "chat.json")

    sent, moved = [], (await execute(MOVING))["moved"]
    await framework.Agent(Client()).run("And tomorrow?", session=moved)
    assert [m.role for m in sent] == ["user", "assistant", "tool", "assistant", "user"]
    (text, image), [call], [result], [reply], [new] = (m.contents for m in sent)
    assert (text.text, image.media_type, sent[0].author_name) == ("Here?", "image/png", "ann")
    assert (call.call_id, call.name, call.parse_arguments()) == ("c1", "weather", {"city": "Oslo"})
    assert (result.call_id, result.result) == ("c1", "Sunny in Oslo")
    assert (reply.text, new.text) == ("It is sunny.", "And tomorrow?")
