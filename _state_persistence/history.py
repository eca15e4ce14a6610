"""The check of a model context's messages."""

from typing import Any

from .errors import StateError


def check_history(name: str, messages: list[dict[str, Any]]) -> None:
    """Refuse a history that the model's API would reject on every later turn."""
    waiting: set[str] = set()  # The ids of tool calls with no result yet.
    for message in messages:
        kind, content = message["type"], message["content"]
        if kind == "FunctionExecutionResultMessage":
            waiting -= {result["call_id"] for result in content}
        elif waiting:
            break  # Results have to come straight after their calls.
        elif isinstance(content, str):
            continue
        elif not isinstance(content, list):
            raise ValueError(f"{name} has a {kind} with no text")
        elif kind == "AssistantMessage":
            waiting = {call["id"] for call in content}
    if waiting:
        raise StateError(f"{name}'s tool call {min(waiting)} has no result. Save between runs.")
