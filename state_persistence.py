"""Save an AutoGen agent's conversation, and resume it in a brand-new agent.

AutoGen does this with two calls, and any JSON store can stand between them:

    state = await old_agent.save_state()
    await new_agent.load_state(state)

In a real program, let session() make them. It guards against crashes, races and the wrong file:

    async with session(build, "chat.json") as agent:  # build() returns a fresh agent or team.
        await agent.run(task="Hello.")

Run this file to see the two calls work:

    python state_persistence.py                                  the demo
    python state_persistence.py --session chat.json "message"    one turn of a saved chat
"""

import argparse
import asyncio
import copy
import hashlib
import importlib.util
import io
import json
import os
import re
import sys
import tempfile
import threading
import traceback
import warnings
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import autogen_agentchat.state
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.messages import BaseChatMessage, BaseMessage, MultiModalMessage, TextMessage
from autogen_core import AgentId
from autogen_core.memory import ListMemory, Memory, MemoryContent, MemoryMimeType
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import (
    ChatCompletionClient,
    CreateResult,
    LLMMessage,
    ModelInfo,
    RequestUsage,
)
from autogen_core.tools import BaseTool, Workbench
from autogen_ext.models.replay import ReplayChatCompletionClient
from dotenv import load_dotenv
from filelock import AsyncFileLock
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json

# ---- The demo: save_state(), JSON, a new agent, load_state() ----


async def demo(model: ChatCompletionClient, color: str) -> int:
    """Tell one agent a color, ask a new one for it, and return the exit code."""
    question = "What is my favorite color?"

    print("--- First Interaction: Establishing a preference ---")
    first = build_agent(model)
    await _say(first, f"My favorite color is {color}. Can you remember that?")

    print("\n--- Saved state of assistant ---")
    state = await first.save_state()
    print(json.dumps(state, indent=2, ensure_ascii=False))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state.json")
        path.write_text(json.dumps(state))  # Fine for a demo. Real programs use session(), below.

        print("\n--- Second Interaction: Resuming conversation with restored state ---")
        second = build_agent(model)
        await second.load_state(json.loads(path.read_text()))
        answer = await _say(second, question)

    print("\n--- Control: A new agent that loaded nothing ---")
    guess = await _say(build_agent(model), question)
    return _verdict(color, answer, guess)


def build_agent(model: ChatCompletionClient) -> AssistantAgent:
    """The state holds the conversation only. The model, prompt and tools come from here."""
    prompt = "You are a helpful assistant. Be brief."
    return AssistantAgent("assistant", model_client=model, system_message=prompt)


async def _say(agent: AssistantAgent, text: str) -> str:
    print(f"user: {text}")
    reply = await ask(agent, text)
    print(f"{agent.name}: {reply}")
    return reply


async def ask(agent: AssistantAgent, text: str) -> str:
    """Run one turn and return the reply. AutoGen would count a broken one as a success."""
    _task, *said = (await agent.run(task=text)).messages
    _check_reply(said)
    return said[-1].to_text()


def _check_reply(said: Sequence[BaseMessage], what: str = "the reply") -> None:
    if isinstance(said[-1], BaseChatMessage) and not said[-1].to_text().strip():
        raise ValueError("the model sent an empty reply")
    # A reply that was cut within an emoji ends in a lone surrogate, which UTF-8 cannot hold.
    if any(re.search(r"[\ud800-\udfff]", message.to_text()) for message in said):
        raise ValueError(f"{what} holds half an emoji, which no later request could carry")


def _verdict(color: str, answer: str, guess: str) -> int:
    word = re.compile(rf"(?<![a-z]){re.escape(color)}(?![a-z])", re.IGNORECASE)
    if not word.search(answer):
        print(f"\nFAIL: the restored agent did not recall {color}.")
        return 1
    if word.search(guess):
        print(f"\nUNCLEAR: both said {color}, so the model may be guessing. Try another --color.")
    else:
        print(f"\nPASS: only the restored agent knew {color}. In your own program, use session().")
    return 0


# ---- The demo's models: a stand-in, or the real one that .env names ----

_DEFAULT_MODEL = "gpt-6-luna"
_TIMEOUT_SECONDS = 60
# These call tools only with reasoning off. Others, such as gpt-6-astra, reject that setting.
_NO_REASONING = re.compile(r"\bgpt-(6-luna|6-sol|5\.6)")


class StandIn(ReplayChatCompletionClient):
    """A model for runs with no key. It knows only what is in the messages it is sent."""

    def __init__(
        self, chat_completions: Sequence[str | CreateResult], model_info: ModelInfo | None = None
    ) -> None:
        super().__init__(chat_completions, model_info)
        if model_info is None:
            self.model_info["function_calling"] = True  # Else an agent with tools refuses it.

    async def create(self, messages: Collection[LLMMessage], **_: Any) -> CreateResult:
        text = "\n".join(str(message.content) for message in messages)
        colors = re.findall(r"favou?rite colou?r is ([^.!?\n]+)", text, re.IGNORECASE)
        reply = f"Your favorite color is {colors[-1]}." if colors else "I do not know."
        usage = RequestUsage(prompt_tokens=0, completion_tokens=0)
        return CreateResult(finish_reason="stop", content=reply, usage=usage, cached=False)

    async def create_stream(
        self, messages: Collection[LLMMessage], **options: Any
    ) -> AsyncGenerator[str | CreateResult, None]:
        result = await self.create(messages, **options)
        if isinstance(result.content, str):
            for word in re.findall(r"\s*\S+", result.content):
                yield word
        yield result


