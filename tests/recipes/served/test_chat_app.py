"""The Streamlit app: its page with AppTest, and its command as a process."""

import asyncio
import re
import signal
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("streamlit", reason='install ".[app]"')

import httpx
import streamlit
from autogen_core import FunctionCall
from autogen_ext.models.openai import OpenAIChatCompletionClient
from desk import Desk
from loopback import completion
from pictures import FILES, url_of
from streamlit.testing.v1 import AppTest
from streamlit.testing.v1.element_tree import Block, ChatInput
from support import ABILITIES, agent, call, finish, posix_only, result, team
from workers import Process, until

from recipes import chat_app
from recipes.approvals import AssistantAgent
from state_persistence import StandIn

COMMAND = ("-m", "recipes.chat_app")
TEAL = ["My favorite color is teal.", "Your favorite color is teal."]
RED = ["My favorite color is red.", "Your favorite color is red."]
ASK = "Which one?"
needs_uploads = pytest.mark.skipif(not hasattr(ChatInput, "upload"), reason="needs a later AppTest")


def script(app):
    app.page()


class Tab:
    """A tab of a browser. With a chat's id, it is that chat's page after a reload."""

    def __init__(self, app, chat=None):
        self.app, self.page = app, AppTest.from_function(script, args=(app,), default_timeout=60)
        if chat:
            self.page.query_params["chat"] = chat
        self.run()

    @property
    def chat(self):
        chat = self.page.query_params["chat"]
        return chat if isinstance(chat, str) else chat[0]

    @property
    def texts(self):
        return [text.value for text in self.page.main.text]

    @property
    def titles(self):
        return [text.value for text in self.page.sidebar.text]

    def run(self):
        assert not self.page.run().exception
        return self

    def wait(self):
        until(lambda: not any(turn.is_running for turn in self.app.turns.values()))
        return self.run()

    def send(self, text, *photos):
        self.page.chat_input[0].set_value(text)
        for photo in photos:
            self.page.chat_input[0].upload("photo.jpg", photo)
        return self.run()

    def say(self, text, *photos):
        return self.send(text, *photos).wait()

    def buttons(self, label):
        return [button for button in self.page.button if button.label == label]

    def click(self, label, number=0):
        self.buttons(label)[number].click()
        return self.run().wait()

    def edit(self, number, text):
        self.page.text_area[number].set_value(text)
        return self.click("Replace it and all after it", number)


@contextmanager
def app_of(build, **others):
    """The app, as `--build mine:build` opens it."""
    sys.modules["mine"] = module = type(sys)("mine")
    vars(module).update(build=build, **others)
    try:
        with chat_app.open_app("mine:build") as app:
            yield app
    finally:
        del sys.modules["mine"]


@pytest.fixture(autouse=True)
def own_main_module(monkeypatch):
    """AppTest leaves its script as __main__, which each later Process would run."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


@pytest.fixture(autouse=True)
def one_frame(monkeypatch):
    """AppTest waits for the script's end, so end it after the first frame of an answer."""
    monkeypatch.setattr(chat_app, "sleep", lambda seconds: streamlit.stop())


@pytest.fixture
def app():
    with chat_app.open_app(None) as app:
        yield app


class Held(StandIn):
    """Streams its first word, and the rest once `go` is set."""

    def __init__(self):
        super().__init__([])
        self.go = threading.Event()

    async def create_stream(self, messages, **options):
        async for piece in super().create_stream(messages):
            yield piece
            await asyncio.to_thread(self.go.wait, 60)
            self.go.set()  # So that a test which has failed waits only once.

    def build(self):
        return agent(model=self, model_client_stream=True)


# ---- Chats ----


