"""A chat in the browser, with Streamlit. This is a program to read and to copy.

python -m state_persistence_recipes.chat_app [--build my_module:build]

Streamlit reads labels, captions and alerts as Markdown, in which an image fetches its address.
So what a person or a model wrote is shown only with st.text().
"""

import argparse
import os
import signal
import sys
from base64 import b64decode
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep
from typing import Any, NoReturn
from uuid import uuid4

import streamlit as st
from anyio.from_thread import BlockingPortal, start_blocking_portal
from autogen_agentchat.agents import AssistantAgent
from autogen_core.models import ChatCompletionClient
from uvicorn.importer import import_from_string

from state_persistence import StandIn, choose_model, explain, read_env

from .chats import ChatError, Chats, Event, View
from .database import open_database

USER = "local"  # There is no login, so every chat has this owner.
SETTINGS = {
    "server.address": "127.0.0.1",
    "server.allowedHosts": ["127.0.0.1", "localhost"],  # Against DNS rebinding.
    "server.headless": True,
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "minimal",
}


@dataclass
class Turn:
    """A turn that runs or has failed. It lives only in this process."""

    chat: str
    words: str
    request: Callable[..., AsyncIterator[Event]]  # chats.send or chats.decide, with its arguments.
    position: int  # How many of the stored messages stand before it.
    key: str = field(default_factory=lambda: uuid4().hex)
    said: list[dict[str, Any]] = field(default_factory=list)
    drafts: dict[str, str] = field(default_factory=dict)  # The chunks so far, by speaker.
    error: Exception | None = None
    is_running: bool = True

    async def run(self) -> None:
        try:
            async for event in self.request(user=USER, key=self.key):
                if event.name == "chunk":
                    source = event.data["source"]
                    self.drafts[source] = self.drafts.get(source, "") + event.data["content"]
                elif event.name == "message":
                    self.drafts.pop(event.data["source"], None)
                    self.said.append(event.data)
        except Exception as error:
            self.error = error
        self.is_running = False

    def show(self) -> None:
        show_message("user", self.words)
        for message in self.said.copy():
            show_message(**message)
        for source, draft in self.drafts.copy().items():
            show_message(source, draft)


@dataclass
class App:
    """What all tabs share. Streamlit ends page() at each click, so turns run behind the portal."""

    chats: Chats
    portal: BlockingPortal  # The way into an event loop that has a thread of its own.
    has_stand_in: bool
    turns: dict[str, Turn] = field(default_factory=dict)

    # ---- The page ----

    def page(self) -> None:
        st.set_page_config(page_title="Chat")
        chat = st.query_params.setdefault("chat", uuid4().hex)  # So a reload finds it again.
        if self.has_stand_in:
            st.info("Using an offline stand-in, not a real model. See .env.example to set one.")
        with st.sidebar, showing_errors():
            self.show_list()
        with showing_errors():
            self.show_chat(chat)

    def show_list(self) -> None:
        st.button("New chat", on_click=st.query_params.clear)
        limit = st.session_state.get("limit", 20)
        chats = self.portal.call(partial(self.chats.list, USER, limit=limit + 1))
        for each in chats[:limit]:
            row = st.container(horizontal=True, vertical_alignment="center")
            go_there = partial(st.query_params.update, chat=each.id)
            row.button("Open", f"open {each.id}", on_click=go_there)
            row.text(each.title or "Untitled", width="stretch", wrap=False)
        if len(chats) > limit:
            st.button("More", on_click=partial(st.session_state.update, limit=limit * 2))

    def show_chat(self, chat: str) -> None:
        turns = [turn for turn in self.turns.copy().values() if turn.chat == chat]
        live = [turn for turn in turns if turn.error is None]
        if not any(turn.is_running for turn in live):
            while live:
                self.forget(live.pop())  # It is stored, so the view will have it.
        view = self.view(chat)
        submit = partial(self.submit, chat, view)
        st.chat_input("Your message", key="input", accept_file="multiple", on_submit=submit)

        if is_busy := bool(live) or view.running:
            st.empty()  # Takes the idle page's place. Else that would linger until the script ends.
        with st.container():
            for position, message in enumerate(view.messages[: live[0].position if live else None]):
                with show_message(**message):
                    if message["source"] == "user" and not is_busy:
                        self.offer_edit(chat, view, position)
            for turn in turns:
                if turn.error is not None:
                    self.offer_retry(turn, turn.error, view)
            if is_busy:
                self.follow(chat, live)
            self.offer_decisions(chat, view)

    def follow(self, chat: str, turns: list[Turn]) -> NoReturn:
        """Show the turns as they grow, and start the page again once they end or one fails."""
        # Not st.fragment(run_every=...): its timer can send a person's message a second time.
        box = st.empty()
        while any(turn.is_running for turn in turns) or self.view(chat).running:
            with box.container():
                for turn in turns:
                    turn.show()
                st.caption("Answering...")
            sleep(0.1)
            if any(turn.error for turn in turns):
                break
        st.rerun()

    def offer_edit(self, chat: str, view: View, position: int) -> None:
        name = f"{chat} {view.version} {position}"
        edit = partial(self.edit, chat, view, position)
        row = st.container(horizontal=True)
        with row.popover("Edit", key=f"edit {name}"), st.form(f"form {name}", border=False):
            st.text_area("Your message", view.messages[position]["content"], key=name)
            st.form_submit_button("Replace it and all after it", on_click=edit, args=(name,))
        if all(later["source"] != "user" for later in view.messages[position + 1 :]):
            row.button("Regenerate", f"regenerate {name}", on_click=edit)

    def offer_decisions(self, chat: str, view: View) -> None:
        for call in view.pending:
            box = st.container(border=True)
            box.text(f"{call['agent']} wants to call {call['tool']} with {call['arguments']}")
            if call["may_have_run"]:
                box.warning("This call was interrupted. It may have run already.")
            row = box.container(horizontal=True)
            for label, verdict in ("Approve", True), ("Deny", False):
                request = partial(self.chats.decide, chat, {call["id"]: verdict})
                turn = Turn(chat, f"{label} {call['tool']}", request, len(view.messages))
                row.button(label, f"{label} {call['id']}", on_click=self.start, args=(turn,))

    def offer_retry(self, turn: Turn, error: Exception, view: View) -> None:
        with show_message("user", turn.words):
            show_error(error)
            # With the same key, the turn goes on, and no guarded tool runs twice.
            again = Turn(turn.chat, turn.words, turn.request, len(view.messages), turn.key)
            row = st.container(horizontal=True)
            row.button("Send again", f"again {turn.key}", on_click=self.start, args=(again,))
            row.button("Dismiss", turn.key, on_click=self.forget, args=(turn,))

    # ---- The calls of Chats. A callback gets the view that was on the screen. ----

    def view(self, chat: str) -> View:
        return self.portal.call(partial(self.chats.view, chat, user=USER)) or View([], [], False, 0)

    def submit(self, chat: str, view: View) -> None:
        text, files = st.session_state.input.text, st.session_state.input.files
        request = partial(self.chats.send, chat, text, images=[file.getvalue() for file in files])
        self.start(Turn(chat, text, request, len(view.messages)))

    def edit(self, chat: str, view: View, position: int, text_area: str | None = None) -> None:
        old = view.messages[position]
        text = st.session_state[text_area] if text_area else old["content"]
        images = [b64decode(url.partition(",")[2]) for url in old.get("images", [])]
        send = partial(self.chats.send, chat, text, images=images)
        self.start(
            Turn(chat, text, partial(send, replaces=position, version=view.version), position)
        )

    def start(self, turn: Turn) -> None:
        self.forget(turn)  # A retry goes to the end.
        self.turns[turn.key] = turn
        self.portal.start_task_soon(turn.run)

    def forget(self, turn: Turn) -> None:
        self.turns.pop(turn.key, None)


