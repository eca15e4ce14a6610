"""A request that takes a turn, and what its stored rows already say about it."""

import base64
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autogen_core import Image

from _state_persistence.images import KeptImage, scaled_image
from _state_persistence.repair import reject_lone_surrogates
from _state_persistence.saved_tree import Json

from .._approvals.unfinished_turn import MAX_REASON_CHARACTERS
from .._database.chat import hash_of
from .._database.request_state import ListedRequest, RequestState, StoredRequest
from .chat_errors import ChatError, bad_request
from .redaction import calls_without_api_keys

MAX_DECISIONS = 100
_MAX_IDEMPOTENCY_KEY_LENGTH = 255


class Decision(NamedTuple):
    id: str
    approve: bool
    reason: str = ""


@dataclass
class Request:
    """A message, which may replace an earlier one, or some decisions."""

    id: str  # The hash of its idempotency key, or a random one.
    # None if the request has no idempotency key. Empty until prepare() has run, and also in the
    # retry of a request that has no key.
    content_hash: str | None
    message: str | None = None
    images: Sequence[Any] | None = None  # After prepare(), each is an Image.
    replaces: int | None = None
    version: int | None = None
    decisions: Sequence[Decision] = ()
    is_a_retry: bool = False

    @classmethod
    def of_a_message(
        cls,
        idempotency_key: str | None,
        message: str,
        images: Sequence[bytes | Image] | None = None,
        replaces: int | None = None,
        version: int | None = None,
    ) -> "Request":
        """Return the request, or raise a 422."""
        _check_text(message, "A message")
        if {type(replaces), type(version)} not in ({int}, {type(None)}):
            raise bad_request("An edit needs both replaces and version, as whole numbers.")
        request = cls(
            *_id_and_hash(idempotency_key),
            message=message,
            images=None if images is None else list(images),
            replaces=replaces,
            version=version,
        )
        if not request.keeps_the_replaced_photos:
            request.check_is_not_empty()
        return request

    @classmethod
    def of_decisions(cls, idempotency_key: str | None, decisions: list[Decision]) -> "Request":
        """Return the request, or raise a 422."""
        if not 0 < len(decisions) <= MAX_DECISIONS:
            raise ChatError(422, f"Send 1 to {MAX_DECISIONS} decisions.")
        for decision in decisions:
            _check_text(decision.id, "A call's name")
            _check_text(decision.reason, "A reason")
            if len(decision.reason) > MAX_REASON_CHARACTERS:
                raise ChatError(422, f"A reason has at most {MAX_REASON_CHARACTERS:,} characters.")
        return cls(*_id_and_hash(idempotency_key), decisions=decisions)

    @classmethod
    def of_a_stored_turn(cls, stored: ListedRequest) -> "Request":
        content = stored.turn.request
        images = [KeptImage(text) for text in content["images"]]
        return cls(stored.turn.id, **{**content, "images": images}, is_a_retry=True)

    @property
    def keeps_the_replaced_photos(self) -> bool:
        return self.replaces is not None and self.images is None

    def as_stored(self) -> Json:
        """Return what a retry needs. A retry never decides, so decisions are left out."""
        return {
            "content_hash": self.content_hash or "",
            "message": self.message,
            "images": [image.to_base64() for image in self.images or ()],
            "replaces": self.replaces,
            "version": self.version,
        }

    def prepare(self) -> None:
        """Clean and scale the photos, and hash the content as it was sent. Photos take time."""
        uploads: list[str] = []
        images: list[Image] = []
        for number, image in enumerate(self.images or (), 1):
            if isinstance(image, Image):
                images.append(KeptImage(image.to_base64()))
                uploads.append(images[-1].to_base64())
                continue
            try:
                images.append(scaled_image(image))
            except ValueError as error:
                raise ChatError(422, f"Image {number} was refused: {error}.") from error
            uploads.append(base64.b64encode(image).decode())
        if self.content_hash is not None:
            self.content_hash = hash_of(self._content_to_hash(uploads))
        self.images = images or self.images

    def _content_to_hash(self, uploads: list[str]) -> str | list[Any]:
        """Return the content in the form that stored hashes have."""
        if self.decisions:
            return list(self.decisions)
        if self.replaces is None and not uploads:
            return self.message or ""
        content = [self.message, self.replaces, *uploads]
        removes_photos = self.replaces is not None and self.images == []
        return [*content, None] if removes_photos else content

    def check_is_not_empty(self) -> None:
        if not (str(self.message).strip() or self.images):
            raise ChatError(422, "A message needs some text.")

    def earlier_answer(self, stored: StoredRequest) -> Json | None:
        """Return the stored answer of this request, if it has one."""
        if stored.reply and stored.reply.content_hash != (self.content_hash or ""):
            raise bad_request("This Idempotency-Key was used with other content. Use a new one.")
        return stored_answer(stored)

    def answer_without_a_run(self, stored: StoredRequest) -> Json | None:
        """Answer or refuse what needs no build(). Return None if the agents have to run."""
        if (answer := self.earlier_answer(stored)) is not None:
            return answer
        row = stored.row
        if stored.state_at_rest is RequestState.CLOSED:
            raise closed_request()
        if stored.state_at_rest is RequestState.UNDECIDED:
            return answer_of("", is_cut_off=False, pending=row.pending)
        # In a chat that was never served, only the state says which calls wait.
        row_knows_the_calls = row.is_recorded or row.pending is not None
        if not stored.is_saved and self.replaces is None and row_knows_the_calls:
            self.check_fits(row.pending or [])
        return None

    def check_fits(self, pending: list[Json]) -> None:
        """Refuse a message while these calls wait, and a decision about any other call."""
        if self.message is not None and pending:
            raise ChatError(409, "A tool call waits for a decision, so no message is taken.")
        ids = {decision.id for decision in self.decisions}
        has_a_repeat = len(ids) < len(self.decisions)
        if has_a_repeat or not ids <= {call["id"] for call in pending}:
            detail = "One of these ids does not wait, so nothing was decided."
            raise ChatError(409, "This call was already decided. Reload the chat.", detail)


