"""Each way to get the code works: a wheel, an editable install, and a copy of the files."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.metadata import Metadata
from packaging.requirements import Requirement
from support import LIBRARY, ROOT, copy_the_script_and_the_library, run_alone

RECIPES = ROOT / "recipes"
PROGRAM = """
import asyncio
import warnings

from autogen_agentchat.tools import AgentTool

import recipes.mine
from state_persistence import StandIn, StateError, build_agent, restore, session
from state_persistence_recipes.full_state import AssistantAgent
from state_persistence_recipes.message_log import read_log


async def build() -> AssistantAgent:
    return AssistantAgent("boss", StandIn([]), tools=[AgentTool(build_agent(StandIn([])))])


async def main() -> None:
    async with session(build, "chat.json") as agent:
        await agent.run(task=recipes.mine.TASK)
        saves_all: bool = agent.saves_full_state
    print(saves_all, read_log("chat.db", "ann"))
    try:
        await restore(await build(), b"[1]")
    except StateError as error:
        print(error)


warnings.simplefilter("error", UserWarning)
asyncio.run(main())
"""


def modules(folder):
    """Each file at any depth, by its name within the folder."""
    return {
        ".".join(path.relative_to(folder).with_suffix("").parts): path
        for path in folder.rglob("*.py")
    }


def succeed(*command):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, hook):
    """A new environment's Python and packages. It borrows our dependencies, but not the clone."""
    pytest.importorskip("hatchling")
    build = f"import sys, hatchling.build; hatchling.build.{hook}(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, folder], cwd=ROOT, check=True)
    [wheel] = folder.glob("*.whl")

    venv.create(folder / "env", symlinks=os.name == "posix")
    paths = sysconfig.get_paths(
        "nt" if os.name == "nt" else "posix_prefix", {"base": folder / "env"}
    )
    packages = Path(paths["purelib"])
    succeed(
        sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "-t", packages, wheel
    )
    # Not those of our own files that are installed here too, as they would hide a missing one.
    (borrowed := folder / "borrowed").mkdir()
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "state_persistence" not in each.name:
            (borrowed / each.name).symlink_to(each)
    (packages / "borrowed.pth").write_text(str(borrowed))
    return Path(paths["scripts"], "python"), packages


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install(tmp_path_factory.mktemp("installed"), "build_wheel")


@pytest.fixture
def users_project():
    Path("recipes").mkdir()
    Path("recipes/mine.py").write_text('TASK = "Hello."')
    Path("program.py").write_text(PROGRAM)


def test_the_wheel_works_beside_a_users_own_recipes_and_names_what_it_has(installed, users_project):
    python, packages = installed
    first, error = succeed(python, "program.py").splitlines()
    assert first == "True []" and error.endswith("use state_persistence_recipes.replay.")
    command = ["-m", "state_persistence_recipes.message_log", "chat.db", "Hi", "--offline"]
    assert succeed(python, *command).endswith("I do not know.\n")

    shipped = set(modules(packages / "state_persistence_recipes"))
    assert shipped == set(modules(RECIPES)) and "_chats.turn" in shipped
    assert set(modules(packages / LIBRARY.name)) == set(modules(LIBRARY))
    source = "".join(path.read_text("utf-8") for path in modules(LIBRARY).values())
    named = re.findall(r"\{RECIPES\}\.(\w+)", source)
    assert named and set(named) <= shipped

    [metadata] = packages.glob("*.dist-info/METADATA")
    needed = Metadata.from_email(metadata.read_bytes(), validate=False).requires_dist
    listed = (ROOT / "requirements.txt").read_text().splitlines()
    assert {each for each in needed if not each.marker} == set(map(Requirement, listed))


def test_mypy_sees_the_types_of_the_script_the_library_and_the_recipes(installed, users_project):
    pytest.importorskip("mypy")
    with open("program.py", "a") as file:  # Without types, the comment would be an unused one.
        print("read_log(1, 2)  # type: ignore[arg-type]", file=file)
        print("build_agent(1)  # type: ignore[arg-type]", file=file)
        print("session(build, 1)  # type: ignore[arg-type]", file=file)
    succeed(
        sys.executable, "-m", "mypy", "--strict", "--python-executable", installed[0], "program.py"
    )


def test_mypy_sees_the_script_in_an_editable_install(tmp_path):
    pytest.importorskip("mypy")
    python, _ = install(tmp_path, "build_editable")
    Path("program.py").write_text(
        "from state_persistence import build_agent, save\n"
        "build_agent(1)  # type: ignore[arg-type]\n"
        "saving = save(1, 'chat.json')  # type: ignore[arg-type]\n"
    )
    succeed(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "program.py")


def test_the_recipes_work_within_a_users_package_under_any_name():
    shutil.copytree(ROOT / "recipes", "app/memory")
    copy_the_script_and_the_library()
    names = list(modules(RECIPES))
    if not find_spec("fastapi"):  # These need an extra.
        names = [name for name in names if not re.search("web|database|chat", name)]
    elif not find_spec("streamlit"):
        names.remove("chat_app")
    imports = "; ".join(f"import app.memory.{name}" for name in names)
    done = run_alone("-c", imports)
    assert done.stderr == ""


@pytest.mark.parametrize("in_the_clone", [False, True])
def test_the_test_to_copy_needs_no_plug_in_and_no_extra(in_the_clone):
    test = ROOT / "tests" / "test_00_round_trip.py"
    if not in_the_clone:
        copy_the_script_and_the_library()
        test = shutil.copy(test, ".")
    hide = "sys.modules.update(psycopg=None, fastapi=None, sqlalchemy=None, pytest_asyncio=None)"
    code = f"import sys, pytest; {hide}; sys.exit(pytest.main())"
    done = run_alone("-c", code, "-p", "no:cacheprovider", test, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0 and "2 passed" in done.stdout
