"""The program of docs/browser.md in a real Chainlit, spoken to as its page does."""

import socket
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from loopback import completion, recall
from pictures import FILES, url_of
from support import blocks, finish, start
from workers import until

# Not importorskip: to import Chainlit writes files into the current folder.
pytestmark = pytest.mark.skipif(not find_spec("chainlit"), reason="install chainlit")


class Page:
    def __init__(self, client, url, session):
        self.client, self.url, self.session = client, url, session

    def upload(self, name, data, kind):
        file, session = {"file": (name, data, kind)}, {"session_id": self.session}
        return httpx.post(
            f"{self.url}/project/file", files=file, params=session, trust_env=False
        ).json()

    def send(self, id, text, event="client_message", files=()):
        message = {"id": id, "type": "user_message", "name": "User", "output": text}
        message |= {"createdAt": "", "metadata": {}}
        self.client.emit(event, {"message": message, "fileReferences": list(files)})

    def say(self, id, text, event="client_message", files=()):
        """Send a message, and return the text of each message that the page got."""
        self.send(id, text, event, files)
        self.events = []
        while self.client.receive(60)[0] != "task_start":
            pass
        while (event := self.client.receive(60))[0] != "task_end":
            self.events.append(event)
        steps = [data[0] for name, *data in self.events if name == "new_message"]
        return [step["output"] for step in steps if step["type"].endswith("_message")]

    def edit(self, id, text):
        return self.say(id, text, "edit_message")


@pytest.fixture
def page(server):
    import socketio

    [program] = [each for each in blocks("docs/browser.md") if each.startswith("# app.py")]
    Path("app.py").write_text(program, encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = ["-m", "chainlit", "run", "app.py", "--headless", "--port", port]
    process = start(*command, OPENAI_BASE_URL=server.url)

    def is_up():
        assert process.poll() is None, finish(process)
        try:
            return httpx.get(url, trust_env=False)
        except httpx.TransportError:
            return False

    try:
        until(is_up)
        with socketio.SimpleClient() as client:
            auth = {"sessionId": str(uuid4()), "clientType": "webapp"}
            client.connect(url, auth=auth, socketio_path="/ws/socket.io", transports=["polling"])
            yield Page(client, url, auth["sessionId"])
    finally:
        process.kill()
        finish(process)


def told(server):
    return [each["content"] for each in server.requests[-1]["messages"] if each["role"] == "user"]


def test_the_model_reads_only_the_edited_message_and_the_page_shows_what_is_stored(page, server):
    first, second, third = (str(uuid4()) for _ in range(3))
    assert page.say(first, "My color is teal.") == ["It is teal."]
    assert any(name == "stream_token" for name, *_ in page.events)
    assert page.say(second, "Which?") == ["It is teal."]
    assert page.edit(first, "My color is red.") == ["It is red."]
    assert told(server) == ["My color is red."]

    server.answer = lambda request: (400, {})
    failure, *still_stored = page.edit(first, "My color is green.")
    assert failure.startswith("That did not work.")
    assert still_stored == ["My color is red.", "It is red."]
    server.answer = recall
    assert page.edit(first, "My color is green.") == ["It is green."]

    server.answer = lambda request: completion("See ! ![a](/a.png)")
    assert "a.png" in page.say(third, "Draw.")[0] and "![" not in str(page.events)
    assert told(server) == ["My color is green.", "Draw."]


def test_an_edit_after_a_stop_replaces_the_right_message(page, server):
    first, stopped, last = (str(uuid4()) for _ in range(3))
    page.say(first, "My color is teal.")
    server.answer = server.hold
    page.send(stopped, "My color is plum.")
    assert server.holding.wait(60)
    server.answer = recall
    page.client.emit("stop")
    while page.client.receive(60)[0] != "task_end":
        pass
    assert page.say(last, "My color is red.")[-1] == "It is red."
    assert page.edit(last, "My color is green.") == ["It is green."]
    assert told(server) == ["My color is teal.", "My color is green."]


def test_a_photo_is_passed_on_and_another_file_is_named_as_not_taken(page, server):
    server.answer = lambda request: completion("Nice.")
    files = [
        page.upload("a.png", FILES["png"], "image/png"),
        page.upload("a.txt", b"A.", "text/plain"),
    ]
    notice, reply = page.say(str(uuid4()), "See.", files=files)
    assert "other files" in notice and reply == "Nice."
    assert told(server)[0][1]["image_url"]["url"] == url_of(FILES["png"], "png")
