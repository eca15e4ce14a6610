"""Custom agents, memories and conditions, written in the ways that AutoGen's tutorials teach."""

import pytest
from autogen_agentchat.agents import BaseChatAgent
from autogen_agentchat.base import Response, TerminationCondition
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.messages import StopMessage, TextMessage, ToolCallExecutionEvent
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import AssistantMessage
from stateful import fact, notes
from support import FakeModel, agent, talked, team, weather

from state_persistence import StateError, session


class Custom(BaseChatAgent):
    produced_message_types = (TextMessage,)

    def __init__(self, name, **attributes):
        super().__init__(name, "A custom agent.")
        vars(self).update(attributes)

    async def on_messages(self, messages, cancellation_token):
        return Response(
            chat_message=TextMessage(source=self.name, content=await self.answer(messages))
        )

    async def on_reset(self, cancellation_token):
        pass


class WithASetting(Custom):
    async def answer(self, messages):
        return f"Counting from {self._start}."


class WithAHistory(Custom):
    async def answer(self, messages):
        self._history += messages
        return str(len(self._history))


class WithAContext(Custom):
    async def answer(self, messages):
        for message in messages:
            await self._model_context.add_message(message.to_model_message())
        reply = await self._model.create(await self._model_context.get_messages())
        await self._model_context.add_message(
            AssistantMessage(content=reply.content, source=self.name)
        )
        return reply.content


class CuredHistory(WithAHistory):
    async def save_state(self):
        return {"history": [message.dump() for message in self._history]}

    async def load_state(self, state):
        self._history = list(map(TextMessage.load, state["history"]))


class CuredContext(WithAContext):
    async def save_state(self):
        return await self._model_context.save_state()

    async def load_state(self, state):
        await self._model_context.load_state(state)


class AfterACall(TerminationCondition):
    terminated = False

    async def __call__(self, messages):
        self.terminated = any(isinstance(each, ToolCallExecutionEvent) for each in messages)
        return StopMessage(content="Called.", source="stop") if self.terminated else None

    async def reset(self):
        self.terminated = False


def beside_an_assistant(kind, model):
    own = kind(
        "own", _start=3, _history=[], _model=model, _model_context=UnboundedChatCompletionContext()
    )
    return team([own, agent("a", model)], max_turns=2)


async def resumes_exactly(make):
    oracle, resumed = make(never_stopped := FakeModel()), FakeModel()
    for text in ("One.", "Two.", "Three."):
        await talked(oracle, text)
        async with session(lambda: make(resumed), "chat") as target:
            await talked(target, text)
    return resumed.requests == never_stopped.requests != []


async def test_an_agent_with_only_a_setting_needs_nothing():
    assert await resumes_exactly(lambda model: beside_an_assistant(WithASetting, model))


@pytest.mark.parametrize(
    ("kind", "attribute"), [(WithAHistory, "_history"), (WithAContext, "_model_context")]
)
async def test_an_agent_that_remembers_is_refused(kind, attribute):
    with pytest.raises(StateError, match=f"changed its {attribute}, .*save_state and a load_state"):
        await resumes_exactly(lambda model: beside_an_assistant(kind, model))


@pytest.mark.parametrize("cured", [CuredHistory, CuredContext])
async def test_the_cure_makes_it_resume_exactly(cured):
    assert await resumes_exactly(lambda model: beside_an_assistant(cured, model))


async def test_the_wrong_cure_is_refused_too():
    kind = type("Careless", (WithAHistory,), {"saves_full_state": True})
    with pytest.raises(StateError, match="own has changed its _history"):
        await resumes_exactly(lambda model: beside_an_assistant(kind, model))


async def test_a_list_memory_and_conditions_at_the_top_of_a_module_resume_exactly():
    def make(model):
        memory = notes("Use metric units.")
        memory.content.append(fact("Meals must be vegan."))
        members = [agent("a", model, tools=[weather], memory=[memory]), agent("b", model)]
        return team(members, termination_condition=stop, max_turns=None)

    stop = AfterACall() | MaxMessageTermination(4)
    assert await resumes_exactly(make)
