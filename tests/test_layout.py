"""The rules of the code's layout. They read each import, also one within a function."""

import ast
import re

import pytest
from support import LIBRARY, ROOT, SCRIPT

RECIPES = ROOT / "recipes"
SOURCE = [SCRIPT, *LIBRARY.rglob("*.py"), *RECIPES.rglob("*.py")]
MAY_IMPORT = {
    "_shared": set(),
    "_replay": {"_shared"},
    "_change_team": {"_shared"},
    "_approvals": {"_shared"},
    "_database": {"_shared"},
    "_chats": {"_shared", "_approvals", "_database"},
    "_web": {"_chats", "_database"},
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


@pytest.mark.parametrize("folder", sorted(RECIPES.glob("_[a-z]*")), ids=lambda path: path.name)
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
