import pytest

pytest.importorskip("recipes.web_service", reason='install ".[web]"')

from workers import database, launch  # noqa: E402, F401

from recipes._database import hold_renewal  # noqa: E402
from recipes.database import open_database  # noqa: E402


@pytest.fixture
async def engines(database):  # noqa: F811
    """Two engines for one database, as two workers have."""
    opened = [await open_database(database or "sqlite:///sessions.db") for _ in range(2)]
    yield opened
    for engine in opened:
        await engine.dispose()


@pytest.fixture
def short_holds(monkeypatch):
    monkeypatch.setattr(hold_renewal, "HOLD_SECONDS", 1.5)
    monkeypatch.setattr(hold_renewal, "RENEW_SECONDS", 0.1)
