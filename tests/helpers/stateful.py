"""Tools, contexts and agents that keep something which AutoGen's own state leaves out."""

from datetime import date
from types import SimpleNamespace

from autogen_agentchat import agents
from autogen_agentchat.agents import ApprovalResponse, MessageFilterConfig, PerSourceFilter
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.code_executor import CodeExecutor, CodeResult
from autogen_core.memory import (
    ListMemory,
    Memory,
    MemoryContent,
    MemoryQueryResult,
    UpdateContextResult,
)
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import SystemMessage, UserMessage
from autogen_core.tools import BaseToolWithState, TextResultContent, ToolResult, Workbench
from autogen_ext.memory.canvas import TextCanvasMemory
from pydantic import BaseModel
from support import FakeModel, agent, team, weather

from recipes import full_state


class Task(BaseModel):
    task: str = ""


class Count(BaseModel):
    count: int = 0
    since: date = date(2026, 1, 1)  # Not JSON until it is dumped as JSON.


class Counter(BaseToolWithState):
    def __init__(self, name="counter", count=0):
        super().__init__(Task, int, Count, name, "Counts its calls.")
        self.state = Count(count=count)

    async def run(self, args, cancellation_token):
        self.state.count += 1
        return self.state.count

    def save_state(self):
        return self.state

    def load_state(self, state):
        self.state = state


class Basket(Workbench):
    """Each of its tools adds the task to one list, and returns the list."""

    def __init__(self, *tools, items=()):
        self.tools, self.items = tools or ["add"], list(items)

    async def list_tools(self):
        return [{"name": name} for name in self.tools]

    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        self.items.append(arguments["task"])
        return ToolResult(name=name, result=[TextResultContent(content=str(self.items))])

    async def save_state(self):
        return {"items": list(self.items)}

    async def load_state(self, state):
        self.items = list(state["items"])

    async def start(self):
        pass

    stop = reset = start


class Stateless(Basket):
    async def save_state(self):
        raise NotImplementedError


class Counting(UnboundedChatCompletionContext):
    """A context that keeps more than its messages, and does not save it."""

    count = 0

    async def add_message(self, message):
        self.count += 1
        await super().add_message(message)


class SavedCounting(Counting):
    async def save_state(self):
        extra = {"count": self.count} if self.count else {}
        return {**await super().save_state(), **extra}

    async def load_state(self, state):
        await super().load_state(state)
        self.count = state.get("count", 0)


class Diary(Memory):
    """Keeps what the person said in a dict, and shows it to the model."""

    def __init__(self):
        self.said, self.limit = {}, 3

    async def update_context(self, model_context):
        last = (await model_context.get_messages())[-1].content
        await model_context.add_message(SystemMessage(content=f"Earlier: {self.said}"))
        self.said[str(len(self.said))] = last
        return UpdateContextResult(memories=MemoryQueryResult(results=[]))

    async def query(self, *arguments, **options):
        pass

    add = clear = close = query


class Echo(CodeExecutor):
    """Runs nothing: the output is the code."""

    async def execute_code_blocks(self, code_blocks, cancellation_token):
        return CodeResult(exit_code=0, output=code_blocks[0].code)

    async def start(self):
        pass

    stop = restart = start


def fact(content):
    return MemoryContent(content=content, mime_type="text/plain")


def notes(*texts, name=None):
    return ListMemory(name, list(map(fact, texts)))


def canvas(*texts):
    memory = TextCanvasMemory()
    for text in texts:
        memory.canvas.add_or_update_file("a.txt", text)
    return memory


def full_agent(name="assistant", model=None, **options):
    options.setdefault("system_message", f"You are {name}.")
    return full_state.AssistantAgent(name, model or FakeModel(parallel_calls=False), **options)


def approve(request):
    return ApprovalResponse(approved=True, reason="It only echoes.")


def coder(name, model, kind=full_state.CodeExecutorAgent, **options):
    return kind(name, Echo(), model_client=model, approval_func=approve, **options)


