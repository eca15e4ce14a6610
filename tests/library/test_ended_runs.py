"""A block keeps the runs that have ended: it saves before a further run, and at an exit."""

import asyncio
import copy
import os
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.base import TaskResult
from autogen_agentchat.conditions import SourceMatchTermination
from autogen_agentchat.messages import TextMessage, UserInputRequestedEvent
from autogen_core import CancellationToken
from blocks import every_store
from desk import Desk, both
from stateful import fact, notes
from stuck import Stuck
from support import FakeModel, Notebook, agent, scripted, talked, team, user_texts

from _state_persistence import files
from recipes import approvals
from recipes.checkpoints import checkpointed, history, run_turns
from state_persistence import StateError, load, session, snapshot


async def stored_texts(store=session):
    async with store(agent, "chat") as assistant:
        return await user_texts(assistant)


async def texts_in_the_file():
    await load(assistant := agent(), "chat")
    return await user_texts(assistant)


async def drain(stream):
    async for _ in stream:
        pass


def as_messages(text):
    return [TextMessage(source="user", content=text)], CancellationToken()


WAYS_TO_RUN = {
    "run": lambda target, text: target.run(task=text),
    "run_stream": lambda target, text: drain(target.run_stream(task=text)),
    "on_messages": lambda target, text: target.on_messages(*as_messages(text)),
    "on_messages_stream": lambda target, text: drain(target.on_messages_stream(*as_messages(text))),
    "approvals.run": approvals.run,
}


# ---- Before a further run ----


@every_store
@pytest.mark.parametrize("run", WAYS_TO_RUN.values(), ids=WAYS_TO_RUN)
async def test_a_models_error_loses_only_the_run_that_failed(store, run):
    with pytest.raises(ValueError, match="No more mock"):
        async with store(lambda: agent(model=scripted("1", "2")), "chat") as assistant:
            for text in ("One.", "Two.", "Three."):
                await run(assistant, text)
    assert await stored_texts(store) == ["One.", "Two."]


@every_store
async def test_a_team_goes_on_exactly_from_its_last_run_but_one(store):
    oracle = team(model=(never_stopped := FakeModel()))
    await talked(oracle, "One.")
    never_stopped.requests.clear()
    await talked(oracle, "Again.")
    with pytest.raises(ZeroDivisionError):
        async with store(team, "chat") as target:
            await talked(target, "One.")
            await talked(target, "Two.")
            raise ZeroDivisionError
    resumed = FakeModel()
    async with store(lambda: team(model=resumed), "chat") as target:
        await talked(target, "Again.")
    assert resumed.requests == never_stopped.requests


async def test_a_run_that_failed_is_not_saved_before_the_next():
    model = scripted("1")
    async with session(lambda: agent(model=model), "chat") as assistant:
        await talked(assistant, "One.")
        with suppress(ValueError):
            await talked(assistant, "Two.")
        model.chat_completions.append("3")
        await talked(assistant, "Three.")
        assert await texts_in_the_file() == ["One."]


async def test_a_stream_that_was_left_does_not_stop_later_saves():
    async with session(agent, "chat") as assistant:
        stream = assistant.run_stream(task="Left.")  # It stays open, as this name keeps it alive.
        await anext(stream)
        await talked(assistant, "One.")
        await talked(assistant, "Two.")
        assert await texts_in_the_file() == ["One."]


@pytest.mark.parametrize("run", WAYS_TO_RUN.values(), ids=WAYS_TO_RUN)
async def test_a_block_with_one_run_writes_once(run, monkeypatch):
    writes = []
    monkeypatch.setattr(files, "write", lambda path, data: writes.append(data))
    async with session(agent, "chat") as assistant:
        await run(assistant, "One.")
    assert len(writes) == 1


async def test_two_runs_that_start_together_are_not_in_the_save_before_them():
    async with session(agent, "chat") as assistant:
        await talked(assistant, "One.")
        await asyncio.gather(talked(assistant, "Two."), talked(assistant, "Three."))
        assert await texts_in_the_file() == ["One."]


async def test_a_further_run_does_not_start_if_its_save_is_refused():
    async with session(Notebook, "chat") as notebook:
        await talked(notebook)
        notebook.state = {"notes": {1}}
        with pytest.raises(StateError, match="would not come back"):
            await talked(notebook)
        notebook.state = {"notes": None}


async def test_a_deep_copy_runs_itself_and_not_the_original():
    async with session(agent, "chat") as assistant:
        duplicate = copy.deepcopy(assistant)
        for run in WAYS_TO_RUN.values():
            await run(duplicate, "Only a trial.")
        assert not os.path.exists("chat") and await user_texts(assistant) == []
    assert await user_texts(duplicate) == ["Only a trial."] * len(WAYS_TO_RUN)


async def test_a_method_that_was_kept_saves_nothing_after_the_block():
    async with session(agent, "chat") as assistant:
        run = assistant.run
        await run(task="One.")
    await run(task="Two.")
    await run(task="Three.")
    assert await texts_in_the_file() == ["One."]


