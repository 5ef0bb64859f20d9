"""What a distribution says about its compiled part."""

import runpy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .support import BuildError


@dataclass(frozen=True)
class Toolkit:
    """What a recipe's `toolkit` script found on this machine."""

    options: Mapping[str, str] = field(default_factory=dict)
    """More CMake options."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that the backend's probe reads at run time."""


@dataclass(frozen=True)
class Recipe:
    """The `[tool.llamaloom.native]` table of a distribution's pyproject.toml."""

    package: str
    """The package, as a path under `src`, that gets the `native` folder."""
    targets: list[str] = field(default_factory=list)
    """The CMake targets whose libraries it ships."""
    options: Mapping[str, str] = field(default_factory=dict)
    """CMake options."""
    platforms: list[str] = field(default_factory=list)
    """The values of `sys.platform` on which it can be built, if not all."""
    toolkit: str = ""
    """A script that looks for a vendor's tools. It defines `prepare() -> Toolkit`, and may define
    `build_requires()` and `dependencies()`, which name wheels to build with and to run with."""
    slow: bool = False
    """Show progress on the terminal, where pip would show nothing for many minutes."""
    cpu_variants: bool = False
    """Also ship the variants of ggml's CPU backend that LLAMALOOM_CPU_VARIANTS asks for."""
    sources: str = ""
    """A flat folder of the distribution's own C or C++, with a CMakeLists.txt."""
    declarations: str = ""
    """C declarations to check and bind with cffi."""
    notices: list[str] = field(default_factory=list)
    """Files of the ggml tree whose opening comment is a further licence notice."""

    def check_platform(self) -> None:
        if self.platforms and sys.platform not in self.platforms:
            raise BuildError(
                f"{self.package} is for {' or '.join(self.platforms)}, and this is {sys.platform}."
            )

    def build_requires(self, root: Path) -> list[str]:
        return list(self._script(root).get("build_requires", list)())

    def dependencies(self, root: Path) -> list[str]:
        return list(self._script(root).get("dependencies", list)())

    def prepare(self, root: Path) -> Toolkit:
        toolkit: Toolkit = self._script(root).get("prepare", Toolkit)()
        return toolkit

    def _script(self, root: Path) -> dict[str, Any]:
        return runpy.run_path(str(root / self.toolkit)) if self.toolkit else {}
