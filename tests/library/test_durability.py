"""Kills, full disks and races lose neither the file nor a turn."""

import asyncio
import errno
import os
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from blocks import file_turn as turn
from packaging.requirements import Requirement
from support import ROOT, Notebook, agent, finish, posix_only, run, start, talked, user_texts

from state_persistence import load, save, session

PRELUDE = """
import asyncio, os, sys
from state_persistence import save, session
from support import Notebook, agent
"""


async def notes_on_disk():
    await load(notebook := Notebook(), "chat.json")
    return notebook.state["notes"]


async def turns_on_disk():
    await load(assistant := agent(), "chat.json")
    return await user_texts(assistant)


@pytest.mark.parametrize(
    ("step", "kept"), [("fsync", "old"), ("replace", "old"), ("unlink", "new")]
)
async def test_a_death_at_each_step_of_a_save_leaves_a_whole_file(step, kept):
    await save(Notebook(notes="old"), "chat.json")
    code = f"""
from pathlib import Path
setattr(Path if {step!r} == "unlink" else os, {step!r}, lambda *args, **options: os._exit(9))
asyncio.run(save(Notebook(notes="new"), "chat.json"))
"""
    assert run("-c", PRELUDE + code).returncode == 9
    assert await notes_on_disk() == kept


async def test_two_writers_and_their_kills_never_show_a_torn_file():
    code = """
notebook = Notebook(notes=sys.argv[1] * 2_000_000)
asyncio.run(save(notebook, "chat.json"))
print(flush=True)
for _ in range(2000):
    asyncio.run(save(notebook, "chat.json"))
"""
    whole = {"a" * 2_000_000, "b" * 2_000_000}
    writers = [start("-c", PRELUDE + code, letter) for letter in "ab"]
    try:
        for writer in writers:
            writer.stdout.readline()
        # Windows cannot replace a file while another process reads it.
        for _ in range(100 if os.name == "posix" else 0):
            assert await notes_on_disk() in whole
    finally:
        for writer in writers:
            writer.kill()
            finish(writer)
    assert await notes_on_disk() in whole


@posix_only
async def test_a_disk_that_takes_no_more_keeps_the_previous_file():
    await save(Notebook(notes="old"), "chat.json")
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
asyncio.run(save(Notebook(notes="x" * 50_000), "chat.json"))
"""
    assert "OSError" in run("-c", PRELUDE + code).stderr
    assert await notes_on_disk() == "old"
    assert os.listdir() == ["chat.json"]


@posix_only
async def test_a_session_flushes_new_folders_then_the_data_then_its_name(monkeypatch):
    path, flushed = Path("a/b/chat.json"), []
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append((os.fstat(fd), path.exists())))
    await turn("Hi", path)

    expected = [(".", False), ("a", False), (path, False), ("a/b", True)]
    assert [(s.st_ino, seen) for s, seen in flushed] == [
        (os.stat(name).st_ino, seen) for name, seen in expected
    ]
    assert flushed[2][0].st_size == path.stat().st_size


@posix_only
async def test_only_the_owner_can_read_the_file():
    await save(agent(), path := Path("new/folder/chat.json"))
    path.chmod(0o644)
    await save(agent(), path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


async def test_racing_processes_lose_no_turn():
    code = """
from blocks import file_turn as turn
print(flush=True)
input()
for number in range(8):
    asyncio.run(turn(f"{sys.argv[1]}{number}"))
"""
    racers = [start("-c", PRELUDE + code, name) for name in "abc"]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [finish(racer).stderr for racer in racers] == [""] * 3
    assert sorted(await turns_on_disk()) == [f"{name}{n}" for name in "abc" for n in range(8)]


async def test_racing_threads_lose_no_turn():
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda text: asyncio.run(turn(text)), "0123456789"))
    assert sorted(await turns_on_disk()) == list("0123456789")


async def test_racing_tasks_lose_no_turn():
    await asyncio.gather(*map(turn, "0123456789"))
    assert sorted(await turns_on_disk()) == list("0123456789")


@posix_only
async def test_a_symlink_is_the_same_conversation():
    os.symlink("chat.json", "link.json")
    await asyncio.gather(turn("a", "link.json"), turn("b"))
    assert sorted(await turns_on_disk()) == ["a", "b"] and os.path.islink("link.json")


async def test_waiting_leaves_the_loop_free_and_a_killed_holder_frees_the_lock():
    code = """
async def hold():
    async with session(agent, "chat.json"):
        print(flush=True)
        input()
asyncio.run(hold())
"""
    holder = start("-c", PRELUDE + code)
    holder.stdout.readline()
    waiter = asyncio.create_task(turn("after"))
    await asyncio.sleep(0.2)
    assert not waiter.done()
    holder.kill()
    finish(holder)
    await asyncio.wait_for(waiter, 30)
    assert await turns_on_disk() == ["after"]


async def test_a_cancelled_save_cannot_overwrite_the_next_turn(monkeypatch):
    writing, written, replace = threading.Event(), threading.Event(), os.replace

    def slow_once(source, target):
        monkeypatch.setattr(os, "replace", replace)
        writing.set()
        time.sleep(0.3)
        replace(source, target)
        written.set()

    monkeypatch.setattr(os, "replace", slow_once)
    cancelled = asyncio.create_task(turn("cancelled"))
    await asyncio.to_thread(writing.wait, 30)
    cancelled.cancel()
    await turn("next")
    assert written.wait(30)
    assert "next" in await turns_on_disk()


async def test_a_failed_turn_leaves_the_file_as_it_was():
    await turn("kept")
    before = Path("chat.json").read_bytes()
    with pytest.raises(ZeroDivisionError):
        async with session(agent, "chat.json") as assistant:
            await talked(assistant, "lost")
            raise ZeroDivisionError
    assert Path("chat.json").read_bytes() == before


async def test_save_works_inside_a_session():
    async with session(agent, "chat.json") as assistant:
        await save(await talked(assistant, "one"), "chat.json")
        assert await turns_on_disk() == ["one"]
        await talked(assistant, "two")
    assert await turns_on_disk() == ["one", "two"]


async def test_an_error_of_the_disk_is_not_taken_for_a_new_chat(monkeypatch):
    await turn("kept")
    stat = os.stat

    def failing(path, **options):
        if str(path).endswith("chat.json"):
            raise OSError(errno.ELOOP, "An error that Path.exists() hides on every Python")
        return stat(path, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "stat", failing)
        patch.setattr(Path, "resolve", Path.absolute)  # It would report this error by itself.
        await turn("blank")
    assert await turns_on_disk() == ["kept"]


@pytest.mark.parametrize("version", ["3.29.7", "3.30.0", "3.30.1", "3.30.2"])
def test_no_filelock_that_reports_a_false_deadlock_can_be_installed(version):
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    [filelock] = [each for each in map(Requirement, lines) if each.name == "filelock"]
    assert version not in filelock.specifier and "3.30.3" in filelock.specifier


@posix_only
async def test_a_name_that_is_short_enough_for_the_lock_is_saved():
    async with session(agent, name := "a" * 250) as long:
        await long.run(task="Hello.")
    assert b"Hello." in Path(name).read_bytes()
