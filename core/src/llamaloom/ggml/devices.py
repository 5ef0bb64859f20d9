"""Loads a backend's library, and describes the devices that it brings."""

import functools
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import GgmlMismatchError, PluginError
from .library import BUILD, Build, Handle, Library, ffi, lib, open_library, registry, text

Kind = Literal["cpu", "gpu", "integrated", "accelerator"]
"""An integrated GPU's memory is the host's. An accelerator works on the CPU's own tensors."""
_KINDS: dict[int, Kind] = {
    lib.GGML_BACKEND_DEVICE_TYPE_CPU: "cpu",
    lib.GGML_BACKEND_DEVICE_TYPE_IGPU: "integrated",
    lib.GGML_BACKEND_DEVICE_TYPE_ACCEL: "accelerator",
}
_MAX_ROW_SHARES = 128  # More than any backend reads.


class DeviceMemory(NamedTuple):
    """A device's memory, in bytes."""

    free: int
    total: int


@dataclass(frozen=True, eq=False)
class Device:
    """A ggml device: the CPU, a GPU, an accelerator, or an RPC worker's device."""

    name: str
    description: str
    kind: Kind
    library: str = ""
    """The file that drives it, which tells the CPU variant."""
    features: tuple[str, ...] = ()
    index: int = 0
    """The index among its library's devices."""
    remote: bool = False
    handle: Handle = field(default=None, repr=False)
    backend: Handle = field(default=None, repr=False)

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def has_memory(self) -> bool:
        """Whether layers can be put on it, as on a GPU."""
        return self.kind in ("gpu", "integrated")

    def room(self) -> DeviceMemory:
        sizes = ffi.new("size_t[2]")
        lib.ggml_backend_dev_memory(self.handle, sizes, sizes + 1)
        # Vulkan's budget less its use wraps around when others have taken too much.
        return DeviceMemory(sizes[0] if sizes[0] <= sizes[1] else 0, sizes[1])

    def bus_address(self) -> str:
        """The same for one card under two backends, or empty."""
        address = self._properties().device_id
        return text(address) if address else ""

    def maps_files(self) -> bool:
        """Whether it can compute on a memory-mapped file where that lies, as Metal can."""
        if self.remote or not self.handle:
            return False
        properties = self._properties()
        return bool(properties.caps.buffer_from_host_ptr and properties.caps.mmap_support)

    def runs(self, node: Handle) -> bool:
        return bool(lib.ggml_backend_dev_supports_op(self.handle, node))

    def fetches_for(self, node: Handle) -> bool:
        """Whether the device asks for op offload: copying a host weight to run this node."""
        return bool(lib.ggml_backend_dev_offload_op(self.handle, node))

    def function(self, name: str) -> Handle:
        """A function that the backend hands out by name, or a false pointer."""
        return find_function(self.backend, name) if self.backend else ffi.NULL

    def buffer_type(self) -> Handle:
        return lib.ggml_backend_dev_buffer_type(self.handle)

    def repacking_buffer_types(self) -> list[Handle]:
        """Buffer types that lay weights out for this device's kernels, best first."""
        extra = self.function("ggml_backend_dev_get_extra_bufts")
        if not extra:
            return []
        types = extra(self.handle)
        listed = itertools.takewhile(bool, (types[i] for i in itertools.count()))
        # ggml shapes AMX's registers once for each thread, and GCC 12 drops the shapes. A product
        # with none, also after another library has released them, is an illegal instruction.
        return [kind for kind in listed if text(lib.ggml_backend_buft_name(kind)) != "AMX"]

    def row_buffer_type(self, shares: Mapping["Device", float]) -> Handle | None:
        """The buffer type that splits a matrix's rows among these devices, if they have one."""
        make = self.function("ggml_backend_split_buffer_type")
        if not make or any(device.backend != self.backend for device in shares):
            return None
        numbers = ffi.new("float[]", _MAX_ROW_SHARES)
        for device, share in shares.items():
            numbers[device.index] = share
        return make(self.index, numbers)

    def _properties(self) -> Handle:
        properties = ffi.new("struct ggml_backend_dev_props *")
        lib.ggml_backend_dev_get_props(self.handle, properties)
        return properties


@functools.cache
def load_library(folder: Path) -> tuple[Handle, Library]:
    """Load the best of the ggml backend libraries in a `native` folder that can run here.

    The handle is null if the library's driver did not start.
    """
    build = Build.read(folder)
    if build.ggml != BUILD.ggml:
        raise GgmlMismatchError(
            f"{folder} was compiled from ggml source {build.ggml[:12]}, but llamaloom-core from "
            f"{BUILD.ggml[:12]}. Install both again, from one checkout and with one "
            "LLAMALOOM_GGML_SOURCE."
        )
    candidates = [found for name, found in build.libraries.items() if name.startswith("ggml-")]
    if (best := best_variant(candidates)) is None:
        raise PluginError(
            f"No library in {folder} can run on this machine. Install the backend again here."
        )
    return registry.ggml_backend_load(os.fsencode(best.path)), best


@functools.cache
def load_devices(folder: Path) -> tuple[Device, ...]:
    backend, library = load_library(folder)
    return list_devices(backend, library.path.name) if backend else ()


def list_devices(backend: Handle, library: str) -> tuple[Device, ...]:
    count = lib.ggml_backend_reg_dev_count(backend)
    return tuple(_describe(backend, index, library) for index in range(count))


def find_function(backend: Handle, name: str) -> Handle:
    return ffi.cast(f"{name}_t", lib.ggml_backend_reg_get_proc_address(backend, name.encode()))


def best_variant(libraries: list[Library]) -> Library | None:
    """The best variant for this CPU. ggml itself would load any that runs."""
    scores = {library: _score(library) for library in libraries if _enabled(library)}
    return max(filter(scores.__getitem__, scores), key=scores.__getitem__, default=None)


def _score(library: Library) -> int:
    opened = open_library(library.path)
    try:
        return int(opened.ggml_backend_score())
    except (AttributeError, ffi.error):  # Only CPU variants have one.
        return 1


def _enabled(library: Library) -> bool:
    """ggml's score asks what the CPU has, but not whether the kernel saves those registers."""
    registers = {"AVX": "avx", "AVX512": "avx512f", "AMX_TILE": "amx_tile"}
    needed = {registers[feature] for feature in library.needs if feature in registers}
    flags = _kernel_flags()
    return not flags or needed <= flags


@functools.cache
def _kernel_flags() -> frozenset[str]:
    try:
        with open("/proc/cpuinfo") as lines:
            return frozenset(next((line for line in lines if line.startswith("flags")), "").split())
    except OSError:
        return frozenset()


def _describe(backend: Handle, index: int, library: str) -> Device:
    device = lib.ggml_backend_reg_dev_get(backend, index)
    features: list[str] = []
    if get_features := find_function(backend, "ggml_backend_get_features"):
        listed = get_features(backend)
        while name := listed[len(features)].name:
            features.append(text(name))
    return Device(
        name=text(lib.ggml_backend_dev_name(device)),
        description=text(lib.ggml_backend_dev_description(device)),
        kind=_KINDS.get(lib.ggml_backend_dev_type(device), "gpu"),
        library=library,
        features=tuple(features),
        index=index,
        handle=device,
        backend=backend,
    )
