"""The demo and --session, with the real OpenAI client."""

import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
from loopback import completion
from stateful import Counter, SavedCounting, full_agent, notes
from support import (
    ROOT,
    SCRIPT,
    agent,
    call,
    finish,
    posix_only,
    run,
    run_alone,
    start,
    talked,
    weather,
)

import state_persistence
from state_persistence import StandIn, ask, build_agent, choose_model, explain, save

MAIN = "state_persistence"
KEY = "sk-test-0123456789"


def test_the_script_copied_alone_recalls_the_color_with_no_key():
    shutil.copy(SCRIPT, "alone.py")
    shutil.copy(ROOT / ".env.example", ".env")
    for name in ("_state_persistence", "filelock"):  # These may be installed.
        Path(f"{name}.py").write_text("raise ImportError")
    done = run_alone("alone.py", "--color", "burnt sienna")

    assert (done.returncode, done.stderr) == (0, "")
    notice, first, state, second, control = done.stdout.split("\n--- ")
    assert "stand-in" in notice
    assert first.startswith("First Interaction: Establishing a preference ---")
    assert state.startswith("Saved state of assistant ---")
    assert json.loads(state.partition("\n")[2])["type"] == "AssistantAgentState"
    assert second.startswith("Second Interaction: Resuming conversation with restored state ---")
    assert "assistant: Your favorite color is burnt sienna." in second
    assert control.startswith("Control") and "assistant: I do not know." in control
    assert control.splitlines()[-1].startswith("PASS")


@pytest.mark.parametrize(
    ("reply", "code", "verdict"),
    [("I remembered nothing.", 1, "FAIL"), ("Red!", 0, "may be guessing. Try another --color")],
)
def test_the_verdict_follows_the_replies(server, reply, code, verdict):
    server.answer = lambda request: completion(reply)
    done = call(MAIN, "--color", "red", OPENAI_BASE_URL=server.url)
    assert (done.returncode, done.stderr) == (code, "")
    assert verdict in done.stdout.splitlines()[-1]


def test_a_second_process_recalls_the_first_after_the_prompt_was_edited(server):
    env = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
    run(SCRIPT, "--session", "chat.json", "My favorite color is teal.", **env)
    edited = SCRIPT.read_text(encoding="utf-8").replace("Be brief.", "Be kind.")
    Path("edited.py").write_text(edited, encoding="utf-8")
    done = run("edited.py", "--session", "chat.json", "Which?", **env)

    assert (done.stdout, done.stderr) == ("It is teal.\n", "")
    assert "Be kind." in server.requests[-1]["messages"][0]["content"]
    assert KEY.encode() not in Path("chat.json").read_bytes()


def test_a_session_never_falls_back_to_the_stand_in():
    done = call(MAIN, "--session", "chat.json", "Hi")
    assert done.returncode == 1 and "--offline" in done.stderr
    assert not Path("chat.json").exists()


def test_a_terminal_without_unicode_still_gets_the_reply():
    message = "My favorite color is 青."
    done = run(SCRIPT, "--offline", "--session", "chat.json", message, PYTHONIOENCODING="ascii")
    assert done.stdout.splitlines()[-1] == r"Your favorite color is \u9752."


@pytest.mark.parametrize("args", [["Hi"], ["--session", "chat.json"], ["--color", " "]])
def test_arguments_that_make_no_sense_get_the_usage(args):
    done = call(MAIN, *args)
    assert done.returncode == 2 and "usage:" in done.stderr


@pytest.mark.parametrize("name", ["", "claude-x", "gemini-x", "Llama-x", "local/model:7b"])
async def test_any_model_name_goes_to_the_base_url_in_a_windows_env_file(server, name):
    text = f"OPENAI_BASE_URL={server.url}\r\n\r\nOPENAI_MODEL={name}\r\n"
    Path(".env").write_bytes(text.encode("utf-8-sig"))
    await ask(build_agent(choose_model()), "Hi")

    [request] = server.requests
    assert request["model"] == (name or "gpt-6-luna")
    assert request.get("reasoning_effort") == (None if name else "none")


@pytest.mark.parametrize(
    ("name", "effort"),
    [
        ("gpt-6-sol", "none"),
        ("openai/gpt-6-luna", "none"),
        ("gpt-5.6-terra", "none"),
        ("gpt-6-astra", None),
        ("gpt-4.1", None),
    ],
)
async def test_reasoning_is_off_for_the_models_that_need_it_for_tools(server, name, effort):
    os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_MODEL=name)
    await ask(agent(model=choose_model(), tools=[weather]), "Hi")
    assert server.requests[0].get("reasoning_effort") == effort


async def test_the_stand_in_streams():
    stream = agent(model=StandIn([]), model_client_stream=True).run_stream(task="Hi")
    _task, *chunks, reply, _result = [item async for item in stream]
    assert len(chunks) > 1 and "".join(c.content for c in chunks) == reply.content


@pytest.mark.parametrize(
    ("right", "typo"),
    [("system_message=prompt", "sytem_message=prompt"), ("timeout=_T", "timeout=os._T")],
)
def test_a_typo_in_the_script_is_not_blamed_on_the_server(server, right, typo):
    Path("typo.py").write_text(SCRIPT.read_text("utf-8").replace(right, typo), "utf-8")
    done = run("typo.py", OPENAI_BASE_URL=server.url)
    assert done.returncode == 1 and "Error" in done.stderr and "server" not in done.stderr


