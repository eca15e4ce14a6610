"""The app's command. test_chat_app_page.py has its page."""

import re
import signal

import pytest

pytest.importorskip("streamlit", reason='install ".[app]" on Python 3.11 or later')

import httpx
from support import ROOT, call, finish, posix_only
from workers import Process, until

COMMAND = ("-m", "recipes.chat_app")


@posix_only
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_listens_on_loopback_and_ends_cleanly(stop):
    process = Process(*COMMAND, "--port", 0, PYTHONUNBUFFERED="1")
    try:
        url = until(lambda: re.search(r"  URL: (\S+)", process.output()[0]))[1]
        assert url.startswith("http://127.0.0.1:") and not url.endswith(":8501")
        assert httpx.get(url, trust_env=False, timeout=60).status_code == 200
        process.send_signal(stop)
    finally:
        done = finish(process, 30)
    assert done.returncode == 0 and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "url", "cause"),
    [
        (["--build", "missing:build"], "", 'Could not import module "missing"'),
        (["--build", "stateful:endless"], "", "would never stop"),
        ([], "sqlite:///:memory:", "DATABASE_URL must name a file"),
    ],
)
def test_a_bad_start_is_one_line(arguments, url, cause):
    done = call("recipes.chat_app", *arguments, DATABASE_URL=url)
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1


def test_the_app_uses_only_public_names():
    source = (ROOT / "recipes" / "chat_app.py").read_text("utf-8")
    assert not re.search(r"from \.?_|sys\.modules", source)
