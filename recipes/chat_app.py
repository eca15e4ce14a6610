"""A chat in the browser, with Streamlit. This is a program to read and to copy.

python -m state_persistence_recipes.chat_app [--build my_module:build]

The page shows what Chats has stored. A restart of the server loses callbacks and the session's
state. So the page acts on what a widget returns, and its address says which chat and which editor
are open. Labels and alerts read Markdown, in which an image fetches its address, so what a person
or a model wrote never goes there unescaped.
"""

import argparse
import base64
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any
from uuid import uuid4

import streamlit as st
from anyio.from_thread import BlockingPortal, start_blocking_portal
from autogen_agentchat.agents import AssistantAgent
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from streamlit.delta_generator import DeltaGenerator
from uvicorn.importer import import_from_string

from state_persistence import StandIn, choose_model, explain, read_env

from .chats import ChatError, Chats, ChatSummary, Event, Turn, View

Json = dict[str, Any]

USER = "local"  # There is no login, so every chat has this owner.
PROMPT = "You are a helpful assistant. Be brief."
SETTINGS = {
    "server.address": "127.0.0.1",
    "server.allowedHosts": ["127.0.0.1", "localhost"],  # Against DNS rebinding.
    "server.headless": True,
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "minimal",
}
STYLE = """<style>
.answer { overflow-wrap: anywhere }
.answer :is(pre, table) { display: block; overflow-x: auto; overflow-wrap: normal }
.answer table { border-collapse: collapse; margin-bottom: 1rem }
.answer :is(pre, td, th) { border: 1px solid #8885; padding: 0.3rem 0.6rem }
/* Stop stands beside the input. With both in a row, the page would not scroll to a new answer. */
[data-testid="stBottomBlockContainer"] > div { position: relative }
[class*="st-key-input-"] { padding-right: 4.5rem }
[class*="st-key-stop-"] { position: absolute; right: 0; bottom: 0.55rem }
/* A new call can appear under the pointer, so its Approve takes no click for a moment. */
[class*="st-key-approve-"] button { animation: not-yet 1.5s }
@keyframes not-yet { from, to { pointer-events: none; opacity: 0.4 } }
</style>"""
# On a phone the sidebar covers the chat, and Streamlit has no call that closes the sidebar.
CLOSE_THE_SIDEBAR = """<script>
document.onclick = (click) => {
  if (matchMedia("(max-width: 767px)").matches && click.target.closest("[class*=st-key-open-]")) {
    document.querySelector("[data-testid=stSidebarCollapseButton] button")?.click();
  }
};
</script>"""
ALL_CHATS = 10**9  # The list reads every title, since the open chat can be any of them.
PHOTO_TYPES = ["png", "jpg", "jpeg", "gif", "webp"]
ENDINGS = {"stopped": "The answer was stopped.", "interrupted": "The answer was interrupted."}
DELETED = "This chat was deleted. Start a new chat to go on."
NO_CHAT = View(messages=[], pending=[], running=False, version=0)


@dataclass
class App:
    """What all tabs share. Streamlit ends page() at each click, so turns run behind the portal."""

    chats: Chats
    portal: BlockingPortal  # The way into an event loop that has a thread of its own.
    has_stand_in: bool

    def page(self) -> None:
        st.set_page_config(page_title="Chat")
        if "chat" not in st.query_params:
            open_a_new_chat()
        chat = OpenChat(self, st.query_params["chat"])
        show_the_bottom(chat)  # First, so that no rerun and no error can lose what was typed.
        st.html(STYLE)
        if self.has_stand_in:
            st.info("Using an offline stand-in, not a real model. See .env.example to set one.")
        with st.sidebar:
            show_the_list(chat)
            st.html(CLOSE_THE_SIDEBAR, unsafe_allow_javascript=True)
        show_the_chat(chat)


# ---- The open chat, and what this tab asks of it ----


@dataclass
class Request:
    """Something that this tab has asked for. Chats stores no refusal, so the tab has to show it."""

    result: Future[None]
    words: str = ""  # What the person typed. A refusal shows them again.
    subject: str = ""  # The id of the call that is decided, or the name of what is edited.
    decision: "Decision | None" = None


@dataclass
class Decision:
    call: Json
    is_approved: bool
    earlier_calls: int  # How many of the chat's calls had ended when the person decided.