def show_message(
    source: str, content: str, images: Sequence[str] = (), cut_off: bool = False
) -> Any:
    with (box := st.chat_message("user" if source == "user" else "assistant")):
        st.text(content if source in ("user", "assistant") else f"{source}: {content}")
        for url in images:  # Each is a data: URL, so nothing is fetched.
            st.image(url, width=240)
        if cut_off:
            st.caption("The model's answer was cut off.")
    return box


def show_error(error: Exception) -> None:
    st.error("That did not work.")
    # The notes hold the cause without API keys. __cause__ itself can hold one.
    st.text("\n".join([explain(error), *getattr(error, "__notes__", [])]))


@contextmanager
def showing_errors() -> Iterator[None]:
    """Show a ChatError in the page. Its traceback could hold an API key."""
    try:
        yield
    except ChatError as error:
        show_error(error)


# ---- The command ----


def build_assistant(model: ChatCompletionClient) -> AssistantAgent:
    prompt = "You are a helpful assistant. Be brief."
    return AssistantAgent("assistant", model, system_message=prompt, model_client_stream=True)


@contextmanager
def open_app(build_name: str | None) -> Iterator[App]:
    """Start the event loop, the model and the database. Leaving waits for running turns."""
    read_env()  # Before the user's module is imported, which may make its model.
    with start_blocking_portal() as portal, ExitStack() as stack:
        if build_name is None:
            model = choose_model()
            stack.callback(lambda: portal.call(model.close))
            build, has_stand_in = partial(build_assistant, model), isinstance(model, StandIn)
        else:
            build = import_from_string(build_name)
            module = vars(sys.modules[build_name.partition(":")[0]])
            has_stand_in = any(isinstance(each, StandIn) for each in module.values())
        url = os.getenv("DATABASE_URL", "").strip() or "sqlite:///sessions.db"
        engine = portal.call(open_database, url)
        stack.callback(lambda: portal.call(engine.dispose))
        if engine.url.database == ":memory:":
            raise ValueError("DATABASE_URL must name a file: chats in memory would be lost")
        chats = Chats(lambda user: build(), engine)
        stack.enter_context(portal.wrap_async_context_manager(chats))
        yield App(chats, portal, has_stand_in)


def serve(app: Any, port: int) -> None:
    """Serve until Ctrl-C or SIGTERM. Streamlit wants a script, so give it one that calls page()."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        script = Path(folder, "page.py")
        script.write_text("import running_app\nrunning_app.page()\n")
        sys.modules["running_app"] = app
        sys.argv = [str(script)]  # Else Streamlit lets our recipes hide modules of the same name.
        st.App(script).run(config={**SETTINGS, "server.port": port})


def main() -> None:
    parser = argparse.ArgumentParser(description="Chat in the browser, and keep the chats.")
    parser.add_argument("--build", metavar="MODULE:FUNCTION", help="what makes your agent or team")
    parser.add_argument("--port", type=int, default=8501)
    args = parser.parse_args()
    try:
        with open_app(args.build) as app:
            serve(app, args.port)
    except Exception as error:
        sys.exit(f"Error: {explain(error)}")


if __name__ == "__main__":
    main()
