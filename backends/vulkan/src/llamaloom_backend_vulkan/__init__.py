"""The Vulkan backend, for any card that has a Vulkan 1.2 driver."""

import ctypes
import sys
from pathlib import Path

from llamaloom.errors import PluginError
from llamaloom.hookspecs import Backend, Spec, hookimpl

LLAMALOOM_CONTRACT = 1


class VulkanBackend(Backend):
    native = Path(__file__).with_name("native")
    has_gpus = True
    rough_sums = True
    clamps_attention = True
    priority = -1  # A vendor's own backend is usually the faster on its cards.
    no_device = (
        "Install your card's Vulkan driver, and see what vulkaninfo says. A software device such "
        "as llvmpipe is used only if GGML_VK_VISIBLE_DEVICES has its index."
    )

    def __init__(self) -> None:
        loader = {"linux": "libvulkan.so.1", "win32": "vulkan-1.dll"}.get(sys.platform)
        try:
            if loader:
                ctypes.CDLL(loader)
        except OSError:
            raise PluginError(
                f"Vulkan is not installed ({loader} was not found). Install it with your card's "
                "driver: on Debian, libvulkan1 and mesa-vulkan-drivers."
            ) from None


@hookimpl
def llamaloom_backends() -> list[Spec]:
    return [Spec("vulkan", f"{__name__}:VulkanBackend")]
