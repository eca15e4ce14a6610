"""The standard: a resumed conversation sends the same requests as one that never stopped."""

import itertools
import json
import random

import PIL.Image
import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.conditions import HandoffTermination
from autogen_agentchat.messages import (
    BaseChatMessage,
    HandoffMessage,
    MultiModalMessage,
    StructuredMessage,
)
from autogen_agentchat.teams import (
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
    Swarm,
)
from autogen_core import Image
from autogen_core.model_context import BufferedChatCompletionContext
from autogen_core.models import UserMessage
from blocks import every_store
from pydantic import BaseModel
from stateful import AUTOGEN, FULL_KINDS, build_full
from support import FakeModel, agent, result, talked, weather

from recipes import full_state
from recipes.replay import replay
from state_persistence import restore, snapshot

KINDS = ["agent", "round robin", "selector", "swarm"]
TEAMS = KINDS[1:]
SEEDS = range(15)
RUNS = 6


class Note(BaseModel):
    text: str


def random_agent(dice, name, model, handoffs=None):
    examples = [UserMessage(content="An example.", source="user")]
    return agent(
        name,
        model,
        handoffs=handoffs,
        tools=dice.choice([None, [weather], [weather]]),
        reflect_on_tool_use=dice.choice([True, False]),
        max_tool_iterations=dice.randint(1, 3),
        output_content_type=dice.choice([None, None, Note]),
        model_client_stream=dice.choice([True, False]),
        model_context=dice.choice([None, None, BufferedChatCompletionContext(7, examples)]),
    )


def build(kind, seed, model, max_turns=None, prefix="", classes=AUTOGEN):
    """The same seed gives the same setup, in new objects."""
    dice = random.Random(f"{kind} {seed}")
    if kind in FULL_KINDS:
        return build_full(kind, dice, model, classes)
    if kind == "agent":
        return random_agent(dice, "ann", model, dice.choice([None, ["user"]]))
    names = [prefix + name for name in ["ann", "bob", "cy"][: dice.randint(2, 3)]]
    targets = [*names, "user"] if kind == "swarm" else []
    members = [random_agent(dice, n, model, [t for t in targets if t != n]) for n in names]
    if proxy := dice.random() < 0.4 and not prefix:
        # Named like the tasks' source, which a log has to tell apart.
        members.insert(dice.randint(1, 2), UserProxyAgent("user", input_func=lambda _: "Go on."))
    turns = dice.randint(1, 3)
    options = {
        "name": f"{prefix}team",
        "max_turns": max_turns or turns,
        "custom_message_types": [StructuredMessage[Note]],
        "emit_team_events": dice.choice([True, False]),
    }
    if kind == "nested":
        members.append(build(dice.choice(TEAMS[:2]), seed, model, prefix="inner_"))
    if kind == "selector":
        repeat = dice.choice([True, False])
        return SelectorGroupChat(members, model, allow_repeated_speaker=repeat, **options)
    if kind == "swarm":
        waits = None if proxy else HandoffTermination("user")
        return Swarm(members, termination_condition=waits, **options)
    return RoundRobinGroupChat(members, **options)


def next_task(dice, kind, log):
    if kind == "swarm" and log and getattr(log[-1], "target", None) == "user":
        return HandoffMessage(source="user", target=log[-1].source, content="Here I am.")
    picture = Image(PIL.Image.new("RGB", (2, 2), dice.choice(["red", "blue"])))
    tasks = [
        f"Task {len(log)}",
        MultiModalMessage(source="user", content=["Look.", picture]),
        StructuredMessage[Note](source="user", content=Note(text="Noté.")),
    ]
    # A selector's prompt shows an image as its address in memory, which no two runs share.
    if kind in FULL_KINDS:
        return f"Task {dice.random()}"
    if kind in ("selector", "nested"):
        del tasks[1]
    return dice.choice(tasks + [None, None] * bool(log))


async def from_snapshot(old, new, log):
    await restore(new, await snapshot(old))


async def from_plain_json(old, new, log):
    await new.load_state(json.loads(json.dumps(await old.save_state(), sort_keys=True)))


async def from_log(old, new, log):
    await replay(new, json.loads(json.dumps([message.dump() for message in log])))


async def from_objects(old, new, log):
    await replay(new, log)


async def as_task(old, new, log):
    """The usual advice: hand the old messages to a new team."""
    return [message for message in log if isinstance(message, BaseChatMessage)]


async def converse(kind, seed, carry=None, classes=(AUTOGEN,)):
    """Run a conversation. With `carry`, move it into new objects before every run.

    Those are of each of the `classes` in turn.
    """
    dice, model, log = random.Random(seed), FakeModel(kind not in FULL_KINDS), []
    targets = (build(kind, seed, model, classes=each) for each in itertools.cycle(classes))
    target = next(targets)
    for _ in range(RUNS):
        if carry:
            old, target = target, next(targets)
            await carry(old, target, log)
        log += (await target.run(task=next_task(dice, kind, log))).messages
    return model.requests, [(message.source, message.type) for message in log]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [*KINDS, "nested"])
