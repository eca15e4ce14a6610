"""A PostgreSQL whose encoding is not UTF8."""

from contextlib import ExitStack

import pytest
from serving import turn_of, viewed
from sqlalchemy.ext.asyncio import create_async_engine
from support import agent
from workers import POSTGRES, execute, new_postgres

from recipes.chats import Chats
from recipes.database import open_database
from state_persistence import StateError

pytestmark = pytest.mark.skipif(not POSTGRES, reason="set TEST_DATABASE_URL")
ANY_TEXT = "Zoë pays ¥5 in Киев 🙂"


@pytest.fixture
def database_in():
    with ExitStack() as stack:
        options = "TEMPLATE template0 LOCALE 'C' ENCODING"
        yield lambda encoding: stack.enter_context(new_postgres(f"{options} '{encoding}'"))


@pytest.fixture(params=["psycopg", "asyncpg"])
async def engine_for(request):
    def engine_for(url):
        url = url.replace("postgresql:", f"postgresql+{request.param}:")
        if request.param == "asyncpg":
            url = url.replace("sslmode", "ssl")
        engines.append(create_async_engine(url))
        return engines[-1]

    pytest.importorskip(request.param)
    engines = []
    yield engine_for
    for engine in engines:
        await engine.dispose()


@pytest.mark.parametrize("encoding", ["LATIN1", "WIN1251", "KOI8R", "EUC_JP"])
async def test_any_text_is_a_message_a_title_an_id_and_an_owner(database_in, engine_for, encoding):
    async with Chats(lambda user: agent(), engine_for(database_in(encoding))) as chats:
        await turn_of(chats.send(ANY_TEXT, ANY_TEXT, user=ANY_TEXT))
        [listed] = await chats.list(ANY_TEXT)
        first, _reply = await viewed(chats, ANY_TEXT, user=ANY_TEXT)
    assert (listed.id, listed.title, first) == (ANY_TEXT, ANY_TEXT, f"user: {ANY_TEXT}")


async def test_a_chat_can_be_renamed_to_any_title(database_in):
    async with Chats(lambda user: agent(), database_in("LATIN1")) as chats:
        await turn_of(chats.send("c", "Hi.", user="ann"))
        await chats.rename("c", ANY_TEXT, user="ann")
        assert [chat.title for chat in await chats.list("ann")] == [ANY_TEXT]


async def test_names_that_fit_are_stored_as_in_earlier_releases(database_in, engine_for):
    url = database_in("LATIN1")
    async with Chats(lambda user: agent(), engine_for(url)) as chats:
        await turn_of(chats.send("café", "Hi 🙂", user="Zoë"))
        assert [chat.id for chat in await chats.list("Zoë")] == ["café"]
    assert execute(url, "SELECT owner, id FROM agent_sessions") == [("Zoë", "café")]


async def test_sql_ascii_is_refused_with_the_cause(database_in):
    with pytest.raises(StateError, match="encoding is SQL_ASCII.*ENCODING 'UTF8'"):
        await open_database(database_in("SQL_ASCII"))


async def test_sql_ascii_works_with_the_cure_that_its_refusal_names(database_in):
    url = database_in("SQL_ASCII")
    url += f"{'&' if '?' in url else '?'}client_encoding=utf8"
    async with Chats(lambda user: agent(), url) as chats:
        await turn_of(chats.send("c", ANY_TEXT, user=ANY_TEXT))
        assert [chat.title for chat in await chats.list(ANY_TEXT)] == [ANY_TEXT]
