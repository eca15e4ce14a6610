"""A request that takes a turn, and what the chat's row already says about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autogen_core import Image

from _state_persistence.repair import reject_lone_surrogates
from _state_persistence.saved_tree import Json

from .._approvals.unfinished_turn import MAX_REASON_CHARACTERS
from .._database.reads import ChatRow, hash_of
from .._database.writes import IdempotencyKey
from .chat_errors import ChatError
from .redaction import calls_without_keys

MAX_DECISIONS = 100
CLOSED_KEY = "This key's turn was stopped or abandoned, and a tool may have run."
_MAX_KEY_LENGTH = 255


class Decision(NamedTuple):
    id: str
    approve: bool
    reason: str = ""


@dataclass
class Request:
    """A message, which may replace an earlier one, or some decisions. A bad one is a 422."""

    key: str | None
    message: str | None = None
    images: Sequence[Image] = ()
    replaces: int | None = None
    version: int | None = None
    decisions: Sequence[Decision] = ()

    def __post_init__(self) -> None:
        key = self.key
        if key is not None and not (isinstance(key, str) and 0 < len(key) <= _MAX_KEY_LENGTH):
            raise ChatError(422, f"An Idempotency-Key has 1 to {_MAX_KEY_LENGTH} characters.")
        if self.message is None:
            self._check_the_decisions()
        else:
            self._check_the_message(self.message)

    def _check_the_message(self, message: str) -> None:
        _check_text(message, "A message")
        if not (message.strip() or self.images):
            raise ChatError(422, "A message needs some text.")
        if {type(self.replaces), type(self.version)} not in ({int}, {type(None)}):
            raise ChatError(422, "An edit needs both replaces and version, as whole numbers.")

    def _check_the_decisions(self) -> None:
        if not 0 < len(self.decisions) <= MAX_DECISIONS:
            raise ChatError(422, f"Send 1 to {MAX_DECISIONS} decisions.")
        for decision in self.decisions:
            _check_text(decision.id, "A call's id")
            _check_text(decision.reason, "A reason")
            if len(decision.reason) > MAX_REASON_CHARACTERS:
                raise ChatError(422, f"A reason has at most {MAX_REASON_CHARACTERS:,} characters.")

    @cached_property
    def stored_key(self) -> IdempotencyKey | None:
        if self.key is None:
            return None
        if self.message is None:
            return IdempotencyKey(self.key, hash_of(list(self.decisions)))
        more = [self.replaces, *(image.to_base64() for image in self.images)]
        content = self.message if more == [None] else [self.message, *more]
        return IdempotencyKey(self.key, hash_of(content))

    def earlier_answer(self, row: ChatRow) -> Json | None:
        """Return the stored answer of this key, if it has one. The row was read with that key."""
        if self.stored_key is None or row.reply is None:
            return None
        if row.content_hash != self.stored_key.content_hash:
            raise ChatError(422, "This Idempotency-Key was used with other content. Use a new one.")
        if row.status == "replaced":
            raise ChatError(409, "This key's turn is gone, since an edit has replaced it.")
        if row.status != "answered":
            return None
        return answer_of(row.reply.decode(), bool(row.is_cut_off), row.pending)

    def answer_without_a_turn(self, row: ChatRow) -> Json | None:
        """Answer or refuse what needs no build(). Return None if the turn has to run."""
        if (answer := self.earlier_answer(row)) is not None:
            return answer
        if row.status is None:
            is_known = row.is_recorded or row.pending is not None  # Else only the state knows.
            if is_known and self.replaces is None:
                self.check_fits(row.pending or [])
            return None
        if row.status == "closed" or row.pending is None:
            raise ChatError(409, CLOSED_KEY)
        return answer_of("", False, row.pending) if row.pending else None

    def check_fits(self, pending: list[Json]) -> None:
        """Refuse a message while these calls wait, and a decision about any other call."""
        if self.message is not None and pending:
            raise ChatError(409, "A tool call waits for a decision, so no message is taken.")
        ids = {decision.id for decision in self.decisions}
        if len(ids) < len(self.decisions) or not ids <= {call["id"] for call in pending}:
            raise ChatError(409, "One of these ids does not wait, so nothing was decided.")


def answer_of(reply: str, is_cut_off: bool, pending: list[Json] | None) -> Json:
    """Return what a turn answers at its end."""
    answer: Json = {"reply": reply}
    if is_cut_off:
        answer["cut_off"] = True
    if pending:
        answer["pending"] = calls_without_keys(pending)
    return answer


def _check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise ChatError(422, f"{what} must be a string, not a {type(text).__name__}.")
    try:
        reject_lone_surrogates(text)
    except ValueError as error:
        raise ChatError(422, f"{what} must not hold half an emoji.") from error