@dataclass
class Editable:
    """One of the person's messages: of the chat, or of a turn that has ended with no answer."""

    message: Json
    replaces: int | None
    turn: Turn | None = None


class OpenChat:
    """The chat of the address, during one run of the page."""

    def __init__(self, app: App, id: str) -> None:
        self.app = app
        self.id = id
        self.is_new = "new" in st.query_params  # Any other chat that does not exist was deleted.
        self.requests: list[Request] = st.session_state.setdefault(f"requests {id}", [])
        self.running: list[Request] = []
        self.view = NO_CHAT
        self.problem: ChatError | None = None  # Why the chat cannot be shown or written to.

    def read(self) -> None:
        # The requests go first, or the view could lack the answer of a request that just ended.
        self.running = self.running_requests()
        try:
            self.view = self.call(self.app.chats.view) or NO_CHAT
        except ChatError as error:
            self.problem = error
            return
        if self.view is NO_CHAT and not self.is_new:
            self.problem = ChatError(404, DELETED)

    def running_requests(self) -> list[Request]:
        return [request for request in self.requests if not request.result.done()]

    def is_busy(self) -> bool:
        return bool(self.running) or self.view.running or any(map(is_live, self.view.turns))

    def is_working_on(self, subject: str) -> bool:
        return any(request.subject == subject for request in self.running)

    def call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a method of Chats on this chat, and wait for its result."""
        return self.app.portal.call(partial(method, self.id, *arguments, user=USER, **options))

    def change(
        self, method: Callable[..., Any], *arguments: Any, then: Callable[[], None] = st.rerun
    ) -> None:
        """Call a method of Chats that takes no turn, and draw the page again."""
        try:
            self.call(method, *arguments)
        except ChatError as error:
            self.refuse(error)
            st.rerun()
        then()

    def send(self, text: str, subject: str = "", **options: Any) -> None:
        if self.problem:
            self.refuse(self.problem, text)
        else:
            events = self.app.chats.send(self.id, text, user=USER, **options)
            self.start(events, words=text, subject=subject)

    def send_in_place_of(self, turn: Turn, text: str, **options: Any) -> None:
        """Send the text with the photos of the ended turn, and then dismiss that turn."""
        chats = self.app.chats
        urls = turn.messages[0].get("images", [])
        photos = [base64.b64decode(url.partition(",")[2]) for url in urls]
        earlier_turns = {each.id for each in self.view.turns}

        async def events() -> AsyncIterator[Event]:
            try:
                async for event in chats.send(self.id, text, images=photos, user=USER, **options):
                    yield event
            except ChatError:
                view = await chats.view(self.id, user=USER) or NO_CHAT
                if any(each.id not in earlier_turns for each in view.turns):
                    await dismiss()  # The new turn is stored, so it has the words and the photos.
                raise
            await dismiss()

        async def dismiss() -> None:
            with suppress(ChatError):  # An edit or another tab may have removed the turn.
                await chats.dismiss(self.id, turn.id, user=USER)

        self.start(events(), words=text, subject=name_of_a_turn(turn))

    def decide(self, call: Json, verdict: bool | str) -> None:
        decision = Decision(call, is_approved=verdict is True, earlier_calls=len(self.view.calls))
        events = self.app.chats.decide(self.id, {call["id"]: verdict}, user=USER)
        self.start(events, subject=call["id"], decision=decision)

    def start(self, events: AsyncIterator[Event], **details: Any) -> None:
        """Start a turn. `details` are the fields of its Request."""

        async def read_to_the_end() -> None:
            async for _event in events:
                pass

        result = self.app.portal.start_task_soon(read_to_the_end)
        self.forget_the_errors()
        self.requests.append(Request(result, **details))

    def forget_the_errors(self) -> None:
        """Drop the requests that had ended when the chat was read."""
        self.requests[:] = [
            each for each in self.requests if each in self.running or not each.result.done()
        ]

    def refuse(self, error: ChatError, words: str = "") -> None:
        result: Future[None] = Future()
        result.set_exception(error)
        self.requests.append(Request(result, words))

    def editables(self) -> dict[str, Editable]:
        """Return what the person may edit, by name. No guarded tool may run twice by an edit."""
        messages = self.view.messages
        begun = [call["position"] for call in self.view.calls if call["outcome"] != "denied"]
        own = [position for position, each in enumerate(messages) if each["source"] == "user"]
        found = {
            name_of_a_message(position): Editable(messages[position], replaces=position)
            for position in own
            if position >= max(begun, default=0)
        }
        for turn in self.view.turns:
            if has_its_question(turn) and not (is_live(turn) or turn.tool_has_begun):
                replaces = turn.position if turn.is_an_edit and turn.position in own else None
                found[name_of_a_turn(turn)] = Editable(turn.messages[0], replaces, turn)
        return found


def name_of_a_message(position: int) -> str:
    return f"message-{position}"


def name_of_a_turn(turn: Turn) -> str:
    return f"turn-{turn.id}"


def is_live(turn: Turn) -> bool:
    return turn.status in ("waiting", "running")


def has_its_question(turn: Turn) -> bool:
    """Return whether the person's message is in the turn, and not yet in the chat's messages."""
    return bool(turn.messages) and turn.messages[0]["source"] == "user"


def go_to(**address: str) -> None:
    st.query_params.from_dict(address)
    st.rerun()


def open_a_new_chat() -> None:
    go_to(chat=uuid4().hex, new="1")


# ---- The bottom: the editor, the input and Stop ----


def show_the_bottom(chat: OpenChat) -> None:
    editor = st.bottom.container()
    typed = st.chat_input(
        "Your message", key=f"input {chat.id}", accept_file="multiple", file_type=PHOTO_TYPES
    )
    chat.read()
    if typed:
        chat.send(typed.text, images=[file.getvalue() for file in typed.files])
        st.rerun()
    if chat.is_new and chat.view is not NO_CHAT:
        del st.query_params["new"]
    with editor:
        show_the_editor(chat)
    with st.bottom:
        offer_stop(chat)


def offer_stop(chat: OpenChat) -> None:
    """Draw Stop, always in the same place, so that no click on another button can land on it."""
    is_half_done = any(each.can_retry and not has_its_question(each) for each in chat.view.turns)
    can_stop = chat.is_busy() or bool(chat.view.pending) or is_half_done
    if st.button("Stop", key=f"stop {chat.id}", disabled=not can_stop) and can_stop:
        chat.change(chat.app.chats.stop)


def offer_edit(chat: OpenChat, name: str) -> None:
    if st.button("Edit", key=f"edit {chat.id} {name}", disabled=chat.is_busy()):
        go_to(chat=chat.id, edit=name, version=str(chat.view.version))


def show_the_editor(chat: OpenChat) -> None:
    """Draw the editor that the address names, whatever has become of the chat since it opened."""
    name = st.query_params.get("edit", "")
    version = st.query_params.get("version", "")
    if not (name and version.isdecimal()):
        return
    editable = chat.editables().get(name)
    old_text = editable.message["content"] if editable else ""
    is_a_new_message = editable is not None and editable.replaces is None
    label = "Send it" if is_a_new_message else "Replace it and all after it"
    key = f"{chat.id} {name} {version}"
    with st.form(f"editor {key}"):
        text = st.text_area("Edit your message", old_text, key=f"text {key}") or ""
        row = st.container(horizontal=True)
        is_submitted = row.form_submit_button(label, key=f"submit {key}", type="primary")
        is_cancelled = row.form_submit_button("Cancel", key=f"cancel {key}")
    if is_submitted and not chat.is_working_on(name):  # A double click sends the edit once.
        send_the_edit(chat, editable, text, int(version))
    if is_submitted or is_cancelled:
        go_to(chat=chat.id)


def send_the_edit(chat: OpenChat, editable: Editable | None, text: str, version: int) -> None:
    if editable is None:
        cause = ChatError(409, "The chat has changed, and this message can no longer be edited.")
        chat.refuse(chat.problem or cause, text)
        return
    edit: Json = {}
    if editable.replaces is not None:
        edit = {"replaces": editable.replaces, "version": version}
    if editable.turn:
        chat.send_in_place_of(editable.turn, text, **edit)
    else:
        chat.send(text, subject=name_of_a_message(edit["replaces"]), **edit)


# ---- The list of chats ----


def show_the_list(chat: OpenChat) -> None:
    if st.button("New chat", key="open new", icon=":material/add:"):
        open_a_new_chat()
    try:
        summaries = chat.app.portal.call(partial(chat.app.chats.list, USER, limit=ALL_CHATS))
    except ChatError as error:
        st.text(str(error))
        return
    limit = st.session_state.get("limit", 30)
    for number, summary in enumerate(summaries):
        if summary.id == chat.id:
            offer_to_open(summary, is_open=True)
            offer_rename_and_delete(chat, summary)
        elif number < limit:
            offer_to_open(summary, is_open=False)
    if len(summaries) > limit and st.button("More"):
        st.session_state.limit = limit * 2
        st.rerun()


def offer_to_open(summary: ChatSummary, is_open: bool) -> None:
    is_pressed = st.button(
        as_a_label(summary.title or "Untitled"),
        key=f"open {summary.id}",
        type="primary" if is_open else "secondary",
        width="stretch",
        wrap=False,
    )
    if is_pressed:
        go_to(chat=summary.id)


def offer_rename_and_delete(chat: OpenChat, summary: ChatSummary) -> None:
    row = st.container(horizontal=True)
    # A new title closes the popover. The form's keys lack the title, which another tab can change.
    rename = row.popover("Rename", key=f"rename {chat.id} {summary.title}")
    with rename, st.form(f"title form {chat.id}", clear_on_submit=True, border=False):
        title = st.text_input("New title", max_chars=200, key=f"title {chat.id}")
        if st.form_submit_button("Save the title", key=f"save {chat.id}") and title.strip():
            chat.change(chat.app.chats.rename, title)
    with row.popover("Delete", key=f"delete {chat.id}"):
        if st.button("Delete it for good", key=f"really delete {chat.id}"):
            chat.change(chat.app.chats.delete, then=open_a_new_chat)


# ---- The chat ----


def show_the_chat(chat: OpenChat) -> None:
    show_the_history(chat)
    show_the_errors(chat)
    show_the_decisions(chat)
    if chat.is_busy():  # Last, since the fragment's rerun would lose a click on a later button.
        st.fragment(show_the_live_turns, run_every=0.4)(chat)


def show_the_history(chat: OpenChat) -> None:
    """Draw the calls, the ended turns and the message of each position."""
    view = chat.view
    editables = chat.editables()
    count = len(view.messages)
    running = [turn.position for turn in view.turns if turn.status == "running"]
    end = min([count, *running])  # An edit that runs hides what it will replace.
    ended = [turn for turn in view.turns if not is_live(turn)]
    for position in range(end + 1):
        for call in view.calls:
            if call["position"] == position:
                show_an_ended_call(call)
        for turn in ended:
            is_being_replaced = chat.is_working_on(name_of_a_turn(turn))
            if min(turn.position, count) == position and not is_being_replaced:
                show_an_ended_turn(chat, turn, can_edit=name_of_a_turn(turn) in editables)
        if position < end:
            box = show_a_message(view.messages[position])
            if name_of_a_message(position) in editables:
                with box.container(horizontal=True):
                    offer_edit(chat, name_of_a_message(position))
                    offer_regenerate(chat, position)


def offer_regenerate(chat: OpenChat, position: int) -> None:
    """Draw Regenerate, unless it would delete a later question."""
    view = chat.view
    if has_a_question_from(view, position + 1):
        return
    if any(turn.position > position for turn in view.turns):
        return
    is_busy = chat.is_busy()
    is_pressed = st.button("Regenerate", f"regenerate {chat.id} {view.version}", disabled=is_busy)
    if is_pressed and not is_busy:  # A stale tab can press a button that is disabled by now.
        chat.send(view.messages[position]["content"], replaces=position, version=view.version)
        st.rerun()


def has_a_question_from(view: View, position: int) -> bool:
    return any(message["source"] == "user" for message in view.messages[position:])


def show_an_ended_turn(chat: OpenChat, turn: Turn, can_edit: bool) -> None:
    ending = ENDINGS.get(turn.status) or str(turn.error)
    box: DeltaGenerator
    if is_followed(chat.view, turn):
        start = turn.messages[0]["content"][:40] if turn.messages else ""
        box = st.expander(as_a_label(f"{ending} “{start}”" if start else ending))
    else:
        box = st.container(border=True)
    with box:
        for message in turn.messages:
            show_a_message(message)
        is_unread = bool(turn.messages) and not turn.tool_has_begun
        st.warning(
            f"{ending} The model does not read what is in this box." if is_unread else ending
        )
        with st.container(horizontal=True):
            offer_retry(chat, turn)
            if can_edit:
                offer_edit(chat, name_of_a_turn(turn))
            if st.button("Dismiss", key=f"dismiss {turn.id}"):
                chat.forget_the_errors()  # Or the turn's error would take its place.
                chat.change(chat.app.chats.dismiss, turn.id)


def is_followed(view: View, turn: Turn) -> bool:
    """Return whether the person has sent a message since the turn."""
    if any(map(has_its_question, view.turns[view.turns.index(turn) + 1 :])):
        return True
    if turn.is_an_edit:  # It stands above older messages, and a newer one ends its retry.
        return not turn.can_retry
    return has_a_question_from(view, turn.position)


def offer_retry(chat: OpenChat, turn: Turn) -> None:
    label = "Send again and replace all below" if turn.is_an_edit else "Send again"
    if turn.can_retry and st.button(label, key=f"again {turn.id}"):
        chat.start(chat.app.chats.retry(chat.id, turn.id, user=USER))
        st.rerun()


def show_the_live_turns(chat: OpenChat) -> None:
    """Draw the turns as they grow, and draw the whole page again once anything else has changed."""
    with suppress(ChatError):  # The database may be back at the next try.
        has_a_request_ended = len(chat.running_requests()) != len(chat.running)
        view = chat.call(chat.app.chats.view, start=len(chat.view.messages)) or NO_CHAT
        if has_a_request_ended or outline(view) != outline(chat.view):
            st.rerun()
        for turn in filter(is_live, view.turns):
            for message in turn.messages:
                show_a_message(message)
            if turn.tool_has_begun:
                st.caption("A tool has been started.")
    st.caption("Answering...")


def outline(view: View) -> object:
    return view.version, view.running, [(turn.id, turn.status) for turn in view.turns]


# ---- Tool calls ----


def show_the_decisions(chat: OpenChat) -> None:
    """Draw the calls that this tab has decided and that have not ended, and those that wait."""
    for request in chat.running:
        if request.decision and not has_ended(chat.view, request.decision):
            show_a_card(chat, request.decision.call, request.decision)
    for call in chat.view.pending:
        if not chat.is_working_on(call["id"]):
            show_a_card(chat, call)


def has_ended(view: View, decision: Decision) -> bool:
    """Return whether `calls` has the outcome. A may_have_run there is of an earlier attempt."""
    return any(
        (call["tool"], call["arguments"]) == (decision.call["tool"], decision.call["arguments"])
        and call["outcome"] != "may_have_run"
        for call in view.calls[decision.earlier_calls :]
    )


def show_a_card(chat: OpenChat, call: Json, decision: Decision | None = None) -> None:
    """Draw a call with Approve and Deny. A decided call keeps its shape, and takes no click."""
    id = call["id"]
    is_decided = decision is not None
    reason = ""
    with st.form(f"card {id}", enter_to_submit=False):
        st.text(f"{call['agent']} wants to call {call['tool']} with {call['arguments']}")
        if call["may_have_run"]:  # The model then gets no reason for a denial.
            st.warning("This call was interrupted. It may have run already.")
        else:
            label = "If you deny it, you can tell the model why"
            reason = st.text_input(label, max_chars=2000, key=f"reason {id}", disabled=is_decided)
        row = st.container(horizontal=True, vertical_alignment="center")
        is_approved = row.form_submit_button("Approve", key=f"approve {id}", disabled=is_decided)
        is_denied = row.form_submit_button("Deny", key=f"deny {id}", disabled=is_decided)
        if decision:
            row.text("Approved" if decision.is_approved else "Denied")
    if (is_approved or is_denied) and not is_decided:
        chat.decide(call, True if is_approved else reason.strip() or False)
        st.rerun()


def show_an_ended_call(call: Json) -> None:
    with st.container(border=True):
        if call["tool"] is None:  # The call needed no approval, so its details are private.
            st.text(f"{call['agent']} called a tool")
        else:
            st.text(f"{call['agent']} asked for {call['tool']} with {call['arguments']}")
        st.text("Outcome: " + call["outcome"].replace("_", " "))


# ---- Errors ----


def show_the_errors(chat: OpenChat) -> None:
    """Draw why the chat is missing, and what the stored turns do not say of this tab's requests."""
    if chat.problem:
        st.error(as_a_label(str(chat.problem)))
        show_the_cause(chat.problem)
    for request in chat.requests:
        error = request.result.exception() if request.result.done() else None
        if not isinstance(error, ChatError) or request in chat.running:
            continue
        if not is_known(chat, request, error):
            if chat.problem is None:
                st.error(as_a_label(f"That did not work. {error}"))
            if request.words:
                st.caption("You wrote:")
                st.code(request.words, language=None, wrap_lines=True)  # With a button to copy.
        show_the_cause(error)


