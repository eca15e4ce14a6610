"""The agents whose service keeps their conversation: OpenAI's two, and Azure's."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .runs import replacing


def instructions_of(hosted_agent: Any) -> str:
    """Return the agent's system message."""
    return str(hosted_agent._instructions)


def has_live_thread(hosted_agent: Any) -> bool:
    """Return whether an AzureAIAgent or an OpenAIAssistantAgent has opened its thread."""
    return hosted_agent._thread is not None


@contextmanager
def asking_again_without_an_expired_id(openai_agent: Any) -> Iterator[None]:
    """Let an OpenAIAgent go on after the service has forgotten its last response.

    Nothing is lost, since the agent sends its whole history beside that response's id.
    """
    shared = openai_agent._client

    async def create(**request: Any) -> Any:
        try:
            return await shared.responses.create(**request)
        except Exception as error:
            if getattr(error, "code", None) != "previous_response_not_found":
                raise
        request.pop("previous_response_id", None)
        return await shared.responses.create(**request)

    own = copy.copy(shared)  # Other conversations may have the same client.
    own.responses = copy.copy(shared.responses)
    own.responses.create = create
    with replacing(openai_agent, _client=own):
        yield
