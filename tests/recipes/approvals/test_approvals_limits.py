"""Neither a long reason nor a long result blocks a chat for good."""

import pytest
from loopback import completion
from strict import rejection
from support import FakeModel, team

from recipes.approvals import AssistantAgent, abandon, approve, deny, pending, run
from state_persistence import session


@pytest.fixture(params=["agent", "team"])
def build(request, client, server):
    def answer(request):
        last = request["messages"][-1]
        if len(str(request["messages"])) > 100_000:
            return rejection("the prompt is too long")
        if last["content"].isdigit() and last["role"] == "user":
            return completion(None, "export", size=int(last["content"]))
        return completion("Fine.")

    async def export(size: int) -> str:
        return "x" * size

    def build():
        options = {"needs_approval": {"export": True}, "reflect_on_tool_use": True}
        clerk = AssistantAgent("clerk", client, tools=[export], **options)
        return team([clerk, "critic"], FakeModel(), 1) if request.param == "team" else clerk

    server.answer = answer
    return build


def last_result(server):
    return [m["content"] for m in server.requests[-1]["messages"] if m["role"] == "tool"][-1]


async def test_a_reason_of_more_than_2000_characters_is_refused(build, server):
    await run(target := build(), "5")
    [call] = pending(target)
    with pytest.raises(ValueError, match="2,001 characters, which is over the limit of 2,000"):
        deny(target, call.id, "é" * 2001)
    assert pending(target) == [call]
    deny(target, call.id, "é" * 2000)
    await run(target)
    assert last_result(server).endswith("é" * 2000)


async def abandoned_after_a_failure(build, server, size):
    answer = server.answer
    with pytest.raises(Exception, match="too long"):
        async with session(build, "chat.json") as target:
            await run(target, str(size))
            approve(target, pending(target)[0].id)
            server.answer = lambda request: rejection("the prompt is too long")
            await run(target)
    server.answer = answer
    async with session(build, "chat.json") as target:
        await abandon(target)
    async with session(build, "chat.json") as target:
        assert (await run(target, "Hello.")).messages[-1].content == "Fine."
    return last_result(server)


async def test_abandon_cuts_a_long_result_and_says_so(build, server):
    result = await abandoned_after_a_failure(build, server, 500_000)
    assert len(result) == 10_000 and result.startswith("x" * 9_900)
    assert "had 500,000 characters. It was cut" in result


async def test_abandon_keeps_a_result_of_10000_characters_whole(build, server):
    assert await abandoned_after_a_failure(build, server, 10_000) == "x" * 10_000
