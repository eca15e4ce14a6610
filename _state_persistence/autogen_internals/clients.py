"""The settings of a model client."""


def api_key_of(client: object) -> object:
    """Return the API key of an OpenAI or Anthropic client, or None."""
    return getattr(getattr(client, "_client", None), "api_key", None)


def has_thinking_on(client: object) -> bool:
    """Return whether an Anthropic client asks its model to think."""
    thinking = getattr(client, "_create_args", {}).get("thinking") or {"type": "disabled"}
    return bool(thinking.get("type") != "disabled")
