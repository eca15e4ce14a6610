"""A failed turn says, in our own words, which kind of failure it was."""

import pytest
from autogen_agentchat.teams import SelectorGroupChat
from loopback import completion
from serving import refusal_of
from support import Notebook, agent, team

from recipes.chats import Chats

REFUSED_KEY = "The answer failed. The model's API key was refused."
TOO_MANY = "The answer failed. The model has too many requests."
REJECTED = "The answer failed. The model rejected the request."
NO_ANSWER = "The answer failed. The model gave no answer."
TARGETS = {
    "agent": lambda model: agent(model=model),
    "stream": lambda model: agent(model=model, model_client_stream=True),
    "team": lambda model: team(model=model),
    "nested team": lambda model: team([team(model=model, name="inner")]),
    "selector": lambda model: SelectorGroupChat([agent("a"), agent("b")], model, max_turns=2),
}


@pytest.fixture(params=["client", "claude"])
def model(request):
    return request.getfixturevalue(request.param)


async def failure_of(build):
    """Return the error of a first turn, and the words that a later view has for it."""
    async with Chats(build, "sqlite:///:memory:") as chats:
        error = await refusal_of(chats.send("c", "Hi."))
        [turn] = (await chats.view("c")).turns
    return error, turn.error


@pytest.mark.parametrize("target", ["agent", "team"])
@pytest.mark.parametrize(
    ("status", "words"),
    [(401, REFUSED_KEY), (403, REFUSED_KEY), (429, TOO_MANY), (400, REJECTED), (503, NO_ANSWER)],
)
async def test_the_view_names_the_kind_of_failure(server, model, target, status, words):
    server.answer = lambda request: (status, {"error": {"message": "The provider's words."}})
    _, shown = await failure_of(lambda: TARGETS[target](model))
    assert shown == words


@pytest.mark.parametrize("target", TARGETS)
async def test_the_status_decides_the_kind_whatever_the_body_says(server, model, target):
    server.answer = lambda request: (401, "RateLimitError: Error code: 429")
    _, shown = await failure_of(lambda: TARGETS[target](model))
    assert shown == REFUSED_KEY


@pytest.mark.parametrize("target", ["agent", "team"])
async def test_a_server_that_hangs_up_gave_no_answer(server, model, target):
    server.finish_request = lambda *_: None
    _, shown = await failure_of(lambda: TARGETS[target](model))
    assert shown == NO_ANSWER


async def test_an_empty_reply_is_no_answer(server, client):
    server.answer = lambda request: completion("")
    _, shown = await failure_of(lambda: agent(model=client))
    assert shown == NO_ANSWER


async def test_the_detail_names_the_kind_too(server, client):
    server.answer = lambda request: (401, {"error": {"message": "The provider's words."}})
    error, _ = await failure_of(lambda: agent(model=client))
    assert error.detail == (
        "The model call failed. The model's API key was refused. Nothing was stored in the chat."
    )


class ShopError(Exception):
    status_code = 401


class Shopper(Notebook):
    async def on_messages(self, messages, cancellation_token):
        raise ShopError("The shop refused the login.")


@pytest.mark.parametrize("build", [Shopper, lambda: team([Shopper()])], ids=["agent", "team"])
async def test_a_failure_of_other_code_is_not_blamed_on_the_model(build, caplog):
    error, shown = await failure_of(build)
    assert (error.status, shown) == (502, "The answer failed.")
    assert error.detail == "The run failed. Nothing was stored in the chat."
    assert "The run failed: " in caplog.text and "model" not in caplog.text
