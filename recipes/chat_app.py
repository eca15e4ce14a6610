"""A chat in the browser, with Streamlit. This is a program to read and to copy.

python -m state_persistence_recipes.chat_app [--build my_module:build]

The page shows what Chats has stored. It acts on what a widget returns, and has no callbacks, as
those are lost when the server restarts. Labels and alerts read Markdown, in which an image fetches
its address, so what a person or a model wrote never goes there unescaped.
"""

import argparse
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Callable, Sequence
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
from uvicorn.importer import import_from_string

from state_persistence import StandIn, choose_model, explain, read_env

from .chats import ChatError, Chats, Event, Turn, View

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
MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")
STYLE = """<style>
.answer { overflow-wrap: anywhere }
.answer :is(pre, table) { display: block; overflow-x: auto; overflow-wrap: normal }
.answer table { border-collapse: collapse; margin-bottom: 1rem }
.answer :is(pre, td, th) { border: 1px solid #8885; padding: 0.3rem 0.6rem }
</style>"""
PHOTOS: Any = {"accept_file": "multiple", "file_type": ["png", "jpg", "jpeg", "gif", "webp"]}
LIVE = ("waiting", "running")
ENDINGS = {"stopped": "The answer was stopped.", "interrupted": "The answer was interrupted."}


@dataclass
class App:
    """What all tabs share. Streamlit ends page() at each click, so turns run behind the portal."""

    chats: Chats
    portal: BlockingPortal  # The way into an event loop that has a thread of its own.
    has_stand_in: bool

    def page(self) -> None:
        st.set_page_config(page_title="Chat")
        st.html(STYLE)
        chat = st.query_params.setdefault("chat", uuid4().hex)  # So a reload finds it again.
        if typed := st.chat_input("Your message", key=f"input {chat}", **PHOTOS):
            self.send(chat, typed.text, images=[file.getvalue() for file in typed.files])
        if self.has_stand_in:
            st.info("Using an offline stand-in, not a real model. See .env.example to set one.")
        try:
            with st.sidebar:
                self.show_list(chat)
            self.show_chat(chat)
        except ChatError as error:  # Its traceback could hold an API key.
            show_error(error)

    def show_list(self, chat: str) -> None:
        if st.button("New chat", icon=":material/add:"):
            open_chat(uuid4().hex)
        limit = st.session_state.get("limit", 30)
        chats = self.portal.call(partial(self.chats.list, USER, limit=limit + 1))
        for each in chats[:limit]:
            title = " ".join((each.title or "Untitled").split())
            label = re.sub(r"[!-/:-@[-`{-~]", r"\\\g<0>", title)
            kind: Any = "primary" if each.id == chat else "secondary"
            if st.button(label, f"open {each.id}", type=kind, width="stretch", wrap=False):
                open_chat(each.id)
            if each.id == chat:
                self.offer_rename_and_delete(chat, title)
        if len(chats) > limit and st.button("More"):
            st.session_state.limit = limit * 2
            st.rerun()

    def offer_rename_and_delete(self, chat: str, title: str) -> None:
        row = st.container(horizontal=True)
        with row.popover("Rename", key=f"rename {chat} {title}"), st.form(chat, border=False):
            new = st.text_input("Title", title, 200, key=f"new title {chat} {title}")
            if st.form_submit_button("Save the title") and new.strip():
                self.call(self.chats.rename, chat, new)
                st.rerun()
        if row.popover("Delete", key=f"delete {chat}").button("Delete it for good", f"yes {chat}"):
            self.call(self.chats.delete, chat)
            open_chat(uuid4().hex)

    def show_chat(self, chat: str) -> None:
        is_sending, view = is_sending_to(chat), self.view(chat)
        self.send_a_stale_edit(chat, view)
        live = [turn.position for turn in view.turns if turn.status in LIVE]
        is_busy = is_sending or view.running or bool(live)
        end = min([len(view.messages), *live])  # An edit hides the rest.
        for position in range(end + 1):
            for call in (each for each in view.calls if each["position"] == position):
                show_call(call, "asked for").text("Outcome: " + call["outcome"].replace("_", " "))
            for turn in (each for each in view.turns if each.position == position):
                if turn.status not in LIVE:
                    self.show_ended_turn(chat, turn)
            if position < end:
                with show_message(**view.messages[position]):
                    if view.messages[position]["source"] == "user" and not is_busy:
                        self.offer_edit(chat, view, position)
        for words, request in requests_of(chat):
            if request.done() and isinstance(error := request.exception(), ChatError):
                show_error(error, words, view.turns)
        self.offer_decisions(chat, view)
        if is_busy:
            box = st.container()  # It is filled last, since its rerun would lose a button's click.
            if st.button("Stop", f"stop {chat}"):
                self.call(self.chats.stop, chat)
                st.rerun()
            with box:
                st.fragment(self.follow, run_every=0.4)(chat, view, is_sending)

    def follow(self, chat: str, shown: View, was_sending: bool) -> None:
        """Show the turns as they grow, and start the page again once anything else has changed."""
        with suppress(ChatError):  # The database may be back at the next try.
            is_sending, view = is_sending_to(chat), self.view(chat, start=len(shown.messages))
            if (is_sending, outline(view)) != (was_sending, outline(shown)):
                st.rerun()
            for turn in (each for each in view.turns if each.status in LIVE):
                for message in turn.messages:
                    show_message(**message)
                if turn.tool_has_begun:
                    st.caption("A tool has been started.")
        st.caption("Answering...")

    def show_ended_turn(self, chat: str, turn: Turn) -> None:
        with st.container(border=True):
            for message in turn.messages:
                show_message(**message)
            st.warning(ENDINGS.get(turn.status) or turn.error)
            row = st.container(horizontal=True)
            label = "Send the edit again and replace all below" if turn.is_an_edit else "Send again"
            if turn.can_retry and row.button(label, f"again {turn.id}"):
                self.start(chat, self.chats.retry(chat, turn.id, user=USER))
            if row.button("Dismiss", f"dismiss {turn.id}"):
                requests_of(chat).clear()
                self.call(self.chats.dismiss, chat, turn.id)
                st.rerun()

    def offer_edit(self, chat: str, view: View, position: int) -> None:
        if any(call["position"] > position and call["outcome"] != "denied" for call in view.calls):
            return  # Chats would refuse, since that tool could run again.
        name, text = f"{chat} {view.version} {position}", view.messages[position]["content"]
        row, edit = st.container(horizontal=True), {"replaces": position, "version": view.version}
        with row.popover("Edit", key=f"edit {name}"), st.form(f"form {name}", border=False):
            edited = st.text_area("Your message", text, key=f"text {name}")
            if st.form_submit_button("Replace it and all after it", key=f"replace {name}"):
                self.send(chat, edited or "", **edit)
        is_last = all(later["source"] != "user" for later in view.messages[position + 1 :])
        if is_last and row.button("Regenerate", f"regenerate {name}"):
            self.send(chat, text, **edit)

    def send_a_stale_edit(self, chat: str, view: View) -> None:
        """Let Chats refuse an edit whose form is gone with its version, so its words are shown."""
        for key in map(str, list(st.session_state)):
            form = re.fullmatch(rf"replace ({re.escape(chat)} (\d+) (\d+))", key)
            if form and int(form[2]) != view.version and st.session_state.pop(key):
                text = st.session_state[f"text {form[1]}"]
                self.send(chat, text, version=int(form[2]), replaces=int(form[3]))

    def offer_decisions(self, chat: str, view: View) -> None:
        for call in view.pending:
            box = show_call(call, "wants to call")
            if call["may_have_run"]:
                box.warning("This call was interrupted. It may have run already.")
            row = box.container(horizontal=True)
            for label, verdict in ("Approve", True), ("Deny", False):
                if row.button(label, f"{label} {call['id']}"):
                    self.start(chat, self.chats.decide(chat, {call["id"]: verdict}, user=USER))

    def call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self.portal.call(partial(method, *arguments, user=USER, **options))

    def view(self, chat: str, start: int = 0) -> View:
        return self.call(self.chats.view, chat, start=start) or View([], [], False, 0)

    def send(self, chat: str, text: str, **options: Any) -> None:
        self.start(chat, self.chats.send(chat, text, user=USER, **options), text)

    def start(self, chat: str, events: AsyncIterator[Event], words: str = "") -> None:
        """Start a turn. This tab keeps the request only to show a refusal, which nothing stores."""

        async def read() -> None:
            async for _event in events:
                pass

        requests = requests_of(chat)
        requests[:] = [each for each in requests if not each[1].done()]
        requests.append((words, self.portal.start_task_soon(read)))
        st.rerun()


