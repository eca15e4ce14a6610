"""Turns of Chats that wait, fail or pause, in the chat "c"."""

import asyncio

from serving import refusal_of, turn_of
from support import FakeModel, agent, result


class Slow(FakeModel):
    """Streams a first word, waits at a gate, and then fails or ends its reply."""

    def __init__(self):
        super().__init__()
        self.gate = asyncio.Event()
        self.fails = False

    async def create_stream(self, messages, **options):
        self.requests.append([message.content for message in messages[1:]])
        yield "First"
        await self.gate.wait()
        if self.fails:
            raise ConnectionError("Secret cause.")
        yield " words."
        yield result("First words.")

    def build(self, user=None):
        return agent("a", self, model_client_stream=True)


def start(events):
    """Start the turn. The future gives a list with its answer or its error."""
    return asyncio.ensure_future(asyncio.gather(turn_of(events), return_exceptions=True))


async def failed(chats, slow, text, **options):
    """Send the text to a model that fails, and return the error."""
    slow.fails = True
    slow.gate.set()
    error = await refusal_of(chats.send("c", text, **options))
    slow.fails = False
    return error


async def approved(chats, text="refund:A1", verdict=True):
    """Send the text, and return the events of the decision about its call."""
    [call] = (await turn_of(chats.send("c", text)))["pending"]
    return chats.decide("c", {call["id"]: verdict})
