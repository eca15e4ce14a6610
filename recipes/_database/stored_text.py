"""Users' text as a column holds it. A column takes neither a NUL nor half an emoji."""

import json

from _state_persistence.saved_tree import to_json


def escaped(text: str) -> str:
    """Escape the text as JSON does within a string."""
    return to_json(text)[1:-1].decode()


def unescaped(stored: str) -> str:
    return str(json.loads(f'"{stored}"'))
