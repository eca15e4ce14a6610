"""The app in headless Chromium, with a real server and a model that streams on loopback."""

import asyncio
import re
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
from support import agent, blocks
from workers import KEY, Process, until

from recipes.chats import Chats

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="install Chromium to test the app's page")
PATIENCE = 60_000  # Milliseconds.
expect.set_options(timeout=PATIENCE)
PHONE = {"width": 375, "height": 700}
PROGRAM = """
import asyncio, os, runpy
from recipes._database import hold_renewal
from recipes.chats import Chats

hold_renewal.HOLD_SECONDS = int(os.environ["HOLD_SECONDS"])
hold_renewal.RENEW_SECONDS = 0.2

async def decide_late(*arguments, decide=Chats.decide, **options):
    with open("decisions", "a") as file:
        file.write("x")
    while os.path.exists("no decisions"):
        await asyncio.sleep(0.01)
    async for event in decide(*arguments, **options):
        yield event

Chats.decide = decide_late
runpy.run_module("recipes.chat_app", run_name="__main__")
"""
BUILDS = """
import autogen_agentchat.agents
from autogen_agentchat.teams import RoundRobinGroupChat
from recipes.approvals import AssistantAgent
from shop import refund
from state_persistence import choose_model

model = choose_model()

def clerk(name="assistant"):
    options = {"needs_approval": {"refund": True}, "reflect_on_tool_use": True}
    return AssistantAgent(name, model, tools=[refund], model_client_stream=True, **options)

def cashier():
    return AssistantAgent("assistant", model, tools=[refund], runs_once=["refund"])

def unguarded():
    return autogen_agentchat.agents.AssistantAgent("assistant", model)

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
        self.server = server
        self.status = 200

    def __call__(self, request):
        last = request["messages"][-1]
        text = last["content"]
        if not isinstance(text, str):
            text = f"a photo with {text[0]['text']}"
        if self.status != 200:
            return self.status, {"error": {"message": f"Incorrect key: {KEY}"}}
        if text == "Echo: Refunded twice. END":
            return completion(None, "refund", order="again")
        if text.startswith("say "):
            return completion(f"{text[4:]}\n\nEND")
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
        self.hold_seconds = 120  # So that no turn loses its hold on a busy machine.
        self.context.set_default_timeout(PATIENCE)
        self.requested = []
        self.context.on("request", lambda request: self.requested.append(request.url))

    def start(self, build="clerk", module="builds"):
        def is_up():
            assert self.process.returncode is None, self.process.output()
            try:
                return httpx.get(self.url, trust_env=False)
            except httpx.TransportError:
                return False

        Path("builds.py").write_text(BUILDS)
        arguments = ["--port", self.port]
        env = {"HOLD_SECONDS": str(self.hold_seconds)}
        if build:
            arguments += ["--build", f"{module}:{build}"]
            env |= {"OPENAI_BASE_URL": self.server.url, "OPENAI_API_KEY": KEY}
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

    def last_questions(self):
        """What the model read of the person in its last request."""
        messages = self.server.requests[-1]["messages"]
        return [message["content"] for message in messages if message["role"] == "user"]


class Tab:
    def __init__(self, page, url):
        self.page = page
        self.main = page.get_by_test_id("stMainBlockContainer")
        self.errors = self.main.get_by_test_id("stAlertContentError")
        self.sidebar = page.get_by_test_id("stSidebar")
        self.input = page.get_by_test_id("stChatInputTextArea")
        page.goto(url)
        expect(self.button("New chat")).to_be_visible()

    def button(self, name):
        whole_name = re.compile(rf"(^| ){re.escape(name)}( |$)")
        return self.page.get_by_role("button", name=whole_name).locator("visible=true")

    def spot_of(self, name):
        """The middle of a button, once it takes a click."""
        self.button(name).click(trial=True)
        box = self.button(name).bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def attach(self, data):
        file = {"name": "photo.png", "mimeType": "image/png", "buffer": data}
        self.page.locator("input[type=file]").set_input_files(file)
        expect(self.page.get_by_test_id("stChatInput")).to_contain_text("photo.png")

    def send(self, text):
        self.input.fill(text)
        self.page.get_by_test_id("stChatInputSubmitButton").click()

    def say(self, text):
        self.send(text)
        self.shows(f"Echo: {text} END")
        self.is_idle()

    def ask_for_a_refund(self, order="A1"):
        self.send(f"refund {order}")
        self.shows("wants to call refund")
        self.is_idle()

    def stop_after(self, words):
        self.shows(words)
        self.button("Stop").click()
        self.shows("The answer was stopped.")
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
        chat = re.search(r"chat=(\w+)", self.page.url)[1]
        expect(self.page.locator(f".st-key-input-{chat}")).to_be_visible()
        expect(self.input).to_have_count(1)
        expect(self.page.locator("[data-stale=true]")).to_have_count(0)

    def begin_an_edit(self, text):
        self.button("Edit").first.click()
        self.page.get_by_test_id("stTextArea").get_by_role("textbox").fill(text)

    def edit(self, text, button="Replace it"):
        self.begin_an_edit(text)
        self.button(button).click()

    def rename(self, title):
        self.button("Rename").click()
        self.page.get_by_test_id("stPopoverBody").get_by_role("textbox").fill(title)
        self.button("Save the title").click()

    def delete(self):
        address = self.page.url
        self.button("Delete").click()
        self.button("Delete it for good").click()
        expect(self.page).not_to_have_url(address)


@pytest.fixture
def site(server):
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        site = Site(server, playwright.chromium.launch(executable_path=CHROMIUM, args=flags))
        yield site
        site.kill()


def store_chats(count):
    async def fill():
        async with Chats(lambda user: agent(), "sqlite:///sessions.db") as chats:
            for number in range(count):
                await turn_of(chats.send(f"c{number}", f"Topic {number}.", user="local"))

    ThreadPoolExecutor(1).submit(asyncio.run, fill()).result()


# ---- Chats and restarts ----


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
    tab.button("Stop").click()
    tab.shows("Echo: one", "Send again and replace all below")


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
    tab.page.set_viewport_size(PHONE)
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
    site.model.status = 401
    tab.button("Approve").click()
    tab.shows("The answer failed.", "Incorrect key: [key]")
    tab.is_idle()
    tab.button("Dismiss").click()
    tab.lacks("failed")
    site.restart(tab)
    tab.page.reload()
    tab.shows('asked for refund with {"order": "A1"}', "Outcome: ran")


def test_a_question_outlives_a_kill_and_a_stop_and_can_be_sent_again(site):
    site.hold_seconds = 5
    tab = site.start().tab()
    tab.send("slow question")
    tab.shows("Echo: slow question")
    site.hold_seconds = 120
    site.restart(tab)
    tab.shows("slow question", "The answer was interrupted.")
    tab.button("Send again").click()
    tab.lacks("interrupted")
    tab.button("Stop").click()
    tab.shows("The answer was stopped.")
    tab.is_idle()
    tab.lacks("did not work")
    site.server.release.set()
    tab.button("Send again").click()
    tab.shows("slow question END")


def test_a_broken_photo_keeps_its_caption(site):
    tab = site.start().tab()
    tab.attach(b"broken")
    tab.send("my caption")
    tab.shows("Image 1 was refused", "my caption")
    tab.is_idle()
    expect(tab.button("Send again")).to_have_count(0)


def test_a_team_shows_who_spoke_and_each_quick_message_is_sent_once(site):
    tab = site.start("team").tab()
    for number in range(6):
        tab.send(f"m{number}")
        tab.shows(f"m{number}")
    tab.shows("writer:", "critic:", "Echo: Echo: m5")
    tab.is_idle()
    assert len(site.server.requests) == 12


def test_the_manuals_team_refunds_after_an_approval(site):
    [module] = [each for each in blocks("docs/browser.md") if each.startswith("# my_module.py")]
    Path("my_module.py").write_text(module)
    tab = site.start("build", module="my_module").tab()
    tab.ask_for_a_refund("A17")
    tab.button("Approve").click()
    tab.shows("Outcome: ran", "clerk:", "reviewer:", "Echo: Echo: Refunded A17.")


def test_the_page_scrolls_to_the_end_of_a_long_answer(site):
    tab = site.start().tab()
    tab.send("say " + "A line.\n\n" * 50)
    expect(tab.main.get_by_text("END", exact=True)).to_be_in_viewport()


def test_sources_are_shown(site):
    tab = site.start().tab()
    tab.send("say See [1].\n\n[1]: https://example.com/a")
    tab.shows("END")
    expect(tab.main.locator(".answer")).to_contain_text("[1]: https://example.com/a")


def test_only_the_stars_of_emphasis_are_hidden(site):
    products = "2*3*4, 2**3**4, (a+b)*c*(d)"
    tab = site.start().tab()
    tab.send(f"say {products}, *one*, **two**, 这是**重点**内容")
    tab.shows("END")
    expect(tab.main.locator(".answer")).to_contain_text(f"{products}, one, two, 这是重点内容")


@pytest.mark.parametrize(
    ("status", "words"), [(401, "API key was refused"), (503, "The model gave no answer")]
)
def test_the_kind_of_a_failure_is_still_shown_after_a_reload(site, status, words):
    site.model.status = status
    tab = site.start().tab()
    tab.send("hello")
    tab.shows("The answer failed.")
    tab.page.reload()
    tab.shows(words)


# ---- Approve, Deny and Stop ----


def test_a_second_click_on_the_spot_of_approve_does_not_stop_the_payment(site):
    Path("closed").touch()
    tab = site.start().tab()
    tab.ask_for_a_refund()
    spot = tab.spot_of("Approve")
    tab.page.mouse.click(*spot)
    tab.shows("A tool has been started.")
    under_the_pointer = "([x, y]) => document.elementFromPoint(x, y).closest('button')?.innerText"
    assert tab.page.evaluate(under_the_pointer, spot) == "Approve"
    tab.page.mouse.click(*spot)
    Path("closed").unlink()
    tab.shows("Outcome: ran", "Refunded A1. END")


def test_the_card_of_a_call_stays_only_while_its_tool_runs(site):
    Path("closed").touch()
    tab = site.start().tab()
    tab.ask_for_a_refund("slow")
    tab.button("Approve").click()
    tab.shows("A tool has been started.", 'wants to call refund with {"order": "slow"}', "Approved")
    Path("closed").unlink()
    tab.shows("Outcome: ran", "Echo: Refunded slow.", "Answering")
    tab.lacks("wants to call")


def test_a_call_that_has_just_appeared_cannot_be_approved_by_a_late_click(site):
    tab = site.start("team").tab()
    tab.ask_for_a_refund("twice")
    tab.button("Approve").click(trial=True)
    tab.page.add_style_tag(content="button { animation-play-state: paused !important }")
    tab.button("Approve").click()
    tab.shows('wants to call refund with {"order": "again"}')
    tab.is_idle()
    expect(tab.button("Approve")).to_have_css("pointer-events", "none")


@pytest.mark.parametrize("size", [{"width": 1280, "height": 720}, PHONE], ids=["desktop", "phone"])
def test_stop_keeps_its_place_in_view_as_an_answer_grows(site, size):
    tab = site.start().tab()
    tab.page.set_viewport_size(size)
    tab.page.reload()
    tab.ask_for_a_refund("slow" + " and a long story" * 200)
    spot = tab.spot_of("Stop")
    tab.button("Approve").click()
    tab.shows("Echo: Refunded slow")
    expect(tab.button("Stop")).to_be_in_viewport(ratio=1)
    assert tab.spot_of("Stop") == pytest.approx(spot, abs=1)


def test_a_double_click_on_approve_shows_no_error(site):
    Path("no decisions").touch()
    tab = site.start().tab()
    tab.ask_for_a_refund()
    spot = tab.spot_of("Approve")
    tab.page.mouse.click(*spot)
    tab.shows("Answering")
    tab.page.mouse.click(*spot)
    second_has_arrived = Path("decisions").read_text
    until(lambda: tab.button("Approve").is_disabled() or second_has_arrived() == "xx")
    Path("no decisions").unlink()
    tab.shows("Outcome: ran", "Refunded A1. END")
    tab.is_idle()
    expect(tab.errors).to_have_count(0)


def test_a_call_that_two_tabs_approve_at_once_shows_no_error(site):
    Path("no decisions").touch()
    first = site.start().tab()
    first.ask_for_a_refund()
    tabs = [first, site.tab(first.page.url)]
    for tab in tabs:
        tab.button("Approve").click()
        tab.shows("Answering")
    Path("no decisions").unlink()
    for tab in tabs:
        tab.shows("Outcome: ran", "Refunded A1. END")
        tab.is_idle()
        expect(tab.errors).to_have_count(0)


def test_the_model_gets_the_reason_for_a_denial(site):
    tab = site.start().tab()
    tab.ask_for_a_refund()
    tab.main.get_by_role("textbox").fill("It was paid in cash.")
    tab.page.keyboard.press("Enter")  # This must not press Approve.
    tab.button("Deny").click()
    tab.shows("Outcome: denied", "Echo: The person denied this call. It was paid in cash.")


def test_stop_frees_a_chat_whose_call_waits_for_an_agent_that_is_gone(site):
    tab = site.start().tab()
    tab.ask_for_a_refund()
    site.restart(tab, "unguarded")
    tab.button("Approve").click()
    tab.shows("Stop it to free the chat.")
    tab.is_idle()
    tab.button("Stop").click()
    tab.shows("Outcome: denied")
    tab.lacks("Stop it")
    tab.say("hello")


def test_a_call_that_needed_no_approval_is_shown_without_its_details(site):
    tab = site.start("cashier").tab()
    tab.send("refund A1")
    tab.shows("assistant called a tool", "Outcome: ran")
    tab.lacks("None")


# ---- Turns that have ended with no answer ----


def test_a_stopped_question_is_edited_with_its_photo(site):
    tab = site.start().tab()
    tab.attach(FILES["png"])
    tab.send("slow tpyo")
    tab.stop_after("Echo: a photo with slow tpyo")
    tab.edit("no typo", "Send it")
    tab.shows("Echo: a photo with no typo END")
    tab.is_idle()
    tab.lacks("tpyo")
    expect(tab.main.locator("img[src^='data:image/png']")).to_have_count(1)


def test_the_edit_of_a_stopped_edit_still_replaces_its_message(site):
    tab = site.start().tab()
    tab.say("one")
    tab.edit("slow tpyo")
    tab.stop_after("Echo: slow tpyo")
    tab.edit("two")
    tab.shows("Echo: two END")
    tab.is_idle()
    tab.lacks("tpyo")
    assert site.last_questions() == ["two"]


def test_an_edit_that_fails_too_takes_the_place_of_the_failed_question(site):
    site.model.status = 401
    tab = site.start().tab()
    tab.send("first try")
    tab.shows("The answer failed.")
    tab.edit("second try", "Send it")
    tab.shows("second try", "The answer failed.")
    tab.is_idle()
    tab.lacks("first try")


def test_a_refused_edit_leaves_the_stopped_question(site):
    tab = site.start().tab()
    tab.send("slow question")
    tab.stop_after("Echo: slow question")
    tab.edit("", "Send it")
    tab.shows("A message needs some text.")
    tab.is_idle()
    tab.shows("slow question")


def test_a_turn_in_which_a_tool_began_has_no_edit(site):
    Path("closed").touch()
    tab = site.start("cashier").tab()
    tab.send("refund A1")
    tab.stop_after("A tool has been started.")
    expect(tab.button("Edit")).to_have_count(0)
    tab.lacks("does not read")


def test_an_open_editor_does_not_pay_again_for_a_turn_that_another_tab_has_retried(site):
    site.model.status = 401
    stale = site.start("cashier").tab()
    stale.send("refund A1")
    stale.shows("The answer failed.")
    stale.begin_an_edit("refund A1 please")
    site.model.status = 200
    other = site.tab(stale.page.url)
    other.button("Send again").click()
    other.shows("Refunded A1.")
    stale.button("Send it").click()
    stale.shows("can no longer be edited", "refund A1 please")
    assert refunds() == ["A1"]


def test_a_stopped_turn_says_that_the_model_does_not_read_it(site):
    tab = site.start().tab()
    tab.send("slow story")
    tab.stop_after("Echo: slow story")
    expect(tab.main.get_by_text("The model does not read")).to_be_visible()
    tab.say("go on")
    assert site.last_questions() == ["go on"]


def test_a_stopped_turn_is_folded_once_a_message_follows(site):
    tab = site.start().tab()
    tab.send("slow story")
    tab.stop_after("Echo: slow story")
    tab.say("go on")
    expect(tab.button("Send again")).to_have_count(0)
    tab.main.locator("summary", has_text="slow story").click()
    expect(tab.main.get_by_text("Echo: slow story")).to_be_visible()


def test_regenerate_is_offered_only_where_nothing_follows(site):
    tab = site.start().tab()
    tab.say("one")
    tab.send("slow two")
    tab.stop_after("Echo: slow two")
    expect(tab.button("Regenerate")).to_have_count(0)
    tab.button("Dismiss").click()
    expect(tab.button("Regenerate")).to_have_count(1)


def test_a_stopped_regenerate_does_not_speak_of_an_edit(site):
    tab = site.start().tab()
    site.server.release.set()
    tab.say("slow one")
    site.server.release.clear()
    tab.button("Regenerate").click()
    tab.lacks("END")
    tab.stop_after("Echo: slow one")
    tab.lacks("edit")


# ---- Two tabs ----


def test_an_edit_while_another_tabs_message_is_answered_is_shown_with_the_cause(site):
    tab = site.start().tab()
    tab.say("one")
    tab.begin_an_edit("my careful edit")
    other = site.tab(tab.page.url.partition("&")[0])
    other.send("slow two")
    other.shows("Echo: slow two")
    tab.button("Replace it").click()
    tab.shows("my careful edit", "Answering")
    site.server.release.set()
    expect(tab.errors).to_contain_text("The chat has changed.")
    expect(tab.main.get_by_test_id("stCode")).to_contain_text("my careful edit")


@pytest.mark.parametrize("restarts", [False, True], ids=["no restart", "restart"])
def test_an_edit_from_a_stale_tab_is_shown_with_the_cause(site, restarts):
    stale = site.start().tab()
    stale.say("one")
    stale.begin_an_edit("my careful edit")
    site.tab(stale.page.url.partition("&")[0]).say("two")
    if restarts:
        site.restart(stale)
    stale.button("Replace it").click()
    stale.shows("The chat has changed.", "my careful edit", "Echo: two")


@pytest.mark.parametrize("restarts", [False, True], ids=["no restart", "restart"])
def test_a_message_to_a_deleted_chat_is_shown_and_not_sent(site, restarts):
    stale = site.start().tab()
    stale.say("one")
    site.tab(stale.page.url).delete()
    if restarts:
        site.restart(stale)
    stale.send("my careful words")
    stale.shows("This chat was deleted.", "my careful words")
    stale.is_idle()
    assert site.last_questions() == ["one"]


def test_a_rename_from_a_stale_tab_is_made(site):
    stale = site.start().tab()
    stale.say("one")
    other = site.tab(stale.page.url)
    other.rename("First title")
    expect(other.button("First title")).to_be_visible()
    stale.rename("Second title")
    expect(stale.button("Second title")).to_be_visible()


# ---- The list of chats ----


def test_the_open_chat_is_marked(site):
    store_chats(3)
    tab = site.start().tab()
    tab.open("Topic 1.")
    marked = tab.sidebar.get_by_test_id("stBaseButton-primary").locator("visible=true")
    expect(marked).to_have_text("Topic 1.")


def test_an_empty_title_changes_nothing(site):
    store_chats(1)
    tab = site.start().tab(f"{site.url}?chat=c0")
    tab.rename("")
    tab.is_idle()
    expect(tab.errors).to_have_count(0)
    expect(tab.button("Topic 0.")).to_be_visible()


def test_a_chat_beyond_the_newest_30_is_renamed(site):
    store_chats(32)
    tab = site.start().tab(f"{site.url}?chat=c0")
    tab.rename("My *trip*")
    expect(tab.button("My *trip*")).to_be_visible()


def test_a_chat_beyond_the_newest_30_is_deleted(site):
    store_chats(32)
    tab = site.start().tab(f"{site.url}?chat=c0")
    tab.delete()
    tab.lacks("Topic")
    tab.button("More").click()
    expect(tab.button("Topic 1.")).to_be_visible()
    expect(tab.button("Topic 0.")).to_have_count(0)


def test_on_a_phone_the_list_closes_when_a_chat_is_chosen(site):
    store_chats(2)
    tab = site.start().tab()
    tab.page.set_viewport_size(PHONE)
    tab.page.reload()
    tab.page.get_by_test_id("stExpandSidebarButton").click()
    tab.button("Topic 0.").click()
    tab.shows("Topic 0.")
    expect(tab.sidebar).to_have_attribute("data-collapsed", "true")
