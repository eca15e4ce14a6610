"""The ways to keep a conversation that run.py compares, each used as its docs say.

Texts alternate between the user and the assistant. Only `persist` and `resume` are timed.
"""

import json
import sqlite3
from contextlib import closing
from itertools import cycle

from autogen_agentchat.messages import TextMessage
from autogen_core.models import AssistantMessage, UserMessage

from recipes.message_log import read_log, record
from recipes.replay import replay
from state_persistence import StandIn, build_agent, load, save


def with_roles(texts):
    return zip(cycle(["user", "assistant"]), texts)


class Store:
    def __init__(self, path):
        self.path = path

    async def fill(self, texts):
        await self.persist(await self.prepare(texts))

    async def prepare(self, texts):
        """Return the new messages, in the form in which `persist` gets them."""
        return [{"role": role, "content": text} for role, text in with_roles(texts)]


class Ours(Store):
    name = "`save`, `load`"

    def __init__(self, path):
        self.path, self.agent = path, build_agent(StandIn([]))

    async def prepare(self, texts):
        for role, text in with_roles(texts):
            kind = UserMessage if role == "user" else AssistantMessage
            await self.agent.model_context.add_message(kind(content=text, source=role))

    async def persist(self, _):
        await save(self.agent, self.path)

    async def resume(self):
        await load(agent := build_agent(StandIn([])), self.path)
        return await agent.model_context.get_messages()

    def text(self, message):
        return message.content


class Plain(Ours):
    name = "Plain recipe"

    async def persist(self, _):
        with open(self.path, "w") as file:
            json.dump(await self.agent.save_state(), file)

    async def resume(self):
        agent = build_agent(StandIn([]))
        with open(self.path) as file:
            await agent.load_state(json.load(file))
        return await agent.model_context.get_messages()


class Floor(Ours):
    name = "AutoGen's two calls, no storage"

    async def persist(self, _):
        self.state = await self.agent.save_state()

    async def resume(self):
        await (agent := build_agent(StandIn([]))).load_state(self.state)
        return await agent.model_context.get_messages()


class Log(Ours):
    name = "`record`, `replay`"

    async def prepare(self, texts):
        return [TextMessage(source=role, content=text) for role, text in with_roles(texts)]

    async def persist(self, messages):
        async def stream():
            for message in messages:
                yield message

        async for _ in record(stream(), self.path, "chat"):
            pass

    async def resume(self):
        await replay(agent := build_agent(StandIn([])), read_log(self.path, "chat"))
        return await agent.model_context.get_messages()


class OpenAIAgents(Store):
    """One session kept open. Its Runner adds the input before the model call, the output after."""

    name = "OpenAI Agents `SQLiteSession`"

    def __init__(self, path):
        from agents import SQLiteSession

        self.open = lambda: SQLiteSession("chat", path)
        self.session = self.open()

    async def persist(self, items):
        await self.session.add_items(items[:1])
        await self.session.add_items(items[1:])

    async def resume(self):
        with closing(self.open()) as session:
            return await session.get_items()

    def text(self, item):
        return item["content"]


class OpenAIAgentsBatched(OpenAIAgents):
    name = "`SQLiteSession`, one commit a turn"

    async def persist(self, items):
        await self.session.add_items(items)


class LangGraph(Store):
    """It persists only by running the graph, here one node that returns the given reply."""

    name = "LangGraph `SqliteSaver`"
    config = {"configurable": {"thread_id": "chat"}}

    def __init__(self, path):
        from langgraph.checkpoint.sqlite import SqliteSaver
        from langgraph.graph import START, MessagesState, StateGraph

        builder = StateGraph(MessagesState).add_node("model", lambda _: {"messages": [self.reply]})
        builder.add_edge(START, "model")
        connection = sqlite3.connect(path, check_same_thread=False)
        self.graph = builder.compile(checkpointer=SqliteSaver(connection))

    async def persist(self, messages):
        *inputs, self.reply = messages
        self.graph.invoke({"messages": inputs}, self.config)

    async def resume(self):
        return self.graph.get_state(self.config).values["messages"]

    def text(self, message):
        return message.content


class PydanticAI(Store):
    """As in its chat app example: each turn's new messages are one JSON row in SQLite."""

    name = "pydantic-ai, rows in SQLite"

    def __init__(self, path):
        from pydantic_ai import messages

        self.kinds, self.adapter = messages, messages.ModelMessagesTypeAdapter
        self.db = sqlite3.connect(path)
        self.db.execute("CREATE TABLE turns (messages BLOB)")

    async def prepare(self, texts):
        kinds = self.kinds
        return [
            [
                kinds.ModelRequest([kinds.UserPromptPart(question)]),
                kinds.ModelResponse([kinds.TextPart(answer)]),
            ]
            for question, answer in zip(texts[::2], texts[1::2], strict=True)
        ]

    async def persist(self, turns):
        with self.db:
            rows = [[self.adapter.dump_json(turn)] for turn in turns]
            self.db.executemany("INSERT INTO turns VALUES (?)", rows)

    async def resume(self):
        rows = self.db.execute("SELECT messages FROM turns ORDER BY rowid")
        return [message for (row,) in rows for message in self.adapter.validate_json(row)]

    def text(self, message):
        return message.parts[0].content


class AgentFramework(Store):
    name = "Agent Framework `FileHistoryProvider`"

    def __init__(self, path):
        from agent_framework import FileHistoryProvider, Message

        self.history, self.kind = FileHistoryProvider(path), Message

    async def prepare(self, texts):
        return [self.kind(role, [text]) for role, text in with_roles(texts)]

    async def persist(self, messages):
        await self.history.save_messages("chat", messages)

    async def resume(self):
        return await self.history.get_messages("chat")

    def text(self, message):
        return message.text


LOCAL = [Ours, Plain, Floor, Log]
PEERS = [OpenAIAgents, OpenAIAgentsBatched, LangGraph, PydanticAI, AgentFramework]
