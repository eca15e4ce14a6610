"""Answers for the loopback server that reject a request as Anthropic, vLLM and SGLang do."""

import json

from loopback import completion


def rejection(cause):
    return 400, {"type": "error", "error": {"type": "invalid_request_error", "message": cause}}


def anthropic(*replies):
    """Give these lists of blocks in turn, and then a text. Reject a text with no words."""
    replies = list(replies)

    def answer(request):
        for message in request["messages"]:
            content = message["content"]
            for block in [text(content)] if isinstance(content, str) else content:
                if block["type"] == "text" and not block["text"].strip():
                    return rejection("text content blocks must contain non-whitespace text")
                if block["type"] == "tool_use" and not isinstance(block["input"], dict):
                    return rejection("tool_use.input: Input should be a valid dictionary")
        blocks = replies.pop(0) if replies else [text("Fine.")]
        usage = {"input_tokens": 1, "output_tokens": 1}
        reply = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
        return 200, {**reply, "content": blocks, "stop_reason": "end_turn"}

    return answer


def text(words):
    return {"type": "text", "text": words}


def tool_use(name, **arguments):
    return {"type": "tool_use", "id": "c1", "name": name, "input": arguments}


def vllm(*replies):
    """Give these completions in turn, and then a text. Reject arguments that are no JSON object."""
    replies = list(replies)

    def answer(request):
        for message in request["messages"]:
            for call in message.get("tool_calls", []):
                try:
                    json.loads(call["function"]["arguments"]).items()
                except (ValueError, AttributeError) as error:
                    return rejection(f"the arguments cannot be rendered: {error}")
        return replies.pop(0) if replies else completion("Fine.")

    return answer


def calling_with(arguments, tool="weather"):
    """A completion whose call has this very text as its arguments."""
    status, body = completion(None, tool)
    body["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = arguments
    return status, body
