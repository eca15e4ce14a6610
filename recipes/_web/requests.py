"""A request that takes a turn, and what the chat's row already says about it."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BaseModel, Field, StrictBool

from .._database.chats import Json, Row, hash_of
from .._database.writes import IdempotencyKey
from .errors import Refusal
from .service import with_pending

_MAX_KEY_LENGTH = 255
_Text = Annotated[str, Field(min_length=0)]  # With any constraint, half an emoji is refused.


class Decision(BaseModel):
    id: _Text
    approve: StrictBool
    reason: _Text | None = None


@dataclass
class Request:
    """A message, or some decisions."""

    key: str | None
    message: str | None = None
    decisions: list[Decision] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.key is not None and not 0 < len(self.key) <= _MAX_KEY_LENGTH:
            raise Refusal(422, f"An Idempotency-Key has 1 to {_MAX_KEY_LENGTH} characters.")

    def stored_key(self) -> IdempotencyKey | None:
        if self.key is None:
            return None
        decided = [[each.id, each.approve, each.reason or ""] for each in self.decisions]
        return IdempotencyKey(self.key, hash_of(self.message or decided))

    def earlier_reply(self, row: Row) -> Json | None:
        """The answer for a key whose request was answered. The row was read with that key."""
        key = self.stored_key()
        if key is None or row.reply is None:
            return None
        if row.content_hash != key.content_hash:
            raise Refusal(422, "This Idempotency-Key was used with other content. Use a new one.")
        if row.status != "answered":
            return None
        return with_pending({"reply": row.reply.decode()}, row.pending)

    def answer_without_a_turn(self, row: Row) -> Json | None:
        """Answer or refuse what needs no build(). None if the turn has to run."""
        if (answer := self.earlier_reply(row)) is not None:
            return answer
        if row.status is None:
            if row.is_recorded or row.pending is not None:  # Else only the state knows.
                self.check_fits(row.pending or [])
            return None
        if row.status == "closed" or row.pending is None:
            raise Refusal(409, "This key's turn was stopped or abandoned, and a tool may have run.")
        return with_pending({"reply": ""}, row.pending) if row.pending else None

    def check_fits(self, pending: list[Json]) -> None:
        if self.message is not None and pending:
            raise Refusal(409, "A tool call waits for a decision, so no message is taken.")
        ids = {decision.id for decision in self.decisions}
        if len(ids) < len(self.decisions) or not ids <= {call["id"] for call in pending}:
            raise Refusal(409, "One of these ids does not wait, so nothing was decided.")
