"""Chooses which of ggml's CPU variants to compile."""

import ctypes
import itertools
import os

from .support import BuildError
from .toolchain import CMake

VARIABLE = "LLAMALOOM_CPU_VARIANTS"
_PREFIX = "ggml-cpu-"


def build_variants(cmake: CMake) -> dict[str, list[str]]:
    """Compile the wanted variants and their companions. Return the CPU features that each needs."""
    features, companions = _read_needs(cmake, "variants.txt"), _read_needs(cmake, "companions.txt")

    def suitable(variant: str) -> list[str]:
        return [name for name, needs in companions.items() if set(needs) <= set(features[variant])]

    baseline = next(iter(features))

    wanted = os.environ.get(VARIABLE) or "native"
    if wanted == "native":
        better = [target for target in _runnable(cmake, list(features)) if target != baseline]
        cmake.configure({"LLAMALOOM_FALLBACK": baseline if better else ""})
        if better:  # All at once, which keeps the cores busy. A failure is met again below.
            cmake.builds([*suitable(better[0])[:1], better[0], baseline])
        # An old compiler may lack the newest instructions; the next best variant then serves.
        best = (v for v in better if cmake.builds([baseline, v]))
        targets = [baseline, next(best, baseline)]
    elif wanted == "all":
        targets = list(features)
    else:
        targets = [baseline, *(_PREFIX + name.strip() for name in wanted.split(","))]
    if not features.keys() >= set(targets):
        known = ", ".join(target.removeprefix(_PREFIX) for target in features)
        raise BuildError(f"{VARIABLE}={wanted} is not known. Use native, all, or some of {known}.")
    if wanted != "native" or targets == [baseline, baseline]:
        cmake.configure({"LLAMALOOM_FALLBACK": ""})
    cmake.build(targets)
    for variant in list(targets):
        # A source install goes on without a companion that its compiler refuses. A release stops.
        usable = (c for c in suitable(variant) if wanted != "native" or cmake.builds([c]))
        targets += itertools.islice(usable, 1)
    cmake.build(targets)
    return {target: (features | companions)[target] for target in targets}


def _read_needs(cmake: CMake, name: str) -> dict[str, list[str]]:
    needs = {}
    for line in (cmake.folder / name).read_text().splitlines():
        target, *defines = line.split(";")
        needs[target] = [
            define.removeprefix("GGML_").removeprefix("USE_")
            for define in defines
            if not define.startswith("GGML_BACKEND")
        ]
    return needs


def _runnable(cmake: CMake, targets: list[str]) -> list[str]:
    """The variants that this machine can run, best first."""
    cmake.build(f"{target}-score" for target in targets)
    scores = {
        target: ctypes.CDLL(str(cmake.library(f"{target}-score"))).ggml_backend_score()
        for target in targets
    }
    return sorted(filter(scores.__getitem__, targets), key=scores.__getitem__, reverse=True)
