"""Refuse a row that holds a part of the conversation in a column that replay does not read."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from _state_persistence.saved_tree import Json

from .results import is_empty, is_result, leaves, parsed, results_in, words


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


_READ = frozenset({"role", "name", "source", "content", "tool_responses"})
# These names say too little within a value, but enough as the name of a column.
_CALL_COLUMNS = {"tool", "tool_name", "function", "function_name", "call", "calls", "invocations"}
_RESULT_COLUMN = re.compile(r"(result|output|observation)s?")
_PLACES = {
    Kind.CALL: "tool_calls, in the form of Chat Completions",
    Kind.RESULT: "the content of a row with the role tool",
    Kind.ATTACHMENT: "content, as text or as an image_url part",
    Kind.TEXT: "content",
}


class OtherColumns:
    """Checks the rows of one table. It needs them all, to know a copy when it sees one."""

    def __init__(self, table: list[Json]) -> None:
        self._table = table

    def check(self, row: Json) -> None:
        """Raise a ValueError that names the column, if replay would lose what it holds."""
        if row.keys() <= _READ:
            return
        for column, finding in _findings(row):
            if not self._is_a_copy(finding, row):
                cure = f"Move it into {_PLACES[finding.kind]}, or drop the column"
                raise ValueError(f"{_fault(finding.kind, row, column)}. {cure}")
        if not (is_result(row) or _calls_in(row) or isinstance(row.get("content"), list)):
            _check_type(row)

    def _is_a_copy(self, finding: Finding, row: Json) -> bool:
        """Return whether replay reads the same thing from another place."""
        values = _values(finding.value)
        if finding.kind is Kind.RESULT:
            return values in self._results
        if finding.kind is Kind.CALL:  # The row of a result often repeats the call that it answers.
            return is_result(row) or bool(values & self._call_ids) or _repeats_a_call(finding, row)
        texts = [str(row.get("content")), *_values(row.get("content"))]
        if finding.kind is Kind.TEXT:
            return not _lacks_text(row) and any(finding.value.strip() in text for text in texts)
        images = {part for text in texts if DATA_URL.match(text) for part in text.partition(",")}
        return any(value.rpartition(",")[2] in images for value in values)

    @cached_property
    def _call_ids(self) -> set[str]:
        calls = [row.get("tool_calls") for row in self._table]
        return {value for name, value in leaves(calls) if name == "id" and not value.isdigit()}

    @cached_property
    def _results(self) -> set[frozenset[str]]:
        return {_values(result.get("content")) for row in self._table for result in results_in(row)}


def _findings(row: Json) -> Iterator[tuple[str, Finding]]:
    """Yield each part of a conversation that a column holds, after the name of that column."""
    lacks_text, has_calls, is_a_result = _lacks_text(row), bool(_calls_in(row)), is_result(row)
    for column, value in row.items():
        if column in _READ or value is None:
            continue
        name = words(str(column))
        if (is_a_result or has_calls) and not is_empty(parsed(value)):
            is_the_missing_result = is_a_result and lacks_text and TEXT_NAME.fullmatch(name)
            if is_the_missing_result or _RESULT_COLUMN.fullmatch(name):
                yield column, Finding(Kind.RESULT, value)
        if name in _CALL_COLUMNS:
            name = "tool_call"
        # Parts are the message itself, so any text in them has to be in the content too.
        for finding in find(name, value, wants_text=lacks_text or name.endswith("parts")):
            is_read = column == _column_of_calls(row) and finding.kind is Kind.CALL
            if not is_read:
                yield column, finding


def _check_type(row: Json) -> None:
    """Refuse a row whose type says that its content is something other than a speaker's words."""
    for column, value in row.items():
        if words(str(column)) not in TYPE_FIELDS:
            continue
        type_ = words(str(value))
        if kind_of_type(type_) or REASONING_TYPE.fullmatch(type_) or type_ == "error":
            fault = f"its column {column!r} says that it is {value!r}, and not a speaker's words"
            raise ValueError(f"{fault}. Give it the form of Chat Completions, or drop the row")


def _fault(kind: Kind, row: Json, column: str) -> str:
    if kind is Kind.TEXT and _lacks_text(row):
        return f"it needs a text as content, but its text is in the column {column!r}"
    return f"its column {column!r} holds {kind.value}, which replay does not read there"


def _lacks_text(row: Json) -> bool:
    return is_empty(row.get("content")) and not row.get("tool_responses")


def _column_of_calls(row: Json) -> str:
    return "tool_calls" if row.get("tool_calls") else "function_call"


def _calls_in(row: Json) -> object:
    return row.get(_column_of_calls(row))


def _repeats_a_call(finding: Finding, row: Json) -> bool:
    """Return whether a call names one of the row's own tools, and gives no other call's id."""
    own, found = _values(_calls_in(row)), list(leaves(finding.value))
    ids = {value for name, value in found if name in ("id", "call_id", "tool_call_id")}
    names = {value for name, value in found if name in ("name", "tool", "tool_name")}
    return bool(own) and (ids | names or _values(finding.value)) <= own


def _values(value: object) -> frozenset[str]:
    return frozenset(leaf for _, leaf in leaves(value))
