"""Replay's short way: rows that a model context gave out are already an agent's history."""

from typing import Any

from autogen_core import FunctionCall
from autogen_core.models import AssistantMessage, FunctionExecutionResultMessage, LLMMessage
from pydantic import TypeAdapter

from .._shared.old_dumps import OldDumps
from .rows import Cast, unusable
from .turns import check_needs_no_approval, with_interrupted

_KINDS = ("SystemMessage", "UserMessage", "AssistantMessage", "FunctionExecutionResultMessage")
_MESSAGE: TypeAdapter[LLMMessage] = TypeAdapter(LLMMessage)


def is_a_context(table: list[dict[str, Any]]) -> bool:
    return bool(table) and table[0].get("type") in _KINDS


def read_context(table: list[dict[str, Any]], cast: Cast) -> list[dict[str, Any]]:
    """Check the messages, and give each call its result."""
    if cast.kind != "agent":
        raise unusable(1, "it is from one agent's model context, which cannot describe a team")
    history: list[LLMMessage] = []
    waiting: list[FunctionCall] = []
    called_at = 0  # The number of the row that made those calls.
    old_dumps = OldDumps()
    for number, row in enumerate(table, 1):
        message = _parse(number, row, old_dumps)
        if isinstance(message, FunctionExecutionResultMessage):
            answered = {result.call_id for result in message.content}
            if not answered <= {call.id for call in waiting}:
                raise unusable(number, "its tool call is not logged")
            waiting = [call for call in waiting if call.id not in answered]
        else:
            history += _interrupted(waiting)
            calls = message.content if isinstance(message, AssistantMessage) else ""
            waiting = [] if isinstance(calls, str) else calls
            called_at = number
        history.append(message)
    check_needs_no_approval(called_at, [call.name for call in waiting], cast, cast.names[0])
    return [message.model_dump() for message in history + _interrupted(waiting)]


def _parse(number: int, row: dict[str, Any], old_dumps: OldDumps) -> LLMMessage:
    if row.get("type") not in _KINDS:
        raise unusable(number, "the first row is from a model context, and this one is not")
    try:
        return _MESSAGE.validate_python(old_dumps.complete(row))
    except Exception as error:
        raise unusable(number, error) from error


def _interrupted(calls: list[FunctionCall]) -> list[LLMMessage]:
    return [FunctionExecutionResultMessage(content=with_interrupted(calls, []))] if calls else []