def choose_model(offline: bool = False, *, required: bool = False) -> ChatCompletionClient:
    """The model set in the environment or ./.env, else the stand-in unless one is `required`."""
    _read_env()
    key = os.getenv("OPENAI_API_KEY", "").strip()
    url = os.getenv("OPENAI_BASE_URL", "").strip()
    name = os.getenv("OPENAI_MODEL", "").strip() or _DEFAULT_MODEL
    if required and not (offline or key or url):
        sys.exit("Error: set OPENAI_API_KEY or OPENAI_BASE_URL, or pass --offline.")
    if offline or not (key or url):
        print("Using an offline stand-in, not a real model. See .env.example to set one.")
        return StandIn([])

    from autogen_ext.models.openai import OpenAIChatCompletionClient  # Slow, so only when needed.

    warnings.filterwarnings("ignore", "Resolved model mismatch")
    options: Any = {"reasoning_effort": "none"} if _NO_REASONING.search(name) else {}
    return OpenAIChatCompletionClient(
        model=name,
        api_key=key or "not-needed",
        base_url=url or "https://api.openai.com/v1",  # Else AutoGen picks a host by model name.
        timeout=_TIMEOUT_SECONDS,
        model_info={  # AutoGen knows neither new nor local models.
            "family": "unknown",
            "vision": True,
            "function_calling": True,
            "json_output": True,
            "structured_output": True,
            "multiple_system_messages": True,
        },
        **options,
    )


def _read_env() -> None:
    try:
        load_dotenv(".env", encoding="utf-8-sig")
    except UnicodeError:
        sys.exit("Error: .env is not UTF-8 text. Save it again as UTF-8.")


# ---- The library: session, save, load, snapshot, restore ----
# The lesson is over. These make its two calls safe against crashes, races and the wrong file.
# To use them, copy this file whole, and write: from state_persistence import session

_KEY = "state_persistence"
_FORMAT = 1
_MAX_BYTES = 256 * 2**20
_Target = TypeVar("_Target", bound=ChatAgent | Team)
_Build = Callable[[], _Target | Awaitable[_Target]]
_State = Mapping[str, Any]
_Store = Callable[[bytes], Awaitable[None]]
_Setup = dict[str, Any]  # What a snapshot notes about one agent or team. See _setup().


class StateError(Exception):
    """The conversation cannot be saved or resumed exactly. The message says why."""

    def __str__(self) -> str:
        return _printable(super().__str__())  # It can quote a name from a file.


@asynccontextmanager
async def session(
    build: _Build[_Target], path: str | Path, *, allow_changes: bool = False
) -> AsyncIterator[_Target]:
    """Yield build() with the file loaded, and save it if the block ends without an error."""
    path = Path(path).resolve()
    _make_folder(path.parent)
    # Held from the load to the save: an atomic write alone would still lose a racing turn.
    async with AsyncFileLock(f"{path}.lock", run_in_executor=False):
        is_new = not _exists(path)
        async with _built(build, path, is_new, partial(_store, path)) as target:
            if not is_new:
                await load(target, path, allow_changes=allow_changes)
            yield target
            await save(target, path)


async def save(target: ChatAgent | Team, path: str | Path) -> None:
    """Write a snapshot so that a crash at any moment leaves one whole file, old or new."""
    try:
        data = await snapshot(target)
    except StateError as error:
        raise StateError(f"Cannot save {path}: {error}") from error
    await _store(Path(path).resolve(), data)


async def load(target: ChatAgent | Team, path: str | Path, *, allow_changes: bool = False) -> None:
    """Restore the target from a file."""
    try:
        await restore(target, _read(path), allow_changes=allow_changes)
    except StateError as error:
        raise StateError(f"Cannot load {path}: {error}") from error


async def snapshot(target: ChatAgent | Team) -> bytes:
    """Return AutoGen's own state as JSON, plus one key for the setup and the memories."""
    with _refusing("the state would not come back"):
        state = await target.save_state()
        parts = await _inspect(target)
        _check_state(target.name, state, like=state)
        _check_threads(parts)
        data = _serialize(state, parts)
    for part in parts:
        for cure in await _cures_for_losses(part.target):
            warnings.warn(f"{_left_out(part.name)} {cure}", stacklevel=2)
    return data


async def restore(target: ChatAgent | Team, data: bytes, *, allow_changes: bool = False) -> None:
    """Load a snapshot or a bare save_state() dict, or raise StateError and change nothing."""
    state, setups = _parse(data)
    before = copy.deepcopy(await target.save_state())
    parts = await _inspect(target)
    _check_unused(target.name, parts)
    with _refusing("the state is malformed", hint="" if setups else _UPGRADE):
        if setups:
            _check_setups(setups, parts, allow_changes)
        _check_state(target.name, state, like=before)
        memories = [_unpack_memories(setup) for setup in setups]
        await _load_or_undo(target, state, before, parts)
    unplaced = _fill_memories(parts, memories)
    if _unplaced_keys(target.name, state, like=before):
        # An empty context may leave a key out of its state, so ask again now that it is loaded.
        unplaced += _unplaced_keys(target.name, state, like=await target.save_state())
    for what in unplaced:
        warnings.warn(_LostPartWarning(what), stacklevel=2)


