import pytest

pytest.importorskip("recipes.web_service", reason='install ".[web]"')

from workers import database, launch  # noqa: E402, F401