async def test_the_lock_is_kept_until_a_save_of_another_task_has_ended(monkeypatch):
    has_begun, may_end, write = threading.Event(), threading.Event(), files.write

    def slow_write(path, data):
        has_begun.set()
        may_end.wait(30)
        write(path, data)

    monkeypatch.setattr(files, "write", slow_write)
    with pytest.raises(ZeroDivisionError):
        async with session(agent, "chat") as assistant:
            await talked(assistant, "One.")
            second = asyncio.create_task(talked(assistant, "Two."))
            assert await asyncio.to_thread(has_begun.wait, 5)
            asyncio.get_running_loop().call_soon(may_end.set)  # Only if the exit waits.
            raise ZeroDivisionError
    assert may_end.is_set() and os.path.isfile("chat")
    await second


# ---- At an exit ----


def streamlits(name):
    module = pytest.importorskip("streamlit.runtime.scriptrunner_utils.exceptions")
    return module.RerunException(None) if name == "rerun" else module.StopException()


ON_PURPOSE = {
    "Ctrl-C": KeyboardInterrupt,
    "cancel": asyncio.CancelledError,
    "Ctrl-D": EOFError,
    "exit()": SystemExit,
    "exit(0)": lambda: SystemExit(0),
    "st.rerun()": lambda: streamlits("rerun"),
    "st.stop()": lambda: streamlits("stop"),
}


@every_store
@pytest.mark.parametrize("make_exit", ON_PURPOSE.values(), ids=ON_PURPOSE)
async def test_a_block_that_is_left_on_purpose_is_saved(store, make_exit):
    leaving = make_exit()
    with pytest.raises(type(leaving)):
        async with store(agent, "chat") as assistant:
            await talked(assistant, "One.")
            raise leaving
    assert await stored_texts(store) == ["One."]


@pytest.mark.parametrize("error", [ValueError(), SystemExit(1), GeneratorExit()])
async def test_any_other_error_discards_a_blocks_only_run(error):
    with pytest.raises(type(error)):
        async with session(agent, "chat") as assistant:
            await talked(assistant)
            raise error
    assert not os.path.exists("chat")


@every_store
async def test_further_cancels_do_not_interrupt_the_save_at_an_exit(store):
    has_answered = asyncio.Event()

    async def chat():
        async with store(agent, "chat") as assistant:
            await talked(assistant, "One.")
            has_answered.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(chat())
    await has_answered.wait()
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    await asyncio.wait([task])
    assert task.cancelled() and await stored_texts(store) == ["One."]


async def test_a_cancel_during_a_run_keeps_only_the_earlier_runs():
    stuck = Stuck()

    async def chat():
        async with session(lambda: agent(model=stuck), "chat") as assistant:
            stuck.released.set()
            await talked(assistant, "One.")
            stuck.released.clear()
            stuck.entered.clear()
            first_has_ended.set()
            await talked(assistant, "Two.")

    first_has_ended = asyncio.Event()
    task = asyncio.create_task(chat())
    await first_has_ended.wait()
    await stuck.entered.wait()
    task.cancel()
    await asyncio.wait([task])
    assert await stored_texts() == ["One."]


async def test_an_exit_while_another_task_runs_the_agent_saves_nothing():
    stuck = Stuck()
    with pytest.raises(EOFError):
        async with session(lambda: agent(model=stuck), "chat") as assistant:
            running = asyncio.create_task(talked(assistant))
            await stuck.entered.wait()
            raise EOFError
    running.cancel()
    assert not os.path.exists("chat")


async def test_an_exit_in_the_middle_of_a_stream_saves_nothing():
    with pytest.raises(EOFError):
        async with session(lambda: agent(model_client_stream=True), "chat") as assistant:
            async for item in assistant.run_stream(task="One."):
                if item.source == "assistant":
                    raise EOFError
    assert not os.path.exists("chat")


@pytest.mark.parametrize("build", [agent, team])
async def test_an_exit_at_a_streams_result_is_saved(build):
    with pytest.raises(EOFError):
        async with session(build, "chat") as target:
            async for item in target.run_stream(task="One."):
                if isinstance(item, TaskResult):
                    raise EOFError
    assert "One." in Path("chat").read_text("utf-8")


async def test_an_exit_with_no_run_keeps_a_new_fact():
    memory = notes()
    with pytest.raises(EOFError):
        async with session(lambda: agent(memory=[memory]), "chat"):
            await memory.add(fact("Ann is vegan."))
            raise EOFError
    assert "Ann is vegan." in Path("chat").read_text("utf-8")


@both
async def test_an_exit_keeps_a_call_that_waits_for_approval(make):
    with pytest.raises(EOFError):
        async with session(lambda: make(Desk()), "chat") as target:
            await approvals.run(target, "refund:A1")
            raise EOFError
    async with session(lambda: make(Desk()), "chat") as target:
        assert [call.tool for call in approvals.pending(target)] == ["refund"]


