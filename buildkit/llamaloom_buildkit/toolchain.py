"""The compiler, CMake and Ninja."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .progress import succeeds_with_progress, tell
from .support import BuildError, succeeds

_TOOLS = {"cmake": (3, 21), "ninja": (1, 10)}
_COMPILERS = {
    "CXX": ("C++", ("c++", "g++", "clang++", "cl")),
    "CC": ("C", ("cc", "gcc", "clang", "cl")),
}
_HOW_TO_GET_A_COMPILER = {
    "darwin": "xcode-select --install",
    "win32": "Visual Studio's Build Tools, then use its developer prompt",
}.get(sys.platform, "apt install g++, or dnf install gcc-c++")


def platform_tag() -> str:
    """What the compiler builds for, as a wheel names it."""
    if sys.platform != "darwin":
        return sysconfig.get_platform().replace("-", "_").replace(".", "_")
    # Python's own answer says how Python was built: often for two CPUs and an old system.
    oldest = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or platform.mac_ver()[0]
    major, minor = [*oldest.split("."), "0"][:2]
    return f"macosx_{major}_{minor if major == '10' else 0}_{platform.machine()}"


def tool_requires() -> list[str]:
    """The wheels that stand in for build tools which the system lacks."""
    return [
        f"{tool}>={'.'.join(map(str, least))}"
        for tool, least in _TOOLS.items()
        if _version(tool) < least
    ]


def _version(tool: str) -> tuple[int, ...]:
    try:
        said = subprocess.run([tool, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ()
    return tuple(map(int, re.findall(r"\d+", said.stdout)[:2]))


def find_compilers() -> list[str]:
    """The paths of the C++ and C compilers, or an error that says how to get them."""
    found = []
    for variable, (language, usual) in _COMPILERS.items():
        chosen = shlex.split(os.environ.get(variable, ""), posix=os.name != "nt")[:1]
        path = next(filter(None, map(shutil.which, chosen or usual)), None)
        if path is None:
            cause = (
                f"{variable} names {chosen[0]}, which does not exist"
                if chosen
                else f"none of {', '.join(usual)} is on PATH"
            )
            raise BuildError(
                f"no {language} compiler was found to compile ggml: {cause}. "
                f"Install one ({_HOW_TO_GET_A_COMPILER}), or set {variable} to its path."
            )
        found.append(path)
    return found


@dataclass(frozen=True)
class CMake:
    project: Path
    folder: Path
    label: str = ""
    """What to call the build in progress reports, if there are to be any."""

    def configure(self, options: Mapping[str, object]) -> None:
        # pip's copy of Ninja is somewhere new each time, and CMake remembers the last one.
        options = {**options, "CMAKE_MAKE_PROGRAM": shutil.which("ninja")}
        defines = [f"-D{name}={value}" for name, value in options.items()]
        if not succeeds(["cmake", "-G", "Ninja", "-S", self.project, "-B", self.folder, *defines]):
            shutil.rmtree(self.folder, ignore_errors=True)
            raise BuildError(
                "CMake could not configure ggml; its reason is above. "
                "ggml needs a working C11 and C++17 compiler, and a backend its vendor's toolkit."
            )

    def builds(self, targets: Iterable[str]) -> bool:
        command: list[str | Path] = ["cmake", "--build", self.folder, "--target", *targets]
        if not self.label:
            return succeeds(command)
        tell(f"compiling {self.label}. If this is interrupted, the next install goes on from there")
        return succeeds_with_progress(command, self.label)

    def build(self, targets: Iterable[str]) -> None:
        if not self.builds(targets):
            raise BuildError(
                "compiling failed; the compiler's reason is above. After changing compilers, "
                f"delete {self.folder.parent} and try again."
            )

    def library(self, target: str) -> Path:
        return Path((self.folder / "files" / target).read_text(encoding="utf-8"))