def requests_of(chat: str) -> Any:
    return st.session_state.setdefault(f"requests {chat}", [])


def is_sending_to(chat: str) -> bool:
    return not all(request.done() for _words, request in requests_of(chat))


def outline(view: View) -> object:
    return view.version, view.running, [(turn.id, turn.status) for turn in view.turns]


def open_chat(chat: str) -> None:
    st.query_params["chat"] = chat
    st.rerun()


def show_message(source: str, content: str, **more: Any) -> Any:
    with (box := st.chat_message("user" if source == "user" else "assistant")):
        if source != "assistant":
            st.text(content if source == "user" else f"{source}:")
        if source != "user":
            st.html(f'<div class="answer">{MARKDOWN.render(content)}</div>')
        for url in more.get("images", []):  # Each is a data: URL, so nothing is fetched.
            st.image(url, width=240)
        if more.get("cut_off"):
            st.caption("The model's answer was cut off.")
    return box


def show_call(call: dict[str, Any], verb: str) -> Any:
    box = st.container(border=True)
    box.text(f"{call['agent']} {verb} {call['tool']} with {call['arguments']}")
    return box


def show_error(error: ChatError, words: str = "", turns: Sequence[Turn] = ()) -> None:
    """Show what the stored turns do not say of an error."""
    if str(error) not in [turn.error or ENDINGS.get(turn.status) for turn in turns]:
        st.error("That did not work.")
        st.text(str(error))
        if words:
            st.code(words, language=None, wrap_lines=True)  # It has a button to copy them.
    if error.status >= 500:  # This note has the cause without API keys. __cause__ can hold one.
        st.text(error.__notes__[0])


# ---- The command ----


def serve(build_name: str | None, port: int) -> None:
    """Serve until Ctrl-C or SIGTERM, and then wait for the running turns."""
    read_env()  # Before the user's module is imported, which may make its model.
    with start_blocking_portal() as portal, ExitStack() as stack, suppress(KeyboardInterrupt):
        if build_name is None:
            model = choose_model()
            stack.callback(portal.call, model.close)
            options: Any = {"system_message": PROMPT, "model_client_stream": True}
            build, models = partial(AssistantAgent, "assistant", model, **options), [model]
        else:
            build = import_from_string(build_name)
            models = list(vars(import_module(build_name.partition(":")[0])).values())
        url = os.getenv("DATABASE_URL", "").strip() or "sqlite:///sessions.db"
        if url.endswith(":memory:"):
            raise ValueError("DATABASE_URL must name a file: chats in memory would be lost")
        chats = Chats(lambda user: build(), url)
        stack.enter_context(portal.wrap_async_context_manager(chats))
        portal.call(chats.check, USER)
        app = App(chats, portal, any(isinstance(each, StandIn) for each in models))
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