def stored_answer(stored: StoredRequest) -> Json | None:
    """Return the answer of an answered request. Raise a 409 if an edit has replaced it."""
    if stored.state is RequestState.REPLACED:
        detail = "This key's turn is gone, since an edit has replaced it."
        raise ChatError(409, "An edit has replaced this message.", detail)
    if stored.state is RequestState.ANSWERED and stored.reply:
        return answer_of(stored.reply.text, stored.reply.is_cut_off, stored.row.pending)
    return None


def why_no_retry(stored: ListedRequest) -> ChatError | None:
    """Return why this shown turn, which has ended, cannot be taken again now."""
    if stored.state is RequestState.CLOSED:
        return closed_request()
    if stored.edit_position is not None:
        return ChatError(409, "This edit no longer fits the chat.") if _is_stale(stored) else None
    # While the chat is held, a call that runs looks like one that waits.
    a_call_waits = stored.row.pending and not stored.row.is_held
    if stored.state is RequestState.UNDECIDED or a_call_waits:
        return ChatError(409, "A tool call waits for a decision.")
    return None


def _is_stale(edit: ListedRequest) -> bool:
    turn = edit.turn
    was_refused = turn.status == "failed" and turn.error is not None and turn.error["status"] < 500
    version: int = turn.request["version"]
    return was_refused or version != edit.row.revision


def closed_request() -> ChatError:
    detail = "This key's turn was stopped or abandoned, and a tool may have run."
    return ChatError(409, "This cannot be sent again, since a tool may have run for it.", detail)


def _id_and_hash(idempotency_key: str | None) -> tuple[str, str | None]:
    """Return a new request's id, and its content's hash until prepare()."""
    if idempotency_key is None:
        return secrets.token_hex(32), None
    limit = _MAX_IDEMPOTENCY_KEY_LENGTH
    if not (isinstance(idempotency_key, str) and 0 < len(idempotency_key) <= limit):
        raise bad_request(f"An Idempotency-Key has 1 to {limit} characters.")
    return hash_of(idempotency_key), ""


def answer_of(reply: str, is_cut_off: bool, pending: list[Json] | None) -> Json:
    """Return what a turn answers at its end."""
    answer: Json = {"reply": reply}
    if is_cut_off:
        answer["cut_off"] = True
    if pending:
        answer["pending"] = calls_without_api_keys(pending)
    return answer


def _check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise ChatError(422, f"{what} must be a string, not a {type(text).__name__}.")
    try:
        reject_lone_surrogates(text)
    except ValueError as error:
        raise ChatError(422, f"{what} must not hold half an emoji.") from error
