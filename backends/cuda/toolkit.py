"""Chooses the CUDA toolkit, the system's or NVIDIA's wheels, and the cards to compile for."""

import hashlib
import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from llamaloom_buildkit.progress import tell
from llamaloom_buildkit.recipe import Toolkit
from llamaloom_buildkit.support import BuildError, cache_folder, write_if_changed

_TOOLKIT, _ARCHITECTURES = "LLAMALOOM_CUDA_TOOLKIT", "LLAMALOOM_CUDA_ARCHITECTURES"
_WHEELS = {
    "nvidia-cuda-nvcc": "13.0.88",
    "nvidia-cuda-crt": "13.0.88",
    "nvidia-nvvm": "13.0.88",
    "nvidia-cuda-cccl": "13.0.85",
    "nvidia-cuda-runtime": "13.0.96",
    "nvidia-cublas": "13.1.0.3",
}
# ggml needs its header alone, which the wheels above and slim toolkits lack.
_NVML = {"nvidia-nvml-dev": "13.0.87"}
_WHEELS_CUDA, _WHEELS_OLDEST_CARD = 13, 75
# Ranges, so that they install beside a torch that pins its own.
_RUNTIME_WHEELS = ["nvidia-cuda-runtime>=13.0,<14", "nvidia-cublas>=13.1,<14"]
_NVCC = "nvcc.exe" if os.name == "nt" else "nvcc"


def build_requires() -> list[str]:
    _architectures()
    system, wheels = _system_toolkit(), dict[str, str]()
    if not system:
        _check_wheels_suit()
        wheels |= {} if _kept().is_dir() else _WHEELS
    if not (system and _has_header(system, "nvml.h")):
        wheels |= _NVML
    return [f"{name}=={version}" for name, version in wheels.items()]


def dependencies() -> list[str]:
    return [] if _system_toolkit() else _RUNTIME_WHEELS


def prepare() -> Toolkit:
    system = _system_toolkit()
    root = system or _assemble_wheels()
    architectures = _architectures()
    tell(f"CUDA toolkit: {system or 'the wheels of NVIDIA'}; cards: {', '.join(architectures)}")
    options = {
        "CUDAToolkit_ROOT": root.as_posix(),
        "CMAKE_CUDA_COMPILER": (root / "bin" / _NVCC).as_posix(),
        "CMAKE_CUDA_ARCHITECTURES": ";".join(architectures),
    }
    if os.name != "nt" and not any(root.glob("**/stubs/libcuda.so")):
        options["CUDA_cuda_driver_LIBRARY"] = _driver_stub(root).as_posix()
    if not _has_header(root, "nvml.h"):
        options["CMAKE_CUDA_STANDARD_INCLUDE_DIRECTORIES"] = _nvml_folder().as_posix()
    facts = {"cuda": _release(root), "architectures": architectures, "toolkit": str(system or "")}
    return Toolkit(options, facts)


def _nvml_folder() -> Path:
    """A folder that lasts, with the header from NVIDIA's wheel."""
    [header] = (file for name in _NVML for file in _files_of(name) if file.name == "nvml.h")
    write_if_changed(kept := cache_folder() / "cuda-nvml" / header.name, header.read_binary())
    return kept.parent


def _driver_stub(root: Path) -> Path:
    """Something to link with in the place of the driver, which the wheels do not hold.

    ggml could do without, but its other scratch pool frees memory that a CUDA graph may replay on.
    """
    header = next(root.glob("**/include/cuda.h")).read_text(errors="replace")
    source = "".join(
        f"void {n}(void) {{}}\n" for n in sorted(set(re.findall(r"\bcu[A-Z]\w+", header)))
    )
    stub = cache_folder() / f"cuda-stub-{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
    if not stub.exists():
        partial = stub.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CC") or "cc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", "-"]
        if subprocess.run([*command, "-o", partial], input=source.encode(), check=False).returncode:
            raise BuildError(f"{command[0]} could not compile a stand-in for the NVIDIA driver.")
        partial.replace(stub)
    return stub


def _driver() -> Any:
    script = Path(__file__).parent / "src" / "llamaloom_backend_cuda" / "driver.py"
    try:
        return runpy.run_path(str(script))["read_driver"]()
    except OSError:
        return None


