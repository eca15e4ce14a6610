"""Work out whose turn each row is part of, and each call's result."""

from collections import Counter
from itertools import takewhile

from autogen_agentchat import messages as chat
from autogen_core import FunctionCall
from autogen_core.models import FunctionExecutionResult

from .rows import Doubts, LogEntry, Participants, PlainText, unusable
from .tool_streams import ToolStream

_INTERRUPTED = "The tool call was interrupted, and its outcome is unknown."


def assign_turns(log: list[LogEntry], participants: Participants, doubts: Doubts) -> list[LogEntry]:
    """Return the rows that the target would hold, with their speakers and results filled in."""
    log = _match_calls(log, participants, doubts)
    _check_the_end(log, participants)
    _name_speakers(log, participants, doubts)
    log = [row for row in log if not _is_request(row)]

    has_several_sources = len({row.message.source for row in log}) > 1
    if has_several_sources and not any(row.speaker for row in log):
        doubts["no participant speaks in the log, so an agent may have been renamed"] = "renamed"
    elif any(row.by_model and not (row.speaker or row.in_tool) for row in log):
        cause = "a model speaks under an unknown name, so an agent may have been renamed"
        doubts[cause] = "renamed"
    return log


def last_spoken(log: list[LogEntry]) -> LogEntry | None:
    """Return the last row that is part of a participant's turn."""
    return next((row for row in reversed(log) if row.speaker), None)


def next_in_turn(log: list[LogEntry], names: list[str]) -> str:
    """Return who speaks next in a round robin. A turn that was cut short is taken again."""
    last = last_spoken(log)
    if last is None:
        return names[0]
    place = names.index(last.message.source)
    if last.public:
        place += 1
    return names[place % len(names)]


# ---- Speakers ----


def _name_speakers(log: list[LogEntry], participants: Participants, doubts: Doubts) -> None:
    """Mark an agent's rows as its turns, and a UserProxyAgent's unless they are tasks."""
    rows = [row for row in log if not row.in_tool]
    if not rows:
        return
    logs_requests = any(map(_is_request, rows))
    opener = rows[0].message.source
    tasks_name = "user" if opener in participants.agents else opener
    # If the log has no requests for input, a user proxy's row counts as its answer, unless the
    # proxy has the same name as the sender of the tasks.
    unannounced = set() if logs_requests else set(participants.names) - {tasks_name}

    for previous, row in zip([None, *rows], rows, strict=False):
        is_an_agents = row.message.source in participants.agents
        if is_an_agents or _is_an_answer(previous, row, participants, unannounced):
            row.speaker = row.message.source
    if not logs_requests and _may_end_in_an_answer(rows, participants):
        _read_the_last_row(rows[-1], doubts)


def _is_an_answer(
    previous: LogEntry | None, row: LogEntry, participants: Participants, unannounced: set[str]
) -> bool:
    """Return whether the row is a user proxy's answer, as against a new task."""
    if previous is None:
        return False
    source = row.message.source
    was_asked = _is_request(previous) and previous.message.source == source
    return was_asked or source in (unannounced if row.is_dump else participants.names)


def _is_request(row: LogEntry) -> bool:
    return type(row.message) is chat.UserInputRequestedEvent


def _may_end_in_an_answer(rows: list[LogEntry], participants: Participants) -> bool:
    """Return whether the last row counts as a task, though a proxy could have been asked."""
    last = rows[-1]
    if len(rows) < 2 or last.speaker or last.message.source not in participants.names:
        return False
    if participants.kind == "round robin":
        return next_in_turn(rows, participants.names) == last.message.source
    return participants.kind == "selector" and rows[-2].public  # A swarm's answer is a handoff.


def _read_the_last_row(row: LogEntry, doubts: Doubts) -> None:
    # A row with an id may be from record(), which logs each request for input. This row has no such
    # request, so it counts as a task.
    source = row.message.source
    if isinstance(row.message, PlainText) and "id" not in (row.message.fields or {}):
        row.speaker = source
    reading = "an answer" if row.speaker else "a new task"
    cause = f"the last row could be {source}'s answer or a new task, and counts as {reading}"
    doubts[cause] = "last_row"


# ---- Tool calls ----


def _match_calls(log: list[LogEntry], participants: Participants, doubts: Doubts) -> list[LogEntry]:
    """Give each call its result, and drop what a tool streamed before it was interrupted."""
    matched: set[int] = set()
    dropped: set[int] = set()
    for index, row in enumerate(log):
        event = row.message
        if type(event) is PlainText or row.in_tool:
            continue
        if event.source not in participants.agents:
            continue
        if isinstance(event, chat.ToolCallExecutionEvent) and index not in matched:
            raise unusable(row.number, "its tool call is not logged")
        if not isinstance(event, chat.ToolCallRequestEvent):
            continue

        stream = ToolStream(event, participants, users={"user", log[0].message.source})
        end = stream.end_in(log, start=index + 1) if row.is_dump else index + 1
        if found := _find_results(log, end, event):
            end, logged = found
            matched.add(end)
        else:
            logged = []
            dropped.update(range(index + 1, end))
            doubts |= stream.doubts()
        row.results = with_interrupted(event.content, logged)
        for inner in log[index + 1 : end]:
            inner.in_tool = row.is_dump  # Only AutoGen streams. Other logs can have a late result.
    return [row for index, row in enumerate(log) if index not in dropped]


def _find_results(
    log: list[LogEntry], start: int, calls: chat.ToolCallRequestEvent
) -> tuple[int, list[FunctionExecutionResult]] | None:
    """Return the place and the results of the caller's next row, if it answers these calls."""
    ids = {call.id for call in calls.content}
    for index in range(start, len(log)):
        event = log[index].message
        if event.source != calls.source:
            continue
        if not isinstance(event, chat.ToolCallExecutionEvent):
            return None
        answers_them = all(result.call_id in ids for result in event.content)
        return (index, event.content) if answers_them else None
    return None


def with_interrupted(
    calls: list[FunctionCall], logged: list[FunctionExecutionResult]
) -> list[FunctionExecutionResult]:
    """Return the logged results, and then an error for each call that has no result."""
    answered = Counter(result.call_id for result in logged)  # Ids can repeat within one reply.
    results = list(logged)
    for call in calls:
        answered[call.id] -= 1
        if answered[call.id] < 0:
            error = FunctionExecutionResult(
                content=_INTERRUPTED, is_error=True, call_id=call.id, name=call.name
            )
            results.append(error)
    return results


def _check_the_end(log: list[LogEntry], participants: Participants) -> None:
    """Check the calls that nobody has spoken after, since their turn may only have paused."""
    for row in takewhile(lambda row: not row.public, reversed(log)):
        open_tools = [result.name for result in row.results if result.content == _INTERRUPTED]
        check_needs_no_approval(row.number, open_tools, participants, row.message.source)


def check_needs_no_approval(
    number: int, open_tools: list[str], participants: Participants, agent: str
) -> None:
    """Refuse to mark a call as interrupted if it may be waiting for a person's decision."""
    for tool in open_tools:
        if (agent, tool) in participants.needs_approval:
            raise unusable(
                number,
                f"the log ends in an open call of {tool}, which needs approval, and a log holds "
                "no approvals. Append a result that says what became of the call",
            )