# ---- Helpers: an object that is made outside build() would carry one chat into another ----


@dataclass
class _Block:
    """One `async with` of a store. Its target and its store are None once it has ended."""

    conversation: object  # Such as its path.
    target: Any
    store: _Store | None  # Saves a snapshot before the block ends, as recipes.approvals does.


@dataclass
class _Loan:
    """A ListMemory keeps the very list that it is given, and a restore writes into that list."""

    items: list[MemoryContent]
    defaults: list[MemoryContent]
    block: _Block


# By each object's id(), since not every object has a hash.
_LAST_BLOCKS: dict[int, _Block] = {}
_LAST_TOOLS: dict[int, list[Any]] = {}
_LOANS: dict[int, _Loan] = {}
_BLOCKS_LOCK = threading.RLock()  # A garbage collection within it can end a block.


@asynccontextmanager
async def _built(
    build: _Build[_Target], conversation: object, is_new: bool, store: _Store | None = None
) -> AsyncIterator[_Target]:
    """Yield build(), and mark the objects that hold its conversation, such as its contexts."""
    target = await _call(build)
    holders = await _holders(target)
    block = _Block(conversation, target, store)
    try:
        with _BLOCKS_LOCK:
            _check_unshared(holders, conversation, is_new)
            for name, holder in holders:
                if isinstance(holder, ListMemory) and id(holder) not in _LAST_BLOCKS:
                    _borrow_list(name, holder, block)
                _remember(_LAST_BLOCKS, holder, block)
        if is_new:  # List its tools, as restore() does, in case their server dies before the save.
            await target.save_state()
            await _inspect(target)
        yield target
    finally:
        block.target = block.store = None
        _forget_loans()


async def _call(build: _Build[_Target]) -> _Target:
    if not callable(build):
        raise TypeError("build must be a function that makes a new agent or team on each call")
    built = build()
    target = await built if isinstance(built, Awaitable) else built
    if not hasattr(target, "save_state"):
        raise TypeError(f"build() must return an agent or a team, not a {type(target).__name__}")
    return target


def _check_unshared(holders: list[tuple[str, object]], conversation: object, is_new: bool) -> None:
    """Refuse a leak that is certain, and warn of one that is possible."""
    doubts = []
    for name, holder in holders:
        last = _LAST_BLOCKS.get(id(holder))
        if last is None or (last.conversation == conversation and last.target is None):
            continue
        if isinstance(holder, ChatCompletionContext) and (
            last.target is not None or (is_new and _holds_messages(holder))
        ):
            raise StateError(f"{name} belongs to another conversation. {_BUILD_IT}")
        doubts.append(name)
    if doubts:
        shared = f"Another conversation has used {', '.join(dict.fromkeys(doubts))}"
        warnings.warn(f"{shared}, so its words may reach this one. {_BUILD_IT}", stacklevel=6)


def _borrow_list(name: str, memory: ListMemory, block: _Block) -> None:
    items = memory.content
    last = _LOANS.setdefault(id(items), _Loan(items, list(items), block))
    if last.block.conversation != block.conversation and items != last.defaults:
        cure = "Copy the list inside build(): ListMemory(memory_contents=list(defaults))."
        raise StateError(f"{name} has a list that another conversation has changed. {cure}")
    if last.block is block or last.block.target is None:
        last.block = block
    else:
        memory.content = list(items)  # An open block reads that list.


def _forget_loans() -> None:
    """A list takes no weak reference, so a count of 2 tells that only its loan still holds it."""
    with _BLOCKS_LOCK:
        for key, loan in list(_LOANS.items()):
            is_over = loan.block.target is None
            if is_over and (sys.getrefcount(loan.items) == 2 or loan.items == loan.defaults):
                _LOANS.pop(key, None)


def _remember(notes: dict[int, Any], about: object, note: object) -> None:
    if id(about) not in notes:
        weakref.finalize(about, notes.pop, id(about))
    notes[id(about)] = note


# ---- Helpers: what a state does not show ----
# AutoGen has no public way to ask for these facts. All reads of its private attributes are here.


@dataclass
class _Part:
    """One agent or team within a target."""

    target: Any
    name: str
    kind: str
    prompt: str | None = None
    schemas: list[Mapping[str, Any]] = field(default_factory=list)  # Of its tools.
    memories: dict[str, ListMemory] = field(default_factory=dict)
    members: Sequence[ChatAgent | Team] = ()
    used: bool = False  # It holds a conversation that load_state() would not replace.
    thread: Sequence[BaseMessage] = ()  # A team's messages.
    factory: Any = None  # What a team reads its messages back with.
    selector: ChatCompletionContext | None = None  # What a selector's model reads.


