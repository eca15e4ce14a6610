"""Save an AutoGen agent's conversation, and resume it in a brand-new agent.

python state_persistence.py                                  the demo
python state_persistence.py --session chat.json "message"    one turn of a saved chat
"""

import argparse
import asyncio
import copy
import hashlib
import io
import json
import os
import re
import sys
import tempfile
import warnings
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import autogen_agentchat.state
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.messages import BaseMessage, TextMessage
from autogen_core import AgentId
from autogen_core.memory import ListMemory, MemoryContent, MemoryMimeType
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import ChatCompletionClient, CreateResult, LLMMessage, RequestUsage
from autogen_core.tools import BaseTool
from autogen_ext.models.replay import ReplayChatCompletionClient
from dotenv import load_dotenv
from filelock import AsyncFileLock
from pydantic import ValidationError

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

    names_color = re.compile(rf"(?<![a-z]){re.escape(color)}(?![a-z])", re.IGNORECASE).search
    if not names_color(answer):
        print(f"\nFAIL: the restored agent did not recall {color}.")
        return 1
    if names_color(guess):
        print(f"\nUNCLEAR: both said {color}, so the model may be guessing. Try another --color.")
    else:
        print(f"\nPASS: only the restored agent knew {color}. In your own program, use session().")
    return 0


def build_agent(model: ChatCompletionClient) -> AssistantAgent:
    """The state holds the conversation only. The model, prompt and tools come from here."""
    prompt = "You are a helpful assistant. Be brief."
    return AssistantAgent("assistant", model_client=model, system_message=prompt)


async def _say(agent: AssistantAgent, text: str) -> str:
    print(f"user: {text}")
    reply = await ask(agent, text)
    print(f"{agent.name}: {reply}")
    return reply


# ---- The part to copy: session, save, load, snapshot, restore ----

_KEY = "state_persistence"
_FORMAT = 1
_MAX_BYTES = 256 * 2**20
_UPGRADE = " If an older AutoGen wrote it, convert it with python -m recipes.upgrade_state."
_LOSSY = {"SocietyOfMindAgent", "GraphFlow", "MagenticOneGroupChat"}
_Target = TypeVar("_Target", bound=ChatAgent | Team)


class StateError(Exception):
    """The conversation cannot be saved or resumed exactly. The message says why."""


@asynccontextmanager
async def session(
    build: Callable[[], _Target], path: str | Path, *, allow_changes: bool = False
) -> AsyncIterator[_Target]:
    """Yield build() with the file loaded, and save it if the block ends without an error."""
    path = Path(path).resolve()
    _make_folder(path.parent)
    # Held from the load to the save: an atomic write alone would still lose a racing turn.
    async with AsyncFileLock(f"{path}.lock", run_in_executor=False):
        target = build()
        if path.exists():
            await load(target, path, allow_changes=allow_changes)
        yield target
        await save(target, path)


async def save(target: ChatAgent | Team, path: str | Path) -> None:
    """Write a snapshot so that a crash at any moment leaves one whole file, old or new."""
    try:
        data = await snapshot(target)
    except StateError as error:
        raise StateError(f"Cannot save {path}: {error}") from error
    # Unlike to_thread, the pool waits when cancelled, so no write outlives the session's lock.
    with ThreadPoolExecutor(1) as pool:
        await asyncio.wrap_future(pool.submit(_write, Path(path).resolve(), data))


async def load(target: ChatAgent | Team, path: str | Path, *, allow_changes: bool = False) -> None:
    """Restore the target from a file."""
    try:
        _check_size(os.path.getsize(path))
        await restore(target, Path(path).read_bytes(), allow_changes=allow_changes)
    except StateError as error:
        raise StateError(f"Cannot load {path}: {error}") from error


async def snapshot(target: ChatAgent | Team) -> bytes:
    """Return AutoGen's own state as JSON, plus one key for the setup and the memories."""
    with _refusing("the state would not come back"):
        state = await target.save_state()
        if _KEY in state:
            raise ValueError(f"its own key {_KEY} is reserved")
        parts = await _inspect(target)
        _check(target.name, state, state)
        for part in parts:
            for dump in (m.dump() for m in part.thread if type(m) is not TextMessage):
                if part.factory.create(dump).dump() != dump:  # A field with an alias can do this.
                    raise ValueError(f"a {dump['type']} does not read back equal")
        document = {**state, _KEY: {"format": _FORMAT, "setup": [part.setup for part in parts]}}
        text = json.dumps(document, ensure_ascii=False, allow_nan=False, check_circular=False)
        if state.get("type") == "AssistantAgentState":  # Its messages are many, and checked above.
            document["llm_context"] = {**state["llm_context"], "messages": []}
        if json.loads(json.dumps(document)) != document:
            raise ValueError("JSON cannot carry a tuple, or a key that is not a string")
    data = text.encode(errors="backslashreplace")  # Half an emoji becomes a JSON escape.
    _check_size(len(data))
    for name in [part.setup["name"] for part in parts if part.lossy]:
        warning = f"AutoGen's state leaves out part of {name}, so a resume may not be exact."
        warnings.warn(warning, stacklevel=2)
    return data


