"""Read a saved conversation: python -m recipes.transcript FILE [--agent NAME] [--json]

It needs no agent, model or lock, and never writes. The result is in Chat Completions' format.
"""

import argparse
import json
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from autogen_agentchat.messages import BaseChatMessage, HandoffMessage, MessageFactory
from autogen_core import FunctionCall, Image
from autogen_core.model_context import ChatCompletionContextState
from autogen_core.models import (
    AssistantMessage,
    FunctionExecutionResultMessage,
    LLMMessage,
    SystemMessage,
    UserMessage,
)
from pydantic_core import to_json

from state_persistence import StateError, run_program

_MAX_BYTES = 256 * 2**20
_UPGRADE = (
    "If an older AutoGen wrote it, or an app wrapped it, use python -m recipes.upgrade_state."
)
# All control codes but the tab and the line break, and the marks that turn text around.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FACTORY = MessageFactory()
_Json = dict[str, Any]


def transcript(data: bytes, agent: str | None = None) -> list[dict[str, Any]]:
    """What a lone agent or the participant `agent` would send next, or what a team said aloud."""
    try:
        state = _parse(data)
        if state.get("type") != "TeamState":
            messages = _of_a_lone_agent(state, agent)
        elif agent is None:
            messages = _of_a_team(state)
        else:
            messages = _of_a_participant(state, agent)
    except (AttributeError, LookupError, TypeError, ValueError, OSError, RecursionError) as error:
        raise StateError(f"the state is malformed ({type(error).__name__}). {_UPGRADE}") from error
    return [row for message in messages for row in _rows(message)]


def _parse(data: bytes) -> _Json:
    if not isinstance(data, bytes | bytearray | str):
        raise StateError(f"transcript takes JSON as bytes, not a {type(data).__name__}.")
    if len(data) > _MAX_BYTES:
        raise StateError("the state is over the limit of 256 MiB.")
    try:
        state = json.loads(data)
    except ValueError as error:
        raise StateError(f"the state is empty, cut short or not JSON ({error}).") from error
    if not isinstance(state, dict) or not state.keys() & {"version", "state_persistence"}:
        raise StateError(f"this is JSON, but not the state of an agent or a team. {_UPGRADE}")
    if "state_persistence" in state and state["state_persistence"]["format"] != 1:
        raise StateError("the state's format is unknown to this recipe. Update it.")
    return state


def _of_a_lone_agent(state: _Json, agent: str | None) -> list[LLMMessage]:
    if "state_persistence" not in state:  # A bare state does not name its agent.
        return _history(state, "the agent")
    name = state["state_persistence"]["setup"][0]["name"]
    if agent not in (None, name):
        raise StateError(f"the state belongs to {name!r}, not to {agent!r}.")
    return _history(state, repr(name))


def _of_a_participant(state: _Json, agent: str) -> list[LLMMessage]:
    seats = {name: seat for name, seat in state["agent_states"].items() if "agent_state" in seat}
    if agent not in seats:
        raise StateError(f"the team has no participant {agent!r}, only {list(seats)}.")
    messages = _history(seats[agent]["agent_state"], repr(agent))
    for unread in seats[agent]["message_buffer"]:
        messages += _as_heard(unread)
    return messages


def _of_a_team(state: _Json) -> list[LLMMessage]:
    [manager] = [each for each in state["agent_states"].values() if "message_thread" in each]
    said: list[LLMMessage] = []
    calls = defaultdict(list)  # For each agent's open calls, how much was said before them.
    for dump in manager["message_thread"]:
        if dump["type"] == "ToolCallRequestEvent":
            calls[dump["source"]].append(len(said))
        elif dump["type"] == "ToolCallExecutionEvent" and calls[dump["source"]]:
            # What a sub-agent said within the tool is in the thread, but nobody else heard it.
            del said[calls[dump["source"]].pop() :]
        elif not dump["type"].endswith("Event"):
            said += _as_heard(dump)[-1:]  # Without a handoff's context.
    return said


