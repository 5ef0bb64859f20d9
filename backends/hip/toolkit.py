"""Finds ROCm, and chooses the cards to compile for."""

import os
import re
import runpy
import subprocess
from pathlib import Path

from llamaloom_buildkit.progress import tell
from llamaloom_buildkit.recipe import Toolkit
from llamaloom_buildkit.support import BuildError

_ARCHITECTURES = "LLAMALOOM_HIP_ARCHITECTURES"
_OLDEST_ROCM = (6, 3)
_HOW = (
    "Install ROCm 6.3 or later with hipBLAS and rocBLAS (AMD's rocm-hip-sdk, or Debian's hipcc, "
    "libhipblas-dev and librocblas-dev), and set ROCM_PATH if it is not in /opt/rocm or /usr."
)


def build_requires() -> list[str]:
    _check_release(_root())
    _architectures()
    return []


def prepare() -> Toolkit:
    root, architectures = _root(), _architectures()
    _check_release(root)
    tell(f"ROCm: {root}; cards: {', '.join(architectures)}")
    options = {
        "CMAKE_PREFIX_PATH": str(root),
        "CMAKE_HIP_COMPILER": os.environ.get("HIPCXX") or _compiler(root),
        "GPU_TARGETS": ";".join(architectures),
        # So that ROCm's libraries are found without LD_LIBRARY_PATH.
        "CMAKE_INSTALL_RPATH_USE_LINK_PATH": "ON",
    }
    return Toolkit(options, {"architectures": architectures})


def _root() -> Path:
    named = os.environ.get("ROCM_PATH")
    roots = [Path(folder) for folder in ([named] if named else ["/opt/rocm", "/usr"])]
    for root in roots:
        if (root / "include/hip/hip_version.h").is_file():
            for header in "hipblas/hipblas.h", "rocblas/rocblas.h":
                if not (root / "include" / header).is_file():
                    raise BuildError(f"the ROCm in {root} has no {header}. {_HOW}")
            return root.resolve()
    raise BuildError(f"ROCm was not found in {' or '.join(map(str, roots))}. {_HOW}")


def _check_release(root: Path) -> None:
    header = (root / "include/hip/hip_version.h").read_text(encoding="utf-8")
    release = tuple(map(int, re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) (\d+)", header)))
    if release < _OLDEST_ROCM:
        raise BuildError(f"the ROCm in {root} is release {'.'.join(map(str, release))}. {_HOW}")


def _compiler(root: Path) -> str:
    """CMake wants ROCm's clang itself, not the wrapper hipcc."""
    hipconfig = root / "bin/hipconfig"
    try:
        folder = subprocess.check_output([hipconfig, "--hipclangpath"], text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        raise BuildError(f"{hipconfig} does not run. Set HIPCXX to ROCm's clang++.") from None
    return str(Path(folder, "clang++"))


def _architectures() -> list[str]:
    if stated := os.environ.get(_ARCHITECTURES) or os.environ.get("GPU_TARGETS"):
        names = re.split(r"[,; ]+", stated.strip().lower())
        if not all(re.fullmatch(r"gfx[0-9a-f]{3,4}", name) for name in names):
            raise BuildError(f"{_ARCHITECTURES}={stated} is not a list such as gfx1030,gfx1100.")
        return names
    script = Path(__file__).parent / "src/llamaloom_backend_hip/cards.py"
    if cards := sorted(set(runpy.run_path(str(script))["read_cards"]())):
        return cards
    raise BuildError(
        "no AMD card was found, and HIP has no portable code. "
        f"Set {_ARCHITECTURES} to the cards to compile for, such as gfx1100."
    )