async def _inspect(target: Any) -> list[_Part]:
    """Describe the target, and then each agent or team within it."""
    kinds = _kinds(target)
    part = _Part(target, target.name, type(target).__name__)
    if "AssistantAgent" in kinds:
        await _inspect_assistant(target, part)
    elif "BaseGroupChat" in kinds:
        await _inspect_team(target, part)
    elif "OpenAIAgent" in kinds:
        part.prompt = target._instructions
        part.schemas = target.tools
    elif kinds & {"AzureAIAgent", "OpenAIAssistantAgent"}:
        part.used = target._thread is not None  # load_state() leaves a live thread in place.

    if kinds & {"BaseGroupChat", "SocietyOfMindAgent"}:  # Their states hold those of their members.
        part.members = _directly_within(target)
    parts = [part]
    for member in part.members:
        parts += await _inspect(member)
    return parts


async def _inspect_assistant(agent: Any, part: _Part) -> None:
    part.prompt = "\n".join(message.content for message in agent._system_messages)
    part.schemas = [tool.schema for tool in agent._handoff_tools]
    for workbench in agent._workbench:
        part.schemas += await _tools(workbench)
    for place, memory in enumerate(agent._memory or [], 1):
        if isinstance(memory, ListMemory):
            name = f"{memory.name} #{place}" if memory.name in part.memories else memory.name
            part.memories[name] = memory


async def _tools(workbench: Workbench) -> list[Any]:
    """The workbench's tools or, if its server has died, those that it listed last."""
    try:
        _remember(_LAST_TOOLS, workbench, await workbench.list_tools())
    except Exception:
        if id(workbench) not in _LAST_TOOLS:
            raise
    return _LAST_TOOLS[id(workbench)]


async def _inspect_team(team: Any, part: _Part) -> None:
    if team._is_running:
        raise StateError(f"{team.name} is running. Wait until its run has ended.")
    manager = await _manager(team)
    part.factory = team._message_factory
    part.thread = manager._message_thread
    part.used = bool(part.thread)
    if "SelectorGroupChat" in _kinds(team):
        part.prompt = team._selector_prompt
        part.selector = manager._model_context
        part.used |= _holds_messages(manager._model_context)  # Another team may share it.


async def _manager(team: Any) -> Any:
    address = AgentId(team._group_chat_manager_topic_type, team._team_id)
    return await team._runtime.try_get_underlying_agent_instance(address)


def _holds_messages(context: ChatCompletionContext) -> bool:
    messages = getattr(context, "_messages", [])  # A custom context may keep them elsewhere.
    return bool(messages) and messages != context._initial_messages


def _directly_within(target: Any) -> list[Any]:
    kinds = _kinds(target)
    if "BaseGroupChat" in kinds:
        return list(target._participants)
    if "SocietyOfMindAgent" in kinds:
        return [target._team]
    if "MessageFilterAgent" in kinds:
        return [target._wrapped_agent]
    if "AssistantAgent" in kinds:
        tools = [tool for workbench in target._workbench for tool in _stateful_tools(workbench)]
        return [tool._task_runner for tool in tools if "TaskRunnerTool" in _kinds(tool)]
    return []


async def _holders(target: Any) -> list[tuple[str, object]]:
    """The objects in which the target and those within it hold a conversation, each with a name."""
    own: list[tuple[str, object]] = []
    if isinstance(context := getattr(target, "_model_context", None), ChatCompletionContext):
        own.append(("model context", context))
    elif not _inherits(target, BaseChatAgent.save_state):
        own.append(("state", target))
    if isinstance(target, AssistantAgent):
        for memory in target._memory or []:
            if "TextCanvasMemory" in _kinds(memory):
                own.append(("canvas", vars(memory)["canvas"]))
            elif isinstance(memory, Memory):
                own.append(("memory", memory))
        for workbench in target._workbench if _is_full(target) else []:
            if tools := _stateful_tools(workbench):
                own += [(f"tool {tool.name}", tool) for tool in tools]
            elif await _has_state(workbench):
                own.append(("workbench", workbench))
    holders = [(f"{target.name}'s {what}", holder) for what, holder in own]
    # AutoGen's AssistantAgent does not save its sub-agents, so they may have their own session.
    if _is_full(target) or not isinstance(target, AssistantAgent):
        for inner in _directly_within(target):
            holders += await _holders(inner)
    return holders


def _is_full(target: object) -> bool:
    """Whether its state also holds what AutoGen leaves out, as with recipes.full_state."""
    return bool(getattr(target, "saves_full_state", False))


async def _cures_for_losses(target: Any) -> list[str]:
    """What to do about each thing that the target's own save_state() leaves out."""
    cures = []
    if kind := await _incomplete_kind(target):
        cures.append(f"Import {kind} from {_recipe('full_state')}, which saves the rest.")
    elif _inherits(target, BaseChatAgent.save_state) and "UserProxyAgent" not in _kinds(target):
        cures.append("Give its class a save_state and a load_state.")
    if _kinds(target) & {"AssistantAgent", "CodeExecutorAgent", "SocietyOfMindAgent"}:
        context = target.model_context
        keeps_more = not _inherits(context, ChatCompletionContext.add_message)
        if keeps_more and _inherits(context, ChatCompletionContext.save_state):
            cures.append("Give its model context a save_state and a load_state.")
    return cures


