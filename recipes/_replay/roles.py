"""Who speaks in a row that is no dump."""

from .results import RESULT_ROLES
from .rows import Cast, Fields

_ROLES = ("user", "assistant", "system", "developer", *RESULT_ROLES)
_OTHER_SPELLINGS = {"human": "user", "ai": "assistant", "model": "assistant", "bot": "assistant"}


def role_and_source(row: Fields, cast: Cast) -> tuple[str, str]:
    """Return the row's role, which may be a participant's name or empty, and who speaks in it."""
    spelled = str(row.get("role") or "")
    role = spelled.strip().lower()
    if role not in _ROLES:
        for participant in (spelled, role):
            if participant in cast.names:  # So a participant named bot is that participant.
                return participant, participant
        role = _OTHER_SPELLINGS.get(role, role)
    name = row.get("name") if role else None  # With no role, "name" may be the chat's.
    return role, str(name or row.get("source") or role)


def check_role(role: str, cast: Cast) -> None:
    """Refuse a role such as reasoning or error, whose text would pass for a user's words."""
    if role and role not in _ROLES and role not in cast.names:
        raise ValueError(
            f"its role {role!r} is not known. Use user, assistant, tool or a participant's name, "
            "or drop the row. Put the name of another speaker into source, with no role"
        )


def is_unnamed_reply(row: Fields, role: str, source: str, cast: Cast) -> bool:
    return role == "assistant" and not row.get("name") and source not in cast.agents


def speakers_of(table: list[Fields], cast: Cast) -> list[tuple[str, str]]:
    """Return the role and the name of each row of text that has the role user or assistant."""
    speakers = []  # A row of calls says nothing: its role is assistant from either side.
    for row in table:
        if row.get("role") and not (row.get("tool_calls") or row.get("function_call")):
            role, source = role_and_source(row, cast)
            if role in ("user", "assistant"):
                unnamed = is_unnamed_reply(row, role, source, cast)
                speakers.append((role, next(iter(cast.agents), "") if unnamed else source))
    return speakers


def is_unnamed_autogen_0_2(table: list[Fields], speakers: list[tuple[str, str]]) -> bool:
    if not speakers or speakers[0][0] != "assistant":  # From its own side, the proxy begins.
        return False
    has_names = any(row.get("name") for row in table)
    return not has_names and any("tool_responses" in row for row in table)


def namesakes_of(speakers: list[tuple[str, str]], cast: Cast, doubts: list[str]) -> set[str]:
    """Return the agents whose name, on a row with the role user, stands for a user."""
    if cast.kind != "agent":
        return {name for role, name in speakers if role == "assistant" and name in cast.agents}
    [agent] = cast.names
    return set() if _has_swapped_roles(speakers, agent, doubts) else {agent}


def _has_swapped_roles(speakers: list[tuple[str, str]], agent: str, doubts: list[str]) -> bool:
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
        doubts.append(f"rows with the role user and the name {agent} are taken to be {reading}")
    return looks_swapped
