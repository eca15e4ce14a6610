"""An agent whose service keeps its messages."""

import openai
from autogen_agentchat.base import Response
from autogen_agentchat.messages import TextMessage
from autogen_ext.agents.openai import OpenAIAssistantAgent


class Hosted(OpenAIAssistantAgent):
    """AutoGen's class, with an answer in place of its service's."""

    def __init__(self):
        client = openai.AsyncOpenAI(api_key="not-needed", base_url="http://127.0.0.1:9")
        super().__init__("hosted", "Has a thread.", client, "model", "Be brief.")

    async def on_messages_stream(self, messages, cancellation_token):
        yield Response(chat_message=TextMessage(source=self.name, content="Yes."))