async def _incomplete_kind(target: Any) -> str | None:
    """The name of the target's AutoGen class, if that class saves only a part of it."""
    if _is_full(target):
        return None
    kinds = _kinds(target)
    if "AssistantAgent" in kinds:
        has_canvas = any("TextCanvasMemory" in _kinds(memory) for memory in target._memory or [])
        has_tool_state = any([await _has_state(workbench) for workbench in target._workbench])
        return "AssistantAgent" if has_canvas or has_tool_state else None
    incomplete = ["GraphFlow", "SocietyOfMindAgent"]
    if _inherits(target, BaseChatAgent.save_state):
        incomplete += ["CodeExecutorAgent", "MessageFilterAgent"]
    return next((kind for kind in incomplete if kind in kinds), None)


async def _has_state(workbench: Workbench) -> bool:
    """Whether the workbench has a state, or holds a tool that has one, such as an AgentTool."""
    if _stateful_tools(workbench):
        return True
    try:
        return _holds_data(await workbench.save_state())
    except Exception:
        return True  # It cannot tell us, which is no reason to lose the turn.


def _stateful_tools(workbench: Workbench) -> list[Any]:
    tools = [tool for tool in getattr(workbench, "_tools", []) if isinstance(tool, BaseTool)]
    return [tool for tool in tools if not _inherits(tool, BaseTool.save_state_json)]


def _holds_data(state: object) -> bool:
    """False for a state that has only labels, such as {"type": "...", "tools": {"add": {}}}."""
    if isinstance(state, Mapping):
        return any(_holds_data(state[key]) for key in state.keys() - {"type", "version"})
    return state is not None


def _inherits(value: object, method: Callable[..., Any]) -> bool:
    """Whether the value's class uses this method of a base class, and has none of its own."""
    return getattr(type(value), method.__name__) is method


def _kinds(value: object) -> set[str]:
    """The AutoGen classes of a value, by name, since some need extra packages to be imported."""
    return {each.__name__ for each in type(value).__mro__ if each.__module__.startswith("autogen_")}


# ---- Helpers: the steps of snapshot ----


def _check_threads(parts: list[_Part]) -> None:
    """Refuse a team's message that would read back changed, as a field with an alias can."""
    for part in parts:
        for message in part.thread:
            if type(message) in (TextMessage, MultiModalMessage):
                continue  # These always read back, and to encode an image again is slow.
            dump = message.dump()
            read_back = part.factory.create(dump)
            # One match is enough. Equal sets can dump in two orders, and images have no ==.
            if read_back != message and read_back.dump() != dump:
                raise ValueError(f"a {dump['type']} does not read back equal")


def _serialize(state: _State, parts: list[_Part]) -> bytes:
    if _KEY in state:
        raise ValueError(f"its own key {_KEY} is reserved")
    document = {**state, _KEY: {"format": _FORMAT, "setup": [_setup(part) for part in parts]}}
    _check_json_of_all_but_the_history(document)
    data = _to_json(document, fast=_has_autogens_history(parts[0].target))
    _check_size(len(data))
    return data


def _has_autogens_history(target: Any) -> bool:
    """Then the history is plain text, and holds no date, set or NaN for to_json to let through."""
    is_assistant = _inherits(target, AssistantAgent.save_state)
    return is_assistant and _inherits(target.model_context, ChatCompletionContext.save_state)


def _to_json(document: object, *, fast: bool = False) -> bytes:
    if fast:
        with suppress(PydanticSerializationError):  # It rejects half an emoji.
            return to_json(document)
    text = json.dumps(document, ensure_ascii=False, allow_nan=False, check_circular=False)
    return text.encode(errors="backslashreplace")  # Half an emoji becomes a JSON escape.


def _check_json_of_all_but_the_history(document: _State) -> None:
    """Refuse a value that would come back from JSON as another."""
    if document.get("type") == "AssistantAgentState":  # To save time: _check_history() saw these.
        document = {**document, "llm_context": {**document["llm_context"], "messages": []}}
    if json.loads(_to_json(document)) != document:
        raise ValueError("JSON cannot carry a tuple, or a key that is not a string")


def _setup(part: _Part) -> _Setup:
    return {
        "kind": part.kind,
        "name": part.name,
        "system_message": part.prompt,
        "tools": {_tool_name(schema): _fingerprint(schema) for schema in part.schemas},
        "participants": [member.name for member in part.members],
        "memory": {name: _pack_memory(memory) for name, memory in part.memories.items()},
    }


def _tool_name(schema: Mapping[str, Any]) -> str:
    return str(schema.get("name") or schema.get("server_label") or schema["type"])


def _fingerprint(schema: Mapping[str, Any]) -> str:
    """Python 3.13 strips a docstring's indentation, so a description's spacing does not count."""
    if description := schema.get("description"):
        schema = {**schema, "description": " ".join(description.split())}
    return _hash(schema)


def _hash(schema: Mapping[str, Any]) -> str:
    """A hash, since a tool's schema can hold a key in a default value or a URL."""
    lasting = {k: v for k, v in schema.items() if k not in ("headers", "authorization")}
    return hashlib.sha256(json.dumps(lasting, sort_keys=True).encode()).hexdigest()