def only_tasks(name, wrapped, kind=full_state.MessageFilterAgent):
    return kind(name, wrapped, MessageFilterConfig(per_source=[PerSourceFilter(source="user")]))


def loop(model, kind=full_state.GraphFlow, **options):
    """a, then b and c at once, then d. That goes back to a twice in three times, or on to e."""
    builder = DiGraphBuilder()
    for name in "abcde":
        builder.add_node(agent(name, model))
    for source, target in ["ab", "ac", "bd", "cd"]:
        builder.add_edge(source, target)
    builder.add_edge("d", "a", condition=lambda said: int(said.content[1:4], 16) % 3 > 0)
    builder.add_edge("d", "e", condition=lambda said: int(said.content[1:4], 16) % 3 == 0)
    builder.set_entry_point("a")
    return kind(builder.get_participants(), builder.build(), **options)


def panel(model, **options):
    """A selector whose context starts with an example, which reset() would erase."""
    context = UnboundedChatCompletionContext([UserMessage(content="Example.", source="user")])
    members = [agent(name, model) for name in ("x", "y", "z")]
    return SelectorGroupChat(members, model, max_turns=2, model_context=context, **options)


# AutoGen's own classes, under the names that the recipe full_state has for them.
AUTOGEN = SimpleNamespace(**vars(agents), GraphFlow=GraphFlow)


def with_a_memory(name, model):
    memory = notes("Be kind.")

    async def remember(task: str) -> str:
        await memory.add(fact(task))
        return "Kept."

    return agent(name, model, tools=[remember], memory=[memory])


def with_agent_tools(model, classes):
    clerk = with_a_memory("clerk", model)
    helper = classes.AssistantAgent("helper", model, tools=[AgentTool(clerk)])
    return classes.AssistantAgent("ann", model, tools=[AgentTool(helper)], max_tool_iterations=2)


def with_canvas(model, classes):
    memory = TextCanvasMemory()
    tools = [memory.get_update_file_tool()]
    return classes.AssistantAgent("ann", model, tools=tools, memory=[memory])


def with_all_within_a_tool(model, classes):
    counting = classes.AssistantAgent("b", model, tools=[Counter()])
    society = classes.SocietyOfMindAgent("s", team([counting], max_turns=1), model)
    coding = coder("f", model, classes.CodeExecutorAgent)
    members = [only_tasks("f", coding, classes.MessageFilterAgent), society]
    return classes.AssistantAgent("ann", model, tools=[TeamTool(team(members, model), "ask", ".")])


# Each takes a model, and AUTOGEN or the recipe full_state.
FULL_KINDS = {
    "agent tool": with_agent_tools,
    "team tool": lambda m, c: c.AssistantAgent("ann", m, tools=[TeamTool(panel(m), "ask", ".")]),
    "tool": lambda m, c: c.AssistantAgent("ann", m, tools=[Counter(), weather]),
    "workbench": lambda m, c: c.AssistantAgent("ann", m, workbench=[Basket("put"), Basket("lay")]),
    "canvas": with_canvas,
    "code": lambda m, c: coder("ann", m, c.CodeExecutorAgent),
    "society": lambda m, c: c.SocietyOfMindAgent("ann", team(model=m), m),
    "filter": lambda m, c: only_tasks("ann", agent("ann", m), c.MessageFilterAgent),
    "graph": lambda m, c: loop(m, c.GraphFlow, max_turns=2),
    "graph in a tool": lambda m, c: c.AssistantAgent(
        "ann", m, tools=[TeamTool(loop(m, c.GraphFlow, max_turns=2), "ask", ".")]
    ),
    "all within a tool": with_all_within_a_tool,
}


def build_full(kind, dice, model, classes):
    """One of FULL_KINDS, alone or in a team."""
    target = FULL_KINDS[kind](model, classes)
    return dice.choice([target, team([target, "bob"], model, max_turns=2)])


def endless():
    return team(max_turns=None)