async def restore(target: ChatAgent | Team, data: bytes, *, allow_changes: bool = False) -> None:
    """Load a snapshot or a bare save_state() dict, or raise StateError and change nothing."""
    state, setups = _parse(data)
    own = copy.deepcopy(await target.save_state())
    parts = await _inspect(target)
    if any(part.used for part in parts):
        raise StateError(f"{target.name} already holds a conversation. Build a new team.")
    changes, memories = [], []
    with _refusing("the state is malformed", hint="" if setups else _UPGRADE):
        for part, setup in zip(parts, setups, strict=True) if setups else []:
            changes += _compare(setup, part.setup)
            for name, items in setup["memory"].items():
                memories.append((name, part.memories.get(name), list(map(_unpack, items))))
        if changes and not allow_changes:
            raise StateError(
                f"the state was saved by a different setup: {', '.join(changes)}. "
                "Pass allow_changes=True to go on anyway."
            )
        _check(target.name, state, own)
        # A selector's load_state only ever adds to its context, so that needs an undo of its own.
        undo = [(p.selector, await p.selector.save_state()) for p in parts if p.selector]
        try:
            await target.load_state(state)
        except BaseException:
            for holder, before in [(target, own), *undo]:
                await holder.load_state(before)
            raise
    for name, memory, contents in memories:
        if memory:
            memory.content[:] = contents  # In place, since a tool may hold the list.
        elif contents:
            warnings.warn(f"The saved memory {name} has no place to go, and is lost.", stacklevel=2)


# ---- The part to copy, continued: the checks and the safe write ----


@dataclass
class _Part:
    """One agent or team within a target, and the facts about it that its state leaves out."""

    setup: dict[str, Any]
    memories: dict[str, ListMemory]
    lossy: bool = False  # AutoGen does not save all of it.
    used: bool = False  # A team that holds a conversation.
    thread: Collection[BaseMessage] = ()
    factory: Any = None  # What a team reads its thread back with.
    selector: ChatCompletionContext | None = None


async def _inspect(target: Any) -> list[_Part]:
    """The target, then all within it. AutoGen has no public way to ask: private reads go here."""
    kinds = {c.__name__ for c in type(target).__mro__ if c.__module__.startswith("autogen_")}
    saves_nothing = type(target).save_state is BaseChatAgent.save_state
    part = _Part(setup={}, memories={})
    part.lossy = bool(kinds & _LOSSY) or (saves_nothing and "UserProxyAgent" not in kinds)
    prompt, schemas, members, memories = None, [], [], part.memories
    if "AssistantAgent" in kinds:
        prompt = "\n".join(message.content for message in target._system_messages)
        schemas = [tool.schema for tool in target._handoff_tools]
        for bench in target._workbench:
            schemas += await bench.list_tools()
            # A tool with a state of its own, such as an AgentTool. The agent does not save it.
            tools = [tool for tool in getattr(bench, "_tools", []) if isinstance(tool, BaseTool)]
            part.lossy |= any(type(t).save_state_json != BaseTool.save_state_json for t in tools)
        for place, memory in enumerate(target._memory or [], 1):
            if isinstance(memory, ListMemory):
                memories[memory.name + (f" #{place}" if memory.name in memories else "")] = memory
    elif "OpenAIAgent" in kinds:
        prompt, schemas = target._instructions, target.tools
    elif "SocietyOfMindAgent" in kinds:
        members = [target._team]
    elif "BaseGroupChat" in kinds:
        if target._is_running:
            raise StateError(f"{target.name} is running. Wait until its run has ended.")
        address = AgentId(target._group_chat_manager_topic_type, target._team_id)
        manager = await target._runtime.try_get_underlying_agent_instance(address)
        members, part.factory = target._participants, target._message_factory
        part.thread, part.used = manager._message_thread, bool(manager._message_thread)
        if "SelectorGroupChat" in kinds:
            context = manager._model_context  # It can come from another team, if it is shared.
            part.used |= context._messages not in ([], context._initial_messages)
            prompt, part.selector = target._selector_prompt, context
    part.setup = {
        "kind": type(target).__name__,
        "name": target.name,
        "system_message": prompt,
        "tools": dict(map(_fingerprint, schemas)),
        "participants": [member.name for member in members],
        "memory": {name: list(map(_pack, memory.content)) for name, memory in memories.items()},
    }
    return [part] + [inner for member in members for inner in await _inspect(member)]