HOLDERS = {
    "memory default_list_memory of assistant": lambda: agent(memory=[notes("Likes tea.")]),
    "tool counter of assistant": lambda: agent(tools=[Counter()]),
    "field count of assistant's model context": lambda: agent(model_context=SavedCounting()),
}


@pytest.mark.parametrize("what", HOLDERS)
async def test_a_session_refuses_a_file_of_which_it_would_erase_a_part(what):
    await save(await talked(HOLDERS[what]()), "chat.json")
    before = Path("chat.json").read_bytes()
    done = call(MAIN, "--offline", "--session", "chat.json", "Hi")
    assert done.stderr.startswith("Error: Cannot load ") and f"the saved {what}, " in done.stderr
    assert done.returncode == 1 and Path("chat.json").read_bytes() == before


async def test_a_session_goes_on_with_a_file_whose_extras_are_empty():
    await save(full_agent(tools=[weather], memory=[notes()]), "chat.json")
    done = call(MAIN, "--offline", "--session", "chat.json", "Hi")
    assert (done.returncode, done.stderr) == (0, "")


async def test_the_environment_wins_over_the_env_file(server, monkeypatch):
    Path(".env").write_text(f"OPENAI_BASE_URL={server.url}\nOPENAI_API_KEY=from-file\n")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    await ask(build_agent(choose_model()), "Hi")
    assert server.authorizations == [f"Bearer {KEY}"]


async def test_offline_ignores_a_configured_model(server, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert await ask(build_agent(choose_model(offline=True)), "Hi") == "I do not know."
    assert server.requests == [] and "stand-in" in capsys.readouterr().out


def test_an_env_file_in_another_encoding_is_named():
    Path(".env").write_text("OPENAI_MODEL=x\n", encoding="utf-16")
    with pytest.raises(SystemExit, match=r"\.env is not UTF-8"):
        choose_model()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((401, {"error": {"message": f"Incorrect API key: {KEY}"}}), "Incorrect API key"),
        ((404, {"error": {"message": "No such model"}}), "No such model"),
        ((429, {"error": {"message": "You exceeded your quota"}}), "quota"),
        ((502, "<h1>\nBad gateway\n</h1>"), "502"),
        ((200, "<html>\nWelcome\n</html>"), "chat completion"),
        ((200, {"choices": []}), "chat completion"),
        (completion(""), "empty reply"),
        (completion("Nice \ud83d"), "half an emoji"),
    ],
)
def test_a_failed_model_call_is_one_line_and_saves_nothing(server, answer, cause):
    server.answer = lambda request: answer
    done = call(MAIN, "--session", "c.json", "Hi", OPENAI_BASE_URL=server.url, OPENAI_API_KEY=KEY)

    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and cause in line and KEY not in line + done.stdout
    assert not Path("c.json").exists()


def test_a_server_that_is_down_is_one_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = call(MAIN, OPENAI_BASE_URL=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "Connection error" in line


async def test_a_silent_server_times_out_after_the_retries(server, monkeypatch):
    server.answer = server.hold
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setattr(state_persistence, "_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(Exception) as caught:
        await ask(build_agent(choose_model()), "Hi")
    assert "timed out" in explain(caught.value)
    assert len(server.requests) == 3


@posix_only
def test_ctrl_c_is_one_line(server):
    server.answer = server.hold
    # A test run in the background inherits an ignored SIGINT, so turn it back on.
    code = (
        "import signal as s, state_persistence as p; s.signal(2, s.default_int_handler); p.main()"
    )
    process = start("-c", code, OPENAI_BASE_URL=server.url)
    assert server.holding.wait(60)
    process.send_signal(signal.SIGINT)
    done = finish(process)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


async def test_the_stand_in_serves_an_agent_that_has_tools():
    target = agent(model=StandIn([]), tools=[weather], handoffs=["user"])
    assert await ask(target, "My favorite color is teal.") == "Your favorite color is teal."


WITHOUT_THE_LIBRARY = "import sys; sys.modules['_state_persistence'] = None; "


def test_a_lone_copy_gives_the_demos_names_and_says_what_session_needs():
    shutil.copy(SCRIPT, ".")
    names = "from state_persistence import StandIn, build_agent, choose_model"
    assert run_alone("-c", WITHOUT_THE_LIBRARY + names).stderr == ""
    done = run_alone("-c", WITHOUT_THE_LIBRARY + "from state_persistence import session")
    assert "ImportError: session needs the folder _state_persistence" in done.stderr


@pytest.mark.parametrize("model", [[], ["--offline"]])
def test_beside_a_lone_copy_a_session_says_which_folder_is_missing(model):
    shutil.copy(SCRIPT, ".")
    program = f"import runpy; runpy.run_path({SCRIPT.name!r}, run_name='__main__')"
    done = run_alone("-c", WITHOUT_THE_LIBRARY + program, *model, "--session", "chat.json", "Hi")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("Error: --session needs the folder _state_persistence. Copy it beside")


def test_a_dummy_key_does_not_garble_the_demos_error(server):
    server.answer = lambda request: (400, {"error": {"message": "context too long"}})
    assert "context too long" in call(MAIN, OPENAI_BASE_URL=server.url, OPENAI_API_KEY="x").stderr


def test_a_failure_of_the_demo_is_one_line_with_no_key(server):
    server.answer = lambda request: (401, {"error": {"message": f"Incorrect API key:\n{KEY}"}})
    done = call(MAIN, OPENAI_BASE_URL=server.url, OPENAI_API_KEY=KEY)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "[key]" in line and KEY not in line + done.stdout
