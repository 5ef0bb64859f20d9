"""The SYCL backend, for Intel's GPUs."""

import json
import subprocess
from pathlib import Path
from types import MappingProxyType

from llamaloom.errors import PluginError
from llamaloom.hookspecs import Backend, Spec, hookimpl

LLAMALOOM_CONTRACT = 1


class SyclBackend(Backend):
    native = Path(__file__).with_name("native")
    has_gpus = True
    missing_types = ("F8_E4M3",)
    delta_head_sizes = (16, 32, 64, 128)
    # Reordering weights needs `ggml_tensor.extra`, on which the server hangs up.
    worker_environment = MappingProxyType({"GGML_SYCL_ENABLE_OPT": "0"})
    no_device = "See what sycl-ls says, and check ONEAPI_DEVICE_SELECTOR."

    def __init__(self) -> None:
        facts = json.loads((self.native / "build.json").read_bytes())["facts"]
        check_for_gpu(Path(facts["toolkit"]))


def check_for_gpu(toolkit: Path) -> None:
    """ggml ends the process if SYCL offers a CPU and no GPU, so another process looks first."""
    try:
        listing = subprocess.run([toolkit / "bin/sycl-ls"], capture_output=True, check=False)
    except OSError:
        raise PluginError(
            f"oneAPI is no longer in {toolkit}. Install the SYCL backend again here."
        ) from None
    if b":gpu" not in listing.stdout:
        raise PluginError(
            "SYCL finds no GPU. Install Intel's compute runtime (intel-opencl-icd and "
            "libze-intel-gpu1), and check that this user may open /dev/dri. "
            f"{SyclBackend.no_device}"
        )


@hookimpl
def llamaloom_backends() -> list[Spec]:
    return [Spec("sycl", f"{__name__}:SyclBackend")]
