"""Read a saved conversation.

python -m state_persistence_recipes.transcript FILE [--agent NAME] [--json]

It needs no agent, model or lock, and never writes. The result is in Chat Completions' format.
"""

import argparse
import json
import re
import warnings
from pathlib import Path
from typing import Any

from autogen_agentchat.messages import MessageFactory
from pydantic_core import to_json

from _state_persistence import disk
from _state_persistence.autogen_internals.teams import message_classes_of
from _state_persistence.documents import UNFINISHED_FIELD, Setup, parse
from _state_persistence.errors import REPLAY_IT, UPGRADE_IT, as_state_errors
from _state_persistence.history import EMPTY_REPLY, mend_message
from _state_persistence.images import mime_type_of
from _state_persistence.text import printable
from state_persistence import StateError, run_program

from ._shared.speakers import said_in_public
from ._shared.states import check_is_autogens

_LOG = re.compile(rb"SQLite format 3|.*\}\r?\n\{")  # A database, or an object on each line.
_FACTORY = MessageFactory()
_Json = dict[str, Any]


def transcript(data: bytes, agent: str | None = None) -> list[dict[str, Any]]:
    """Return a snapshot or a bare state as a list of Chat Completions messages.

    They are what a lone agent or the participant `agent` would send next, or else what a team said
    in public. Raise StateError if the data cannot be read so.
    """
    return [row for _speaker, row in _rows_by_speaker(data, agent, mend=True)]


def _rows_by_speaker(data: bytes, agent: str | None, *, mend: bool) -> list[tuple[str, _Json]]:
    """Return each row with its speaker. This works on dumps, so it never unpacks an image."""
    try:
        state, setups = parse(data, "transcript")
    except StateError as error:
        if isinstance(data, bytes) and _LOG.match(data):
            raise StateError(f"{error}{REPLAY_IT}") from error
        raise
    check_is_autogens(state, setups)
    with as_state_errors("the state is malformed", hint=UPGRADE_IT):
        if state.get("type") != "TeamState":
            messages = _of_a_lone_agent(state, setups, agent)
        elif agent is None:
            messages = _of_a_team(state)
        else:
            messages = _of_a_participant(state, agent)
        is_a_request = state.get("type") != "TeamState" or agent is not None
        if mend and is_a_request:
            for message in messages:
                mend_message(message)
        return [
            (each.get("source") or row["role"], row) for each in messages for row in _rows(each)
        ]


def _of_a_lone_agent(state: _Json, setups: list[Setup], agent: str | None) -> list[_Json]:
    if not setups:  # A bare state does not name its agent.
        return _history(state, "the agent")
    name = setups[0]["name"]
    if agent not in (None, name):
        raise StateError(f"the state belongs to {name!r}, not to {agent!r}.")
    return _history(state, repr(name))


def _of_a_participant(state: _Json, agent: str) -> list[_Json]:
    seats = {name: seat for name, seat in state["agent_states"].items() if "agent_state" in seat}
    if agent not in seats:
        raise StateError(f"the team has no participant {agent!r}, only {list(seats)}.")
    messages = _history(seats[agent]["agent_state"], repr(agent))
    if seats[agent]["agent_state"].get(UNFINISHED_FIELD):  # Then it has read its buffer.
        return messages
    for unread in seats[agent]["message_buffer"]:
        handed = unread.get("context", []) if unread["type"] == "HandoffMessage" else []
        messages += [*handed, _as_heard(unread)]
    return messages


def _of_a_team(state: _Json) -> list[_Json]:
    [manager] = [each for each in state["agent_states"].values() if "message_thread" in each]
    messages = []
    for dump in said_in_public(manager["message_thread"], _FACTORY):
        # AutoGen's own events are gone. This one's class is not at hand, and it may be private.
        if dump["type"].endswith("Event"):
            _doubt(f"it leaves out a {dump['type']!r}, which may be an event or a chat message")
        else:
            messages.append(_as_heard(dump))
    return messages