def _architectures() -> list[str]:
    if stated := os.environ.get(_ARCHITECTURES) or os.environ.get("CUDAARCHS"):
        names = [name.replace(".", "") for name in re.split(r"[,; ]+", stated.strip())]
        if not all(re.fullmatch(r"\d{2,3}[af]?(-real|-virtual)?", name) for name in names):
            raise BuildError(
                f"{_ARCHITECTURES}={stated} is not a list of compute capabilities such as 86,89."
            )
        return names
    driver = _driver()
    cards = sorted(set(driver.cards)) if driver else []
    # With no card to go by: portable code, which the driver compiles for its card at first use.
    return [f"{card}-real" for card in cards] or [f"{_WHEELS_OLDEST_CARD}-virtual"]


def _system_toolkit() -> Path | None:
    """A toolkit that has all that ggml needs, and is not too new for the driver."""
    named = os.environ.get(_TOOLKIT)
    if named == "wheels":
        return None
    if named:
        if not _complete(Path(named)):
            raise BuildError(
                f"{_TOOLKIT}={named} is not a CUDA toolkit with bin/{_NVCC} and "
                "include/cublas_v2.h. Name such a folder, or 'wheels', or unset it."
            )
        return Path(named).resolve()
    nvcc = shutil.which(os.environ.get("CUDACXX") or "nvcc")
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    roots += [nvcc and str(Path(nvcc).resolve().parent.parent), "/usr/local/cuda", "/opt/cuda"]
    driver = _driver()
    for root in map(Path, filter(None, roots)):
        if _complete(root) and (driver is None or _release(root) <= driver.cuda):
            return root.resolve()
    return None


def _complete(root: Path) -> bool:
    return (root / "bin" / _NVCC).is_file() and _has_header(root, "cublas_v2.h")


def _has_header(root: Path, name: str) -> bool:
    return (root / "include" / name).is_file() or any(root.glob(f"targets/*/include/{name}"))


def _release(root: Path) -> int:
    nvcc = root / "bin" / _NVCC
    said = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    if not (found := re.search(r"release (\d+)", said.stdout)):
        raise BuildError(f"{nvcc} does not run: {said.stderr.strip()}")
    return int(found[1])


def _check_wheels_suit() -> None:
    driver = _driver()
    if os.name == "nt":
        cause = "building with NVIDIA's wheels is not supported on Windows"
    elif driver and driver.cuda < _WHEELS_CUDA:
        cause = (
            f"NVIDIA's wheels are CUDA {_WHEELS_CUDA}, and the driver runs only CUDA "
            f"{driver.cuda} (driver 580 or later would do)"
        )
    elif driver and min(driver.cards, default=_WHEELS_OLDEST_CARD) < _WHEELS_OLDEST_CARD:
        cause = "NVIDIA's wheels cannot compile for cards older than Turing (CUDA 12 can)"
    else:
        return
    raise BuildError(
        f"no suitable CUDA toolkit was found, and {cause}. Install a toolkit with cuBLAS that "
        f"suits the driver and the cards; set {_TOOLKIT} to its folder if nvcc is not on PATH."
    )


def _kept() -> Path:
    return cache_folder() / f"cuda-{hashlib.sha256(repr(_WHEELS).encode()).hexdigest()[:16]}"


def _assemble_wheels() -> Path:
    """Lay the wheels out as a toolkit, in a folder that lasts.

    pip puts them somewhere new for each build, and CMake would take that for a new compiler.
    """
    kept = _kept()
    if kept.is_dir():
        return kept
    with tempfile.TemporaryDirectory(dir=kept.parent) as staging:
        root = Path(staging, "toolkit")
        for name in _WHEELS:
            for file in _files_of(name):
                if file.parts[0] == "nvidia" and len(file.parts) > 2:  # nvidia/cu13/...
                    target = root.joinpath(*file.parts[2:])
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(str(file.locate()), target)
        # The linker looks for unversioned names, and nvcc for lib64.
        for library in list(root.glob("lib/*.so.*")):
            link = library.with_name(library.name.partition(".so.")[0] + ".so")
            if not link.exists():
                link.symlink_to(library.name)
        (root / "lib64").symlink_to("lib")
        try:
            root.rename(kept)
        except OSError:
            if not kept.is_dir():  # Otherwise a build beside this one got there first.
                raise
    return kept


def _files_of(name: str) -> list[importlib.metadata.PackagePath]:
    version = (_WHEELS | _NVML)[name]
    wanted = f"{name}=={version}"
    try:
        wheel = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        raise BuildError(
            f"{wanted} is not installed, as a build without isolation needs."
        ) from None
    if wheel.version != version:
        raise BuildError(f"{wanted} is needed to build, but {wheel.version} is installed.")
    return wheel.files or []
