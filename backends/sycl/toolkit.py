"""Finds Intel's SYCL compiler and oneMKL, and says before compiling if either is missing."""

import os
import shutil
from pathlib import Path

from llamaloom_buildkit.recipe import Toolkit
from llamaloom_buildkit.support import BuildError

_HOW = "Install Intel's oneAPI Base Toolkit, and run `source /opt/intel/oneapi/setvars.sh`."


def build_requires() -> list[str]:
    prepare()  # Only for its errors, which are best met before anything else is compiled.
    return []


def prepare() -> Toolkit:
    found = shutil.which("icpx")
    if found is None:
        raise BuildError(f"the SYCL compiler icpx is not on PATH. {_HOW}")
    compiler = Path(found).resolve().parent.parent
    mkl = Path(os.environ.get("MKLROOT") or compiler).resolve()
    if not (mkl / "include/oneapi/mkl.hpp").is_file():
        raise BuildError(f"oneMKL's SYCL headers are not in {mkl}. Set MKLROOT. {_HOW}")
    # Optional in ggml. The oneDNN of Linux distributions is for CPUs only, so it is not looked for.
    dnnl = os.environ.get("DNNLROOT")
    roots = [compiler, mkl, *map(Path, filter(None, [dnnl, os.environ.get("TBBROOT")]))]
    folders = ":".join(str(root / "lib") for root in roots)
    options = {
        "CMAKE_C_COMPILER": str(compiler / "bin/icx"),
        "CMAKE_CXX_COMPILER": str(compiler / "bin/icpx"),
        "MKL_DIR": str(mkl / "lib/cmake/mkl"),
        # Only oneMKL's GPU routines are called.
        "MKL_THREADING": "sequential",
        "MKL_SYCL_THREADING": "sequential",
        "GGML_SYCL_DNN": "ON" if dnnl else "OFF",
        # RPATH, unlike RUNPATH, also serves what these libraries need, so no setvars.sh is needed.
        "CMAKE_MODULE_LINKER_FLAGS": f"-Wl,--disable-new-dtags,-rpath,{folders}",
    }
    return Toolkit(options, {"toolkit": str(compiler)})
