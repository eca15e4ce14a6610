"""The JSON bodies of the requests."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictBool, StrictInt, model_validator

from .._chats.requests import MAX_DECISIONS, Decision, Request

# Any constraint makes pydantic refuse a lone surrogate.
_Text = Annotated[str, Field(min_length=0)]
_Digits = Annotated[str, Field(pattern=r"^[0-9]{1,18}$")]  # As the header Chat-Version gives them.


class MessageBody(BaseModel):
    content: Annotated[str, Field(pattern=r"\S")]
    replaces: StrictInt | None = None
    version: StrictInt | _Digits | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, body: Any) -> Any:
        """Raise a single error. pydantic would make an error for each field, in much memory."""
        if isinstance(body, dict) and not body.keys() <= cls.model_fields.keys():
            raise ValueError("it has an unknown key")
        return body

    def as_request(self, key: str | None) -> Request:
        version = None if self.version is None else int(self.version)
        return Request.of_a_message(key, self.content, None, self.replaces, version)


class DecisionBody(BaseModel):
    id: _Text
    approve: StrictBool
    reason: _Text | None = None


class DecisionsBody(BaseModel):
    decisions: Annotated[list[DecisionBody], Field(min_length=1, max_length=MAX_DECISIONS)]

    def as_request(self, key: str | None) -> Request:
        decisions = [Decision(each.id, each.approve, each.reason or "") for each in self.decisions]
        return Request.of_decisions(key, decisions)
