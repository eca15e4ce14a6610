"""The benchmark checks what it times. No test asserts on a time."""

import sys

import pytest
from compare import ratios
from loopback import completion
from run import measure, photo_table
from stores import LOCAL, Plain
from support import ROOT, posix_only

pytestmark = posix_only


async def test_the_benchmark_runs_for_the_stores_that_need_no_peer(tmp_path):
    got = await measure(LOCAL, 10, 1, tmp_path)
    assert {key for what, key, _ in got if what == "resume"} == set(LOCAL)


async def test_the_benchmark_stops_at_a_store_that_drops_a_message(tmp_path):
    class Forgetful(Plain):
        async def resume(self):
            return (await super().resume())[1:]

    with pytest.raises(AssertionError):
        await measure([*LOCAL, Forgetful], 10, 1, tmp_path)


async def test_the_benchmark_of_photos_runs_for_an_agent_and_a_team(tmp_path, capsys):
    await photo_table(tmp_path, size=(16, 16), rounds=1)
    printed = capsys.readouterr().out
    assert printed.count("| An agent, ") == printed.count("| A team of three, ") == 2


def test_the_benchmark_of_the_service_runs_and_checks_each_reply(tmp_path, monkeypatch):
    service = pytest.importorskip("service", reason='install ".[web]"')
    monkeypatch.setattr(service, "MODEL_SECONDS", 0)
    monkeypatch.setattr(service, "completion", lambda text: completion("Another reply."))
    with pytest.raises(AssertionError, match="Another reply"):
        next(service.rows(tmp_path, sessions=2, rounds=1))
    monkeypatch.setattr(service, "completion", completion)
    assert next(service.rows(tmp_path, sessions=2, rounds=1))[0].startswith("Agent")


async def test_the_benchmark_of_the_history_runs_for_an_agent_and_a_team(capsys):
    history = pytest.importorskip("history", reason='install ".[web]"')
    await history.main(turns=2)
    assert "| A team of three, SQLite |" in capsys.readouterr().out


def test_the_benchmarks_of_an_expiry_and_a_migration_run():
    load = pytest.importorskip("load", reason='install ".[web]"')
    assert all(row[-1].startswith("0 of") for row in load.expiry_rows(chats=200))
    assert all(row[1] == "200" for row in load.migration_rows(chats=200))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_benchmark_of_a_chat_with_photos_runs(capsys):
    photo_chat = pytest.importorskip("photo_chat", reason='install ".[web]"')
    photo_chat.main(size=(64, 64), count=2)
    assert "| A team's text turn, s of CPU |" in capsys.readouterr().out


def test_a_checkout_can_be_compared_with_another():
    pytest.importorskip("recipes.chats", reason='install ".[web]"')
    [row] = ratios(ROOT, ["sqlite:///sessions.db"] * 2, {"first": "New chats"}, rounds=1)
    assert row[0] == "New chats" and float(row[-1]) > 0
