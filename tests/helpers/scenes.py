"""Targets for the service, each with the chunks and the messages that a person may see."""

import asyncio

from autogen_agentchat.base import Handoff
from autogen_agentchat.conditions import HandoffTermination, TextMessageTermination
from autogen_agentchat.teams import DiGraphBuilder, SelectorGroupChat, Swarm
from autogen_agentchat.tools import AgentTool, TeamTool
from serving import Script, speaker
from stateful import notes, only_tasks
from support import agent, team, weather

from recipes.full_state import GraphFlow, SocietyOfMindAgent


def boss(inner="spy", **options):
    tools = [AgentTool(speaker(inner, "Secret."))]
    return speaker(
        "a", ("Secret plan.", inner), "Done.", tools=tools, reflect_on_tool_use=True, **options
    )


def with_a_namesake_in_a_tool():
    inner = TeamTool(
        team([speaker("a", "Secret."), speaker("b", "Secret.")], max_turns=2), "t", "."
    )
    first = speaker("a", (None, "t"), "Done.", tools=[inner], reflect_on_tool_use=True)
    return team([first, speaker("b", "Fine.")], max_turns=2)


def society(inner):
    return SocietyOfMindAgent("s", team([speaker(inner, "Secret.")], max_turns=1), Script("Done."))


def swarm(*members):
    stop = HandoffTermination("user") | TextMessageTermination("b")
    return Swarm(list(members), termination_condition=stop, max_turns=5)


def asking(thought, handoff="user"):
    return speaker(
        "a", (thought, "weather", "transfer_to_user"), tools=[weather], handoffs=[handoff]
    )


def fan_out():
    """b speaks while a's tool is running."""
    has_spoken, in_the_tool = asyncio.Event(), asyncio.Event()

    async def wait() -> str:
        in_the_tool.set()
        await has_spoken.wait()
        await asyncio.sleep(0.05)
        return "Waited."

    class Late(Script):
        async def create(self, messages, **options):
            await in_the_tool.wait()
            has_spoken.set()
            return await super().create(messages)

    builder = DiGraphBuilder().add_node(speaker("a", (None, "wait"), tools=[wait]))
    builder.add_node(agent("b", Late("Meanwhile."), model_client_stream=True))
    return GraphFlow(builder.get_participants(), builder.build())


SCENES = {
    "agent": (
        lambda: speaker("a", "Hello.", memory=[notes("Secret.")]),
        ["a: Hello."],
        ["a: Hello."],
    ),
    "sub-agent": (boss, ["a: Done."], ["a: Done."]),
    "sub-agent of one name": (lambda: boss("a"), ["a: Done."], ["a: Done."]),
    "namesakes in a tool": (with_a_namesake_in_a_tool, *[["a: Done.", "b: Fine."]] * 2),
    "summary": (
        lambda: team([speaker("a", ("Secret.", "weather"), tools=[weather])], max_turns=1),
        [],
        ["a: Sunny in Oslo"],
    ),
    "nested team": (
        lambda: team([team([speaker("a", "One."), society("spy")], max_turns=2)], max_turns=1),
        ["a: One."],
        ["a: One.", "s: Done."],
    ),
    "society with a namesake": (
        lambda: team([society("b"), speaker("b", "Fine.")], max_turns=2),
        ["b: Fine."],
        ["s: Done.", "b: Fine."],
    ),
    "selector that streams": (
        lambda: SelectorGroupChat(
            [speaker("a", "Hello."), agent("b")],
            Script("a"),
            max_turns=1,
            model_client_streaming=True,
            emit_team_events=True,
        ),
        ["a: Hello."],
        ["a: Hello."],
    ),
    "filter": (lambda: only_tasks("f", speaker("a", "Hello.")), ["a: Hello."], ["a: Hello."]),
    "fan-out": (fan_out, ["b: Meanwhile."], ["b: Meanwhile.", "a: Waited."]),
    "handoff to an agent": (
        lambda: swarm(
            speaker("a", ("Secret.", "transfer_to_b"), handoffs=["b"]), speaker("b", "Yes?")
        ),
        ["b: Yes?"],
        ["b: Yes?"],
    ),
    "handoff to the person": (lambda: swarm(asking("May I?")), [], ["a: May I?"]),
    "lone handoff": (lambda: asking("May I?"), [], ["a: May I?"]),
    "own handoff text": (
        lambda: swarm(asking(None, Handoff(target="user", message="Approve?"))),
        [],
        ["a: Approve?"],
    ),
    "no words": (lambda: swarm(asking(None)), [], []),
    "no words after a tool": (
        lambda: speaker("a", (None, "weather"), "", tools=[weather], reflect_on_tool_use=True),
        ["a: "],
        [],
    ),
}