def is_known(chat: OpenChat, request: Request, error: ChatError) -> bool:
    """Return whether the page shows already what became of the request."""
    view = chat.view
    if request.decision and error.status == 409:
        return all(call["id"] != request.subject for call in view.pending)
    in_open_boxes = [turn.error for turn in view.turns if not is_followed(view, turn)]
    return str(error) in [ENDINGS["stopped"], *in_open_boxes]


def show_the_cause(error: ChatError) -> None:
    if error.status >= 500:  # This note has the cause without API keys. __cause__ can hold a key.
        st.text(error.__notes__[0])


# ---- Words ----


def show_a_message(message: Json) -> DeltaGenerator:
    source = message["source"]
    box = st.chat_message("user" if source == "user" else "assistant")
    if source == "user":
        box.text(message["content"])
    else:
        if source != "assistant":
            box.text(f"{source}:")
        box.html(f'<div class="answer">{MARKDOWN.render(message["content"])}</div>')
    for url in message.get("images", []):  # Each is a data: URL, so nothing is fetched.
        box.image(url, width=240)
    if message.get("cut_off"):
        box.caption("The model's answer was cut off.")
    return box


def as_a_label(text: str) -> str:
    """Return the text on one line, with a backslash before each mark that Markdown could read."""
    return re.sub(r"[!-/:-@[-`{-~]", r"\\\g<0>", " ".join(text.split()))


