"""Logs of messages, and what an agent makes of them."""

from autogen_agentchat.messages import TextMessage

from recipes.message_log import read_log, record


async def log(*texts, db="log.db", conversation="chat"):
    async def stream():
        for text in texts:
            yield TextMessage(source="user", content=text)

    async for _ in record(stream(), db, conversation):
        pass


def texts(db="log.db", conversation="chat"):
    return [row["content"] for row in read_log(db, conversation)]


async def history(target):
    return [(m.type, m.source, m.content) for m in await target.model_context.get_messages()]


async def dumps(target, task="Hello."):
    return [message.dump() for message in (await target.run(task=task)).messages]
