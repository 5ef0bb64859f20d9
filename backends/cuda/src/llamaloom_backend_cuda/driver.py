"""Asks NVIDIA's driver what it is and which cards it has. The build runs this file too."""

import ctypes
import sys
from typing import NamedTuple

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Driver(NamedTuple):
    cuda: int
    """The newest major version of CUDA that it runs."""
    cards: list[int]
    """The compute capability of each card: 86 for 8.6."""


def read_driver() -> Driver:
    """Raises OSError, with words for the user, if there is no working driver."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        raise OSError(
            f"no NVIDIA driver is installed ({_LIBRARY} was not found). Install the driver, or "
            "start the container with access to the GPU"
        ) from None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    status = driver.cuInit(0)
    if status not in (0, _NO_DEVICE):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        said = name.value.decode() if name.value else f"error {status}"
        raise OSError(f"the NVIDIA driver does not start ({said}). See what nvidia-smi says")
    cards = [ask("cuDeviceGet", index) for index in range(ask("cuDeviceGetCount"))]
    capabilities = [
        10 * ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, card)
        + ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, card)
        for card in cards
    ]
    return Driver(ask("cuDriverGetVersion") // 1000, capabilities)