def keep_the_stars_of_a_product(state: StateInline, silent: bool) -> bool:
    """Read the stars between two operands, as in 2*3*4, as text. This is a rule for markdown-it."""
    stars = STARS_OF_A_PRODUCT.match(state.src, state.pos, state.posMax)
    if stars is None:
        return False
    if not silent:
        state.pending += stars[0]
    state.pos = stars.end()
    return True


STARS_OF_A_PRODUCT = re.compile(r"(?<=[A-Za-z0-9)\]])\*+(?=[A-Za-z0-9(])")
# The rule "reference" would hide a line such as "[1]: https://example.com".
MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable(["image", "reference"])
MARKDOWN.inline.ruler.before("emphasis", "product", keep_the_stars_of_a_product)


# ---- The command ----


def serve(build_name: str | None, port: int) -> None:
    """Serve until Ctrl-C or SIGTERM, and then wait for the running turns."""
    read_env()  # Before the user's module is imported, which may make its model.
    url = os.getenv("DATABASE_URL", "").strip() or "sqlite:///sessions.db"
    with start_blocking_portal() as portal, ExitStack() as stack, suppress(KeyboardInterrupt):
        if build_name is None:
            model = choose_model()
            stack.callback(portal.call, model.close)
            build = partial(
                AssistantAgent, "assistant", model, system_message=PROMPT, model_client_stream=True
            )
            has_stand_in = isinstance(model, StandIn)
        else:
            build = import_from_string(build_name)
            module = import_module(build_name.partition(":")[0])
            has_stand_in = any(isinstance(each, StandIn) for each in vars(module).values())
        if url.endswith(":memory:"):
            raise ValueError("DATABASE_URL must name a file: chats in memory would be lost")
        chats = Chats(lambda user: build(), url)
        stack.enter_context(portal.wrap_async_context_manager(chats))
        portal.call(chats.check, USER)
        app = App(chats, portal, has_stand_in)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        sys.argv = [""]  # Else Streamlit lets our recipes hide modules of the same name.
        st.App(app.page).run(config={**SETTINGS, "server.port": port})


def main() -> None:
    parser = argparse.ArgumentParser(description="Chat in the browser, and keep the chats.")
    parser.add_argument("--build", metavar="MODULE:FUNCTION", help="what makes your agent or team")
    parser.add_argument("--port", type=int, default=8501)
    args = parser.parse_args()
    try:
        serve(args.build, args.port)
    except Exception as error:
        sys.exit(f"Error: {explain(error)}")


if __name__ == "__main__":
    main()