def _history(state: _Json, name: str) -> list[_Json]:
    turn = state.get(UNFINISHED_FIELD)
    context = (turn or state).get("llm_context")
    if state.get("type") == "BaseState":  # Such as a CodeExecutorAgent's.
        context = state.get("full_state", {}).get("model_context")
    if context is None:
        raise StateError(f"the state holds no model context of {name} to read as a request.")
    messages = list(context["messages"])
    if turn:  # The context gets its step's results only when each call has one.
        results = [call["result"] for call in turn["step"]["calls"] if call.get("result")]
        messages.append({"type": "FunctionExecutionResultMessage", "content": results})
    return messages


def _as_heard(dump: _Json) -> _Json:
    """Return what an agent adds to its context when it reads the message."""
    kind, content = dump["type"], dump.get("content")
    is_known = kind in message_classes_of(_FACTORY)
    if not is_known and not kind.startswith("StructuredMessage"):
        _doubt(f"only its own class knows how a {kind!r} reads")
    if not is_known and not isinstance(content, str):
        content = to_json(content or dump).decode()
    return {"type": "UserMessage", "source": dump["source"], "content": content}


def _doubt(cause: str) -> None:
    warnings.warn(f"The transcript may not be exact: {cause}.", stacklevel=6)


def _rows(message: _Json) -> list[_Json]:
    """Return the message as AutoGen's OpenAI client sends it."""
    match message["type"], message["content"]:
        case "SystemMessage", str(text):
            return [{"role": "system", "content": text}]
        case "UserMessage", str(text):
            return [{"role": "user", "name": message["source"], "content": text}]
        case "UserMessage", list(parts):
            return [{"role": "user", "name": message["source"], "content": list(map(_part, parts))}]
        case "AssistantMessage", str(text):
            return [{"role": "assistant", "content": text}]
        case "AssistantMessage", list(calls):
            thought, calls = message.get("thought"), list(map(_call, calls))
            return [{"role": "assistant", "content": thought, "tool_calls": calls}]
        case "FunctionExecutionResultMessage", list(results):
            return [
                {"role": "tool", "tool_call_id": result["call_id"], "content": result["content"]}
                for result in results
            ]
    raise ValueError(f"a {message['type']} cannot be read")


def _part(part: str | _Json) -> _Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = f"data:{mime_type_of(part['data']) or 'image/png'};base64,{part['data']}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def _call(call: _Json) -> _Json:
    function = {"name": call["name"], "arguments": call["arguments"]}
    return {"id": call["id"], "type": "function", "function": function}


# ---- The command ----


def _print_dialogue(rows: list[tuple[str, _Json]]) -> None:
    for speaker, row in rows:
        content = row["content"]
        if isinstance(content, list):
            content = "\n".join(part.get("text", "[image]") for part in content)
        if content == EMPTY_REPLY:
            content = ""
        if content is not None:
            _print_safely(f"{speaker}: {content}")
        for call in row.get("tool_calls", []):
            function = call["function"]
            _print_safely(f"{speaker} calls {function['name']}({function['arguments']})")


def _print_safely(text: str) -> None:
    """Show control codes as escapes, and indent, so that no line can pass for another message."""
    print("\n    ".join(map(printable, re.split(r"\r?\n", text))))


async def _main() -> None:
    parser = argparse.ArgumentParser(description="Print a saved conversation.")
    parser.add_argument("file", type=Path, help="a snapshot, or a bare state")
    parser.add_argument("--agent", metavar="NAME", help="as this participant of the team sees it")
    parser.add_argument("--json", action="store_true", help="print Chat Completions messages")
    args = parser.parse_args()
    try:
        rows = _rows_by_speaker(disk.read(args.file), args.agent, mend=args.json)
    except StateError as error:
        raise StateError(f"Cannot read {args.file}: {error}") from error
    if args.json:
        print(json.dumps([row for _speaker, row in rows], indent=2))
    else:
        _print_dialogue(rows)


if __name__ == "__main__":
    run_program(_main())
