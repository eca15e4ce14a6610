"""Tell whether a run failed because of its model, and name the kind of failure in our own words."""

import traceback

from autogen_core.models import ChatCompletionClient

from _state_persistence.replies import BrokenReplyError

_NO_ANSWER = "The model gave no answer."


def kind_of_model_failure(error: BaseException | None) -> str | None:
    """Return a sentence for the person, or None if neither the error nor a cause is a model's."""
    seen = []  # The causes can form a circle.
    while error is not None and error not in seen:
        seen.append(error)
        if isinstance(error, BrokenReplyError):
            return _NO_ANSWER
        if _came_from_a_model_client(error):
            return _kind_of_status(getattr(error, "status_code", None))
        error = error.__cause__
    return None


def _came_from_a_model_client(error: BaseException) -> bool:
    frames = [frame for frame, _line in traceback.walk_tb(error.__traceback__)]
    return any(isinstance(frame.f_locals.get("self"), ChatCompletionClient) for frame in frames)


def _kind_of_status(status: object) -> str:
    """Name the HTTP status that the provider's error has, if it has any."""
    if status in (401, 403):
        return "The model's API key was refused."
    if status == 429:
        return "The model has too many requests."
    if status in range(400, 500) and status != 408:  # 408 is a timeout.
        return "The model rejected the request."
    return _NO_ANSWER
