"""A build hook that lets mypy see the script in an editable install.

mypy wants the type marker of a lone module in a folder beside it, and a clone has no such folder.
So that install gets a copy of the script as its stub.
"""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class EditableTypes(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        stub = "state_persistence-stubs/__init__.pyi"
        build_data["force_include_editable"][f"{self.root}/state_persistence.py"] = stub