def _fingerprint(schema: Mapping[str, Any]) -> tuple[str, str]:
    """A tool's name and a hash, since a schema can hold a key in a default value or a URL."""
    name = schema.get("name") or schema.get("server_label") or schema["type"]
    lasting = {k: v for k, v in schema.items() if k not in ("headers", "authorization")}
    return name, hashlib.sha256(json.dumps(lasting, sort_keys=True).encode()).hexdigest()


def _pack(item: MemoryContent) -> dict[str, Any]:
    """Not model_dump(), which would bring an image back as a dict and an enum as a string."""
    return {**dict(item), "mime_type": str(item.mime_type)}


def _unpack(item: dict[str, Any]) -> MemoryContent:
    mime_type = {str(m): m for m in MemoryMimeType}.get(item["mime_type"], item["mime_type"])
    return MemoryContent.model_validate({**item, "mime_type": mime_type})


def _parse(data: bytes) -> tuple[dict[str, Any], list[dict[str, Any]] | None]:
    """Split the data into AutoGen's state and our setups, which a bare state lacks."""
    _check_size(len(data))
    with _refusing("the state is empty, cut short or not JSON"):
        state = json.loads(data)  # On bytes, this also reads a byte-order mark and UTF-16.
    if not isinstance(state, dict) or not state:
        raise StateError("this is JSON, but not the state of an agent or a team.")
    if _KEY not in state:
        return state, None
    with _refusing(f"the state's {_KEY} key is malformed"):
        extra = state.pop(_KEY)
        if extra["format"] > _FORMAT:
            raise StateError(f"format {extra['format']} is newer than this script. Update it.")
        if extra["format"] != _FORMAT or not extra["setup"]:
            raise ValueError("it has no known format, or no setup")
        return state, extra["setup"]


