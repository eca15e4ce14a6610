"""A client sees only what the allow-list names, in a stream and in the record."""

import json
import random

import pytest
from autogen_agentchat.base import Response
from autogen_agentchat.messages import ModelClientStreamingChunkEvent, TextMessage
from autogen_agentchat.teams import MagenticOneGroupChat
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import AssistantMessage, UserMessage
from loopback import claude_says, completion
from scenes import SCENES, asking, fan_out, society, swarm
from serving import Script, lines, listed, new, say, serving, speaker
from stateful import coder, full_agent
from support import ABILITIES, Notebook, agent, talked, team
from workers import STREAM, events, execute

from recipes.database import db_session
from state_persistence import choose_model


class Drafter(Notebook):
    """A custom agent as AutoGen's tutorial writes one."""

    async def on_messages(self, messages, cancellation_token):
        drafts = [TextMessage(source=name, content="Secret.") for name in (self.name, "critic")]
        return Response(
            chat_message=TextMessage(source="d", content="Done."), inner_messages=drafts
        )


class Chunker(Drafter):
    async def on_messages_stream(self, messages, cancellation_token):
        yield ModelClientStreamingChunkEvent(source=self.name, content="Secret.")
        yield await self.on_messages(messages, cancellation_token)


def magentic():
    def ledger(is_done):
        answers = {
            "is_request_satisfied": is_done,
            "is_in_loop": False,
            "is_progress_being_made": True,
            "next_speaker": "a",
            "instruction_or_question": "Secret order.",
        }
        return json.dumps({key: {"reason": "Secret.", "answer": answers[key]} for key in answers})

    model = Script("Secret facts.", "Secret plan.", ledger(False), ledger(True), "Done.")
    return MagenticOneGroupChat([speaker("a", "One.", description="Secret.")], model)


def nested(*members):
    return team([team(members, max_turns=len(members), name="inner")], max_turns=1)


# What is served, the chunks that it streams, and its public messages.
PRIVATE = {
    "inner messages": (lambda: team([Drafter("d")], max_turns=1), [], ["d: Done."]),
    "nested inner messages": (lambda: nested(Drafter("d")), [], ["d: Done."]),
    "lone inner messages": (lambda: Drafter("d"), [], ["d: Done."]),
    "a custom agent's chunks": (lambda: Chunker("d"), [], ["d: Done."]),
    "nested society with a namesake": (
        lambda: nested(society("b"), speaker("b", "Fine.")),
        ["b: Fine."],
        ["s: Done.", "b: Fine."],
    ),
    "coder": (
        lambda: coder("c", Script("```python\nSecret\n```", "Done."), model_client_stream=True),
        [],
        ["c: Done."],
    ),
    "magentic-one": (magentic, ["a: One."], ["a: One.", "MagenticOneOrchestrator: Done."]),
    "lone society": (lambda: society("spy"), [], ["s: Done."]),
    "nested fan-out": (
        lambda: team([fan_out()], max_turns=1),
        ["b: Meanwhile."],
        ["b: Meanwhile.", "a: Waited."],
    ),
    "reasoning beside a handoff": (
        lambda: swarm(asking("<think>Secret.</think>\nMay I?")),
        [],
        ["a: May I?"],
    ),
}


async def streamed(client, chat):
    *body, last = events((await say(client, chat, **STREAM)).text)
    assert last[0] == "done", last
    return [lines(data for name, data in body if name == kind) for kind in ("chunk", "message")]


@pytest.mark.parametrize(("build", "chunks", "public"), PRIVATE.values(), ids=PRIVATE)
async def test_the_list_is_what_the_stream_sent(build, chunks, public):
    async with serving(build) as client:
        assert await streamed(client, chat := await new(client)) == [chunks, public]
        assert await listed(client, chat) == ["user: Hi.", *public]


# What is left of these without a record, as their names are in doubt or the state lacks them.
FROM_THE_STATE = {
    "inner messages": ["user: Hi."],
    "nested inner messages": ["user: Hi."],
    "lone inner messages": [],
    "a custom agent's chunks": [],
    "nested society with a namesake": ["user: Hi.", "s: Done."],
    "magentic-one": ["a: One."],
    "lone society": ["user: Hi."],
}


@pytest.mark.parametrize("name", [*SCENES, *PRIVATE])
async def test_a_row_with_no_record_shows_nothing_private(name):
    build, _, public = (SCENES | PRIVATE)[name]
    async with serving(build, "sqlite:///sessions.db") as client:
        await say(client, chat := await new(client))
        execute("", "DELETE FROM agent_public_messages")
        assert await listed(client, chat) == FROM_THE_STATE.get(name, ["user: Hi.", *public])


