"""A request that takes a turn, and what the chat's row already says about it."""

import base64
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autogen_core import Image

from _state_persistence.images import KeptImage, private_image
from _state_persistence.repair import reject_lone_surrogates
from _state_persistence.saved_tree import Json

from .._approvals.unfinished_turn import MAX_REASON_CHARACTERS
from .._database.reads import ChatRow, hash_of
from .chat_errors import ChatError, bad_request
from .redaction import calls_without_keys

MAX_DECISIONS = 100
_MAX_KEY_LENGTH = 255
_MAX_JPEG_PIXELS = 3_200_000


class Decision(NamedTuple):
    id: str
    approve: bool
    reason: str = ""


@dataclass
class Request:
    """A message, which may replace an earlier one, or some decisions."""

    id: str  # The hash of its idempotency key, or a random one.
    content_hash: str | None  # None with no key. Empty until prepare(), and in a retry with no key.
    message: str | None = None
    images: Sequence[Any] | None = None  # After prepare(), each is an Image.
    replaces: int | None = None
    version: int | None = None
    decisions: Sequence[Decision] = ()
    is_a_retry: bool = False

    @classmethod
    def of_a_message(
        cls,
        key: str | None,
        message: str,
        images: Sequence[bytes | Image] | None = None,
        replaces: int | None = None,
        version: int | None = None,
    ) -> "Request":
        """Return the request, or raise a 422."""
        _check_text(message, "A message")
        if {type(replaces), type(version)} not in ({int}, {type(None)}):
            raise bad_request("An edit needs both replaces and version, as whole numbers.")
        listed = None if images is None else list(images)
        request = cls(*_id_and_hash(key), message, listed, replaces, version)
        if replaces is None or images is not None:  # Else it may keep the photos that it replaces.
            request.check_is_not_empty()
        return request

    @classmethod
    def of_decisions(cls, key: str | None, decisions: list[Decision]) -> "Request":
        """Return the request, or raise a 422."""
        if not 0 < len(decisions) <= MAX_DECISIONS:
            raise ChatError(422, f"Send 1 to {MAX_DECISIONS} decisions.")
        for decision in decisions:
            _check_text(decision.id, "A call's name")
            _check_text(decision.reason, "A reason")
            if len(decision.reason) > MAX_REASON_CHARACTERS:
                raise ChatError(422, f"A reason has at most {MAX_REASON_CHARACTERS:,} characters.")
        return cls(*_id_and_hash(key), decisions=decisions)

    @classmethod
    def of_a_stored_turn(cls, row: ChatRow) -> "Request":
        images = [KeptImage(text) for text in row.request["images"]]
        return cls(str(row.turn_id), **{**row.request, "images": images}, is_a_retry=True)

    def as_stored(self) -> Json:
        """Return what a retry needs. Decisions are not among that: a retry never decides."""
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
                images.append(private_image(image, _MAX_JPEG_PIXELS))
            except ValueError as error:
                raise ChatError(422, f"Image {number} was refused: {error}.") from error
            uploads.append(base64.b64encode(image).decode())
        if self.content_hash is not None:
            removes_photos = self.replaces is not None and self.images == []
            more = [self.replaces, *uploads, *([None] if removes_photos else [])]
            content = self.message if more == [None] else [self.message, *more]
            self.content_hash = hash_of(list(self.decisions) or content or "")
        self.images = images or self.images

    def check_is_not_empty(self) -> None:
        if not (str(self.message).strip() or self.images):
            raise ChatError(422, "A message needs some text.")

    def earlier_answer(self, row: ChatRow) -> Json | None:
        """Return the stored answer of this request, if it has one. The row was read with its id."""
        if row.key_status is None:
            return None
        if row.content_hash != (self.content_hash or ""):
            raise bad_request("This Idempotency-Key was used with other content. Use a new one.")
        return stored_answer(row)

    def answer_without_a_turn(self, row: ChatRow) -> Json | None:
        """Answer or refuse what needs no build(). Return None if the turn has to run."""
        if (answer := self.earlier_answer(row)) is not None:
            return answer
        if row.key_status is None:
            is_known = row.is_recorded or row.pending is not None  # Else only the state knows.
            if is_known and self.replaces is None:
                self.check_fits(row.pending or [])
            return None
        if row.key_status == "closed" or row.pending is None:
            raise closed_key()
        return answer_of("", False, row.pending) if row.pending else None

    def check_fits(self, pending: list[Json]) -> None:
        """Refuse a message while these calls wait, and a decision about any other call."""
        if self.message is not None and pending:
            raise ChatError(409, "A tool call waits for a decision, so no message is taken.")
        ids = {decision.id for decision in self.decisions}
        if len(ids) < len(self.decisions) or not ids <= {call["id"] for call in pending}:
            detail = "One of these ids does not wait, so nothing was decided."
            raise ChatError(409, "This call was already decided. Reload the chat.", detail)


def stored_answer(row: ChatRow) -> Json | None:
    if row.key_status == "replaced":
        detail = "This key's turn is gone, since an edit has replaced it."
        raise ChatError(409, "An edit has replaced this message.", detail)
    if row.key_status != "answered" or row.reply is None:
        return None
    return answer_of(row.reply.decode(), bool(row.is_cut_off), row.pending)


def closed_key() -> ChatError:
    detail = "This key's turn was stopped or abandoned, and a tool may have run."
    return ChatError(409, "This cannot be sent again, since a tool may have run for it.", detail)


def _id_and_hash(key: str | None) -> tuple[str, str | None]:
    if key is None:
        return secrets.token_hex(32), None
    if not (isinstance(key, str) and 0 < len(key) <= _MAX_KEY_LENGTH):
        raise bad_request(f"An Idempotency-Key has 1 to {_MAX_KEY_LENGTH} characters.")
    return hash_of(key), ""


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
