"""Finds OpenCL's headers, and chooses between ggml's kernels for Adreno and for Intel."""

import os
import platform
import sys
from pathlib import Path

from llamaloom_buildkit.recipe import Toolkit
from llamaloom_buildkit.support import BuildError

_GPU = "LLAMALOOM_OPENCL_GPU"


def build_requires() -> list[str]:
    prepare()  # Only for its errors, which are best met before anything else is compiled.
    return []


def prepare() -> Toolkit:
    gpu = _gpu()
    options = {
        "CMAKE_PREFIX_PATH": _prefix().as_posix(),
        "GGML_OPENCL_USE_ADRENO_KERNELS": "ON" if gpu == "adreno" else "OFF",
        # It embeds the kernels' source. A build's own environment is somewhere new each time.
        "Python3_EXECUTABLE": Path(sys.executable).resolve().as_posix(),
    }
    return Toolkit(options, {"gpu": gpu})


def _gpu() -> str:
    """A build with the Adreno kernels refuses Intel's GPUs. Adreno comes only with ARM CPUs."""
    on_arm = platform.machine().lower() in ("aarch64", "arm64")
    gpu = os.environ.get(_GPU, "").lower() or ("adreno" if on_arm else "intel")
    if gpu not in ("adreno", "intel"):
        raise BuildError(f"{_GPU}={gpu} is neither adreno nor intel, the two that ggml runs on.")
    return gpu


def _prefix() -> Path:
    named = os.environ.get("OPENCL_ROOT")
    usual = [os.environ.get("CONDA_PREFIX"), "/usr/local", "/usr"]
    prefixes = [Path(folder) for folder in ([named] if named else usual) if folder]
    for prefix in prefixes:
        if (prefix / "include/CL/cl.h").is_file():
            return prefix.resolve()
    raise BuildError(
        f"no OpenCL headers were found in {', '.join(str(p / 'include') for p in prefixes)}. "
        "Install them and the loader (on Debian, ocl-icd-opencl-dev), or set OPENCL_ROOT to the "
        "folder of Khronos's OpenCL SDK."
    )
