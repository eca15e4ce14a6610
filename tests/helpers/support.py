"""Agents, models and processes that several test files use."""

import ast
import importlib
import inspect
import io
import json
import logging
import os
import random
import re
import shutil
import site
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import PIL.Image
import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import Response
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import FunctionCall
from autogen_core.models import CreateResult, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient

from state_persistence import run_program

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
SCRIPT = ROOT / "state_persistence.py"
LIBRARY = ROOT / "_state_persistence"
ABILITIES = dict.fromkeys(["vision", "function_calling", "json_output", "structured_output"], True)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def result(content, thought=None):
    usage = RequestUsage(prompt_tokens=1, completion_tokens=1)
    return CreateResult(
        finish_reason="stop", content=content, thought=thought, usage=usage, cached=False
    )


class FakeModel(ReplayChatCompletionClient):
    """Derives each reply from the request, so one wrong message changes all that follows."""

    def __init__(self, parallel_calls=True):
        super().__init__([], model_info={**ABILITIES, "family": "unknown"})
        self.parallel_calls = parallel_calls
        self.requests = []

    async def create(self, messages, *, tools=(), json_output=None, **_):
        names = [tool["name"] if isinstance(tool, dict) else tool.name for tool in tools]
        request = {"messages": [message.model_dump() for message in messages], "tools": names}
        self.requests.append(request)
        dice = random.Random(json.dumps(request))
        word = f"w{dice.getrandbits(32):x} é✓"
        thought = dice.choice([None, f"thinking {word}"])
        if roles := re.search(r"next role from \[(.*?)\]", str(messages[0].content)):
            return result(dice.choice(re.findall(r"\w+", roles[1])))
        if names and dice.random() < 0.6:
            plain = [name for name in names if not name.startswith("transfer_")]
            chosen = [dice.choice(names), *plain * dice.randint(0, 2)]  # One handoff at most.
            if not self.parallel_calls:  # AutoGen cannot run one sub-agent twice at once.
                del chosen[1:]
            arguments = {name: json.dumps(arguments_for(name, word)) for name in plain}
            calls = [
                FunctionCall(f"call_{dice.getrandbits(32):x}", arguments.get(name, "{}"), name)
                for name in chosen
            ]
            return result(calls, thought)
        if "Code Execution Agent" in str(messages[0].content):
            word += dice.choice(["", f"\n```python\nprint({word!r})\n```"])
        return result(json_output(text=word).model_dump_json() if json_output else word, thought)

    async def create_stream(self, messages, **options):
        yield "chunk"
        yield await self.create(messages, **options)


def arguments_for(tool, word):
    if tool == "update_file":
        return {"filename": f"{word[1]}.txt", "new_content": word}
    return {"city": word} if tool == "weather" else {"task": word}


def scripted(*replies):
    """A model that gives these replies in turn. A list of FunctionCalls is a reply too."""
    return ReplayChatCompletionClient(list(map(result, replies)), FakeModel().model_info)


async def weather(city: str) -> str:
    """Tell the weather."""
    return f"Sunny in {city}"


def agent(name="assistant", model=None, **options):
    options.setdefault("system_message", f"You are {name}.")
    return AssistantAgent(name, model or FakeModel(), **options)


def team(names=("writer", "critic"), model=None, max_turns=3, **options):
    members = [agent(name, model) if isinstance(name, str) else name for name in names]
    return RoundRobinGroupChat(members, max_turns=max_turns, **options)


async def talked(target, task="Hello."):
    await target.run(task=task)
    return target


def image_file(color="red", format="JPEG"):
    PIL.Image.new("RGB", (8, 8), color).save(file := io.BytesIO(), format)
    return file.getvalue()


async def user_texts(target):
    return [m.content for m in await target.model_context.get_messages() if m.type == "UserMessage"]


class Notebook(BaseChatAgent):
    """A custom agent whose state is whatever it is given."""

    produced_message_types = (TextMessage,)

    def __init__(self, name="notebook", notes=None):
        super().__init__(name, "Keeps notes.")
        self.state = {"notes": notes}

    async def on_messages(self, messages, cancellation_token):
        return Response(chat_message=TextMessage(source=self.name, content="Noted."))

    async def on_reset(self, cancellation_token):
        pass

    async def save_state(self):
        return self.state

    async def load_state(self, state):
        self.state.clear()  # Changes itself before it fails, as careless code does.
        self.state.update(notes=state["notes"])


def start(*args, **env):
    """Start Python in the current folder, able to import the clone and the helpers."""
    path = os.pathsep.join(map(str, [ROOT, ROOT / "tests" / "helpers"]))
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        env={**os.environ, "PYTHONPATH": path, "PYTHONIOENCODING": "utf-8", **env},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process, timeout=120):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*args, **env):
    return finish(start(*args, **env))


def run_alone(*args, **env):
    """Like run(), but Python finds only the current folder and what is installed, not the clone."""
    path = os.pathsep.join([".", *site.getsitepackages()])
    return run("-S", *args, PYTHONPATH=path, **env)  # -S ignores an editable install.


def copy_the_script_and_the_library():
    shutil.copy(SCRIPT, ".")
    shutil.copytree(LIBRARY, LIBRARY.name)


def call(program, *args, **env):
    """Like run("-m", program, ...), but in this process, which saves the start of Python."""
    module, out, err = importlib.import_module(program), io.StringIO(), io.StringIO()
    main = getattr(module, "main", lambda: run_program(module._main()))
    with (
        mock.patch.object(sys, "argv", [program, *map(str, args)]),
        mock.patch.dict(os.environ, env),
        mock.patch.object(logging.root, "handlers", []),  # Logs go to stderr, as in a process.
        warnings.catch_warnings(),
        redirect_stdout(out),
        redirect_stderr(err),
        ThreadPoolExecutor(1) as thread,  # The test may have an event loop of its own.
    ):
        code = thread.submit(main).exception().code
    logging.getLogger("autogen_core").setLevel(logging.NOTSET)  # A program may have set it.
    if isinstance(code, str):
        print(code, file=err)
        code = 1
    return subprocess.CompletedProcess(args, code or 0, out.getvalue(), err.getvalue())


def blocks(*pages, language="python"):
    """The pages' examples. They name the installed recipes, and here they get the clone's."""
    text = "\n".join((ROOT / page).read_text(encoding="utf-8") for page in pages)
    text = text.replace("state_persistence_recipes", "recipes")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


async def run_block(block, **names):
    code = compile(block, "<docs>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(running := eval(code, names)):
        await running
    return names