async def test_a_snapshot_resumes_exactly(kind, seed):
    assert await converse(kind, seed, from_snapshot) == await converse(kind, seed)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", FULL_KINDS)
async def test_what_autogen_leaves_out_resumes_exactly_with_either_kind_of_class(kind, seed):
    never_stopped = await converse(kind, seed)
    classes = [AUTOGEN, AUTOGEN, full_state, full_state]
    assert await converse(kind, seed, from_snapshot, classes) == never_stopped
    assert await converse(kind, seed, from_plain_json, [full_state]) == never_stopped


@pytest.mark.parametrize("kind", FULL_KINDS)
async def test_the_same_check_fails_with_autogens_own_state(kind):
    for seed in range(6):
        if await converse(kind, seed, from_plain_json) != await converse(kind, seed):
            return
    pytest.fail("no seed depends on the added state")


@every_store
@pytest.mark.parametrize("kind", [*KINDS, "nested", *FULL_KINDS])
async def test_each_store_resumes_exactly_with_autogens_classes(kind, store):
    seed = 1
    dice, model, log = random.Random(seed), FakeModel(kind not in FULL_KINDS), []
    for _ in range(RUNS):
        async with store(lambda: build(kind, seed, model), "chat") as target:
            log += (await target.run(task=next_task(dice, kind, log))).messages
    requests, _ = await converse(kind, seed)
    assert model.requests == requests


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
async def test_a_log_resumes_exactly(kind, seed):
    assert await converse(kind, seed, from_log) == await converse(kind, seed)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
async def test_a_log_of_message_objects_resumes_exactly(kind, seed):
    assert await converse(kind, seed, from_objects) == await converse(kind, seed)


@pytest.mark.parametrize("as_dumps", [False, True])
@pytest.mark.parametrize("seed", range(8))
async def test_a_lone_agent_resumes_exactly_from_its_model_context(seed, as_dumps):
    async def from_context(old, new, log):
        messages = await old.model_context.get_messages()
        await replay(new, [each.model_dump() for each in messages] if as_dumps else messages)

    assert await converse("agent", seed, from_context) == await converse("agent", seed)


async def one_run_in_two(kind, seed, carry):
    """Whether a run of five turns that is cut in two sends what the whole run does."""
    whole, parts, cut = FakeModel(), FakeModel(), 1 + seed % 4
    await build(kind, seed, whole, 5).run(task="Begin.")
    old, new = build(kind, seed, parts, cut), build(kind, seed, parts, 5 - cut)
    first = await old.run(task="Begin.")
    if first.stop_reason.startswith("Maximum"):  # Else a swarm waits for the user, in both.
        await new.run(task=await carry(old, new, first.messages))
    return parts.requests == whole.requests


@pytest.mark.parametrize("carry", [from_snapshot, from_log])
@pytest.mark.parametrize("kind", TEAMS)
async def test_a_run_cut_after_any_turn_equals_the_whole_run(kind, carry):
    assert all([await one_run_in_two(kind, seed, carry) for seed in range(8)])


@pytest.mark.parametrize("kind", TEAMS[:2])
async def test_the_same_check_fails_for_messages_passed_as_a_task(kind):
    assert not all([await one_run_in_two(kind, seed, as_task) for seed in range(8)])


async def test_the_seeds_cover_what_the_standard_names():
    runs = [await converse("swarm", seed) for seed in SEEDS]
    types = {kind for _, log in runs for _, kind in log}
    assert types >= {
        "HandoffMessage",
        "MultiModalMessage",
        "StructuredMessage[Note]",
        "ThoughtEvent",
        "ToolCallSummaryMessage",
        "UserInputRequestedEvent",
    }
    steps = " ".join(kind for _, log in runs for _, kind in log if kind != "ThoughtEvent")
    assert "ToolCallExecutionEvent ToolCallRequestEvent" in steps  # Repeated calls.
    assert "ToolCallExecutionEvent TextMessage" in steps  # Reflection.
    messages = [m for requests, _ in runs for request in requests for m in request["messages"]]
    assert any(m["type"].startswith("Function") and len(m["content"]) > 1 for m in messages)


class Planner(FakeModel):
    """Also answers Magentic-One's question on progress, from the request alone."""

    async def create(self, messages, **options):
        reply = await super().create(messages)
        if "is_request_satisfied" not in messages[-1].content:
            return reply
        answers = {
            "is_request_satisfied": len(messages) > 4,
            "is_progress_being_made": True,
            "is_in_loop": False,
            "instruction_or_question": reply.content,
            "next_speaker": "writer",
        }
        return result(json.dumps({k: {"reason": "", "answer": v} for k, v in answers.items()}))


async def test_magentic_one_resumes_exactly_and_quietly():
    def build(model):
        return MagenticOneGroupChat([agent("writer", model), agent("critic", model)], model)

    whole, parts = Planner(), Planner()
    await talked(await talked(build(whole), "One."), "Two.")
    await restore(second := build(parts), await snapshot(await talked(build(parts), "One.")))
    await talked(second, "Two.")
    assert parts.requests == whole.requests
    assert any(r["messages"][0]["content"] == "You are writer." for r in whole.requests)
