"""Each way to get the code works: a wheel, a copy of the files, and a recipe run by its path."""

import ast
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.metadata import Metadata
from packaging.requirements import Requirement
from support import FIXTURES, ROOT, SCRIPT, run_alone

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


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment's Python and packages. It borrows our dependencies, but not the clone."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("installed")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = folder.glob("*.whl")

    venv.create(folder / "env", symlinks=os.name == "posix")
    paths = sysconfig.get_paths(
        "nt" if os.name == "nt" else "posix_prefix", {"base": folder / "env"}
    )
    packages = Path(paths["purelib"])
    succeed(
        sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "-t", packages, wheel
    )
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return Path(paths["scripts"], "python"), packages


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
    assert shipped == set(modules(RECIPES)) and "_web.routes" in shipped
    named = re.findall(r"_recipe\('(\w+)'\)", SCRIPT.read_text("utf-8"))
    assert named and set(named) <= shipped

    [metadata] = packages.glob("*.dist-info/METADATA")
    needed = Metadata.from_email(metadata.read_bytes(), validate=False).requires_dist
    listed = (ROOT / "requirements.txt").read_text().splitlines()
    assert {each for each in needed if not each.marker} == set(map(Requirement, listed))


def test_mypy_sees_the_types_of_the_script_and_the_recipes(installed, users_project):
    pytest.importorskip("mypy")
    with open("program.py", "a") as file:  # Without types, the comment would be an unused one.
        print("read_log(1, 2)  # type: ignore[arg-type]", file=file)
        print("session(build, 1)  # type: ignore[arg-type]", file=file)
    succeed(
        sys.executable, "-m", "mypy", "--strict", "--python-executable", installed[0], "program.py"
    )


def test_the_recipes_work_within_a_users_package_under_any_name():
    shutil.copytree(ROOT / "recipes", "app/memory")
    shutil.copy(SCRIPT, ".")
    names = list(modules(RECIPES))
    if not find_spec("fastapi"):  # These need an extra.
        names = [name for name in names if not re.search("web|database", name)]
    imports = "; ".join(f"import app.memory.{name}" for name in names)
    done = run_alone("-c", imports)
    assert done.stderr == ""


def test_only_relative_imports_lead_from_one_recipe_to_another():
    for path in modules(RECIPES).values():
        assert not re.search(r"^(from|import) recipes", path.read_text("utf-8"), re.MULTILINE)


MAY_IMPORT = {
    "_shared": set(),
    "_replay": {"_shared"},
    "_change_team": {"_shared"},
    "_approvals": {"_shared"},
    "_database": {"_shared"},
    "_web": {"_shared", "_approvals", "_database"},
}


def test_imports_go_one_way_and_take_no_private_name_of_another_file():
    for name, path in modules(RECIPES).items():
        folder = name.partition(".")[0]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert not any(each.name.startswith("_") for each in node.names), name
                assert node.level == 1 or node.module.split(".")[0] in MAY_IMPORT[folder], name
        assert folder != "_web" or "import sqlalchemy" not in path.read_text("utf-8")


def test_the_script_is_closed():
    assert len(SCRIPT.read_text("utf-8").splitlines()) <= 1100


@pytest.mark.parametrize(
    ("name", "arguments", "output"),
    [
        ("change_team", [], "editor was added"),
        ("checkpoints", [], "after the undo: Your favorite color is teal."),
        ("full_state", [], "vermilion"),
        ("upgrade_state", [FIXTURES / "old-states" / "0.4.2-team.json", "new.json"], "Wrote"),
        ("web_service", ["--help"], "--build"),
        ("message_log", ["chat.db", "Hi"], "I do not know."),
        ("transcript", [FIXTURES / "format-1-team.json"], "writer: "),
    ],
)
def test_a_recipe_runs_by_its_path(name, arguments, output):
    if name == "web_service":
        pytest.importorskip("fastapi")
    shutil.copytree(RECIPES, "copied")
    shutil.copy(SCRIPT, ".")
    done = run_alone("-W", "error::ImportWarning", f"copied/{name}.py", *arguments)
    assert done.stderr == "" and output in done.stdout


@pytest.mark.parametrize("in_the_clone", [False, True])
def test_the_test_to_copy_needs_no_plug_in_and_no_extra(in_the_clone):
    test = ROOT / "tests" / "test_00_round_trip.py"
    if not in_the_clone:
        shutil.copy(SCRIPT, ".")
        test = shutil.copy(test, ".")
    hide = "sys.modules.update(psycopg=None, fastapi=None, sqlalchemy=None, pytest_asyncio=None)"
    code = f"import sys, pytest; {hide}; sys.exit(pytest.main())"
    done = run_alone("-c", code, "-p", "no:cacheprovider", test, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0 and "2 passed" in done.stdout
