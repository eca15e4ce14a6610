"""The first program that people write, in a terminal, and left in each way."""

import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import ROOT, posix_only

pytestmark = posix_only
PROGRAM = """
import asyncio, fcntl, signal, sys, termios
from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.ui import Console
from state_persistence import StandIn, session

fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # So that the terminal turns Ctrl-C into a signal.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

class Model(StandIn):
    async def create(self, messages, **options):
        if messages[-1].content == "fail":
            raise ConnectionError("The model is down.")
        return await super().create(messages, **options)

async def loop():
    async with session(lambda: AssistantAgent("assistant", Model([])), "chat.json") as agent:
        while (text := input("Enter your response: ")) != "stop":
            if text == "exit":
                sys.exit(0)
            await Console(agent.run_stream(task=text))

async def team():
    members = [UserProxyAgent("person"), AssistantAgent("assistant", Model([]))]
    async with session(lambda: RoundRobinGroupChat(members), "chat.json") as team:
        await team.run()

asyncio.run(loop() if sys.argv[1] == "loop" else team())
"""
CTRL_C, CTRL_D = "\x03", "\x04"


class Terminal:
    def __init__(self, handle, process):
        self.handle, self.process = handle, process

    def wait_for(self, text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([self.handle], [], [], 120)[0], seen
            seen += os.read(self.handle, 4096)

    def type(self, text):
        os.write(self.handle, text.encode())

    def press_ctrl_c_until_it_ends(self):
        """From Python 3.11 on, the first Ctrl-C does not interrupt input()."""
        for _ in range(20):
            self.type(CTRL_C)
            try:
                return self.process.wait(3)
            except subprocess.TimeoutExpired:
                continue


@contextmanager
def after_two_messages(program):
    ours, theirs = os.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", PROGRAM, program]
    process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
    try:
        terminal = Terminal(ours, process)
        for text in ("First.", "Second."):
            terminal.wait_for("Enter your response: ")
            terminal.type(f"{text}\n")
        terminal.wait_for("Enter your response: ")
        yield terminal
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def stored():
    text = Path("chat.json").read_text("utf-8")
    return [each for each in ("First.", "Second.", "fail") if f'"{each}"' in text]


@pytest.mark.parametrize(
    ("program", "keys", "code"),
    [
        ("loop", CTRL_D, 1),
        ("loop", "exit\n", 0),
        ("loop", "stop\n", 0),
        ("loop", "fail\n", 1),
        ("team", CTRL_D, 1),
    ],
)
def test_each_message_with_an_answer_is_kept(program, keys, code):
    with after_two_messages(program) as terminal:
        terminal.type(keys)
        terminal.wait_for("Traceback" if code else "")
        while terminal.process.poll() is None:  # A full terminal would block the traceback.
            if select.select([terminal.handle], [], [], 0.1)[0]:
                os.read(terminal.handle, 65536)
    assert (terminal.process.returncode, stored()) == (code, ["First.", "Second."])


@pytest.mark.parametrize("program", ["loop", "team"])
def test_ctrl_c_keeps_each_message(program):
    with after_two_messages(program) as terminal:
        terminal.press_ctrl_c_until_it_ends()
    assert stored() == ["First.", "Second."]


def test_a_kill_loses_only_the_last_run():
    with after_two_messages("loop") as terminal:
        terminal.process.send_signal(signal.SIGKILL)
    assert stored() == ["First."]
