"""The demo against the model that you have configured. It runs only when LIVE=1."""

import os

import pytest

from state_persistence import choose_model, demo


@pytest.mark.skipif(os.getenv("LIVE") != "1", reason="set LIVE=1 to call a real model")
async def test_a_real_model_recalls_a_color_that_it_would_not_guess(capsys):
    model = choose_model(required=True)
    assert await demo(model, "vermilion") == 0
    await model.close()
    assert capsys.readouterr().out.splitlines()[-1].startswith("PASS")
