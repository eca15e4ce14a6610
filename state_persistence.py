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
import traceback
import warnings
from collections.abc import AsyncGenerator, Collection, Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import BaseChatMessage, BaseMessage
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
    """Tell one agent a color, ask a new one for it, and return the exit code."""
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
    reply = await ask(agent, text)
    print(f"{agent.name}: {reply}")
    return reply


async def ask(agent: AssistantAgent, text: str) -> str:
    """Say the text to the agent, and return its reply. Raise ValueError for a broken one."""
    _task, *said = (await agent.run(task=text)).messages
    check_reply(said)
    return said[-1].to_text()


def check_reply(said: Sequence[BaseMessage], what: str = "the reply") -> None:
    """Raise ValueError for a reply that is empty or broken. AutoGen counts both as a success."""
    if isinstance(said[-1], BaseChatMessage) and not said[-1].to_text().strip():
        raise ValueError("the model sent an empty reply")
    # A reply that was cut within an emoji ends in a lone surrogate, which UTF-8 cannot hold.
    if any(re.search(r"[\ud800-\udfff]", message.to_text()) for message in said):
        raise ValueError(f"{what} holds half an emoji, which no later request could carry")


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
# These call tools only with reasoning off. Others, such as gpt-6-astra, reject that setting.
_NO_REASONING = re.compile(r"\bgpt-(6-luna|6-sol|5\.6)")


class StandIn(ReplayChatCompletionClient):
    """A model for runs with no key. It knows only what is in the messages it is sent."""

    def __init__(
        self, chat_completions: Sequence[str | CreateResult], model_info: ModelInfo | None = None
    ) -> None:
        super().__init__(chat_completions, model_info)
        if model_info is None:
            self.model_info["function_calling"] = True  # Else an agent with tools refuses it.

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


def explain(error: BaseException, api_keys: Collection[str] = ()) -> str:
    """Return the cause of an error in one line, without OPENAI_API_KEY or these `api_keys`."""
    # By name, since the demo runs without the library. A StateError's text is a whole sentence.
    is_ours = any(kind.__name__ == "StateError" for kind in type(error).__mro__)
    text = str(error) if is_ours else f"{type(error).__name__}: {error}"
    if _is_unreadable_reply(error):
        text += " (is the server's reply a chat completion?)"
    for key in [*api_keys, os.getenv("OPENAI_API_KEY", "").strip()]:
        if len(key) > 3:  # Not a dummy, such as "x".
            text = text.replace(key, "[key]")
    line = " ".join(text.partition("\nTraceback")[0].split())[:1000]  # A team adds its traceback.
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def _is_unreadable_reply(error: BaseException) -> bool:
    """Return whether AutoGen's OpenAI client tripped over what the server sent."""
    if not isinstance(error, IndexError | AttributeError | TypeError | json.JSONDecodeError):
        return False
    calls = traceback.extract_tb(error.__traceback__)
    in_client = [call.name for call in calls if call.filename.endswith("_openai_client.py")]
    return "create" in in_client or "create_stream" in in_client


def run_program(program: Coroutine[Any, Any, int | None]) -> NoReturn:
    """Run a coroutine and exit with its result. A failure is one line, never a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal takes an emoji.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        sys.exit(asyncio.run(program))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # The reader has left, as `head` does. A last flush would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        sys.exit(f"Error: {explain(error)}")


async def _take_turn(model: ChatCompletionClient, path: str, message: str) -> str:
    """Run one turn of the chat in the file. The demo needs no library, so it is imported here."""
    from _state_persistence.files import session

    async with session(lambda: build_agent(model), path, allow_changes=True) as agent:
        return await ask(agent, message)


async def _run(args: argparse.Namespace) -> int:
    model = choose_model(args.offline, required=args.session is not None)
    try:
        if args.session is None:
            return await demo(model, args.color.strip())
        print(await _take_turn(model, args.session, args.message))  # Once the turn is on disk.
        return 0
    finally:
        await model.close()


def main() -> None:
    """Run the demo or, with --session, one turn of a saved chat."""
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
    run_program(_run(args))


if __name__ == "__main__":
    main()
else:  # The library's names, for `from state_persistence import session`.
    from _state_persistence.errors import StateError as StateError
    from _state_persistence.files import load as load
    from _state_persistence.files import save as save
    from _state_persistence.files import session as session
    from _state_persistence.images import image_from_bytes as image_from_bytes
    from _state_persistence.snapshots import restore as restore
    from _state_persistence.snapshots import snapshot as snapshot
