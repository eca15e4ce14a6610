"""Save an AutoGen agent's conversation, and resume it in a brand-new agent.

AutoGen does this with two calls, and any JSON store can stand between them:

    state = await old_agent.save_state()
    await new_agent.load_state(state)

In a real program, let session() make them. It guards against crashes, races and the wrong file:

    async with session(build, "chat.json") as agent:  # build() returns a fresh agent or team.
        await agent.run(task="Hello.")

session() and --session need the folder _state_persistence beside this file. The demo does not.
Run this file to see the two calls work:

    python state_persistence.py                                  the demo
    python state_persistence.py --session chat.json "message"    one turn of a saved chat
"""

import argparse
import asyncio
import io
import json
import os
import re
import sys
import tempfile
import warnings
from collections.abc import AsyncGenerator, Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from autogen_agentchat.agents import AssistantAgent
from autogen_core.models import (
    ChatCompletionClient,
    CreateResult,
    LLMMessage,
    ModelInfo,
    RequestUsage,
)
from autogen_ext.models.replay import ReplayChatCompletionClient
from dotenv import load_dotenv

# ---- The demo: save_state(), JSON, a new agent, load_state() ----


async def demo(model: ChatCompletionClient, color: str) -> int:
    """Tell one agent a color, ask a new agent for the color, and return the exit code."""
    question = "What is my favorite color?"

    print("--- First Interaction: Establishing a preference ---")
    first = build_agent(model)
    await _say(first, f"My favorite color is {color}. Can you remember that?")

    print("\n--- Saved state of assistant ---")
    state = await first.save_state()
    print(json.dumps(state, indent=2, ensure_ascii=False))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state.json")
        path.write_text(json.dumps(state))  # Fine for a demo. Real programs use session().

        print("\n--- Second Interaction: Resuming conversation with restored state ---")
        second = build_agent(model)
        await second.load_state(json.loads(path.read_text()))
        answer = await _say(second, question)

    print("\n--- Control: A new agent that loaded nothing ---")
    guess = await _say(build_agent(model), question)
    return _verdict(color, answer, guess)


def build_agent(model: ChatCompletionClient) -> AssistantAgent:
    """Make the agent. Its model, prompt and tools come from here, since no state holds them."""
    prompt = "You are a helpful assistant. Be brief."
    return AssistantAgent("assistant", model_client=model, system_message=prompt)


async def _say(agent: AssistantAgent, text: str) -> str:
    print(f"user: {text}")
    reply = (await agent.run(task=text)).messages[-1].to_text()
    print(f"{agent.name}: {reply}")
    return reply


def _verdict(color: str, answer: str, guess: str) -> int:
    word = re.compile(rf"(?<![a-z]){re.escape(color)}(?![a-z])", re.IGNORECASE)
    if not word.search(answer):
        print(f"\nFAIL: the restored agent did not recall {color}.")
        return 1
    if word.search(guess):
        print(f"\nUNCLEAR: both said {color}, so the model may be guessing. Try another --color.")
    else:
        print(f"\nPASS: only the restored agent knew {color}. In your own program, use session().")
    return 0


# ---- The demo's models: a stand-in, or the real one that .env names ----

_DEFAULT_MODEL = "gpt-6-luna"
_TIMEOUT_SECONDS = 60
# These models call tools only with reasoning off. Others, such as gpt-6-astra, reject the setting.
_NO_REASONING = re.compile(r"\bgpt-(6-luna|6-sol|5\.6)")


class StandIn(ReplayChatCompletionClient):
    """A model for runs with no key. It knows only what is in the messages it is sent."""

    def __init__(
        self, chat_completions: Sequence[str | CreateResult], model_info: ModelInfo | None = None
    ) -> None:
        super().__init__(chat_completions, model_info)
        if model_info is None:
            # Or an agent with tools would refuse this model.
            self.model_info["function_calling"] = True

    async def create(self, messages: Collection[LLMMessage], **_: Any) -> CreateResult:
        text = "\n".join(str(message.content) for message in messages)
        colors = re.findall(r"favou?rite colou?r is ([^.!?\n]+)", text, re.IGNORECASE)
        reply = f"Your favorite color is {colors[-1]}." if colors else "I do not know."
        usage = RequestUsage(prompt_tokens=0, completion_tokens=0)
        return CreateResult(finish_reason="stop", content=reply, usage=usage, cached=False)

    async def create_stream(
        self, messages: Collection[LLMMessage], **options: Any
    ) -> AsyncGenerator[str | CreateResult, None]:
        result = await self.create(messages, **options)
        if isinstance(result.content, str):
            for word in re.findall(r"\s*\S+", result.content):
                yield word
        yield result


