"""Checks the driver and the cards against the build, and loads CUDA's own libraries."""

import contextlib
import ctypes
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from llamaloom.errors import PluginError
from llamaloom.hookspecs import Backend

from .driver import Driver, read_driver

_LIBRARIES = ("cudart", "cublasLt", "cublas")


class CudaBackend(Backend):
    native = Path(__file__).with_name("native")
    has_gpus = True
    convolution_sizes = (2, 3, 4, 5, 7, 9, 15)
    delta_head_sizes = (16, 32, 64, 128)
    no_device = "See what nvidia-smi says, and check CUDA_VISIBLE_DEVICES."

    def __init__(self) -> None:
        facts = json.loads((self.native / "build.json").read_bytes())["facts"]
        try:
            driver = read_driver()
        except OSError as error:
            raise PluginError(f"CUDA cannot be used: {error}.") from None
        check_build(driver, facts["cuda"], facts["architectures"])
        load_runtime(facts["cuda"], facts["toolkit"])


def check_build(driver: Driver, cuda: int, architectures: Sequence[str]) -> None:
    """ggml would abort at the first kernel that a card has no code for."""
    if driver.cuda < cuda:
        raise PluginError(
            f"The NVIDIA driver runs CUDA {driver.cuda}, and the backend was built with CUDA "
            f"{cuda}. Update the driver, or install the backend again here."
        )
    for card in driver.cards:
        if not any(_serves(architecture, card) for architecture in architectures):
            raise PluginError(
                f"The CUDA backend was compiled for {', '.join(architectures)}, and a card here "
                f"has compute capability {card / 10}. Install the backend again here, or hide "
                "that card with CUDA_VISIBLE_DEVICES."
            )


def _serves(architecture: str, card: int) -> bool:
    """Machine code serves later cards of its generation, and portable code all later cards."""
    name, _, form = architecture.partition("-")
    oldest = int(name.rstrip("af"))
    if name.endswith("a") or (name.isdigit() and oldest // 10 == 12):
        return card == oldest  # ggml compiles 12x with instructions of that one chip.
    return card >= oldest and (card // 10 == oldest // 10 or (form != "real" and name.isdigit()))


def load_runtime(cuda: int, toolkit: str) -> None:
    """The loader takes a library that is already loaded for one of its name, wherever it was."""
    for name in _LIBRARIES:
        file = f"{name}64_{cuda}.dll" if sys.platform == "win32" else f"lib{name}.so.{cuda}"
        found = [
            str(folder / file) for folder in _folders(cuda, toolkit) if (folder / file).exists()
        ]
        # With none found, the system's own search has the last word.
        for path in (*found, file):
            with contextlib.suppress(OSError):
                ctypes.CDLL(path)
                break
        else:
            raise PluginError(
                f"CUDA's {file} was not found. Install the backend again here, which brings it."
            )


def _folders(cuda: int, toolkit: str) -> Iterator[Path]:
    """Those of the toolkit that it was built with, and those of NVIDIA's wheels."""
    if toolkit:
        yield from (Path(toolkit, name) for name in ("lib64", "lib", "bin", "bin/x64"))
        yield from Path(toolkit).glob("targets/*/lib")
    for site in sys.path:
        for name in (f"cu{cuda}", "cuda_runtime", "cublas"):
            yield Path(site, "nvidia", name, "lib")
