"""Loads the kernels that were compiled for an instruction set."""

import ctypes
import functools
import json
from collections.abc import Collection
from pathlib import Path

from llamaloom.errors import PluginError


class Library:
    def __init__(self, path: Path) -> None:
        self.name = path.stem.rpartition("-")[2]
        try:
            self.calls = ctypes.CDLL(str(path))
        except OSError as error:
            raise PluginError(
                f"{error}. Install llamaloom-backend-cpu again, or run with --no-kernels."
            ) from error
        self._nodes: dict[str, int] = {}

    def node(self, name: str) -> int:
        """The address of a node's function."""
        if name not in self._nodes:
            self._nodes[name] = ctypes.cast(self.calls[f"loom_{name}"], ctypes.c_void_p).value or 0
        return self._nodes[name]

    def constant(self, name: str) -> int:
        return ctypes.c_int32.in_dll(self.calls, f"loom_{name}").value

    def new_team(self) -> "ctypes.Array[ctypes.c_int32]":
        """The counters with which the threads of one model share out a node's work."""
        return (ctypes.c_int32 * (self.constant("team_bytes") // 4))()


_open = functools.cache(Library)


def best_library(folder: Path, features: Collection[str]) -> Library | None:
    """Of those that need only these features, the one that uses the most."""
    built = json.loads((folder / "build.json").read_bytes())["libraries"]
    usable = [
        (len(entry["needs"]), entry["file"])
        for target, entry in built.items()
        if target.startswith("kernels-") and set(entry["needs"]) <= set(features)
    ]
    return _open(folder / max(usable)[1]) if usable else None