def _history(state: _Json, name: str) -> list[LLMMessage]:
    context = state.get("llm_context")
    if state.get("type") == "BaseState":  # The CodeExecutorAgent of recipes.full_state has one.
        context = state.get("full_state", {}).get("model_context")
    if context is None:
        raise StateError(f"the state holds no model context of {name} to read as a request.")
    return ChatCompletionContextState.model_validate({"messages": context["messages"]}).messages


def _as_heard(dump: _Json) -> list[LLMMessage]:
    """What an agent adds to its context when it reads the message."""
    kind = dump["type"]
    if kind in ("TextMessage", "StopMessage", "ToolCallSummaryMessage"):
        return [UserMessage(content=dump["content"], source=dump["source"])]
    if kind in ("HandoffMessage", "MultiModalMessage"):
        message = _FACTORY.create(dump)
        assert isinstance(message, BaseChatMessage)
        handed = message.context if isinstance(message, HandoffMessage) else []
        return [*handed, message.to_model_message()]

    content = dump.get("content")
    if not kind.startswith("StructuredMessage"):
        doubt = f"The transcript may not be exact: only its own class knows how a {kind!r} reads."
        warnings.warn(doubt, stacklevel=4)
    text = content if isinstance(content, str) else to_json(content or dump).decode()
    return [UserMessage(content=text, source=dump["source"])]


def _rows(message: LLMMessage) -> list[_Json]:
    """The message as AutoGen's OpenAI client sends it."""
    match message:
        case SystemMessage():
            return [{"role": "system", "content": message.content}]
        case UserMessage(content=list(parts)):
            content = [_part(part) for part in parts]
            return [{"role": "user", "name": message.source, "content": content}]
        case UserMessage():
            return [{"role": "user", "name": message.source, "content": message.content}]
        case AssistantMessage(content=list(calls)):
            listed = [_call(call) for call in calls]
            return [{"role": "assistant", "content": message.thought, "tool_calls": listed}]
        case AssistantMessage():
            return [{"role": "assistant", "content": message.content}]
        case FunctionExecutionResultMessage(content=results):
            return [
                {"role": "tool", "tool_call_id": r.call_id, "content": r.content} for r in results
            ]


def _part(part: str | Image) -> _Json:
    return {"type": "text", "text": part} if isinstance(part, str) else part.to_openai_format()


def _call(call: FunctionCall) -> _Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


# ---- The command ----


def _print_dialogue(rows: list[_Json]) -> None:
    for row in rows:
        speaker, content = row.get("name") or row["role"], row["content"]
        if isinstance(content, list):
            content = "\n".join(part.get("text", "[image]") for part in content)
        if content is not None:
            _print_safely(f"{speaker}: {content}")
        for call in row.get("tool_calls", []):
            function = call["function"]
            _print_safely(f"{speaker} calls {function['name']}({function['arguments']})")


def _print_safely(text: str) -> None:
    """Show control codes as escapes, and indent, so that no line can pass for another message."""
    text = _CONTROL.sub(lambda code: ascii(code[0])[1:-1], text.replace("\r\n", "\n"))
    print(text.replace("\n", "\n    "))


async def _main() -> None:
    parser = argparse.ArgumentParser(description="Print a saved conversation.")
    parser.add_argument("file", type=Path, help="a snapshot, or a bare state")
    parser.add_argument("--agent", metavar="NAME", help="as this participant of the team sees it")
    parser.add_argument("--json", action="store_true", help="print Chat Completions messages")
    args = parser.parse_args()
    try:
        if args.file.stat().st_size > _MAX_BYTES:
            raise StateError("it is over the limit of 256 MiB.")
        rows = transcript(args.file.read_bytes(), args.agent)
    except StateError as error:
        raise StateError(f"Cannot read {args.file}: {error}") from error
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        _print_dialogue(rows)


if __name__ == "__main__":
    run_program(_main())