def _compare(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Refuse another target. Return the changes that allow_changes can accept."""
    name = now["name"]
    if (saved["kind"], saved["name"]) != (now["kind"], name):
        owner = f"{saved['kind']} {saved['name']!r}"
        raise StateError(f"the state belongs to {owner}, not to {now['kind']} {name!r}.")
    old, new = saved["participants"], now["participants"]
    if old != new:
        moves = [f"{a} was moved" for a, b in zip(old, new, strict=False) if a != b]
        moves = _differences("participant", old, new) or moves
        raise StateError(f"the state is of another team than {name}: {', '.join(moves)}.")
    changes = _differences(f"{name}'s memory", saved["memory"], now["memory"])
    changes += _differences(f"{name}'s tool", saved["tools"], now["tools"])
    for tool, digest in now["tools"].items():
        if saved["tools"].get(tool, digest) != digest:
            changes.append(f"{name}'s tool {tool} changed")
    if saved["system_message"] != now["system_message"]:
        changes.append(f"{name}'s system message changed")
    return changes


def _differences(what: str, old: Collection[str], new: Collection[str]) -> list[str]:
    removed = [f"{what} {name} was removed" for name in old if name not in new]
    return removed + [f"{what} {name} was added" for name in new if name not in old]


def _check(name: str, state: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse what load_state() would take without a word. `own` is the target's present state."""
    kind, own_kind = str(state.get("type")), str(own.get("type"))
    if kind != own_kind and (kind.endswith("State") or own_kind.endswith("State")):
        raise StateError(f"{name} needs a state of type {own_kind}, but its type is {kind}.")
    if kind not in autogen_agentchat.state.__all__:
        return  # A custom agent's load_state() is the judge of its own state.
    if missing := getattr(autogen_agentchat.state, kind).model_fields.keys() - state.keys():
        raise ValueError(f"{name}'s {kind} has no {min(missing)}")
    if state["version"] not in ("1.0.0", own["version"]):
        raise StateError(f"{name}'s state has the unknown version {state['version']}.")
    if "messages" in own.get("llm_context", ()):
        _check_history(name, state["llm_context"]["messages"])
    if kind == "TeamState":
        if moves := _differences("participant", state["agent_states"], own["agent_states"]):
            hint = _UPGRADE if any("/" in key for key in state["agent_states"]) else ""
            raise StateError(f"the state is of another team than {name}: {', '.join(moves)}.{hint}")
        for member, inner in own["agent_states"].items():
            _check(member, state["agent_states"][member], inner)
    for key in own.keys() & {"agent_state", "inner_team_state"}:
        _check(name, state[key], own[key])


def _check_history(name: str, messages: list[dict[str, Any]]) -> None:
    """Refuse a history that the model's API would reject on every later turn."""
    waiting: set[str] = set()
    for message in messages:
        kind, content = message["type"], message["content"]
        if kind == "FunctionExecutionResultMessage":
            waiting -= {result["call_id"] for result in content}
        elif waiting:
            break
        elif not isinstance(content, str):
            if not isinstance(content, list):
                raise ValueError(f"{name} has a {kind} with no text")
            waiting = {call["id"] for call in content if kind == "AssistantMessage"}
    if waiting:
        raise StateError(f"{name}'s tool call {min(waiting)} has no result. Save between runs.")


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise StateError(f"the state has {size:,} bytes, which is over the limit of 256 MiB.")


@contextmanager
def _refusing(problem: str, hint: str = "") -> Iterator[None]:
    """Turn whatever goes wrong in the block into a StateError of one line."""
    try:
        yield
    except StateError:
        raise
    except RecursionError:
        raise StateError("the state is nested too deeply.") from None
    except Exception as error:
        cause = error.__cause__ or error
        detail = f"{type(cause).__name__}: {cause}"
        if isinstance(cause, ValidationError):  # Its own text is long and quotes the conversation.
            first = cause.errors()[0]
            detail = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise StateError(f"{problem} ({detail}).{hint}") from error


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
    for missing in [each for each in (*reversed(folder.parents), folder) if not each.exists()]:
        missing.mkdir(exist_ok=True)
        _flush_folder(missing.parent)


def _flush_folder(folder: Path) -> None:
    """A new name survives a power cut only once its folder is flushed. Windows has no such call."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


# ---- The models ----

_DEFAULT_MODEL = "gpt-6-luna"
_TIMEOUT_SECONDS = 60


class StandIn(ReplayChatCompletionClient):
    """A model for runs with no key. It knows only what is in the messages it is sent."""

    async def create(self, messages: Collection[LLMMessage], **_: Any) -> CreateResult:
        text = "\n".join(str(message.content) for message in messages)
        colors = re.findall(r"favou?rite colou?r is ([^.!?\n]+)", text, re.IGNORECASE)
        reply = f"Your favorite color is {colors[-1]}." if colors else "I do not know."
        usage = RequestUsage(prompt_tokens=0, completion_tokens=0)
        return CreateResult(finish_reason="stop", content=reply, usage=usage, cached=False)


def choose_model(offline: bool = False, *, required: bool = False) -> ChatCompletionClient:
    """The model set in the environment or ./.env, else the stand-in unless one is `required`."""
    try:
        load_dotenv(".env", encoding="utf-8-sig")
    except UnicodeError:
        sys.exit("Error: .env is not UTF-8 text. Save it again as UTF-8.")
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
    # The default model calls tools only with reasoning off, and others can reject that setting.
    options: Any = {"reasoning_effort": "none"} if name.startswith(_DEFAULT_MODEL) else {}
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


async def ask(agent: AssistantAgent, text: str) -> str:
    """Run one turn and return the reply. AutoGen would count an empty one as a success."""
    reply = (await agent.run(task=text)).messages[-1].to_text()
    if not reply.strip():
        raise ValueError("the model sent an empty reply")
    return reply


# ---- The command line ----


def explain(error: Exception) -> str:
    """The cause of an error in one line, without the API key."""
    text = str(error) if isinstance(error, StateError) else f"{type(error).__name__}: {error}"
    if isinstance(error, IndexError | AttributeError | TypeError | json.JSONDecodeError):
        text += " (is the server's reply a chat completion?)"
    if len(key := os.getenv("OPENAI_API_KEY", "").strip()) > 3:  # Not a dummy, such as "x".
        text = text.replace(key, "[key]")
    # A team puts the whole traceback into the message.
    return " ".join(text.partition("\nTraceback")[0].split())[:1000]


def run_program(program: Coroutine[Any, Any, int | None]) -> NoReturn:
    """Run a coroutine and exit with its result. A failure is one line, never a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal takes an emoji.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        sys.exit(asyncio.run(program))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        sys.exit(f"Error: {explain(error)}")


async def _run(args: argparse.Namespace) -> int:
    model = choose_model(args.offline, required=args.session is not None)
    try:
        if args.session is None:
            return await demo(model, args.color.strip())
        async with session(lambda: build_agent(model), args.session, allow_changes=True) as agent:
            reply = await ask(agent, args.message)
        print(reply)  # Only now is the turn on disk.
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
