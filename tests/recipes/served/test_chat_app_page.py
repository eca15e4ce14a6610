"""The app in headless Chromium, with a real server and a model that streams on loopback."""

import asyncio
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("streamlit", reason='install ".[app]" on Python 3.11 or later')

import httpx
from loopback import completion, in_chunks, recall
from pictures import FILES
from playwright.sync_api import expect, sync_playwright
from serving import turn_of
from shop import refunds
from support import agent
from workers import KEY, Process, until

from recipes.chats import Chats

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="install Chromium to test the app's page")
expect.set_options(timeout=30_000)
PROGRAM = """
import runpy
from recipes._database import hold_renewal
hold_renewal.HOLD_SECONDS, hold_renewal.RENEW_SECONDS = 3, 0.2
runpy.run_module("recipes.chat_app", run_name="__main__")
"""
BUILDS = """
from autogen_agentchat.teams import RoundRobinGroupChat
from recipes.approvals import AssistantAgent
from shop import refund
from state_persistence import choose_model

model = choose_model()

def clerk(name="assistant"):
    options = {"needs_approval": {"refund": True}, "reflect_on_tool_use": True}
    return AssistantAgent(name, model, tools=[refund], model_client_stream=True, **options)

def team():
    return RoundRobinGroupChat([clerk("writer"), clerk("critic")], max_turns=2)
"""
RICH = (
    "| Size | "
    + "Wide " * 30
    + "|\n|-|-|\n| S | 1 |\n\n- one\n- two\n\n```\n"
    + "x = 1; " * 30
    + "\n```\n$3 or $4"
)


class Model:
    """Echoes the last message. "slow" holds back its last word, and "refund" makes a call."""

    def __init__(self, server):
        self.server, self.fails = server, False

    def __call__(self, request):
        last = request["messages"][-1]
        text = last["content"] if isinstance(last["content"], str) else "a photo"
        if self.fails:
            return 401, {"error": {"message": f"Incorrect key: {KEY}"}}
        if "color" in text:
            return recall(request)
        if last["role"] == "user" and text.startswith("refund"):
            return completion(None, "refund", order=text.split(" ", 1)[1])
        status, body = completion(f"{RICH if 'rich' in text else f'Echo: {text}'} END")
        return status, self.slowly(body) if "slow" in text else body

    def slowly(self, body):
        for event in in_chunks(body).split("\n\n")[:-1]:
            if " END" in event:
                self.server.release.wait(90)
            yield f"{event}\n\n"


class Site:
    def __init__(self, server, browser):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url, self.context = f"http://127.0.0.1:{self.port}", browser.new_context()
        self.server, self.process = server, None
        self.model = server.answer = Model(server)
        self.requested = []
        self.context.on("request", lambda request: self.requested.append(request.url))

    def start(self, build="clerk"):
        def is_up():
            assert self.process.returncode is None, self.process.output()
            try:
                return httpx.get(self.url, trust_env=False)
            except httpx.TransportError:
                return False

        Path("builds.py").write_text(BUILDS)
        arguments = ["--port", self.port, *(["--build", f"builds:{build}"] if build else [])]
        env = {"OPENAI_BASE_URL": self.server.url, "OPENAI_API_KEY": KEY} if build else {}
        self.process = Process("-c", PROGRAM, *arguments, **env)
        until(is_up)
        return self

    def kill(self):
        self.process.kill()
        self.process.folder.cleanup()

    def restart(self, tab, build="clerk"):
        self.kill()
        expect(tab.input).to_be_disabled()
        self.start(build)
        expect(tab.input).to_be_enabled()

    def tab(self, url=None):
        return Tab(self.context.new_page(), url or self.url)


