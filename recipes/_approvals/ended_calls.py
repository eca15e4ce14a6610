"""Find the attempts and the denials of guarded calls that lie between two saves."""

from typing import NamedTuple

from _state_persistence.saved_tree import Json, parse

from .unfinished_turn import Call, Step


class _SavedCall(NamedTuple):
    agent: str
    call: Call


# A step's id, and a call's place in that step. A deploy can rename the agent, our id of a call is
# made anew at each decision, and a model can repeat its own id and its whole request.
_CallAddress = tuple[str | None, int]


def calls_ended_between(earlier: bytes | None, later: bytes | None) -> list[Json]:
    """Return an entry for each attempt and each denial. Pass None for a finished state."""
    before = _calls_in(earlier)
    after = _calls_in(later)
    entries = []
    for address, (agent, call) in (before | after).items():
        old = before[address].call if address in before else None
        if old and old.status == "done":  # An earlier save has listed it.
            continue
        if old and _has_started_again(old, call):
            entries.append(_entry(agent, call, "may_have_run"))
        has_ended = call.status == "done" or address not in after
        if has_ended and (call.may_have_run or call.needs_approval):
            entries.append(_entry(agent, call, call.outcome))
    return entries


def _calls_in(state: bytes | None) -> dict[_CallAddress, _SavedCall]:
    if not state:
        return {}
    saved = parse(state)
    calls = {}
    for name, agent in saved.paused_agents.items():
        step = Step.model_validate(agent.step)
        for place, call in enumerate(step.calls):
            calls[step.id, place] = _SavedCall(name or saved.setups[0]["name"], call)
    return calls


def _has_started_again(old: Call, new: Call) -> bool:
    """Return whether an interrupted call has a new attempt. Each start gives a call a new id."""
    return old.may_have_run and new.status == "waiting" and new.id != old.id


def _entry(agent: str, call: Call, outcome: str) -> Json:
    """Describe the call. Its request is public only if its tool asks, or a person has decided."""
    return {
        "agent": agent,
        "tool": call.request.name if call.needs_approval else None,
        "arguments": call.request.arguments if call.needs_approval else None,
        "outcome": outcome,
    }
