"""RecentTurns shows whole turns, and its summary is part of the state."""

import json
import re

import pytest
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import Swarm
from autogen_core import FunctionCall
from autogen_core.models import (
    AssistantMessage,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    UserMessage,
)
from autogen_ext.models.replay import ReplayChatCompletionClient
from loopback import claude_says, completion
from stateful import notes
from support import FIXTURES, FakeModel, agent, call, result, scripted, talked, team, weather

from recipes.long_history import RecentTurns
from recipes.replay import replay
from state_persistence import StateError, load, restore, snapshot


def texts(request, kind):
    return [m["content"] for m in request["messages"] if m["type"] == kind]


def assert_each_call_has_its_result(request):
    waiting = []
    for message in request["messages"]:
        answers = message["content"] if message["type"].startswith("Function") else []
        assert [answer["call_id"] for answer in answers] == waiting
        has_calls = message["type"] == "AssistantMessage" and isinstance(message["content"], list)
        waiting = [call["id"] for call in message["content"]] if has_calls else []
    assert waiting == []


@pytest.mark.parametrize("reflect", [False, True])
@pytest.mark.parametrize("turns", [1, 3])
async def test_the_model_gets_whole_turns_and_one_copy_of_the_memory(turns, reflect):
    options = {"tools": [weather], "reflect_on_tool_use": reflect, "max_tool_iterations": 2}
    model, context = FakeModel(), RecentTurns(turns)
    target = agent(model=model, model_context=context, memory=[notes("Tea.")], **options)
    tasks = [f"Task {number}" for number in range(20)]
    for number, task in enumerate(tasks, 1):
        model.requests.clear()
        await talked(target, task)
        for request in model.requests:
            assert texts(request, "UserMessage") == tasks[:number][-turns:]
            assert len(texts(request, "SystemMessage")) == 2  # The prompt and the memory.
            assert_each_call_has_its_result(request)
    kept = await context.save_state()
    assert texts(kept, "UserMessage") == tasks and texts(kept, "FunctionExecutionResultMessage")


async def test_a_turn_that_is_tried_again_has_each_memory_once():
    context, memory = RecentTurns(2), [notes("Tea."), notes("Cake.")]
    with pytest.raises(ValueError, match="No more mock responses"):
        await talked(agent(model=scripted(), model_context=context, memory=memory))
    await talked(agent(model=(model := FakeModel()), model_context=context, memory=memory))
    _prompt, tea, cake = texts(model.requests[0], "SystemMessage")
    assert "Tea." in tea and "Cake." in cake


async def test_in_a_swarm_a_handoff_and_the_calls_that_it_brings_start_one_turn():
    def member(name, other):
        calls = [
            FunctionCall("w", '{"city": "x"}', "weather"),
            FunctionCall("h", "{}", f"transfer_to_{other}"),
        ]
        models[name] = scripted(*[calls] * 3)
        return agent(
            name, models[name], tools=[weather], handoffs=[other], model_context=RecentTurns(1)
        )

    models = {}
    await talked(Swarm([member("a", "b"), member("b", "a")], max_turns=6))
    shown = [
        [getattr(m, "source", "tool") for m in c["messages"][1:]] for c in models["b"].create_calls
    ]
    assert shown == [["user", "a", "tool", "a"], ["a", "tool", "a"], ["a", "tool", "a"]]


def swarm(model):
    def member(name):
        others = [other for other in "abc" if other != name]
        context = RecentTurns(2, summarizer=model)
        return agent(name, model, tools=[weather], handoffs=others, model_context=context)

    return Swarm([member(name) for name in "abc"], max_turns=3)


def lone(model):
    return agent(model=model, tools=[weather], model_context=RecentTurns(2, summarizer=model))


@pytest.mark.parametrize("build", [lone, swarm])
async def test_a_resume_is_exact_and_quiet_and_costs_no_extra_summary(build):
    never_stopped, resumed = build(whole := FakeModel()), build(parts := FakeModel())
    for number in range(8):
        await talked(never_stopped, f"Task {number}")
        data = await snapshot(await talked(resumed, f"Task {number}"))
        await restore(resumed := build(parts), data)
    assert parts.requests == whole.requests
    assert any(r["messages"][1].get("source") == "summary" for r in whole.requests)
    for request in whole.requests:
        assert_each_call_has_its_result(request)