def _pack_memory(memory: ListMemory) -> list[dict[str, Any]]:
    """Not model_dump(), which would bring an image back as a dict and an enum as a string."""
    return [{**dict(item), "mime_type": str(item.mime_type)} for item in memory.content]


def _left_out(name: str) -> str:
    return f"AutoGen's state leaves out part of {name}, so a resume may not be exact."


# ---- Helpers: the steps of restore ----


def _parse(data: bytes, caller: str = "restore") -> tuple[dict[str, Any], list[_Setup]]:
    """Split the data into AutoGen's state and our setups, of which a bare state has none."""
    if not isinstance(data, bytes | bytearray | str):
        kind = type(data).__name__
        cure = f"Pass what snapshot() returned, not a {kind}."
        raise StateError(f"{caller} takes JSON as bytes, but it was given a {kind}. {cure}")
    _check_size(len(data))
    with _refusing("the state is empty, cut short or not JSON"):
        state = json.loads(data)  # On bytes, this also reads a byte-order mark and UTF-16.
    _check_is_state(state)
    if _KEY not in state:
        return state, []
    with _refusing(f"the state's {_KEY} key is malformed"):
        extra = state.pop(_KEY)
        if extra["format"] > _FORMAT:
            raise StateError(f"format {extra['format']} is newer than this script. Update it.")
        if extra["format"] != _FORMAT or not extra["setup"]:
            raise ValueError("it has no known format, or no setup")
        return state, extra["setup"]


def _check_is_state(value: object) -> None:
    if not isinstance(value, dict) or not value:
        hints: dict[type, str] = {str: _UNWRAP, list: _REPLAY}
        raise StateError(_NO_STATE + hints.get(type(value), ""))


def _check_unused(name: str, parts: list[_Part]) -> None:
    if any(part.used for part in parts):
        raise StateError(f"{name} already holds a conversation. Build a new team or agent.")


def _check_setups(setups: list[_Setup], parts: list[_Part], allow_changes: bool) -> None:
    changes = []
    for saved, part in zip(setups, parts, strict=True):
        _check_owner(saved, part)
        changes += _changes(saved, part)
    if changes and not allow_changes:
        raise StateError(
            f"the state was saved by a different setup: {', '.join(changes)}. "
            "Pass allow_changes=True to go on anyway."
        )


def _check_owner(saved: _Setup, part: _Part) -> None:
    """Refuse the state of another agent or team. allow_changes does not cover this."""
    if (saved["kind"], saved["name"]) != (part.kind, part.name):
        owner = f"{saved['kind']} {saved['name']!r}"
        raise StateError(f"the state belongs to {owner}, not to {part.kind} {part.name!r}.")
    _check_members(part.name, saved["participants"], [member.name for member in part.members])


def _changes(saved: _Setup, part: _Part) -> list[str]:
    """The differences that allow_changes can accept, in words."""
    tools = {_tool_name(schema): schema for schema in part.schemas}
    changes = _differences(saved["memory"], part.memories, f"{part.name}'s memory ")
    changes += _differences(saved["tools"], tools, f"{part.name}'s tool ")
    for name, schema in tools.items():
        same = (_fingerprint(schema), _hash(schema))  # Older files hashed the schema as it was.
        if name in saved["tools"] and saved["tools"][name] not in same:
            changes.append(f"{part.name}'s tool {name} changed")
    if saved["system_message"] != part.prompt:
        changes.append(f"{part.name}'s system message changed")
    return changes


def _differences(old: Collection[str], new: Collection[str], prefix: str = "") -> list[str]:
    removed = [f"{prefix}{name} was removed" for name in old if name not in new]
    added = [f"{prefix}{name} was added" for name in new if name not in old]
    return removed + added


def _moves(old: list[str], new: list[str]) -> list[str]:
    before, after = [name for name in old if name in new], [name for name in new if name in old]
    return [f"{a} was moved" for a, b in zip(before, after, strict=True) if a != b]


async def _load_or_undo(
    target: ChatAgent | Team, state: _State, before: _State, parts: list[_Part]
) -> None:
    # A selector's load_state() only ever adds to its context, so that needs an undo of its own.
    contexts = [part.selector for part in parts if part.selector]
    contexts_before = [await context.save_state() for context in contexts]
    try:
        await target.load_state(state)
    except BaseException:
        await target.load_state(before)
        for context, context_before in zip(contexts, contexts_before, strict=True):
            await context.load_state(context_before)
        raise


def _unpack_memories(setup: _Setup) -> dict[str, list[MemoryContent]]:
    return {name: [_unpack(item) for item in items] for name, items in setup["memory"].items()}


def _unpack(item: dict[str, Any]) -> MemoryContent:
    known = {str(each): each for each in MemoryMimeType}
    mime_type = known.get(item["mime_type"], item["mime_type"])
    return MemoryContent.model_validate({**item, "mime_type": mime_type})