@pytest.mark.parametrize("is_also_cancelled", [False, True])
async def test_a_refused_save_is_logged_and_the_exit_goes_on(caplog, is_also_cancelled):
    with pytest.raises(KeyboardInterrupt):
        async with session(Notebook, "chat") as notebook:
            notebook.state = {"notes": {1}}
            if is_also_cancelled:  # As after two Ctrl-C under asyncio.run().
                asyncio.current_task().cancel()
            raise KeyboardInterrupt
    assert "its last save failed" in caplog.text and "would not come back" in caplog.text


# ---- A team that waits for the person ----


def with_a_person(ask, model=None):
    members = [agent("a", model), UserProxyAgent("person", input_func=ask)]
    return lambda: team(members, max_turns=None)


def raising(error):
    def ask(prompt):
        raise error

    return ask


async def test_ctrl_d_at_a_user_proxy_is_saved():
    with pytest.raises(RuntimeError, match="user input"):
        async with session(with_a_person(raising(EOFError)), "chat") as target:
            await talked(target, "One.")
    assert "One." in Path("chat").read_text("utf-8")


async def test_another_error_of_a_user_proxy_saves_nothing():
    with pytest.raises(RuntimeError, match="user input"):
        async with session(with_a_person(raising(ValueError)), "chat") as target:
            await talked(target, "One.")
    assert not os.path.exists("chat")


async def test_an_exit_while_the_team_still_waits_is_saved():
    hang_up = asyncio.Event()

    async def ask(prompt, token):
        await hang_up.wait()
        raise EOFError

    with pytest.raises(SystemExit):
        async with session(with_a_person(ask), "chat") as target:
            async for item in (stream := target.run_stream(task="One.")):
                if isinstance(item, UserInputRequestedEvent):
                    raise SystemExit
    hang_up.set()
    await stream.aclose()
    assert "One." in Path("chat").read_text("utf-8")


async def test_a_team_that_went_on_after_a_cancel_is_not_taken_as_waiting():
    """Ctrl-C, an answer, and Ctrl-C while the next speaker is at work."""
    was_asked, answers, stuck = asyncio.Event(), asyncio.Queue(), Stuck()

    async def ask(prompt, token):
        was_asked.set()
        return await answers.get()

    members = [UserProxyAgent("person", input_func=ask), agent("a", stuck)]
    with pytest.raises(StateError, match="last run broke off"):
        async with session(lambda: team(members, max_turns=2), "chat") as target:
            running = asyncio.create_task(talked(target))
            await was_asked.wait()
            for _ in range(50):  # Until the run has read the request for input.
                await asyncio.sleep(0)
            running.cancel()
            await asyncio.sleep(0)
            answers.put_nowait("Go on.")
            await stuck.entered.wait()
            running.cancel()
            await asyncio.wait([running])
    stuck.released.set()


# ---- Checkpoints ----


async def test_a_block_with_several_runs_adds_one_checkpoint():
    async with checkpointed(agent, "chat") as assistant:
        for text in ("One.", "Two.", "Three."):
            await talked(assistant, text)
    [checkpoint] = history("chat")
    assert checkpoint.read_bytes() == await snapshot(assistant)


async def test_old_checkpoints_are_pruned_also_if_the_block_then_fails():
    async with checkpointed(agent, "chat") as assistant:
        await talked(assistant)
    with pytest.raises(ZeroDivisionError):
        async with checkpointed(agent, "chat", keep=1) as assistant:
            await talked(await talked(assistant))
            raise ZeroDivisionError
    assert [path.name for path in history("chat")] == ["checkpoint-000002.json"]


@pytest.mark.parametrize(("runs", "kept"), [([], ["One.", "Two."]), (["New."], ["One.", "New."])])
async def test_an_exit_commits_an_undo_only_after_a_run(runs, kept):
    for text in ("One.", "Two."):
        async with checkpointed(agent, "chat") as assistant:
            await talked(assistant, text)
    with pytest.raises(EOFError):
        async with checkpointed(agent, "chat", at=history("chat")[0]) as assistant:
            for text in runs:
                await talked(assistant, text)
            raise EOFError
    assert await stored_texts(checkpointed) == kept


@pytest.mark.parametrize(("runs", "mark"), [(0, "-ended"), (1, ""), (2, "")])
async def test_an_exit_keeps_the_mark_of_an_ended_run_unless_the_team_went_on(runs, mark):
    def build():
        return team(max_turns=1, termination_condition=SourceMatchTermination(["writer"]))

    await drain(run_turns(build, "run", "Begin."))
    with pytest.raises(EOFError):
        async with checkpointed(build, "run") as target:
            for _ in range(runs):
                await talked(target)
            raise EOFError
    assert [path.stem for path in history("run")][1:] == [f"checkpoint-000002{mark}"]
