"""Messages as AutoGen 0.4 and 0.5 dumped them."""

import json
from typing import Any


class OldDumps:
    """Adds the fields that a dump from AutoGen 0.4 or 0.5 lacks, from the dumps before it."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # The tool of each call id. Of equal ids, the last counts.
        self._calls: dict[object, list[Any]] = {}  # Each speaker's latest calls.
        self._results: dict[object, list[Any]] = {}  # Each speaker's latest results.

    def complete(self, dump: dict[str, Any]) -> dict[str, Any]:
        dump = with_text_metadata(dump)
        source = dump.get("source")
        match dump["type"], dump.get("content"):
            case "ToolCallRequestEvent" | "AssistantMessage", list(calls):
                self._names.update({call["id"]: call["name"] for call in calls})
                self._calls[source] = calls
            case "ToolCallExecutionEvent" | "FunctionExecutionResultMessage", list(results):
                named = [self._named(result) for result in results]
                self._results[source] = named
                return {**dump, "content": named}
            case "HandoffMessage", _ if "context" in dump:
                return {**dump, "context": list(map(OldDumps().complete, dump["context"]))}
            case "ToolCallSummaryMessage", _:
                calls = self._calls.pop(source, [])
                results = self._results.pop(source, [])
                return {"tool_calls": calls, "results": results, **dump}
        return dump

    def _named(self, result: dict[str, Any]) -> dict[str, Any]:
        return {"name": self._names.get(result["call_id"], ""), **result}


def with_text_metadata(dump: dict[str, Any]) -> dict[str, Any]:
    """Return the dump with each value of its metadata as text, which is all that AutoGen loads."""
    metadata = dump.get("metadata", {})
    if metadata is None:
        return {**dump, "metadata": {}}
    if not metadata or not isinstance(metadata, dict):
        return dump
    texts = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in metadata.items()
    }
    return {**dump, "metadata": texts}
