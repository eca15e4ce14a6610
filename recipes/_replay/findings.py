"""Find the calls, results, attachments and texts within a column of any name and shape.

Each app has its own spelling, so this goes by the words of a name and by the fields of a value.
"""

import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from .values import is_empty, parsed, words


class Kind(Enum):
    CALL = "a tool call"
    RESULT = "a tool's result"
    ATTACHMENT = "an attachment"
    TEXT = "text"


class Finding(NamedTuple):
    kind: Kind
    value: Any


_TOOL = r"(tool|function|func|fn|mcp)s?"
_FILE = (
    r"(attachment|audio|document|file|image|img|media|pdf|photo|picture|screenshot|upload|video)"
)

# Names, as words() spells them.
_CALL = re.compile(
    rf"(\w+_)?{_TOOL}_?(call|invocation|use|execution|request|input|arg|argument)s?(_json)?"
    r"|intermediate_steps"
)
_RESULT = re.compile(rf"(\w+_)?{_TOOL}_?(call_)?(result|output|response|return)s?(_json)?")
_ATTACHMENT = re.compile(
    rf"(\w+_)?{_FILE}s?(_?(b64|base_?64|blob|bytes|data|id|json|link|list|name|path|ur[il])s?)*"
)
TEXT_NAME = re.compile(
    r"(\w+_)?(answer|block|body|caption|completion|content|data|html|markdown|message|msg|output"
    r"|part|payload|query|question|refusal|reply|response|result|text|transcript|utterance|value)s?"
    r"|prompt"
)
# What a model is never sent: reasoning, citations, counts, settings and facts about the speaker.
_ASIDE = re.compile(
    r"(\w+_)?(reasoning|thinking|thoughts?|citations?|grounding|avatar|profile|icon|logo)(_\w+)?"
    r"|(\w+_)?(annotations?|references?|sources|usage|tokens|logprobs|count|tool_choice)"
    r"|(cited|retrieved|num|n|has|is)_\w+|source_(doc|document|node|url)s?"
    r"|(author|sender|bot|agent)(_(image|photo|picture)(_url)?)?|user"
)
# A label can have several words, but they are not the message.
_LABEL = re.compile(
    r"(\w+_)?(id|at|time|timestamp|date|created|updated|name|title|model|provider|agent|type|kind"
    r"|role|status|state|reason|browser|device|tag|label|description|instruction)s?|system_prompt"
)

# The fields of a call and of a file.
_TOOL_FIELDS = {"tool", "tool_name", "function", "function_name", "api_name"}
_ARGUMENT_FIELDS = {"args", "arguments"}
_RESULT_FIELDS = {"result", "results", "output", "outputs", "response", "observation"}
_MIME_FIELDS = {"mime", "mime_type", "mimetype", "media_type", "content_type"}
_PLACE_FIELDS = {"data", "bytes", "path", "uri", "url"}

# A field such as "type", and its values.
TYPE_FIELDS = {"type", "kind", "block_type", "event_type", "message_type", "msg_type", "part_kind"}
_TYPES = {
    Kind.RESULT: re.compile(rf"(\w+_)?{_TOOL}_(call_)?(result|output|response|return)"),
    Kind.CALL: re.compile(rf"(\w+_)?tool(_\w+)?|({_TOOL}|\w+_search|computer)_call"),
    Kind.ATTACHMENT: re.compile(rf"(input_|output_)?{_FILE}(_url|_file)?"),
}
REASONING_TYPE = re.compile(r"(\w+_)?(reasoning|thinking|thought)(_\w+)?")
_CITATION_TYPE = re.compile(r"source(_\w+)?|(\w+_)?citation")

_PROSE = re.compile(r"[^\W\d]{2}[,.!?:]?\s+[^\W\d]|[^\W\d][.!?]$|[^\x00-\x7f]")
DATA_URL = re.compile(r"data:\w+/[\w.+-]+[;,]")


def find(name: str, value: object, wants_text: bool) -> Iterator[Finding]:
    """Yield the parts of a conversation within a value, at any depth. `name` is from words()."""
    value = parsed(value)
    if is_empty(value) or isinstance(value, bool) or _is_aside(name):
        return
    if isinstance(value, list):
        for item in value:
            yield from find(name, item, wants_text)
    elif isinstance(value, Mapping):
        fields = {words(str(each)): inner for each, inner in value.items() if inner is not None}
        yield from _find_in_fields(name, fields, wants_text)
    elif kind := _kind_of_a_single_value(name, value, wants_text):
        yield Finding(kind, value)


@lru_cache(maxsize=1024)
def kind_of_type(type_: str) -> Kind | None:
    """Return what a type such as tool_use or input_image stands for."""
    return next((kind for kind, pattern in _TYPES.items() if pattern.fullmatch(type_)), None)


def _find_in_fields(name: str, fields: dict[str, Any], wants_text: bool) -> Iterator[Finding]:
    type_ = next((words(str(fields[each])) for each in fields if each in TYPE_FIELDS), "")
    is_reasoning = REASONING_TYPE.fullmatch(type_) or fields.get("thought") is True
    if is_reasoning or _CITATION_TYPE.fullmatch(type_):
        return
    kind = kind_of_type(type_) or _kind_of_name(name) or _kind_of_fields(fields)
    results = [fields[each] for each in fields if each in _RESULT_FIELDS]
    if kind is None:
        for inner_name, inner in fields.items():
            yield from find(inner_name, inner, wants_text)
    elif kind is Kind.RESULT:
        yield Finding(kind, results or fields.get("content", fields))
    else:
        yield Finding(kind, fields)
        if kind is Kind.CALL:
            yield from (Finding(Kind.RESULT, each) for each in results if not is_empty(each))


@lru_cache(maxsize=1024)  # Each row repeats the same few names.
def _is_aside(name: str) -> bool:
    return bool(_ASIDE.fullmatch(name))


@lru_cache(maxsize=1024)
def _kind_of_name(name: str) -> Kind | None:
    if _RESULT.fullmatch(name):
        return Kind.RESULT
    if _CALL.fullmatch(name):
        return Kind.CALL
    return Kind.ATTACHMENT if _ATTACHMENT.fullmatch(name) else None


def _kind_of_fields(fields: dict[str, Any]) -> Kind | None:
    names = fields.keys()
    if names & {"name", *_TOOL_FIELDS} and names & _ARGUMENT_FIELDS:
        return Kind.CALL
    if names & _TOOL_FIELDS and names & {"input", "tool_input", "parameters", *_RESULT_FIELDS}:
        return Kind.CALL
    return Kind.ATTACHMENT if names & _MIME_FIELDS and names & _PLACE_FIELDS else None


def _kind_of_a_single_value(name: str, value: object, wants_text: bool) -> Kind | None:
    kind = _kind_of_name(name)
    if kind:
        is_a_number = isinstance(value, int | float) or str(value).isdigit()
        may_count = kind is Kind.CALL or (name.endswith("s") and not name.endswith("ids"))
        return None if is_a_number and may_count else kind
    if not isinstance(value, str):
        return None
    if DATA_URL.match(value):
        return Kind.ATTACHMENT
    if not wants_text:
        return None
    is_text = TEXT_NAME.fullmatch(name) or (_PROSE.search(value) and not _LABEL.fullmatch(name))
    return Kind.TEXT if is_text else None
