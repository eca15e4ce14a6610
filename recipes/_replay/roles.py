"""Who speaks in a row that is no dump, and which rows no history holds."""

from _state_persistence.saved_tree import Json

from .contents import has_calls, text_of
from .rows import Doubts, LogRow, Participants

RESULT_ROLES = ("tool", "function")
_SYSTEM_ROLES = ("system", "developer")
_ROLES = ("user", "assistant", *_SYSTEM_ROLES, *RESULT_ROLES)
_OTHER_SPELLINGS = {"human": "user", "ai": "assistant", "model": "assistant", "bot": "assistant"}
_UNREAD_KINDS = ("ModelClientStreamingChunkEvent", "SelectSpeakerEvent", "SelectorEvent")


def role_and_source(fields: Json, participants: Participants) -> tuple[str, str]:
    """Return the row's role, which may be a participant's name or empty, and who speaks in it."""
    spelled = str(fields.get("role") or "")
    role = spelled.strip().lower()
    if role not in _ROLES:
        for participant in (spelled, role):
            if participant in participants.names:  # So a participant named bot is that participant.
                return participant, participant
        role = _OTHER_SPELLINGS.get(role, role)
    name = fields.get("name") if role else None  # With no role, "name" may be the chat's.
    return role, str(name or fields.get("source") or role)


def is_a_role(value: object) -> bool:
    spelled = str(value).strip().lower()
    return spelled in _ROLES or spelled in _OTHER_SPELLINGS


def check_role(role: str, participants: Participants) -> None:
    """Refuse a role such as reasoning or error, whose text would pass for a user's words."""
    if role and role not in _ROLES and role not in participants.names:
        raise ValueError(
            f"its role {role!r} is not known. Use user, assistant, tool or a participant's name, "
            "or drop the row. Put the name of another speaker into source, with no role"
        )


def is_unnamed_reply(row: LogRow, participants: Participants) -> bool:
    if row.role != "assistant" or row.fields.get("name"):
        return False
    return row.source not in participants.agents


# ---- Rows that no history holds ----


def without_skipped_rows(
    rows: list[LogRow], participants: Participants, doubts: Doubts
) -> list[LogRow]:
    """Leave out chunks, traces and system rows. A system row that may say more is a doubt."""
    kept = []
    in_doubt = []
    for row in rows:
        if row.fields.get("source") == "llm_call_event" or row.fields.get("type") in _UNREAD_KINDS:
            continue
        if not _is_a_system_row(row, participants):
            kept.append(row)
        elif row is not rows[0] and not _is_a_prompt(row, participants):
            in_doubt.append(row)
    if in_doubt:
        cause = (
            f"the model would not get the log's system rows, such as row {in_doubt[0].number}, "
            "unless you give them the role user"
        )
        doubts[cause] = "system_rows"
    return kept


def _is_a_system_row(row: LogRow, participants: Participants) -> bool:
    if row.role:
        return row.role in _SYSTEM_ROLES
    return row.source == "system" and row.source not in participants.names


def _is_a_prompt(row: LogRow, participants: Participants) -> bool:
    try:
        text = text_of(row.fields.get("content")).strip()
    except ValueError:
        return False
    return bool(text) and text in participants.prompts


# ---- AutoGen 0.2 gives an agent the role user, and its proxy the role assistant ----


def speakers_of(rows: list[LogRow], participants: Participants) -> list[tuple[str, str]]:
    """Return each role, user or assistant, with each name that has it, in the order of the log."""
    first_agent = next(iter(participants.agents), "")
    speakers = (
        (row.role, first_agent if is_unnamed_reply(row, participants) else row.source)
        for row in rows
        # A row of calls has the role assistant from either side, so it shows nothing.
        if row.role in ("user", "assistant") and not has_calls(row)
    )
    return list(dict.fromkeys(speakers))


def is_unnamed_autogen_0_2(rows: list[LogRow], speakers: list[tuple[str, str]]) -> bool:
    # In a user proxy's own history, the first row is the proxy's, with the role "assistant".
    if not speakers or speakers[0][0] != "assistant":
        return False
    has_names = any(row.fields.get("name") for row in rows)
    return not has_names and any(row.fields.get("tool_responses") for row in rows)


def namesakes_of(
    speakers: list[tuple[str, str]], participants: Participants, doubts: Doubts
) -> set[str]:
    """Return the agents whose name, on a row with the role user, stands for a user."""
    if participants.kind != "agent":
        return {
            name for role, name in speakers if role == "assistant" and name in participants.agents
        }
    [agent] = participants.names
    return set() if _has_swapped_roles(speakers, agent, doubts) else {agent}


def _has_swapped_roles(speakers: list[tuple[str, str]], agent: str, doubts: Doubts) -> bool:
    """Return whether the agent has the role user and its proxy assistant, as in AutoGen 0.2."""
    assistants = {name for role, name in speakers if role == "assistant"}
    is_never_a_user = ("user", agent) not in speakers
    is_the_only_assistant = assistants == {agent}
    is_the_only_name = {name for _, name in speakers} == {agent}
    if is_never_a_user or is_the_only_assistant or is_the_only_name:
        return False

    looks_swapped = speakers[0][1] != agent and agent not in assistants
    is_certain = looks_swapped and bool(assistants)
    if not is_certain:
        reading = "the agent's" if looks_swapped else "a user's"
        cause = f"rows with the role user and the name {agent} are taken to be {reading}"
        doubts[cause] = "swapped_roles"
    return looks_swapped
