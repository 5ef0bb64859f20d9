"""The OpenCL backend, for Qualcomm's Adreno and for Intel's GPUs."""

import ctypes
import sys
from pathlib import Path

from llamaloom.errors import PluginError
from llamaloom.hookspecs import Backend, Spec, hookimpl

LLAMALOOM_CONTRACT = 1


class OpenClBackend(Backend):
    native = Path(__file__).with_name("native")
    has_gpus = True
    priority = -1  # On Intel's GPUs, SYCL runs more of ggml's operations.
    runs_on_workers = False
    no_device = (
        "It runs only on Adreno or on Intel GPUs, as LLAMALOOM_OPENCL_GPU chose when it was "
        "installed. See what clinfo says."
    )

    def __init__(self) -> None:
        loader = "OpenCL.dll" if sys.platform == "win32" else "libOpenCL.so.1"
        try:
            ctypes.CDLL(loader)
        except OSError:
            raise PluginError(
                f"OpenCL is not installed ({loader} was not found). Install it with your GPU's "
                "driver: on Debian, ocl-icd-libopencl1."
            ) from None


@hookimpl
def llamaloom_backends() -> list[Spec]:
    return [Spec("opencl", f"{__name__}:OpenClBackend")]