class Tab:
    def __init__(self, page, url):
        self.page, self.main = page, page.get_by_test_id("stMainBlockContainer")
        self.sidebar = page.get_by_test_id("stSidebar")
        self.input = page.get_by_test_id("stChatInputTextArea")
        page.goto(url)
        expect(self.button("New chat")).to_be_visible()

    def button(self, name):
        return self.page.get_by_role("button", name=name).locator("visible=true")

    def send(self, text):
        self.input.fill(text)
        self.page.get_by_test_id("stChatInputSubmitButton").click()

    def say(self, text):
        self.send(text)
        self.shows(f"Echo: {text} END")
        self.is_idle()

    def shows(self, *texts):
        for text in texts:
            expect(self.main).to_contain_text(text)

    def lacks(self, text):
        expect(self.main).not_to_contain_text(text)

    def is_idle(self):
        self.lacks("Answering")
        expect(self.page.get_by_test_id("stApp")).to_have_attribute(
            "data-test-script-state", "notRunning"
        )

    def open(self, title):
        address = self.page.url
        self.button(title).click()
        expect(self.page).not_to_have_url(address)
        # The address changes first. Then the new chat is drawn, and only then the old one goes.
        chat = self.page.url.partition("chat=")[2]
        expect(self.page.locator(f".st-key-input-{chat}")).to_be_visible()
        expect(self.input).to_have_count(1)
        expect(self.page.locator("[data-stale=true]")).to_have_count(0)

    def edit(self, text):
        self.button("Edit").first.click()
        self.page.get_by_test_id("stPopoverBody").get_by_role("textbox").fill(text)
        self.button("Replace it").click()


@pytest.fixture
def site(server):
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        site = Site(server, playwright.chromium.launch(executable_path=CHROMIUM, args=flags))
        yield site
        site.kill()


def test_the_readmes_story_needs_no_key_and_its_first_action_after_a_restart_works(site):
    tab = site.start(None).tab()
    tab.send("My favorite color is teal.")
    tab.shows("offline stand-in", "Your favorite color is teal.")
    tab.is_idle()
    site.restart(tab, None)
    tab.edit("My favorite color is red.")
    tab.shows("Your favorite color is red.")
    tab.lacks("teal")


def test_a_message_and_an_approval_work_as_the_first_action_after_a_restart(site):
    tab = site.start().tab()
    site.restart(tab)
    tab.send("refund A1")
    tab.shows("wants to call refund")
    tab.is_idle()
    site.restart(tab)
    tab.button("Approve").click()
    tab.shows("Outcome: ran", "Refunded A1. END")
    tab.is_idle()
    expect(tab.button("Regenerate")).to_have_count(0)
    assert refunds() == ["A1"]


def test_a_stopped_edit_says_what_its_retry_replaces(site):
    tab = site.start().tab()
    tab.say("one")
    tab.edit("slow edit")
    tab.shows("Echo: slow edit")
    tab.main.get_by_role("button", name="Stop").click()
    tab.shows("Echo: one", "Send the edit again and replace all below")


def test_a_chat_shows_only_its_own_words_also_after_a_reload(site):
    tab = site.start().tab()
    tab.send("slow apple")
    tab.shows("Echo: slow apple")
    tab.input.fill("half a thought")
    tab.open("New chat")
    expect(tab.input).to_have_value("")
    tab.send("slow berry")
    tab.shows("Echo: slow berry")
    tab.lacks("apple")
    tab.open("slow apple")
    tab.shows("Echo: slow apple")
    tab.lacks("berry")
    tab.page.reload()
    tab.shows("Echo: slow apple", "Answering")
    site.server.release.set()
    tab.shows("slow apple END")
    assert len(site.server.requests) == 2


def test_markdown_is_rendered_while_it_streams_and_fits_a_phone(site):
    tab = site.start().tab()
    tab.page.set_viewport_size({"width": 375, "height": 700})
    tab.page.reload()
    tab.send("slow rich")
    for is_streaming in (True, False):
        tab.shows("$3 or $4", "Answering" if is_streaming else "END")
        for tag in ("table", "ul", "pre"):
            expect(tab.main.locator(f".answer {tag}")).to_be_visible()
        edges = "all => all.map(each => each.getBoundingClientRect().right)"
        assert max(tab.main.locator(".answer > *").evaluate_all(edges), default=0) <= 375
        site.server.release.set()


