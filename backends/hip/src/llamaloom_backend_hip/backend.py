"""Checks the driver and the cards against the build."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from llamaloom.errors import PluginError
from llamaloom.hookspecs import Backend

from .cards import read_cards

_DRIVER = Path("/dev/kfd")
_SELECTORS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class HipBackend(Backend):
    native = Path(__file__).with_name("native")
    has_gpus = True
    # ggml compiles CUDA's kernels for it.
    convolution_sizes = (2, 3, 4, 5, 7, 9, 15)
    delta_head_sizes = (16, 32, 64, 128)
    no_device = "See what rocminfo says, and check HIP_VISIBLE_DEVICES."

    def __init__(self) -> None:
        if not _DRIVER.exists():
            raise PluginError(
                f"HIP cannot be used: the amdgpu driver is not loaded ({_DRIVER} is missing). "
                "Install it, or start the container with access to the GPU."
            )
        if not os.access(_DRIVER, os.R_OK | os.W_OK):
            raise PluginError(f"This user may not open {_DRIVER}. Join the group `render`.")
        facts = json.loads((self.native / "build.json").read_bytes())["facts"]
        check_build(read_cards(), facts["architectures"])


def check_build(cards: Sequence[str], architectures: Sequence[str]) -> None:
    """ggml would abort at the first kernel that a card has no code for."""
    lacking = sorted(set(cards) - set(architectures))
    # The driver lists hidden cards too, so a user who has chosen among them is taken at their word.
    chosen = any(name in os.environ for name in _SELECTORS) and set(cards) & set(architectures)
    if lacking and not chosen:
        raise PluginError(
            f"The HIP backend was compiled for {', '.join(architectures)}, and a card here is "
            f"{lacking[0]}. Install the backend again here, or hide that card with "
            "HIP_VISIBLE_DEVICES."
        )
