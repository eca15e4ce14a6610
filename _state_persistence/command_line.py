"""What the commands share: how they start, print a turn and exit."""

import asyncio
import io
import os
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from autogen_agentchat.agents import AssistantAgent
from autogen_core.models import ChatCompletionClient

from .explaining import explain
from .replies import ask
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
