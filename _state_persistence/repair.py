"""Check a model context's messages, and mend those that a provider would reject for good.

The mending is the one exception to an exact resume. It works on dumps, and changes them in place.
"""

import json
import re
from contextlib import suppress
from typing import Any, NoReturn

import pydantic_core

from .errors import StateError
from .saved_tree import Json, SavedState

EMPTY_REPLY = "[empty message]"  # A model reads this in place of no text. A person never does.

# A message class of the user's own is left alone, since only that class knows how it reads.
_TEXT_KINDS = (
    "SystemMessage",
    "UserMessage",
    "AssistantMessage",
    "TextMessage",
    "ToolCallSummaryMessage",
    "HandoffMessage",
    "StopMessage",
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Matches every escape of a JSON text, so that no match starts in the middle of an escape.
# Group 1 is a lone surrogate.
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\.", re.IGNORECASE)


def check_history(name: str, messages: list[Json], *, mend: bool = False) -> None:
    """Refuse a history that the model's API would reject on every later turn.

    With `mend`, the same pass mends each message that can be mended.
    """
    waiting: set[str] = set()  # The ids of tool calls with no result yet.
    for message in messages:
        kind = message["type"]
        content = message["content"]
        if kind == "FunctionExecutionResultMessage":
            waiting -= {result["call_id"] for result in content}
        elif waiting:
            break  # Results have to come straight after their calls.
        elif isinstance(content, str):
            if mend and not (content.isascii() and content.strip()):  # For speed, skip sound texts.
                message["content"] = _mended_text(content)
            continue
        elif not isinstance(content, list):
            raise ValueError(f"{name} has a {kind} with no text")
        elif kind == "AssistantMessage":
            waiting = {call["id"] for call in content}
        if mend:
            mend_message(message)
    if waiting:
        raise StateError(f"{name}'s tool call {min(waiting)} has no result. Save between runs.")


def mend_beside_the_history(saved: SavedState) -> None:
    """Mend what else a model will read from this one state, but not from the states within it."""
    if saved.type == "ChatAgentContainerState":
        for unread in saved.unread:
            mend_message(unread)
    elif saved.type == "SelectorManagerState":
        # The selector joins these messages into one prompt, so an empty text is fine.
        for message in saved.thread:
            _mend_content(message)
    elif saved.type == "TeamState" and not saved.paused_agents:
        saved.manager.json["current_turn"] = 0  # A broken run's count would shorten the next run.
    elif saved.is_unfinished:
        for message in (saved.context or {}).get("messages", []):
            mend_message(message)
        # A waiting call must run with its own arguments, so only the texts of results and events
        # are mended. A selector reads the events later.
        for dump in saved.unfinished_results + saved.unfinished_events:
            _mend_content(dump)


def mend_message(message: Json) -> None:
    """Mend a message of a model context, or a message that a participant has not read yet."""
    kind = message["type"]
    content: Any = message.get("content")
    if isinstance(content, str):
        if kind in _TEXT_KINDS:
            message["content"] = _mended_text(content)
        if kind == "HandoffMessage":
            for handed in message.get("context", []):
                mend_message(handed)
    elif kind == "FunctionExecutionResultMessage":
        for result in content:
            _mend_content(result)
    elif kind == "AssistantMessage":
        _mend_calls(message)
    elif kind in ("UserMessage", "MultiModalMessage"):
        for index, part in enumerate(content):
            if isinstance(part, str):
                content[index] = without_surrogates(part)


def _mend_calls(message: Json) -> None:
    for call in message["content"]:
        call["arguments"] = _mended_arguments(call["arguments"])
    thought = message.get("thought")
    if isinstance(thought, str):
        message["thought"] = without_surrogates(thought) if thought.strip() else None


def without_surrogates(text: str) -> str:
    """Return the text with the replacement character in place of each lone surrogate."""
    try:
        text.encode("utf-32")  # The fastest way to look for a lone surrogate.
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def _mended_text(text: str) -> str:
    return without_surrogates(text) if text.strip() else EMPTY_REPLY


def _mend_content(dump: Json) -> None:
    content = dump.get("content")
    if isinstance(content, str) and not content.isascii():
        dump["content"] = without_surrogates(content)


def _mended_arguments(arguments: str) -> str:
    """Return a JSON object with no lone surrogate. Sound arguments keep their very spelling."""
    try:  # This parser is fast, and rejects a lone surrogate. suppress() would take as long again.
        if isinstance(pydantic_core.from_json(arguments, allow_inf_nan=False), dict):
            return arguments
    except (ValueError, TypeError):
        pass
    arguments = without_surrogates(arguments)
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(arguments, parse_constant=_refuse), dict):
            return _ESCAPE.sub(lambda escape: "\\ufffd" if escape[1] else escape[0], arguments)
    # AutoGen's Anthropic client wraps broken arguments like this, so its requests stay the same.
    return json.dumps({"text": arguments if arguments.strip() else " "}, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no JSON")


def reject_lone_surrogates(text: str) -> None:
    """Raise UnicodeEncodeError, a ValueError, for a text that no request could carry."""
    text.encode()
