import os
import threading
from unittest import mock

import pytest
from desk import Desk
from loopback import ModelServer, completion
from support import ABILITIES

from state_persistence import choose_model


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Keep the developer's own keys, .env and database away from every test but the live one."""
    if request.node.path.name == "test_live.py":
        yield
        return
    monkeypatch.chdir(tmp_path)
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI_", "DATABASE_URL"))}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield


@pytest.fixture
def server():
    with ModelServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.release.set()
        server.shutdown()


@pytest.fixture
async def client(server, monkeypatch):
    """The real OpenAI client, talking to a server that always says the same."""
    server.answer = lambda request: completion("Fine.")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    yield (model := choose_model())
    await model.close()


@pytest.fixture
async def desk():
    return Desk()


@pytest.fixture
async def claude(server):
    """The real Anthropic client, talking to the same server."""
    anthropic = pytest.importorskip("autogen_ext.models.anthropic", exc_type=ImportError)
    model = anthropic.AnthropicChatCompletionClient(
        model="m",
        api_key="not-needed",
        base_url=server.url,
        model_info={**ABILITIES, "family": "unknown"},
    )
    yield model
    await model.close()
