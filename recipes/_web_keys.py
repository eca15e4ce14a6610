"""Keep API keys out of the web service's log and answers. A model's error can quote the key."""

import logging
import os
from contextvars import ContextVar
from typing import Any

from state_persistence import _explain

from ._shared.speakers import everyone

_OWN_KEYS: ContextVar[list[str]] = ContextVar("keys")  # Those of the turn that is running.
_LOGGERS = ("autogen_core", "autogen_core.events", "autogen_agentchat", "autogen_agentchat.events")


def log_failure(what: str, error: Exception) -> None:
    logging.error("%s failed: %s", what, _explain(error, _OWN_KEYS.get([]) + _environments_keys()))


def hide_keys(target: Any) -> None:
    """From here on in this task, drop each line of AutoGen's own that holds a key."""
    keys = _environments_keys()
    for each in everyone(target):  # build() may have given a model its key directly.
        summarizer = getattr(getattr(each, "_model_context", None), "_summarizer", None)
        for model in (getattr(each, "_model_client", None), summarizer):
            keys.append(str(getattr(getattr(model, "_client", None), "api_key", None) or ""))
    _OWN_KEYS.set([key for key in keys if len(key) > 3])
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_holds_no_key)


def holds_a_key(text: str) -> bool:
    """Only a long one counts here, since a short one may be a dummy or a plain word."""
    return any(len(key) >= 8 and key in text for key in _OWN_KEYS.get([]))


def _environments_keys() -> list[str]:
    return [os.environ[name].strip() for name in os.environ if name.endswith(("_KEY", "_TOKEN"))]


def _holds_no_key(record: logging.LogRecord) -> bool:
    return not any(key in logging.Formatter().format(record) for key in _OWN_KEYS.get([]))
