"""What a team has said in public, as far as its saved state shows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache

import autogen_agentchat.agents
import autogen_agentchat.teams
from autogen_agentchat.messages import BaseAgentEvent, MessageFactory

from .autogen_internals.teams import message_classes_of
from .saved_tree import Json, SavedState, Setup, to_json

_AUTOGENS_KINDS = {*autogen_agentchat.agents.__all__, *autogen_agentchat.teams.__all__}
# A class that is not among these may put inner messages beside its answer, under any name.
_PLAIN_KINDS = _AUTOGENS_KINDS - {"MessageFilterAgent"}


def said_in_public(
    team: SavedState, factory: MessageFactory, never_in_a_tool: Collection[str] = ()
) -> list[Json]:
    """Return the tasks and the answers: no event, no inner message, and no word of a sub-agent.

    All that was said during a tool call counts as the tool's, unless it is from one of these names.
    """
    classes = message_classes_of(factory)  # factory.create() would unpack images.
    said: list[Json] = []
    calls = defaultdict(list)  # For each agent's open calls, how much was said before them.
    for dump in team.thread:
        if dump["type"] == "ToolCallRequestEvent":
            calls[dump["source"]].append(len(said))
        elif dump["type"] == "ToolCallExecutionEvent" and calls[dump["source"]]:
            start = calls[dump["source"]].pop()
            said[start:] = [each for each in said[start:] if each["source"] in never_in_a_tool]
        elif not issubclass(classes.get(dump["type"], object), BaseAgentEvent):
            said.append(dump)
    if team.setups and not has_custom_agents(setup["kind"] for setup in team.setups):
        return said
    is_an_answer = _test_for_answers(team, team.setups[0] if team.setups else None)
    return list(filter(is_an_answer, said))


def has_custom_agents(kinds: Iterable[str]) -> bool:
    return not _PLAIN_KINDS.issuperset(kinds)


def find_answers(team: SavedState, setup: Setup | None) -> dict[str, bool]:
    """Return for each message's id whether it is a task or an answer."""
    is_an_answer = _test_for_answers(team, setup)
    return {dump["id"]: is_an_answer(dump) for dump in team.thread if "id" in dump}


def _test_for_answers(team: SavedState, setup: Setup | None) -> Callable[[Json], bool]:
    """Return a function that tells whether a message of the thread is a task or an answer.

    The function goes by the setup's note of answers. A message with no note is an answer if
    another participant was sent its words.
    """
    noted = (setup or {}).get("answers", {})

    @cache
    def sent() -> set[tuple[object, bytes]]:
        return set(map(_words, _sent_within(team, is_bare=setup is None)))

    def is_an_answer(dump: Json) -> bool:
        if dump.get("id") in noted:
            return bool(noted[dump["id"]])
        return _words(dump) in sent()

    return is_an_answer


def _sent_within(team: SavedState, is_bare: bool) -> Iterator[Json]:
    for name in team.participants:
        yield from team.entries[name].unread
        member = team.member(name)
        if member.is_team:
            yield from _sent_within(member, is_bare)
        elif member.is_built_in or member.is_unfinished:
            for message in (member.context or {}).get("messages", []):
                # A bare state names no classes, so an assistant's replies count as its answers.
                if is_bare or message.get("source") != name:
                    yield message


def _words(dump: Json) -> tuple[object, bytes]:
    content = dump.get("content")  # A model reads a structured message as compact JSON.
    text = content if isinstance(content, str) else to_json(content, fast=True).decode()
    return dump.get("source"), to_json(text)