async def stored(turns):
    old = agent()
    for number in range(turns):
        await old.model_context.add_message(UserMessage(content=f"Task {number}", source="user"))
        await old.model_context.add_message(AssistantMessage(content="Done.", source="assistant"))
    return await snapshot(old)


async def test_a_stored_chat_of_1000_turns_is_summarized_50_turns_at_a_time():
    summarizer, model = scripted(*[f"Summary {number}." for number in range(20)]), FakeModel()
    target = agent(model=model, model_context=RecentTurns(3, summarizer))
    await restore(target, await stored(1000))
    await talked(target)

    sent = [call["messages"][-1].content for call in summarizer.create_calls]
    batches = [list(map(int, re.findall(r"Task (\d+)", text))) for text in sent]
    assert max(map(len, batches)) == 50 and sum(batches, []) == list(range(998))
    assert all(f"Summary {number}." in text for number, text in enumerate(sent[1:]))
    summary, *recent = texts(model.requests[0], "UserMessage")
    assert summary.endswith("Summary 19.") and recent == ["Task 998", "Task 999", "Hello."]


@pytest.mark.parametrize("bad", [[], [" "], ["\ud83d"]], ids=["raises", "empty", "half an emoji"])
async def test_a_summarizer_that_fails_fails_the_turn_and_loses_no_message(bad):
    context, model = RecentTurns(1, scripted("First fifty.", *bad)), FakeModel()
    await restore(target := agent(model=model, model_context=context), await stored(60))
    with pytest.raises(ValueError):
        await talked(target)
    state = await context.save_state()
    assert model.requests == [] and len(state["messages"]) == 121
    assert state["summary"] == {"text": "First fifty.", "covers": 100}


async def test_a_reset_forgets_the_summary():
    context = RecentTurns(1, scripted("Private."))
    await talked(await talked(agent(model_context=context)))
    await context.clear()
    assert await context.get_messages() == []


async def test_a_format_1_summary_keeps_opening_and_a_damaged_one_is_refused():
    path = FIXTURES / "format-1-summary.json"
    await load(agent(model_context=(context := RecentTurns(1, scripted()))), path)
    summary, task, _reply = await context.get_messages()
    assert summary.content.endswith("The user likes teal.") and task.content == "Two."

    document = json.loads(path.read_bytes())
    document["llm_context"]["summary"]["covers"] = 99
    with pytest.raises(StateError, match="covers more messages"):
        await restore(agent(model_context=RecentTurns(1)), json.dumps(document).encode())


async def test_a_log_replays_unless_there_is_a_summary_to_miss():
    rows = [{"role": "user", "content": "Hi."}]
    await replay(agent(model_context=RecentTurns(2)), rows)
    with pytest.raises(StateError, match="custom model context"):
        await replay(agent(model_context=RecentTurns(2, FakeModel())), rows)


def test_the_program_shows_that_only_the_summary_keeps_an_early_fact():
    done = call("recipes.long_history")
    notice, window, summarized = done.stdout.split("\n--- ")
    assert (done.returncode, done.stderr) == (0, "") and "stand-in" in notice
    assert "I do not know." in window and "vermilion" in summarized


@pytest.mark.parametrize("turns", [1, 2])
async def test_an_agent_that_goes_on_with_no_input_still_sees_the_task_first(turns):
    model = scripted(*[[FunctionCall("w", '{"city": "x"}', "weather")], "Sunny."] * 4)
    options = {"tools": [weather], "reflect_on_tool_use": True, "handoffs": ["user"]}
    worker = agent(model=model, model_context=RecentTurns(turns), **options)
    await talked(Swarm([worker], max_turns=4), "The task.")
    shown = [[m.content for m in sent["messages"][1:]] for sent in model.create_calls]
    assert [(each[0], each.count("The task.")) for each in shown] == [("The task.", 1)] * 8
    assert len(shown[-1]) == 1 + 3 * (turns - 1) + 2


