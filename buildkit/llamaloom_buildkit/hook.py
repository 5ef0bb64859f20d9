"""The hatchling hook: wheels get their libraries, and sdists all that it takes to build them."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

from . import page_libraries
from .native import build_native
from .recipe import Recipe
from .source import CARRIED, pinned_tree
from .toolchain import platform_tag

_PACKAGE = Path(__file__).resolve().parent
_LICENSE = _PACKAGE.parent.parent / "LICENSE"


def dynamic_dependencies(tools: dict[str, Any], root: Path) -> list[str]:
    """For a distribution whose dependencies turn on the toolkit that it is built with."""
    ours = tools.get("llamaloom", {})
    if "dependencies" not in ours:
        return []
    return [*ours["dependencies"], *Recipe(**ours["native"]).dependencies(root)]


class BuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        tools = self.metadata.config["tool"]
        table = tools.get("llamaloom", {}).get("native")
        if vendor := tools.get("llamaloom", {}).get("page-libraries"):
            self._add_page_libraries(vendor, build_data, editable=version == "editable")
        if self.target_name == "sdist":
            for path in _PACKAGE.iterdir():
                if path.is_file():
                    build_data["force_include"][str(path)] = f"buildkit/{_PACKAGE.name}/{path.name}"
            build_data["force_include"][str(_LICENSE)] = _LICENSE.name
            if table:
                build_data["force_include"][str(pinned_tree())] = f"buildkit/{CARRIED.name}"
            return
        build_data["extra_metadata"][str(_LICENSE)] = _LICENSE.name
        build_data["dependencies"] += dynamic_dependencies(tools, Path(self.root))
        if table:
            self._add_native(Recipe(**table), build_data, editable=version == "editable")

    def _add_page_libraries(
        self, vendor: str, build_data: dict[str, Any], *, editable: bool
    ) -> None:
        libraries = page_libraries.pinned_libraries()
        if self.target_name == "sdist":
            build_data["force_include"][str(libraries)] = f"buildkit/{page_libraries.CARRIED.name}"
        elif editable:
            in_place = Path(self.root, "src", vendor)
            shutil.rmtree(in_place, ignore_errors=True)
            shutil.copytree(libraries, in_place)
        else:
            build_data["force_include"][str(libraries)] = vendor

    def _add_native(self, recipe: Recipe, build_data: dict[str, Any], *, editable: bool) -> None:
        # Removed when the hook is, after the wheel is written.
        self._staging = tempfile.TemporaryDirectory()
        built = Path(self._staging.name, "native")
        build_native(recipe, Path(self.root), built)
        if editable:
            in_place = Path(self.root, "src", recipe.package, "native")
            shutil.rmtree(in_place, ignore_errors=True)
            shutil.move(built, in_place)
        else:
            build_data["force_include"][str(built)] = f"{recipe.package}/native"
        # The libraries do not use Python's C API, so the wheel suits every Python 3.
        build_data.update(tag=f"py3-none-{platform_tag()}", pure_python=False)
