"""The texts, images and tool calls in a row that is no dump."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from autogen_agentchat import messages as chat
from autogen_core import FunctionCall, Image
from pydantic import BaseModel

from _state_persistence.images import mime_type_of, unchanged_image

from .rows import LogMessage, LogRow, PlainText


def has_calls(row: LogRow) -> bool:
    return bool(row.fields.get("tool_calls") or row.fields.get("function_call"))


def calls_of(row: LogRow) -> list[FunctionCall]:
    if not has_calls(row):
        return []
    # function_call is the API's older form.
    listed = row.fields.get("tool_calls") or [{"function": row.fields["function_call"]}]
    return [_call(call, f"call_{row.number}_{place}") for place, call in enumerate(listed)]


def _call(call: Any, default_id: str) -> FunctionCall:
    if isinstance(call, FunctionCall):  # with_whole_replies() has read this call already.
        return call
    if isinstance(call, BaseModel):  # People put the SDK's tool_calls into a dict of their own.
        call = call.model_dump(warnings=False)
    if not isinstance(call, Mapping) or "function" not in call:
        raise ValueError("its tool_calls are not a list of function calls")
    name = call["function"]["name"]
    arguments = call["function"].get("arguments")
    if not isinstance(name, str) or not name:
        raise ValueError("its tool call has no name")
    if not isinstance(arguments, str):  # Some servers store the arguments as parsed JSON.
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    return FunctionCall(str(call.get("id") or default_id), arguments, name)


def reply_of(row: LogRow) -> str:
    content = row.fields.get("content")
    may_be_null = row.role and "content" in row.fields  # As in Chat Completions.
    if content is None and not may_be_null:
        raise ValueError("it needs a text as content")
    return text_of(content)


def said_by_a_user(source: str, content: object) -> LogMessage:
    if isinstance(content, str):
        return PlainText(source, content)
    parts = _parts(content)
    if len(parts) == 1 and isinstance(parts[0], str):
        return PlainText(source, parts[0])
    return chat.MultiModalMessage(source=source, content=parts)


def text_of(content: object) -> str:
    """Return the content of a reply or a tool's result, which AutoGen keeps as one string."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = _parts(content)
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("its image_url part cannot be carried, as only a user can send an image")
    return "\n".join(map(str, parts))


def _parts(content: object) -> list[str | Image]:
    if not isinstance(content, list):
        raise ValueError("it needs a text as content, or a list of parts")
    return [_part(part) for part in content]


def _part(part: object) -> str | Image:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return _image(url)
        case {"type": kind}:
            raise ValueError(f"its {kind} part cannot be carried")
    raise ValueError("a part of its content has no type")


def _image(url: str) -> Image:
    head, _, data = url.partition(";base64,")
    if not head.startswith("data:image/"):
        raise ValueError("its image_url part is no data: URL, and replay fetches nothing")
    try:
        if mime_type_of(data.lstrip()):
            return unchanged_image(base64.b64decode(data))
        return Image.from_base64(data)  # Few providers take another format, so it becomes a PNG.
    except (OSError, ValueError) as error:
        raise ValueError("its image_url part holds no readable image") from error