def test_nobodys_words_become_html_or_make_the_browser_fetch(site):
    words = f"![a]({site.url}/marked) <img src='{site.url}/marked'> **b**"
    tab = site.start().tab()
    tab.send(words)
    tab.shows("END")
    expect(tab.sidebar).to_contain_text(words[:40])
    tab.send(f"refund {words}")
    tab.button("Deny").click()
    tab.shows("Outcome: denied")
    tab.is_idle()
    assert tab.page.locator("img[src*=marked]").count() == 0
    assert all(url.startswith(site.url) and "marked" not in url for url in site.requested)


def test_a_paid_refund_stays_in_the_chat_after_a_failure_a_dismissal_and_a_restart(site):
    tab = site.start().tab()
    tab.send("refund A1")
    tab.shows("wants to call refund")
    site.model.fails = True
    tab.button("Approve").click()
    tab.shows("The answer failed.", "Incorrect key: [key]")
    tab.is_idle()
    tab.button("Dismiss").click()
    tab.lacks("failed")
    site.restart(tab)
    tab.page.reload()
    tab.shows('asked for refund with {"order": "A1"}', "Outcome: ran")


def test_a_question_outlives_a_kill_and_a_stop_and_can_be_sent_again(site):
    tab = site.start().tab()
    tab.send("slow question")
    tab.shows("Echo: slow question")
    site.restart(tab)
    tab.shows("slow question", "The answer was interrupted.")
    tab.button("Send again").click()
    tab.lacks("interrupted")
    tab.main.get_by_role("button", name="Stop").click()
    tab.shows("The answer was stopped.")
    tab.is_idle()
    tab.lacks("did not work")
    site.server.release.set()
    tab.button("Send again").click()
    tab.shows("slow question END")


def test_one_of_25_chats_is_opened_marked_renamed_and_deleted(site):
    async def fill():
        async with Chats(lambda user: agent(), "sqlite:///sessions.db") as chats:
            for number in range(25):
                await turn_of(chats.send(f"c{number}", f"Topic {number}.", user="local"))

    ThreadPoolExecutor(1).submit(asyncio.run, fill()).result()
    tab = site.start().tab()
    tab.open("Topic 2.")
    marked = tab.sidebar.get_by_test_id("stBaseButton-primary").locator("visible=true")
    expect(marked).to_have_text("Topic 2.")
    tab.button("Rename").click()
    tab.page.get_by_label("Title").fill("")
    tab.button("Save the title").click()
    tab.is_idle()
    expect(tab.sidebar).to_contain_text("Topic 0.")
    tab.shows("Topic 2.")
    tab.page.get_by_label("Title").fill("My *trip*")
    tab.button("Save the title").click()
    expect(marked).to_have_text("My *trip*")
    tab.button("Delete").click()
    tab.button("Delete it for good").click()
    expect(tab.sidebar).not_to_contain_text("trip")
    tab.lacks("Topic")


def test_a_stale_edit_and_a_broken_photo_keep_the_words_and_offer_no_retry(site):
    stale = site.start().tab()
    stale.say("one")
    site.tab(stale.page.url).say("two")
    stale.edit("my careful edit")
    stale.shows("The chat has changed.", "my careful edit", "Echo: two")

    for data, shown in [(b"broken", "Image 1 was refused"), (FILES["png"], "Echo: a photo")]:
        file = {"name": "photo.png", "mimeType": "image/png", "buffer": data}
        stale.page.locator("input[type=file]").set_input_files(file)
        expect(stale.page.get_by_test_id("stChatInput")).to_contain_text("photo.png")
        stale.send("my caption")
        stale.shows(shown, "my caption")
        stale.is_idle()
        expect(stale.button("Send again")).to_have_count(0)
    expect(stale.main.locator("img[src^='data:image/png']")).to_be_visible()


def test_a_team_shows_who_spoke_and_each_quick_message_is_sent_once(site):
    tab = site.start("team").tab()
    for number in range(6):
        tab.send(f"m{number}")
        tab.shows(f"m{number}")
    tab.shows("writer:", "critic:", "Echo: Echo: m5")
    tab.is_idle()
    assert len(site.server.requests) == 12
