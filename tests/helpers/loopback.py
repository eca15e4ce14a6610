"""A server on loopback that speaks enough of OpenAI's protocol for the real client."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, tool=None, **arguments):
    message = {"role": "assistant", "content": text}
    if tool:
        function = {"name": tool, "arguments": json.dumps(arguments)}
        message["tool_calls"] = [{"index": 0, "id": "c1", "type": "function", "function": function}]
    choice = {"index": 0, "finish_reason": "tool_calls" if tool else "stop", "message": message}
    return 200, {"id": "c", "model": "another-name", "choices": [choice]}


def in_chunks(body):
    """A completion as server-sent events: its words, and then its tool call."""
    [choice] = body["choices"]
    message = choice["message"]
    deltas = [{"content": word} for word in re.findall(r"\s*\S+", message["content"] or "")]
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices.append({**choice, "delta": {"tool_calls": message.get("tool_calls")}})
    events = [json.dumps({**body, "choices": [each]}) for each in choices]
    return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])


def claude_says(request, *blocks, stop_reason="end_turn"):
    """Anthropic's answer with these blocks, as a stream if the request asks for one."""
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    if not request.get("stream"):
        return 200, {**message, "content": blocks, "stop_reason": stop_reason}
    items = [{"type": "message_start", "message": {**message, "content": []}}]
    for index, block in enumerate(blocks):
        delta = {**block, "type": f"{block['type']}_delta"}
        if block["type"] == "tool_use":
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        items.append({"type": "content_block_start", "index": index, "content_block": block})
        items.append({"type": "content_block_delta", "index": index, "delta": delta})
        items.append({"type": "content_block_stop", "index": index})
    items.append({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage})
    return 200, "".join(f"event: {item['type']}\ndata: {json.dumps(item)}\n\n" for item in items)


def recall(request):
    said = " ".join(message["content"] for message in request["messages"])
    colors = re.findall(r"color is (\w+)", said)
    return completion(f"It is {colors[-1]}." if colors else "No idea.")


class ModelServer(ThreadingHTTPServer):
    """Set `answer` to a function from a request to (status, JSON or text or its pieces)."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer = recall
        self.requests, self.authorizations = [], []
        self.holding, self.release = threading.Event(), threading.Event()

    def hold(self, request):
        """An answer that stays silent until `release` is set."""
        self.holding.set()
        self.release.wait(60)
        return recall(request)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.authorizations.append(self.headers["Authorization"])
        status, body = self.server.answer(request)
        if request.get("stream") and status == 200 and isinstance(body, dict):
            body = in_chunks(body)
        if isinstance(body, Iterator):
            return self.stream(body)
        raw = isinstance(body, str)
        data = (body if raw else json.dumps(body)).encode()
        with suppress(ConnectionError):  # Some tests kill the client.
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if raw else "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(data)

    def stream(self, events):
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in events:
                self.wfile.write(event.encode())

    def log_message(self, *args):
        pass
