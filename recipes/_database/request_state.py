"""What is stored of a request, in up to three rows, and the one state that follows from them."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from _state_persistence.saved_tree import Json

from .tables import ReplyStatus


class RequestState(Enum):
    """Where a request stands. A repeat of its idempotency key does what a retry does.

    State       Meaning                     View     Retry        Stop     Dismiss   It becomes
    ----------  --------------------------  -------  -----------  -------  --------  -------------
    NEW         Nothing of it is stored.    -        404 (1)      -        404       WAITING
    WAITING     A try waits for the chat.   waiting  Joins it     Ends it  409       RUNNING, or (2)
    RUNNING     A try holds the chat.       running  Joins it     Ends it  409       ANSWERED or (2)
    UNSAVED     Its try saved nothing.      (3)      Starts anew  -        Removes   WAITING, NEW
    UNFINISHED  It is saved at a tool.      (3)      Goes on      Closes   Closes    WAITING or (4)
    UNDECIDED   So, and a call waits.       (3)      409 (1)      Closes   Closes    (4)
    CLOSED      It was saved and given up.  (3)      409          -        Removes   REPLACED
    ANSWERED    Its reply is stored.        -        The reply    -        404       REPLACED
    REPLACED    An edit has removed it.     -        409          -        404

    (1) A repeat starts a NEW request, and gets the waiting calls of an UNDECIDED one.
    (2) A try that fails, is stopped or expires leaves UNSAVED, UNFINISHED, UNDECIDED or CLOSED.
    (3) As failed, stopped or interrupted, by how its last try ended, until it is dismissed.
    (4) ANSWERED when any request finishes its turn, CLOSED when that turn is abandoned.

    A turn that pauses for approval has answered its request. The decision is another request.
    """

    NEW = auto()
    WAITING = auto()
    RUNNING = auto()
    UNSAVED = auto()
    UNFINISHED = auto()
    UNDECIDED = auto()
    CLOSED = auto()
    ANSWERED = auto()
    REPLACED = auto()

    @property
    def is_under_way(self) -> bool:
        return self in (RequestState.WAITING, RequestState.RUNNING)

    @property
    def is_open(self) -> bool:
        """Return whether the chat's unfinished turn is this request's."""
        return self in (RequestState.UNFINISHED, RequestState.UNDECIDED)

    @property
    def is_final(self) -> bool:
        return self in (RequestState.ANSWERED, RequestState.REPLACED)


@dataclass
class ChatRow:
    """A chat's row in agent_sessions, with its hold."""

    revision: int
    title: str | None
    is_recorded: bool  # Whether the record of public messages covers this state.
    message_count: int | None  # None unless the record has it.
    pending: list[Json] | None  # None unless a turn is unfinished.
    saved_by: str | None  # The holder that saved the unfinished turn.
    holder: str | None
    is_held: bool  # Whether there is a hold that has not expired.
    stored_turn_count: int
    has_request_photos: bool  # Whether agent_photos has a row for some request.
    state: bytes = b""  # Empty unless it was asked for, and before a chat's first turn has begun.

    @property
    def has_a_call_in_doubt(self) -> bool:
        """Return whether a guarded tool is running, or was interrupted and is not settled."""
        return any(call["may_have_run"] for call in self.pending or [])


@dataclass
class ReplyRow:
    """A request's row in agent_replies. Its first save puts it under its idempotency key."""

    status: ReplyStatus
    content_hash: str
    text: str
    is_cut_off: bool


@dataclass
class TurnRow:
    """A request's row in agent_turns, which describes its last try."""

    id: str
    holder: str
    status: Literal["live", "failed", "stopped"]
    is_live: bool  # Whether its status is live, and it has not expired.
    position: int | None
    tool_has_begun: bool
    error: Json | None
    # These two can be large, so only read_turns() reads them.
    words: list[Json] = field(default_factory=list)
    request: Json = field(default_factory=dict)


@dataclass(frozen=True)
class StoredRequest:
    """The rows of one request and of its chat, read at one moment."""

    row: ChatRow
    reply: ReplyRow | None
    turn: TurnRow | None

    @property
    def is_saved(self) -> bool:
        """Return whether a save has put the request into the chat."""
        return self.reply is not None

    @property
    def state(self) -> RequestState:
        at_rest = self.state_at_rest
        if self.turn is None or at_rest.is_final:
            return at_rest
        if self.row.is_held and self.row.holder == self.turn.holder:
            return RequestState.RUNNING
        return RequestState.WAITING if self.turn.is_live else at_rest

    @property
    def state_at_rest(self) -> RequestState:
        """Return the state as if no try were under way. A try starts from this state."""
        if self.reply is None:
            return RequestState.NEW if self.turn is None else RequestState.UNSAVED
        if self.reply.status == "answered":
            return RequestState.ANSWERED
        if self.reply.status == "replaced":
            return RequestState.REPLACED
        if self.reply.status == "closed" or self.row.pending is None:
            return RequestState.CLOSED
        return RequestState.UNDECIDED if self.row.pending else RequestState.UNFINISHED


@dataclass(frozen=True)
class ListedRequest(StoredRequest):
    """A request that has a stored turn, with its content and its words so far."""

    turn: TurnRow

    @property
    def is_shown(self) -> bool:
        """Return whether the view has its turn. A decision is shown only once it is saved."""
        if self.state.is_final:
            return False
        return self.is_saved or self.turn.request["message"] is not None

    @property
    def edit_position(self) -> int | None:
        """Return the position that it replaces, if it is an edit that has saved nothing."""
        return None if self.is_saved else self.turn.request["replaces"]
