"""Images keep their bytes, and odd replies are mended, in each part that a snapshot holds."""

import json
import re
from functools import partial

import pytest
from autogen_agentchat.base import Response
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import SelectorGroupChat
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall
from pictures import FILES, pillow_at_work, showing
from stateful import AUTOGEN, FULL_KINDS, with_a_memory
from support import FakeModel, Notebook, agent, arguments_for, result, scripted, team

from _state_persistence.autogen_internals.contexts import model_context_of
from _state_persistence.live_tree import tree_of
from recipes import approvals, full_state
from recipes.change_team import carry_over
from state_persistence import image_from_bytes, restore, session, snapshot

KINDS = {
    **{kind: make for kind, make in FULL_KINDS.items() if "graph" not in kind},
    "memory": lambda model, classes: with_a_memory("ann", model),
    "selector": lambda model, classes: SelectorGroupChat(
        [agent(name, model) for name in "abc"], model, max_turns=2
    ),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
both_classes = pytest.mark.parametrize("classes", [AUTOGEN, full_state], ids=["autogen", "full"])
PHOTO = image_from_bytes(FILES["jpeg"])


class Says(FakeModel):
    """Calls its first tool once in a turn, and otherwise gives the same reply each time."""

    def __init__(self, reply, argument="Fine.", thought=None):
        super().__init__()
        self.reply, self.argument, self.thought = reply, argument, thought

    async def create(self, messages, *, tools=(), **options):
        chosen = await super().create(messages, **options)
        if "next role from" in str(messages[0].content):
            return chosen
        if not tools or messages[-1].type == "FunctionExecutionResultMessage":
            return result(self.reply)
        name = tools[0]["name"]
        arguments = json.dumps(arguments_for(name, self.argument))
        return result([FunctionCall("c", arguments, name)], self.thought)


def check_is_sound(message):
    text = json.dumps(message, ensure_ascii=False).encode()  # It raises for a lone surrogate.
    assert message["content"] != "" and message.get("thought") != "", text
    if message["type"] == "AssistantMessage" and isinstance(message["content"], list):
        for call in message["content"]:
            json.dumps(json.loads(call["arguments"]), ensure_ascii=False).encode()


@every_kind
@both_classes
@pytest.mark.parametrize("reply", ["", "Half \ud83d"], ids=["empty", "surrogate"])
async def test_no_request_holds_what_was_odd_before_the_restore(kind, classes, reply):
    odd, sound = Says(reply, argument="Half \ud83d", thought=""), Says("Fine.")
    for model in (odd, sound):
        said = [("user", "Go on."), ("bob", model.reply)]
        async with session(partial(KINDS[kind], model, classes), "chat.json") as target:
            await target.run(task=[TextMessage(source=s, content=text) for s, text in said])
    for request in sound.requests:
        for message in request["messages"]:
            check_is_sound(message)
    assert re.search(r"\[empty message]|Half \ufffd|Half \\+ufffd", str(sound.requests))


@every_kind
@both_classes
async def test_each_context_keeps_its_image_with_no_work_on_it(kind, classes):
    first, second = (KINDS[kind](Says("Fine."), classes) for _ in range(2))
    agents = [node.target for node in tree_of(first).walk() if not node.is_team]
    contexts = [context for each in agents if (context := model_context_of(each))]
    for context in contexts:
        await context.add_message(showing(PHOTO).to_model_message())
    with pillow_at_work() as work:
        await restore(second, await snapshot(first))
        data = await snapshot(second)
    assert work == [] and data.count(PHOTO.to_base64().encode()) == len(contexts) > 0


async def test_an_unfinished_turn_keeps_its_images():
    class Shows(Notebook):
        """A sub-agent whose picture is among the events that the team has not got yet."""

        async def on_messages(self, messages, cancellation_token):
            return Response(chat_message=showing(PHOTO).model_copy(update={"source": self.name}))

    async def pay() -> str:
        return "Paid."

    calls = [FunctionCall("a", '{"task": "Look."}', "look"), FunctionCall("b", "{}", "pay")]
    model = scripted(calls)

    def build():
        options = {"tools": [AgentTool(Shows("look")), pay], "needs_approval": {"pay": True}}
        return team([approvals.AssistantAgent("clerk", model, **options), "critic"], max_turns=1)

    with pillow_at_work() as work:
        async with session(build, "chat.json") as target:
            await approvals.run(target, showing(PHOTO))
        async with session(build, "chat.json") as target:
            approvals.approve(target, approvals.pending(target)[0].id)
            said = await approvals.run(target)
    assert work == [] and said.messages[-1].content.endswith("Paid.")


async def test_a_changed_team_keeps_its_images_and_is_mended():
    await (first := team("ab", Says(""), max_turns=1)).run(task=showing(PHOTO))
    with pillow_at_work() as work:
        await carry_over(second := team("abc", model := Says("Fine.")), await snapshot(first))
        await second.run()
    assert work == [] and len(model.requests) == 3
    for request in model.requests:
        assert PHOTO.to_base64() in json.dumps(request)
        for message in request["messages"]:
            check_is_sound(message)
