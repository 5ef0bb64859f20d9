"""The PEP 517 backend of every distribution: hatchling, plus what a clone and ggml need."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hatchling import build as hatchling
from hatchling.build import build_editable, build_sdist, build_wheel
from hatchling.builders.wheel import WheelBuilder

from .hook import BuildHook, dynamic_dependencies
from .recipe import Recipe
from .source import download_requires
from .toolchain import find_compilers, tool_requires

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = [
    "BuildHook",
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    if "llamaloom" not in _tool_tables():
        return []
    # Fail now, not after every dependency has been downloaded.
    recipe = Recipe(**_tool_tables()["llamaloom"]["native"])
    recipe.check_platform()
    find_compilers()
    return [*recipe.build_requires(Path.cwd()), *tool_requires(), *download_requires()]


def get_requires_for_build_sdist(config_settings: Settings = None) -> list[str]:
    return list(download_requires()) if "llamaloom" in _tool_tables() else []


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return hatchling.get_requires_for_build_editable() + get_requires_for_build_wheel()


def prepare_metadata_for_build_editable(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    builder = WheelBuilder(str(Path.cwd()))
    folder = Path(metadata_directory, f"{builder.artifact_project_id}.dist-info")
    folder.mkdir(parents=True, exist_ok=True)
    more = dynamic_dependencies(_tool_tables(), Path.cwd())
    metadata = builder.config.core_metadata_constructor(builder.metadata, extra_dependencies=more)
    (folder / "METADATA").write_text(metadata, encoding="utf-8")
    return folder.name


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    """Point pip's resolver at the sibling distributions of this clone.

    uv reads `[tool.uv.sources]` itself; for pip we turn the same table into `file://` URLs.
    Only this early metadata has them. The wheel names its siblings by version, so that it
    still installs when the clone is gone.
    """
    name = prepare_metadata_for_build_editable(metadata_directory)
    if Path("PKG-INFO").exists():  # An sdist has no siblings, whatever lies beside it.
        return name
    path = Path(metadata_directory, name, "METADATA")
    metadata = path.read_text(encoding="utf-8")
    for sibling, source in _tool_tables().get("uv", {}).get("sources", {}).items():
        folder = Path(source["path"]).resolve()
        if (folder / "pyproject.toml").is_file():
            pinned = rf"(?m)^(Requires-Dist: {sibling}(?:\[.*?\])?)==[^;\s]+"
            metadata = re.sub(pinned, rf"\1 @ {folder.as_uri()} ", metadata)
    path.write_text(metadata, encoding="utf-8")
    return name


def _tool_tables() -> dict[str, Any]:
    return dict(tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["tool"])