class _LostPartWarning(UserWarning):
    """The target cannot hold a part that was saved, so the next save will erase it."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The saved {_printable(what)} has no place to go, and is lost.")
        self.what = what


def _fill_memories(parts: list[_Part], saved: list[dict[str, list[MemoryContent]]]) -> list[str]:
    """Return the saved memories that the target has no place for."""
    unplaced = []
    for part, memories in zip(parts, saved, strict=False):  # A bare state has saved none.
        for name, contents in memories.items():
            if name in part.memories:
                part.memories[name].content[:] = contents  # In place: a tool may hold the list.
            elif contents:
                unplaced.append(f"memory {name}")
    return unplaced


def _unplaced_keys(name: str, state: _State, like: _State) -> list[str]:
    """What recipes.full_state or a custom model context saved, and `like` has no key for."""
    unplaced = []
    for member, saved, own in _side_by_side(name, state, like):
        if "full_state" not in own and _holds_data(saved.get("full_state")):
            unplaced.append(f"full_state of {member}")
        if saved.get("type") == "AssistantAgentState":
            for key, value in saved["llm_context"].items():
                if key not in own["llm_context"] and _holds_data(value):
                    unplaced.append(f"{key} of {member}'s model context")
    return unplaced


# ---- Helpers: the checks that both use ----


def _check_state(name: str, state: _State, like: _State) -> None:
    """Refuse what load_state() would take without a word. `like` is the target's own state."""
    for member, saved, own in _side_by_side(name, state, like):
        if saved.get("type") == "UnfinishedTurnState":
            if "unfinished_turn" in own:
                continue
            raise StateError(f"{member}'s turn is unfinished. Use {_recipe('approvals')} for it.")
        _check_type(member, saved, own)
        if _is_built_in(own):  # A custom agent's load_state() is the judge of its own state.
            _check_fields(member, saved, own)


def _side_by_side(name: str, state: _State, like: _State) -> Iterator[tuple[str, _State, _State]]:
    """Yield two states of a target, and then the two states of each agent or team within it."""
    yield name, state, like
    if like.get("type") == "TeamState":
        for member, inner in like["agent_states"].items():
            yield from _side_by_side(member, state["agent_states"][member], inner)
    elif _is_built_in(like):
        for key in like.keys() & {"agent_state", "inner_team_state"}:
            yield from _side_by_side(name, state[key], like[key])


def _is_built_in(state: _State) -> bool:
    return state.get("type") in autogen_agentchat.state.__all__


def _check_type(name: str, saved: _State, own: _State) -> None:
    kind, own_kind = str(saved.get("type")), str(own.get("type"))
    # In a custom agent's state, "type" can mean anything. AutoGen's types all end in "State".
    if kind != own_kind and (kind.endswith("State") or own_kind.endswith("State")):
        hint = "" if kind.endswith("State") else _UNWRAP
        raise StateError(f"{name} needs a state of type {own_kind}, but its type is {kind}.{hint}")


def _check_fields(name: str, saved: _State, own: _State) -> None:
    kind = saved["type"]
    if missing := getattr(autogen_agentchat.state, kind).model_fields.keys() - saved.keys():
        raise ValueError(f"{name}'s {kind} has no {min(missing)}")
    if saved["version"] not in ("1.0.0", own["version"]):
        raise StateError(f"{name}'s state has the unknown version {saved['version']}.")
    if "messages" in own.get("llm_context", ()):
        _check_history(name, saved["llm_context"]["messages"])
    if kind == "TeamState":
        # Sorted, since an editor or a database may have changed the order of the keys.
        _check_members(name, sorted(saved["agent_states"]), sorted(own["agent_states"]))


class _OtherTeamError(StateError):
    fault = ""  # The message without its advice, so that a recipe can give better advice.


def _check_members(name: str, old: list[str], new: list[str]) -> None:
    if old != new:
        changes = _differences(old, new, "participant ") or _moves(old, new)
        advice = f" If you changed the team on purpose, see {_recipe('change_team')}."
        if any("/" in key for key in old):  # The keys were once name/team_id.
            advice = _UPGRADE
        fault = f"the state is of another team than {name}: {', '.join(changes)}."
        error = _OtherTeamError(fault + advice)
        error.fault = fault
        raise error


def _check_history(name: str, messages: list[dict[str, Any]]) -> None:
    """Refuse a history that the model's API would reject on every later turn."""
    waiting: set[str] = set()  # The ids of tool calls with no result yet.
    for message in messages:
        kind, content = message["type"], message["content"]
        if kind == "FunctionExecutionResultMessage":
            waiting -= {result["call_id"] for result in content}
        elif waiting:
            break  # Results have to come straight after their calls.
        elif isinstance(content, str):
            continue
        elif not isinstance(content, list):
            raise ValueError(f"{name} has a {kind} with no text")
        elif kind == "AssistantMessage":
            waiting = {call["id"] for call in content}
    if waiting:
        raise StateError(f"{name}'s tool call {min(waiting)} has no result. Save between runs.")


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise StateError(f"the state has {size:,} bytes, which is over the limit of 256 MiB.")


# ---- Helpers: the words of errors ----


def _recipe(name: str) -> str:
    """The name under which the reader of an error can import or run a recipe."""
    installed = f"state_persistence_recipes.{name}"
    if importlib.util.find_spec("state_persistence_recipes"):
        return installed
    return f"recipes.{name} ({installed} after pip install)"


