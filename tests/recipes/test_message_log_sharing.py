"""Every message that record yielded is in the file, with real forks, threads and many files."""

import asyncio
import os
import shutil
import signal
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from filelock import FileLock
from logs import log, texts
from support import finish, posix_only, start

PRELUDE = """
import asyncio, gc, os, signal, sqlite3, threading, time, warnings
from recipes.message_log import read_log
from logs import log

gc.disable()  # The test says when dropped connections are collected.
warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 advises against these forks.

def say(*texts):
    asyncio.run(log(*texts))

def fork(work):
    if pid := os.fork():
        return pid
    signal.alarm(20)  # A child that hangs must not outlive the test.
    work()
    os._exit(0)

def join(pid):
    assert os.waitpid(pid, 0)[1] == 0
"""


def run_quietly(code):
    done = finish(start("-c", PRELUDE + code), timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@posix_only
def test_a_forked_worker_loses_nothing_when_its_parent_collects_garbage():
    run_quietly("""
half_done, collected = os.pipe(), os.pipe()

def worker():
    say(*map(str, range(20)))
    os.write(half_done[1], b".")
    os.read(collected[0], 1)
    say(*map(str, range(20, 40)))

say("before")
pid = fork(worker)
os.read(half_done[0], 1)
gc.collect()
os.write(collected[1], b".")
join(pid)
say("after")
""")
    assert texts() == ["before", *map(str, range(40)), "after"]


@posix_only
@pytest.mark.parametrize("work", ['say("thread")', 'read_log("log.db", "chat")'])
def test_a_fork_waits_for_a_thread_that_is_within_sqlite(work):
    run_quietly(f"""
inside, forking, steps = threading.Event(), threading.Event(), []
connect, parent = sqlite3.connect, os.getpid()

def slow_connect(*args, **options):
    connection = connect(*args, **options)
    if os.getpid() == parent:
        inside.set()
        forking.wait()
        time.sleep(0.2)  # A fork that did not wait would be over by now.
        steps.append("thread")
    return connection

join(fork(lambda: say("first")))
sqlite3.connect = slow_connect
os.register_at_fork(before=forking.set, after_in_parent=lambda: steps.append("fork"))
thread = threading.Thread(target=lambda: {work})
thread.start()
inside.wait()
join(fork(lambda: say("child")))
thread.join()
assert steps == ["thread", "fork"], steps
""")
    assert sorted(texts()) == ["child", "first", *["thread"] * ("say" in work)]


@posix_only
def test_threads_and_forks_that_share_many_files_lose_nothing():
    run_quietly("""
def visit(who):
    for number in range(20):
        asyncio.run(log(who, db=f"{number}.db"))

say("First.")  # A child hangs if it is forked while pydantic sets itself up in another thread.
threads = [threading.Thread(target=visit, args=[who]) for who in "abc"]
for thread in threads:
    thread.start()
for pid in [fork(lambda: visit(who)) for who in "def"]:
    join(pid)
for thread in threads:
    thread.join()
""")
    assert [sorted(texts(f"{number}.db")) for number in range(20)] == [list("abcdef")] * 20


@posix_only
def test_a_file_for_each_of_100_users_needs_few_descriptors():
    run_quietly("""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
for user in [*range(100), 0]:
    asyncio.run(log("Hi", db=f"{user}.db"))
""")
    assert [len(texts(f"{user}.db")) for user in range(100)] == [2] + [1] * 99


def test_a_caller_may_lock_a_turn_with_the_obvious_name():
    with FileLock("log.db.lock"):
        run_quietly('say("Hi")')
    assert texts() == ["Hi"]


def test_after_a_normal_exit_the_file_alone_holds_the_log():
    run_quietly('say("Hi")')
    assert os.listdir() == ["log.db"] and texts() == ["Hi"]


async def test_the_first_message_waits_for_another_writer_of_a_new_file(monkeypatch):
    waiting, sleep = threading.Event(), time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (waiting.set(), sleep(seconds)))
    with closing(sqlite3.connect("log.db", isolation_level=None)) as other:
        other.executescript("CREATE TABLE theirs (id); BEGIN IMMEDIATE")
        first = asyncio.create_task(log("Hi"))
        assert await asyncio.to_thread(waiting.wait, 20)
    await first
    assert texts() == ["Hi"]


@posix_only
def test_after_a_sigterm_the_file_alone_holds_the_log():
    code = "say(*map(str, range(50))); os.kill(os.getpid(), signal.SIGTERM)"
    assert finish(start("-c", PRELUDE + code)).returncode == -signal.SIGTERM
    assert texts(shutil.copy("log.db", "copy.db")) == list(map(str, range(50)))
