"""Compiles and runs machine.cpp."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".cpp")
_KERNELS = _SOURCE.parents[1] / "backends" / "cpu" / "kernels"


@dataclass(frozen=True)
class Limits:
    bandwidth: float
    """Bytes a second."""
    integer: float
    """Multiply-adds of two bytes a second, by the vectors. A matrix unit can do more."""


def measure(instructions: str, threads: int) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "machine")
        flags = ["-std=c++17", "-O2", "-march=native", "-pthread", f"-DLOOM_{instructions.upper()}"]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *flags, f"-I{_KERNELS}", _SOURCE, "-o", program], check=True)
        figures = subprocess.check_output([program, str(threads)]).split()
    return Limits(*(1e9 * float(figure) for figure in figures))