_NO_STATE = "this is JSON, but not the state of an agent or a team."
_BUILD_IT = "Make each agent, team, model context and memory inside build()."
_UPGRADE = f" If an older AutoGen wrote it, convert it with python -m {_recipe('upgrade_state')}."
_UNWRAP = f" If an app wrapped it, take it out with python -m {_recipe('upgrade_state')}."
_REPLAY = f" If it is a log of messages, use {_recipe('replay')}."
# Control codes other than the tab. Also the marks that turn text around, and half an emoji.
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@contextmanager
def _refusing(problem: str, hint: str = "") -> Iterator[None]:
    """Turn whatever goes wrong in the block into a StateError of one line."""
    try:
        yield
    except (StateError, Warning):  # A warning is raised when the program makes warnings errors.
        raise
    except MemoryError:
        raise StateError("there is too little free memory for a state of this size.") from None
    except RecursionError:
        raise StateError("the state is nested too deeply.") from None
    except Exception as error:
        cause = error.__cause__ or error
        detail = f"{type(cause).__name__}: {cause}"
        if isinstance(cause, ValidationError):  # Its own text is long and quotes the conversation.
            first = cause.errors()[0]
            detail = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise StateError(f"{problem} ({detail}).{hint}") from error


def _printable(text: str) -> str:
    """Show control codes as escapes, so that text from a file cannot steer a terminal."""
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], text)


# ---- Helpers: the disk ----


def _exists(path: str | Path) -> bool:
    """Path.exists() can take an error for a missing file, and a chat would then start blank."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    return True


def _read(path: str | Path) -> bytes:
    _check_size(os.path.getsize(path))
    return Path(path).read_bytes()


async def _store(path: Path, data: bytes) -> None:
    # If the task is cancelled, `with` waits for the write, so the write ends before the lock does.
    with ThreadPoolExecutor(1) as pool:
        await asyncio.wrap_future(pool.submit(_write, path, data))


def _write(path: Path, data: bytes) -> None:
    _make_folder(path.parent)
    # mkstemp gives each writer a file of its own, which only the owner can read.
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".tmp")
    try:
        with open(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(handle)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    _flush_folder(path.parent)


def _make_folder(folder: Path) -> None:
    for each in [*reversed(folder.parents), folder]:
        if not _exists(each):
            each.mkdir(exist_ok=True)
            _flush_folder(each.parent)


def _flush_folder(folder: Path) -> None:
    """A new name survives a power cut only once its folder is flushed. Windows has no such call."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


# ---- The command line ----


def explain(error: Exception) -> str:
    """The cause of an error in one line, without the API key."""
    return _explain(error, [os.getenv("OPENAI_API_KEY", "").strip()])


def _explain(error: Exception, keys: Collection[str]) -> str:
    text = str(error) if isinstance(error, StateError) else f"{type(error).__name__}: {error}"
    if _is_unreadable_reply(error):
        text += " (is the server's reply a chat completion?)"
    for key in keys:
        if len(key) > 3:  # Not a dummy, such as "x".
            text = text.replace(key, "[key]")
    # A team puts the whole traceback into the message.
    return _printable(" ".join(text.partition("\nTraceback")[0].split())[:1000])


def _is_unreadable_reply(error: Exception) -> bool:
    """Whether AutoGen's OpenAI client tripped over what the server sent."""
    if not isinstance(error, IndexError | AttributeError | TypeError | json.JSONDecodeError):
        return False
    calls = traceback.extract_tb(error.__traceback__)
    in_client = [call.name for call in calls if call.filename.endswith("_openai_client.py")]
    return "create" in in_client or "create_stream" in in_client


def run_program(program: Coroutine[Any, Any, int | None]) -> NoReturn:
    """Run a coroutine and exit with its result. A failure is one line, never a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal takes an emoji.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        sys.exit(asyncio.run(program))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # The reader has left, as `head` does. A last flush would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        sys.exit(f"Error: {explain(error)}")


async def _take_turn(model: ChatCompletionClient, path: str, message: str) -> str:
    warnings.simplefilter("error", _LostPartWarning)
    try:
        async with session(lambda: build_agent(model), path, allow_changes=True) as agent:
            return await ask(agent, message)
    except _LostPartWarning as lost:
        raise StateError(f"Cannot load {path}: a turn here would erase its {lost.what}.") from None


async def _run(args: argparse.Namespace) -> int:
    model = choose_model(args.offline, required=args.session is not None)
    try:
        if args.session is None:
            return await demo(model, args.color.strip())
        print(await _take_turn(model, args.session, args.message))  # Once the turn is on disk.
        return 0
    finally:
        await model.close()


def main() -> None:
    parser = argparse.ArgumentParser(description="Save an AutoGen agent, and resume it.")
    parser.add_argument("message", nargs="?", default="", help="what to say, with --session")
    parser.add_argument("--session", metavar="FILE", help="run one turn of the chat in this file")
    parser.add_argument("--color", default="blue", help="the color for the demo to recall")
    parser.add_argument("--offline", action="store_true", help="use the stand-in model")
    args = parser.parse_args()
    if (args.session is not None) != bool(args.message.strip()):
        parser.error("--session FILE and a message go together")
    if not args.color.strip():
        parser.error("--color needs a color")
    run_program(_run(args))


if __name__ == "__main__":
    main()