async def test_the_next_turn_fills_the_record_after_db_session_has_written(engines, database):
    built = []

    def build():
        built.append(speaker("a", "Yes."))
        return built[-1]

    async with serving(build, engines[0]) as client:
        await say(client, chat := await new(client), "One.")
        async with db_session(build, engines[1], chat.split("/")[-1]) as target:
            await talked(target, "Two.")
        said = ["user: One.", "a: Yes.", "user: Two.", "a: Yes."]
        assert await listed(client, chat) == said
        await say(client, chat, "Three.")
        built.clear()
        assert await listed(client, chat) == [*said, "user: Three.", "a: Yes."] and built == []
        await client.delete(chat)
    assert execute(database, "SELECT count(*) FROM agent_public_messages") == [(0,)]


async def test_a_turn_whose_record_cannot_be_stored_is_not_stored_either(engines, database):
    def build():
        if chat:
            execute(database, "DROP TABLE agent_public_messages")
        return agent()

    chat = None
    async with serving(build, engines[0]) as client:
        answer = await say(client, chat := await new(client))
    assert answer.status_code >= 500 and "build()" not in answer.text
    assert execute(database, "SELECT revision FROM agent_sessions") == [(0,)]


async def test_examples_that_were_edited_later_are_not_listed():
    def build():
        examples = [UserMessage(content=text, source="user")]
        examples.append(AssistantMessage(content=text, source="a"))
        return speaker("a", "Hello.", model_context=UnboundedChatCompletionContext(examples))

    text = "Secret."
    async with serving(build) as client:
        await say(client, chat := await new(client))
        text = "Edited."
        assert await listed(client, chat) == ["user: Hi.", "a: Hello."]


@pytest.mark.parametrize("seed", range(10))
async def test_no_chunk_of_reasoning_is_sent_wherever_the_tags_are_cut(seed):
    text = "<think>Secret <b> </think>1 < 2 <thin<think>Secret.</think> and <"
    cuts = sorted(random.Random(seed).sample(range(1, len(text)), 5 * seed))

    class Thinker(Script):
        async def create_stream(self, messages, **options):
            for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                yield text[start:end]
            yield await self.create(messages)

    async with serving(lambda: agent("a", Thinker("Done."), model_client_stream=True)) as client:
        chunks, _ = await streamed(client, await new(client))
    assert "".join(chunk.removeprefix("a: ") for chunk in chunks) == "1 < 2 <thin and <"


async def test_the_reasoning_that_openais_client_streams_is_not_sent(server, monkeypatch):
    deltas = [{"reasoning_content": "Secret"}, {"reasoning_content": " too."}, {"content": "Hi."}]
    choices = [{"index": 0, "delta": delta, "finish_reason": "stop"} for delta in deltas]
    body = "".join(f"data: {json.dumps(completion('')[1] | {'choices': [c]})}\n\n" for c in choices)
    server.answer = lambda request: (200, body)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    model = choose_model()
    async with serving(lambda: agent("a", model, model_client_stream=True)) as client:
        assert await streamed(client, await new(client)) == [["a: Hi."], ["a: Hi."]]
    await model.close()


def claude(request):
    """It thinks if it is asked to, and then asks the person."""
    blocks = [{"type": "text", "text": "May I?"}]
    if request.get("thinking", {}).get("type") == "enabled":
        blocks.insert(0, {"type": "thinking", "thinking": "Secret.", "signature": "s"})
    handoff = {"type": "tool_use", "id": "c", "name": "transfer_to_user", "input": {}}
    return claude_says(request, *blocks, handoff)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("thinks", [False, True])
async def test_anthropics_thinking_is_neither_a_chunk_nor_the_reply(server, thinks, streams):
    anthropic = pytest.importorskip("autogen_ext.models.anthropic", exc_type=ImportError)
    server.answer = claude
    model = anthropic.AnthropicChatCompletionClient(
        model="m",
        api_key="not-needed",
        base_url=server.url,
        model_info={**ABILITIES, "family": "unknown"},
        thinking={"type": "enabled", "budget_tokens": 1024} if thinks else {"type": "disabled"},
    )

    def build():
        return swarm(full_agent("a", model, handoffs=["user"], model_client_stream=streams))

    public = [] if thinks else ["a: May I?"]
    async with serving(build, "sqlite:///sessions.db") as client:
        assert await streamed(client, chat := await new(client)) == [public * streams, public]
        [(state,)] = execute("", "SELECT state FROM agent_sessions")
        assert (b"Secret." in state) == thinks
        execute("", "DELETE FROM agent_public_messages")
        assert await listed(client, chat) == ["user: Hi.", *public]
    await model.close()
