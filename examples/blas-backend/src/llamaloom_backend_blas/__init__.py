"""An example backend: ggml's BLAS accelerator, on OpenBLAS."""

import ctypes.util
from pathlib import Path

from llamaloom.errors import PluginError
from llamaloom.hookspecs import Backend, Spec, hookimpl

LLAMALOOM_CONTRACT = 1


class BlasBackend(Backend):
    native = Path(__file__).with_name("native")

    def __init__(self) -> None:
        if not ctypes.util.find_library("openblas"):
            raise PluginError("OpenBLAS is not installed. Install it: apt install libopenblas0.")


@hookimpl
def llamaloom_backends() -> list[Spec]:
    return [Spec("blas", f"{__name__}:BlasBackend")]