def choose_model(offline: bool = False, *, required: bool = False) -> ChatCompletionClient:
    """Return the model that the environment or ./.env names.

    If there is none, or if `offline` is set, return the stand-in. If a model is `required` and
    there is none, exit with an error.
    """
    read_env()
    key = os.getenv("OPENAI_API_KEY", "").strip()
    url = os.getenv("OPENAI_BASE_URL", "").strip()
    name = os.getenv("OPENAI_MODEL", "").strip() or _DEFAULT_MODEL
    if required and not (offline or key or url):
        sys.exit("Error: set OPENAI_API_KEY or OPENAI_BASE_URL, or pass --offline.")
    if offline or not (key or url):
        print("Using an offline stand-in, not a real model. See .env.example to set one.")
        return StandIn([])

    from autogen_ext.models.openai import OpenAIChatCompletionClient  # Slow, so only when needed.

    warnings.filterwarnings("ignore", "Resolved model mismatch")
    options: Any = {"reasoning_effort": "none"} if _NO_REASONING.search(name) else {}
    return OpenAIChatCompletionClient(
        model=name,
        api_key=key or "not-needed",
        base_url=url or "https://api.openai.com/v1",  # Else AutoGen picks a host by model name.
        timeout=_TIMEOUT_SECONDS,
        model_info={  # AutoGen knows neither new nor local models.
            "family": "unknown",
            "vision": True,
            "function_calling": True,
            "json_output": True,
            "structured_output": True,
            "multiple_system_messages": True,
        },
        **options,
    )


def read_env() -> None:
    """Add the settings of ./.env to the environment."""
    try:
        load_dotenv(".env", encoding="utf-8-sig")
    except UnicodeError:
        sys.exit("Error: .env is not UTF-8 text. Save it again as UTF-8.")


# ---- The command line ----


def main() -> None:
    """Run the demo or, with --session, one turn of a saved chat."""
    args = _parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal takes an emoji.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        if args.session is not None:
            _run_session(args.session, args.message, args.offline)
        sys.exit(asyncio.run(_run_demo(choose_model(args.offline), args.color.strip())))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:  # One line, and no traceback, which could show the API key.
        line = f"{type(error).__name__}: {error}"
        key = os.getenv("OPENAI_API_KEY", "").strip()
        if len(key) > 3:  # Not a dummy, such as "x".
            line = line.replace(key, "[key]")
        sys.exit("Error: " + " ".join(line.split()))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Save an AutoGen agent, and resume it.")
    parser.add_argument("message", nargs="?", default="", help="what to say, with --session")
    parser.add_argument("--session", metavar="FILE", help="run one turn of the chat in this file")
    parser.add_argument("--color", default="blue", help="the color for the demo to recall")
    parser.add_argument("--offline", action="store_true", help="use the stand-in model")
    args = parser.parse_args()
    if (args.session is not None) != bool(args.message.strip()):
        parser.error("--session FILE and a message go together")
    if not args.color.strip():
        parser.error("--color needs a color")
    return args


async def _run_demo(model: ChatCompletionClient, color: str) -> int:
    try:
        return await demo(model, color)
    finally:
        await model.close()


def _run_session(path: str, message: str, offline: bool) -> NoReturn:
    """Hand over to the library, which runs the turn and exits."""
    if not find_spec("_state_persistence"):
        sys.exit(f"Error: {_needs_the_library('--session')}")
    from _state_persistence.command_line import print_a_turn, run_program

    run_program(print_a_turn(build_agent, choose_model(offline, required=True), path, message))


def _needs_the_library(what: str) -> str:
    return f"{what} needs the folder _state_persistence. Copy it beside {__file__}."


if __name__ == "__main__":
    main()
elif TYPE_CHECKING or find_spec("_state_persistence"):  # For `from state_persistence import ...`.
    from _state_persistence.command_line import run_program as run_program
    from _state_persistence.errors import StateError as StateError
    from _state_persistence.explaining import explain as explain
    from _state_persistence.images import image_from_bytes as image_from_bytes
    from _state_persistence.replies import ask as ask
    from _state_persistence.session import load as load
    from _state_persistence.session import save as save
    from _state_persistence.session import session as session
    from _state_persistence.snapshot import restore as restore
    from _state_persistence.snapshot import snapshot as snapshot
else:

    def __getattr__(name: str) -> Any:
        # Python itself looks up names such as __path__, and expects an AttributeError.
        kind = AttributeError if name.startswith("_") else ImportError
        raise kind(_needs_the_library(name))
