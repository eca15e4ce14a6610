"""The cause of a failure as one line, with no API key in it."""

import json
import os
import traceback
from collections.abc import Collection

from .errors import StateError


def explain(error: BaseException, api_keys: Collection[str] = ()) -> str:
    """Return the cause of an error in one line, without OPENAI_API_KEY or these `api_keys`."""
    is_ours = isinstance(error, StateError)  # A StateError's text is a whole sentence.
    text = str(error) if is_ours else f"{type(error).__name__}: {error}"
    if _is_unreadable_reply(error):
        text += " (is the server's reply a chat completion?)"
    for key in [*api_keys, os.getenv("OPENAI_API_KEY", "").strip()]:
        if len(key) > 3:  # Not a dummy, such as "x".
            text = text.replace(key, "[key]")
    cause = text.partition("\nTraceback")[0]  # A team adds a traceback to its error's text.
    line = " ".join(cause.split())[:1000]
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def explain_for_the_log(error: BaseException, api_keys: Collection[str] = ()) -> str:
    """Like explain(), but give the driver's error in place of SQLAlchemy's, which quotes data."""
    return explain(getattr(error, "orig", None) or error, api_keys)


def _is_unreadable_reply(error: BaseException) -> bool:
    """Return whether AutoGen's OpenAI client tripped over what the server sent."""
    if not isinstance(error, IndexError | AttributeError | TypeError | json.JSONDecodeError):
        return False
    calls = traceback.extract_tb(error.__traceback__)
    in_client = [call.name for call in calls if call.filename.endswith("_openai_client.py")]
    return "create" in in_client or "create_stream" in in_client
