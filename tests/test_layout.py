"""The rules of the code's layout. They read each import, also one within a function."""

import ast
import re

import pytest
from support import LIBRARY, ROOT, SCRIPT

RECIPES = ROOT / "recipes"
SOURCE = [SCRIPT, *LIBRARY.rglob("*.py"), *RECIPES.rglob("*.py")]
FOLDERS = sorted(path for path in RECIPES.glob("_[a-z]*") if path.is_dir())
PRIVATE = [
    path
    for path in SOURCE
    if path.relative_to(ROOT).as_posix().count("/_") or LIBRARY in path.parents
]
MAY_IMPORT = {
    "_replay": {"_old_dumps"},
    "_change_team": set(),
    "_approvals": set(),
    "_database": set(),
    "_chats": {"_approvals", "_database"},
    "_web": {"_chats", "_database", "chats"},
}


def nodes(path):
    return ast.walk(ast.parse(path.read_text("utf-8")))


def imports(path):
    """Each import as its number of dots, its first word, and the names that it takes."""
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from ((0, each.name.partition(".")[0], []) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [each.name for each in node.names]
            yield node.level, (node.module or names[0]).partition(".")[0], names


def test_the_library_imports_neither_the_script_nor_a_recipe():
    for path in LIBRARY.rglob("*.py"):
        for _, module, _ in imports(path):
            assert not module.startswith(("state_persistence", "recipes")), path


def test_only_relative_imports_lead_from_one_recipe_to_another():
    for path in RECIPES.rglob("*.py"):
        assert not any(module.endswith("recipes") for _, module, _ in imports(path)), path


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_imports_go_one_way(folder):
    for path in folder.rglob("*.py"):
        for dots, module, _ in imports(path):
            assert dots < 2 or module in MAY_IMPORT[folder.name], path
            assert folder.name == "_web" or module not in ("fastapi", "starlette", "uvicorn"), path
        assert folder.name == "_database" or "import sqlalchemy" not in path.read_text("utf-8")


def test_no_file_imports_an_underscored_name_of_another():
    for path in SOURCE:
        for _, _, names in imports(path):
            assert not any(name.startswith("_") for name in names), path


def test_only_the_adapter_uses_a_private_attribute_of_another_object():
    for path in SOURCE:
        if path.parent.name == "autogen_internals":
            continue
        for node in nodes(path):
            if isinstance(node, ast.Attribute | ast.Call):
                use = r"(?!self\._\w+$|super\(\)\._\w+$).*\._[a-z]\w*|\w+attr\(.*, '_[a-z]\w*'.*"
                assert not re.fullmatch(use, ast.unparse(node)), (path, node.lineno)


def test_no_test_file_imports_another_not_even_in_a_program_that_it_starts():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not re.search(r"\b(from|import) test_\w", path.read_text("utf-8")), path


def test_a_subclass_uses_no_private_attribute_of_autogens_class():
    ours = [path for path in SOURCE if path.parent.name != "autogen_internals"]
    found = [node for path in ours for node in nodes(path)]
    attributes = [node for node in found if isinstance(node, ast.Attribute)]
    defined = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    defined |= {getattr(node, "name", None) or getattr(node, "id", None) for node in found}
    assert {node.attr for node in attributes if re.match("_[a-z]", node.attr)} <= defined


def test_no_private_file_imports_the_script():
    for path in PRIVATE:
        assert all(module != "state_persistence" for _, module, _ in imports(path)), path


def test_no_two_private_files_or_types_share_a_name():
    names = [path.name for path in PRIVATE]
    for path in PRIVATE:
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef):
                names.append(node.name)
            elif isinstance(node, ast.Assign):
                names += re.findall(r"^[A-Z][a-z]\w+$", ast.unparse(node.targets[0]))
    assert [name for name in names if names.count(name) > 1] == []


def test_only_the_view_and_the_upgrade_know_the_keys_of_a_teams_state():
    keys = re.compile('"(agent_states|message_thread|message_buffer)"')
    knowing = {path.name for path in SOURCE if keys.search(path.read_text("utf-8"))}
    assert knowing == {"saved_tree.py", "upgrade_state.py"}
