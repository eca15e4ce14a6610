"""What the commands share: one turn of a chat, and a failure as one line with no key in it."""

import asyncio
import io
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any, NoReturn

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import BaseChatMessage, BaseMessage
from autogen_core.models import ChatCompletionClient

from .errors import StateError
from .session import session


async def print_a_turn(
    build_agent: Callable[[ChatCompletionClient], AssistantAgent],
    model: ChatCompletionClient,
    path: str,
    message: str,
) -> None:
    """Run one turn of the chat in the file, and print the reply once the turn is on disk."""
    try:
        async with session(lambda: build_agent(model), path, allow_changes=True) as agent:
            reply = await ask(agent, message)
        print(reply)
    finally:
        await model.close()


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


def explain(error: BaseException, api_keys: Collection[str] = ()) -> str:
    """Return the cause of an error in one line, without OPENAI_API_KEY or these `api_keys`."""
    is_ours = isinstance(error, StateError)  # Its text is a whole sentence.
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
