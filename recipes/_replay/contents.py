"""The texts, images and tool calls of a row that is no dump."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from autogen_agentchat import messages as chat
from autogen_core import FunctionCall, Image
from pydantic import BaseModel

from _state_persistence.images import image_from_bytes, mime_type_of

from .rows import Fields, Message, Text


def calls_of(number: int, row: Fields) -> list[FunctionCall]:
    listed = row.get("tool_calls") or []
    if not listed and row.get("function_call"):  # The API's older form.
        listed = [{"function": row["function_call"]}]
    return [_call(call, f"call_{number}_{place}") for place, call in enumerate(listed)]


def _call(call: Any, default_id: str) -> FunctionCall:
    if isinstance(call, FunctionCall):  # Of a reply that was joined.
        return call
    if isinstance(call, BaseModel):  # People put the SDK's tool_calls into a dict of their own.
        call = call.model_dump(warnings=False)
    if not isinstance(call, Mapping) or "function" not in call:
        raise ValueError("its tool_calls are not a list of function calls")
    name, arguments = call["function"]["name"], call["function"].get("arguments")
    if not isinstance(name, str):
        raise ValueError("its tool call has no name")
    if not isinstance(arguments, str):  # Some servers store them parsed.
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    return FunctionCall(str(call.get("id") or default_id), arguments, name)


def reply_of(row: Fields) -> str:
    if row.get("content") is None and not ("content" in row and row.get("role")):
        raise ValueError("it needs a text as content")
    return text_of(row["content"])


def said_by_a_user(source: str, content: object) -> Message:
    if isinstance(content, str):
        return Text(source, content)
    parts = _parts(content)
    if len(parts) == 1 and isinstance(parts[0], str):
        return Text(source, parts[0])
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
            return image_from_bytes(base64.b64decode(data))
        return Image.from_base64(data)  # Few providers take another format, so it becomes a PNG.
    except (OSError, ValueError) as error:
        raise ValueError("its image_url part holds no readable image") from error
