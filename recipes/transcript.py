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

from _state_persistence import files
from _state_persistence.autogen_internals.teams import message_classes_of
from _state_persistence.errors import REPLAY_IT, UPGRADE_IT, as_state_errors, printable, with_prefix
from _state_persistence.images import mime_type_of
from _state_persistence.public_messages import said_in_public
from _state_persistence.repair import EMPTY_REPLY, mend_message
from _state_persistence.saved_tree import Json, SavedState, check_is_autogens, parse
from state_persistence import StateError, run_program

_LOG = re.compile(rb"SQLite format 3|.*\}\r?\n\{")  # A database, or an object on each line.
_FACTORY = MessageFactory()


def transcript(data: bytes, agent: str | None = None) -> list[dict[str, Any]]:
    """Return a snapshot or a bare state as a list of Chat Completions messages.

    They are what a lone agent or the participant `agent` would send next, or else what a team said
    in public. Raise StateError if the data cannot be read so.
    """
    return [row for _speaker, row in _rows_by_speaker(data, agent, mend=True)]


def _rows_by_speaker(data: bytes, agent: str | None, *, mend: bool) -> list[tuple[str, Json]]:
    """Return each row with its speaker. This works on dumps, so it never unpacks an image."""
    try:
        state = parse(data, "transcript")
    except StateError as error:
        if isinstance(data, bytes) and _LOG.match(data):
            raise StateError(f"{error}{REPLAY_IT}") from error
        raise
    check_is_autogens(state)
    with as_state_errors("the state is malformed", hint=UPGRADE_IT):
        if state.type != "TeamState":
            messages = _of_a_lone_agent(state, agent)
        elif agent is None:
            messages = _of_a_team(state)
        else:
            messages = _of_a_participant(state, agent)
        is_a_request = state.type != "TeamState" or agent is not None
        if mend and is_a_request:
            for message in messages:
                mend_message(message)
        rows = []
        for message in messages:
            for row in _rows(message):
                speaker = message.get("source") or row["role"]
                rows.append((speaker, row))
        return rows


def _of_a_lone_agent(state: SavedState, agent: str | None) -> list[Json]:
    if not state.setups:  # A bare state does not name its agent.
        return _history(state, "the agent")
    name = state.setups[0]["name"]
    if agent not in (None, name):
        raise StateError(f"the state belongs to {name!r}, not to {agent!r}.")
    return _history(state, repr(name))


def _of_a_participant(state: SavedState, agent: str) -> list[Json]:
    if agent not in state.participants:
        raise StateError(f"the team has no participant {agent!r}, only {state.participants}.")
    messages = _history(state.member(agent), repr(agent))
    if state.member(agent).is_unfinished:  # An agent that has paused has read its buffer.
        return messages
    for unread in state.entries[agent].unread:
        handed = unread.get("context", []) if unread["type"] == "HandoffMessage" else []
        messages += [*handed, _as_heard(unread)]
    return messages


def _of_a_team(state: SavedState) -> list[Json]:
    messages = []
    for dump in said_in_public(state, _FACTORY):
        # said_in_public() drops AutoGen's events. An event of the user's class may be private too.
        if dump["type"].endswith("Event"):
            _doubt(f"it leaves out a {dump['type']!r}, which may be an event or a chat message")
        else:
            messages.append(_as_heard(dump))
    return messages


def _history(state: SavedState, name: str) -> list[Json]:
    context = state.context
    if context is None:
        raise StateError(f"the state holds no model context of {name} to read as a request.")
    messages = list(context["messages"])
    if state.is_unfinished:  # A step's results enter the context only when all are there.
        results = state.unfinished_results
        messages.append({"type": "FunctionExecutionResultMessage", "content": results})
    return messages


def _as_heard(dump: Json) -> Json:
    """Return what an agent adds to its context when it reads the message."""
    kind = dump["type"]
    content = dump.get("content")
    is_known = kind in message_classes_of(_FACTORY)
    if not is_known and not kind.startswith("StructuredMessage"):
        _doubt(f"only its own class knows how a {kind!r} reads")
    if not is_known and not isinstance(content, str):
        content = to_json(content or dump).decode()
    return {"type": "UserMessage", "source": dump["source"], "content": content}


def _doubt(cause: str) -> None:
    warnings.warn(f"The transcript may not be exact: {cause}.", stacklevel=6)


def _rows(message: Json) -> list[Json]:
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
            thought = message.get("thought")
            tool_calls = list(map(_call, calls))
            return [{"role": "assistant", "content": thought, "tool_calls": tool_calls}]
        case "FunctionExecutionResultMessage", list(results):
            return [
                {"role": "tool", "tool_call_id": result["call_id"], "content": result["content"]}
                for result in results
            ]
    raise ValueError(f"a {message['type']} cannot be read")


def _part(part: str | Json) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = f"data:{mime_type_of(part['data']) or 'image/png'};base64,{part['data']}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def _call(call: Json) -> Json:
    function = {"name": call["name"], "arguments": call["arguments"]}
    return {"id": call["id"], "type": "function", "function": function}


# ---- The command ----


def _print_dialogue(rows: list[tuple[str, Json]]) -> None:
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
    with with_prefix(f"Cannot read {args.file}: "):
        rows = _rows_by_speaker(files.read(args.file), args.agent, mend=args.json)
    if args.json:
        print(json.dumps([row for _speaker, row in rows], indent=2))
    else:
        _print_dialogue(rows)


if __name__ == "__main__":
    run_program(_main())