def test_a_color_is_told_and_after_a_restart_edited(database, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", database)
    with chat_app.open_app(None) as app:
        Tab(app).say(TEAL[0]).say(ASK)
    with chat_app.open_app(None) as app:
        tab = Tab(app)
        assert (tab.texts, tab.titles) == ([], [TEAL[0]])
        assert tab.click("Open").texts == [*TEAL, ASK, TEAL[1]]
        assert tab.edit(0, RED[0]).say(ASK).texts == [*RED, ASK, RED[1]]
        assert not app.turns
    assert Path("sessions.db").exists() == (not database)


def test_a_new_chat_knows_nothing_and_the_list_reaches_every_chat(app):
    tab = Tab(app).say(TEAL[0]).click("New chat")
    assert tab.say(ASK).texts == [ASK, "I do not know."]
    for id in ["input", *map(str, range(18))]:  # An id can be the key of a widget.
        app.portal.call(chat_app.Turn(id, "Hi.", partial(app.chats.send, id, "Hi."), 0).run)
    assert len(tab.run().titles) == 20
    assert tab.click("More").titles[-2:] == [ASK, TEAL[0]] and not tab.buttons("More")


def test_a_second_message_and_a_reload_during_an_answer_lose_nothing():
    with app_of((model := Held()).build) as app:
        tab = Tab(app).send(TEAL[0])
        until(lambda: tab.run().texts == [TEAL[0], "Your"])
        assert tab.send(ASK).texts == [TEAL[0], "Your", ASK]
        reloaded = Tab(app, tab.chat)
        assert reloaded.texts == tab.texts and Tab(app).texts == []
        model.go.set()
        assert reloaded.wait().texts == tab.wait().texts == [*TEAL, ASK, TEAL[1]]


def test_the_page_follows_an_answer_to_its_end_by_itself(monkeypatch):
    with app_of((model := Held()).build) as app:
        monkeypatch.setattr(chat_app, "sleep", lambda seconds: model.go.set() or time.sleep(0.01))
        tab = Tab(app).send(TEAL[0])
        assert tab.texts == TEAL and tab.buttons("Regenerate")


def test_a_stored_turn_is_shown_once_while_the_next_one_runs():
    model = first = Held()
    with app_of(lambda: model.build()) as app:
        tab = Tab(app).send(TEAL[0])
        until(lambda: tab.run().texts == [TEAL[0], "Your"])
        model = second = Held()
        tab.send(ASK)
        first.go.set()
        until(lambda: tab.run().texts[-2:] == [ASK, "Your"])
        assert tab.texts == [*TEAL, ASK, "Your"]
        second.go.set()


def test_a_turn_of_another_process_is_waited_for():
    with app_of((model := Held()).build) as one, chat_app.open_app(None) as other:
        tab = Tab(one).send(TEAL[0])
        until(lambda: tab.run().texts == [TEAL[0], "Your"])
        watcher = Tab(other, tab.chat)
        assert watcher.page.caption[0].value == "Answering..."
        model.go.set()
        tab.wait()
        assert watcher.run().texts == TEAL and not watcher.page.caption


def test_leaving_waits_for_the_turns_that_run_or_wait():
    with app_of((model := Held()).build) as app:
        chat = Tab(app).send(TEAL[0]).send(ASK).chat
        threading.Timer(0.3, model.go.set).start()
    with app_of(model.build) as app:
        assert Tab(app, chat).texts == [*TEAL, ASK, TEAL[1]]


def test_each_speaker_of_a_team_is_named():
    with app_of(lambda: team(model=StandIn([]), max_turns=2)) as app:
        assert Tab(app).say(TEAL[0]).texts[1:] == [f"writer: {TEAL[1]}", f"critic: {TEAL[1]}"]


def test_an_edit_in_a_stale_tab_is_refused_and_its_text_is_kept(app):
    tab = Tab(app).say(TEAL[0])
    Tab(app, tab.chat).say(ASK)
    assert tab.edit(0, RED[0]).texts[:5] == [*TEAL, ASK, TEAL[1], RED[0]] and tab.page.error


# ---- Photos ----


@needs_uploads
@pytest.mark.parametrize("text", ["Look.", ""])
def test_a_photo_is_shown_and_regenerate_and_edit_send_it_again(server, monkeypatch, text):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.answer = lambda request: completion(f"Answer {len(server.requests)}.")
    url = url_of(FILES["jpeg"], "jpeg")
    with chat_app.open_app(None) as app:
        tab = Tab(app).say(text, FILES["jpeg"]).click("Regenerate")
        assert tab.texts == [text, "Answer 2."] and server.requests[0] == server.requests[1]
        assert tab.edit(0, "Look again.").texts == ["Look again.", "Answer 3."]
        assert tab.page.image[0].value == [url] and url in str(server.requests[2])


@needs_uploads
@pytest.mark.parametrize("photo", [b"", b"<svg></svg>", FILES["png"][:40]])
def test_a_corrupt_photo_is_a_message(app, photo):
    tab = Tab(app).say("Look.", photo)
    assert tab.page.error and tab.texts[0] == "Look." and "image" in tab.texts[1]
    assert tab.click("Dismiss").say(TEAL[0]).texts == TEAL


# ---- Approvals and failures ----


@pytest.mark.parametrize(("label", "ran"), [("Approve", ["A1"]), ("Deny", [])])
def test_a_call_waits_through_a_restart_for_its_button(label, ran):
    desk = Desk()
    with app_of(desk.clerk) as app:
        chat = Tab(app).say("refund:A1").chat
    with app_of(desk.clerk) as app:
        tab = Tab(app, chat)
        assert tab.texts == ["refund:A1", 'clerk wants to call refund with {"order": "A1"}']
        assert not tab.click(label).buttons(label) and not tab.page.error
        assert desk.ran == ran and ("Did A1." in tab.texts[-1]) == bool(ran)


def test_a_cut_off_answer_and_a_call_that_may_have_run_are_marked(app):
    answer = {"source": "assistant", "content": "It is", "cut_off": True}
    call = {"id": "c", "agent": "clerk", "tool": "mail", "arguments": "{}", "may_have_run": True}
    with mock.patch.object(app, "view", return_value=chat_app.View([answer], [call], False, 1)):
        page = Tab(app).page
    assert "cut off" in page.caption[0].value and "may have run" in page.warning[0].value


def test_a_failed_turn_is_sent_again_after_a_reload_and_its_guarded_tool_runs_once():
    desk = Desk()
    desk.fails = True
    with app_of(desk.clerk) as app:
        tab = Tab(app, Tab(app).say("mail:B2").chat)
        assert "The model is down." in tab.texts[-1]
        desk.fails = False
        assert tab.click("Send again").texts == ["mail:B2", "clerk: Did B2."]
        assert desk.ran == ["B2"]


@pytest.mark.parametrize("make", [agent, team])
def test_a_failure_shows_no_key_not_even_one_that_only_build_knows(server, make):
    key = "sk-only-in-the-code-1234567890"
    server.answer = lambda request: (401, {"error": {"message": f"Incorrect key: {key}"}})
    info = {**ABILITIES, "family": "unknown"}
    model = OpenAIChatCompletionClient(model="m", api_key=key, base_url=server.url, model_info=info)
    with app_of(lambda: make(model=model)) as app:
        shown = Tab(app).say("Hi.").texts[-1]
        app.portal.call(model.close)
    assert "Incorrect key: [key]" in shown and key not in shown


def test_a_chat_that_cannot_be_read_is_a_message(app):
    failure = chat_app.ChatError(503, "The database is not available.")
    with mock.patch.object(type(app.chats), "view", side_effect=failure):
        assert Tab(app).texts == ["The database is not available."]


# ---- What the browser gets ----


def test_what_a_person_or_a_model_wrote_is_only_ever_plain_text():
    words = "![a](http://127.0.0.1/marked) <b>marked</b>"

    class Echo(Held):
        async def create(self, messages, **options):
            if len(messages) == 4:
                raise ValueError(words)
            return result([FunctionCall("c", f'{{"order": "{words}"}}', "refund")])

    def kinds(tab):
        elements = [each for each in tab.page._tree if not isinstance(each, Block)]
        return {each.type for each in elements if "marked" in str(each.proto)}

    desk = Desk()
    rules = {"needs_approval": {"refund": True}, "reflect_on_tool_use": True}
    with app_of(lambda: AssistantAgent("clerk", Echo(), tools=[desk.refund], **rules)) as app:
        tab = Tab(app).say(words)  # A title, a message and a call.
        assert kinds(tab) == {"text", "text_area"} and words in tab.texts[-1]
        assert kinds(tab.click("Approve")) == {"text", "text_area"} and words in tab.texts[-1]


def test_the_page_says_when_the_model_is_a_stand_in(server, monkeypatch):
    def has_notice(opening):
        with opening as app:
            return any("stand-in" in info.value for info in Tab(app).page.info)

    assert has_notice(chat_app.open_app(None))
    assert has_notice(app_of(agent, model=StandIn([])))
    assert not has_notice(app_of(agent))
    Path(".env").write_text(f"OPENAI_BASE_URL={server.url}\r\n", encoding="utf-8-sig")
    assert not has_notice(chat_app.open_app(None))


# ---- The command ----


@posix_only
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_listens_on_loopback_and_ends_cleanly(stop):
    process = Process(*COMMAND, "--port", 0, PYTHONUNBUFFERED="1")
    try:
        url = until(lambda: re.search(r"  URL: (\S+)", process.output()[0]))[1]
        assert url.startswith("http://127.0.0.1:") and not url.endswith(":8501")
        assert httpx.get(url, trust_env=False, timeout=60).status_code == 200
        process.send_signal(stop)
    finally:
        done = finish(process, 30)
    assert done.returncode == 0 and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "url", "cause"),
    [
        (["--build", "missing:build"], "", 'Could not import module "missing"'),
        ([], "sqlite:///:memory:", "DATABASE_URL must name a file"),
    ],
)
def test_a_bad_start_is_one_line(arguments, url, cause):
    done = call("recipes.chat_app", *arguments, DATABASE_URL=url)
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1