def said(*texts):
    """A text in capitals is a user's."""
    return [
        UserMessage(content=text, source="user")
        if text.isupper()
        else AssistantMessage(content=text, source="assistant")
        for text in texts
    ]


async def window(messages, **options):
    context = RecentTurns(9, **options)
    for message in messages:
        await context.add_message(message)
    return await context.get_messages()


@pytest.mark.parametrize(
    ("limit", "shown"),
    [
        (14, "AA aa bb BB cc CC DD"),
        (13, "AA bb BB cc CC DD"),
        (11, "BB cc CC DD"),
        (7, "CC DD"),
        (3, "DD"),
        (1, "DD"),
    ],
)
async def test_older_turns_leave_first_and_then_older_input(limit, shown):
    messages = said("AA", "aa", "bb", "BB", "cc", "CC", "DD")
    assert await window(messages, max_characters=limit) == said(*shown.split())


async def test_the_newest_input_keeps_its_handoffs_calls_and_the_agents_own():
    def calls(source):
        answer = FunctionExecutionResult(content="Sunny", call_id=source, name="weather")
        made = AssistantMessage(content=[FunctionCall(source, "{}", "weather")], source=source)
        return [made, FunctionExecutionResultMessage(content=[answer])]

    newest = [*calls("other"), UserMessage(content="Yours.", source="other"), *calls("assistant")]
    assert await window([*said("OLD"), *newest], max_characters=1) == newest


class Small(FakeModel):
    """Rejects a long request, as an API does."""

    async def create(self, messages, **options):
        assert sum(len(str(message.content)) for message in messages) < 800
        return await super().create(messages, **options)


async def test_a_newcomer_after_200_turns_gets_a_short_request_and_resumes_exactly():
    def build(model):
        context = RecentTurns(3, model, max_characters=300)
        return team([agent("new", model, model_context=context), "old"], max_turns=2)

    facts = [f"This is fact {number}." for number in range(200)]
    whole, parts = Small(), Small()
    task = [TextMessage(source="old", content=fact) for fact in facts]
    await talked(await talked(build(whole), task))
    await restore(resumed := build(parts), await snapshot(await talked(build(parts), task)))
    await talked(resumed)
    assert parts.requests == whole.requests
    assert all(fact in str(whole.requests) for fact in facts)


async def test_a_message_that_is_over_the_limit_reaches_the_summarizer_in_pieces():
    words, model = [f"W{number}." for number in range(500)] + ["字" * 700], Small()
    await window(said(" ".join(words), "ok", "NEXT"), summarizer=model, max_characters=300)
    pieces = [request["messages"][1]["content"] for request in model.requests]
    assert re.findall(r"W\d+\.", " ".join(pieces)) == words[:-1]
    assert "".join(pieces).count("字") == 700


# ---- A summary that is not whole ----


def cut_off(text="The user", reason="length"):
    return result(text).model_copy(update={"finish_reason": reason})


CUTS = {
    "by the token limit": cut_off(),
    "by a filter": cut_off(reason="content_filter"),
    "before its first word": cut_off(""),
}


async def shown_after(context, *texts):
    """Add the messages, and return the last line of each message that the model would get."""
    for message in said(*texts):
        await context.add_message(message)
    return [message.content.splitlines()[-1] for message in await context.get_messages()]


async def with_a_whole_summary(*later_summaries):
    context = RecentTurns(1, ReplayChatCompletionClient(["Whole.", *later_summaries]))
    assert await shown_after(context, "AA", "aa", "BB") == ["Whole.", "BB"]
    return context


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
async def test_the_turns_of_a_first_summary_that_was_cut_off_stay_in_the_window(cut):
    context = RecentTurns(1, ReplayChatCompletionClient([cut]))
    assert await shown_after(context, "AA", "aa", "BB") == ["AA", "aa", "BB"]


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
async def test_the_turns_after_the_last_whole_summary_stay_in_the_window(cut):
    context = await with_a_whole_summary(cut, cut)
    await shown_after(context, "bb", "CC")
    assert await shown_after(context, "cc", "DD") == ["Whole.", "BB", "bb", "CC", "cc", "DD"]


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
async def test_a_summary_that_was_cut_off_is_not_saved(cut):
    context = await with_a_whole_summary(cut)
    await shown_after(context, "bb", "CC")
    assert (await context.save_state())["summary"] == {"text": "Whole.", "covers": 2}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
