"""A row gives the same result from sqlite3, pandas and csv."""

import copy
import csv
import io
import json
import sqlite3
from contextlib import closing

import pytest
from autogen_core import FunctionCall
from logs import dumps, history
from support import agent, scripted, team, weather

from recipes.replay import replay
from state_persistence import StateError

CALL = {"id": "7", "type": "function", "function": {"name": "book", "arguments": '{"beds": 2}'}}
COLUMNS = ("id", "role", "name", "content", "tool_calls", "tool_call_id", "chat_id", "created_at")
CELLS = [
    (9, "user", "Zoe", "A room, please.", "[]", None, 3, "2026-05-04 09:00:00"),
    (10, "assistant", None, None, json.dumps([CALL]), None, 3, None),
    (11, "tool", None, '{"room": 4}', "null", 7, None, "2026-05-04 09:00:01"),
    (None, "assistant", None, "Room 4.", None, None, 3, "2026-05-04 09:00:02"),
    (13, "user", None, "null", None, None, 3, "2026-05-04 09:00:03"),
]
ROWS = [
    {"role": "user", "name": "Zoe", "content": "A room, please."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": '{"room": 4}', "tool_call_id": "7"},
    {"role": "assistant", "content": "Room 4."},
    {"role": "user", "content": "null"},
]


def from_sqlite(columns, cells):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        database.execute(f"CREATE TABLE log ({', '.join(columns)})")
        database.executemany(f"INSERT INTO log VALUES ({', '.join('?' * len(columns))})", cells)
        return database.execute("SELECT * FROM log").fetchall()


def from_csv(columns, cells):
    csv.writer(file := io.StringIO()).writerows([columns, *cells])
    return read_csv(file.getvalue())


def read_csv(text):
    return csv.DictReader(io.StringIO(text))


def frame(columns, cells):
    return pytest.importorskip("pandas").DataFrame(cells, columns=columns)


def from_pandas(columns, cells):
    return frame(columns, cells).to_dict("records")


def from_pandas_own_types(columns, cells):
    """These rows have NA, NaT and Timestamp."""
    table = frame(columns, cells).convert_dtypes()
    table["created_at"] = pytest.importorskip("pandas").to_datetime(table["created_at"])
    return [row for _, row in table.iterrows()]


SOURCES = [from_sqlite, from_csv, from_pandas, from_pandas_own_types]


async def history_after(rows, **options):
    await replay(target := agent("clerk"), rows, **options)
    return await target.model_context.get_messages()


@pytest.mark.parametrize("source", SOURCES)
async def test_a_table_is_read_as_its_rows_are_meant(source):
    assert await history_after(source(COLUMNS, CELLS)) == await history_after(ROWS)


@pytest.mark.parametrize("source", SOURCES)
async def test_a_table_that_is_out_of_order_is_refused(source):
    with pytest.raises(StateError, match="id falls from 13 to 9"):
        await history_after(source(COLUMNS, [CELLS[0], CELLS[3], CELLS[4], CELLS[0]]))


@pytest.mark.parametrize("source", SOURCES)
async def test_a_blank_row_is_left_out(source):
    cells = [*CELLS[:2], [None] * len(COLUMNS), *CELLS[2:]]
    assert await history_after(source(COLUMNS, cells)) == await history_after(ROWS)


@pytest.mark.parametrize("source", SOURCES)
async def test_a_table_of_dumps_is_read_as_the_dumps(source):
    rows = await dumps(first := agent("clerk", scripted("Room 4.")))
    cells = [[json.dumps(v) if isinstance(v, dict) else v for v in row.values()] for row in rows]
    await replay(second := agent("clerk"), source(list(rows[0]), cells))
    assert await second.save_state() == await first.save_state()


async def test_a_reply_whose_name_is_nan_is_the_agents():
    rows = from_pandas(["role", "name", "content"], [("user", "Zoe", "Hi."), ("ai", None, "Yes?")])
    rows[1]["name"] = float("nan")  # Older versions of pandas keep None in a column of texts.
    await replay(target := agent("clerk"), rows)
    assert (await history(target))[1] == ("AssistantMessage", "clerk", "Yes?")


async def test_a_teams_dumps_of_several_classes_are_read_from_one_data_frame():
    def build():
        model = scripted([FunctionCall("c", '{"city": "Oslo"}', "weather")])
        return team([agent("clerk", model, tools=[weather]), "critic"], max_turns=2)

    table = pytest.importorskip("pandas").DataFrame(await dumps(first := build()))
    await replay(second := build(), table.to_dict("records"))
    assert await second.save_state() == await first.save_state()


async def test_calls_in_an_array_of_numpy_are_read():
    calls = pytest.importorskip("numpy").array([CALL, {**CALL, "id": "8"}])
    [message, _results] = await history_after([{"role": "assistant", "tool_calls": calls}])
    assert [call.id for call in message.content] == ["7", "8"]


async def test_the_callers_rows_stay_as_they_were():
    rows = [dict(zip(COLUMNS, cells, strict=True)) for cells in CELLS]
    untouched = copy.deepcopy(rows)
    await history_after(rows)
    assert rows == untouched


async def test_calls_that_are_no_json_are_refused():
    with pytest.raises(StateError, match="^Row 1 .*tool_calls are not a list"):
        await history_after([{"role": "assistant", "content": "", "tool_calls": str([CALL])}])


@pytest.mark.parametrize("header", ["Role,Content", "\ufeffrole,content", "ROLE ,content "])
async def test_a_header_is_read_in_any_spelling(header):
    assert await history_after(read_csv(f"{header}\nuser,null")) == await history_after(ROWS[-1:])


async def test_an_ignored_column_is_not_read_under_its_usual_name():
    [message] = await history_after(read_csv("role,content,Name\nuser,Hi.,Trip"), ignore=["Name"])
    assert message.source == "user"


async def test_a_text_that_an_unquoted_comma_has_split_is_refused():
    with pytest.raises(StateError, match="^Row 1 .*more cells than the header.*delimiter"):
        await history_after(read_csv("role,content\nuser,A room, please."))


async def test_a_space_after_each_comma_does_not_become_part_of_the_words():
    with pytest.raises(StateError, match="' content'"):
        await history_after(read_csv('role, content\nuser, "A room."'))
