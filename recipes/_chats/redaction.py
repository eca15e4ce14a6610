"""Keep API keys out of the log, the answers and the rows. In this file, a key is an API key."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from _state_persistence.autogen_internals.contexts import model_context_of
from _state_persistence.autogen_internals.model_clients import (
    api_key_of,
    clients_within,
    model_client_of,
)
from _state_persistence.autogen_internals.workbenches import workbenches_of
from _state_persistence.errors import LOG
from _state_persistence.explaining import explain_for_the_log
from _state_persistence.live_tree import Node

_KEYS: ContextVar[list[str]] = ContextVar("keys")  # The keys of the request that is running.
_LOGGERS = (
    "autogen_core",
    "autogen_core.events",
    "autogen_agentchat",
    "autogen_agentchat.events",
    "autogen_ext.tools.mcp._actor",
    "asyncio",  # asyncio logs the error of a task that nobody awaited.
)
_PATH = re.compile(r".*/.*\.[A-Za-z0-9]{1,8}")  # Such as the "key" of a file in a bucket.
_NAME_OF_A_KEY = re.compile(r".*(key|token|secret|authorization)", re.IGNORECASE)


def hide_api_keys(tree: Node) -> None:
    """Know the target's keys for the rest of this task, and drop each log line with a key."""
    _KEYS.set(_keys_within(tree))
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_holds_no_key)


@contextmanager
def knowing_the_api_keys_of(tree: Node) -> Iterator[None]:
    """Know the target's keys only within the block, for a task that is not ours."""
    token = _KEYS.set(_keys_within(tree))
    try:
        yield
    finally:
        _KEYS.reset(token)


def log_failure(what: str, error: BaseException) -> str:
    """Log the error in one line, without the known keys, and return that line."""
    keys = _longest_first(_KEYS.get([]) + _environments_keys())
    line = f"{what} failed: {explain_for_the_log(error, keys)}"
    LOG.error("%s", line)
    return line


def error_without_api_keys(text: str) -> str:
    """Hide each known key in an error's text, unless the key could be an ordinary word."""
    for key in _known_keys():
        could_be_a_word = len(key) < 8 or re.fullmatch("[a-z_]+", key)  # Such as customer_id.
        if not could_be_a_word:
            text = text.replace(key, "[key]")
    return text


def words_without_api_keys(text: str) -> str:
    """Hide only the long keys with a digit. In ordinary text, a shorter match may be chance."""
    for key in _long_keys():
        text = text.replace(key, "[key]")
    return text


def start_of_an_api_key(text: str) -> str:
    """Return the end of the text that may begin a key. A stream sends a key in several chunks."""
    return max((overlap(text, key) for key in _long_keys()), key=len, default="")


def overlap(text: str, word: str) -> str:
    """Return the longest start of the word, short of all of it, in which the text ends."""
    return next(word[:n] for n in reversed(range(len(word))) if text.endswith(word[:n]))


def calls_without_api_keys(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Hide the keys in each call's arguments, which are None if they were never public."""
    return [
        {**call, "arguments": call["arguments"] and words_without_api_keys(call["arguments"])}
        for call in calls
    ]


def _keys_within(tree: Node) -> list[str]:
    keys = _environments_keys()
    for node in tree.walk():
        keys += [key for key in _keys_of(node.target) if isinstance(key, str)]
    return _longest_first(keys)


def _known_keys() -> list[str]:
    keys = _KEYS.get(None)
    return _longest_first(_environments_keys()) if keys is None else keys


def _long_keys() -> list[str]:
    return [key for key in _known_keys() if len(key) >= 16 and re.search("[0-9]", key)]


def _longest_first(keys: list[str]) -> list[str]:
    """Sort the keys, since a key can be a part of a longer key. Leave out dummies such as "x"."""
    return sorted({key for key in keys if len(key) > 3}, key=len, reverse=True)


def _environments_keys() -> list[str]:
    values = [os.environ[name].strip() for name in os.environ if name.endswith(("_KEY", "_TOKEN"))]
    return [value for value in values if _looks_like_a_key(value)]


def _looks_like_a_key(value: str) -> bool:
    """Tell a key from a setting whose name also ends in KEY, such as SORT_KEY=name."""
    has_a_digit = re.search("[0-9]", value)
    shortest = 8 if has_a_digit else 16
    return len(value) >= shortest and not _PATH.fullmatch(value)


def _keys_of(agent: Any) -> Iterator[object]:
    """Yield what build() may have given as a key to the agent's models and MCP servers."""
    summarizer = getattr(model_context_of(agent), "summarizer", None)
    for model in (model_client_of(agent), summarizer):
        for client in clients_within(model):
            yield api_key_of(client)
    for workbench in workbenches_of(agent):
        server = getattr(workbench, "server_params", None)
        yield from _values_named_as_keys(getattr(server, "headers", None))
        yield from filter(_looks_like_a_key, _values_named_as_keys(getattr(server, "env", None)))


def _values_named_as_keys(settings: dict[str, Any] | None) -> Iterator[str]:
    for name, value in (settings or {}).items():
        if _NAME_OF_A_KEY.fullmatch(name) and not _PATH.fullmatch(str(value)):
            yield str(value).rpartition(" ")[2]  # Without a word such as Bearer.


def _holds_no_key(record: logging.LogRecord) -> bool:
    keys = _KEYS.get([])
    if not keys:
        return True
    line = logging.Formatter().format(record)
    return not any(key in line for key in keys)