async def test_the_next_request_summarizes_the_uncovered_turns_again(cut):
    context = await with_a_whole_summary(cut, "Newer.")
    await shown_after(context, "bb", "CC")
    assert await shown_after(context, "cc", "DD") == ["Newer.", "DD"]
    request = context.summarizer.create_calls[-1]["messages"][1].content
    assert re.findall(r"Whole|\b[A-D]{2}\b", request) == ["Whole", "BB", "CC"]


async def test_a_summary_is_not_kept_if_its_last_piece_was_cut_off():
    summarizer = ReplayChatCompletionClient(["First piece.", cut_off()])
    context = RecentTurns(1, summarizer, max_characters=20)
    assert await shown_after(context, "AA", "aaaa", "BB") == ["AA", "aaaa", "BB"]
    assert len(summarizer.create_calls) == 2


class Filtered(FakeModel):
    """Cuts off each summary of a text that holds BB."""

    async def create(self, messages, **options):
        if "BB" in messages[-1].content:
            return cut_off(reason="content_filter")
        return result("Whole.")


async def shown_behind_a_filter(max_characters):
    context = RecentTurns(1, Filtered(), max_characters=max_characters)
    await shown_after(context, "AA", "aa", "BB")
    return await shown_after(context, "b" * 8, "CC", "c" * 8, "DD", "d" * 8, "EE")


async def test_of_uncovered_turns_that_do_not_fit_the_newest_follow_a_note():
    summary, note, *turns = await shown_behind_a_filter(max_characters=31)
    assert (summary, turns) == ("Whole.", ["CC", "c" * 8, "DD", "d" * 8, "EE"])
    assert "missing" in note


async def test_the_cause_of_missing_turns_is_logged(caplog):
    await shown_behind_a_filter(max_characters=31)
    [line] = caplog.messages
    assert re.search("content_filter.* lacks 2 messages .*max_characters", line)


async def test_uncovered_turns_that_just_fit_need_no_note():
    assert (await shown_behind_a_filter(max_characters=32))[:2] == ["Whole.", "BB"]


async def test_a_resume_is_exact_while_summaries_are_cut_off():
    def build(model):
        return agent(model=model, model_context=RecentTurns(1, Filtered(), max_characters=60))

    whole, parts = FakeModel(), FakeModel()
    never_stopped, resumed = build(whole), build(parts)
    for task in ["AA", "BB", *"CDEFGH"]:
        await talked(never_stopped, task)
        data = await snapshot(await talked(resumed, task))
        await restore(resumed := build(parts), data)
    assert "missing" in str(whole.requests[-1])
    assert parts.requests == whole.requests


async def test_a_summary_that_openais_filter_cut_off_is_not_shown(server, client):
    status, body = completion("The user")
    body["choices"][0]["finish_reason"] = "content_filter"
    server.answer = lambda request: (status, body)
    assert await shown_after(RecentTurns(1, client), "AA", "aa", "BB") == ["AA", "aa", "BB"]


@pytest.mark.parametrize("reason", ["refusal", "max_tokens"])
async def test_a_summary_that_anthropic_cut_off_is_not_shown(server, claude, reason):
    text = {"type": "text", "text": "The user"}
    server.answer = lambda request: claude_says(request, text, stop_reason=reason)
    assert await shown_after(RecentTurns(1, claude), "AA", "aa", "BB") == ["AA", "aa", "BB"]


@pytest.mark.parametrize("opening", ["<think>Hm.</think>", "<thought>Hm.</thought>", "Hm.</think>"])
async def test_a_summary_holds_no_reasoning(opening):
    context = RecentTurns(1, scripted(f"{opening}\nWhole."))
    await shown_after(context, "AA", "aa", "BB")
    assert (await context.save_state())["summary"]["text"] == "Whole."
