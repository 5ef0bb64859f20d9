"""Loads a backend's library, and describes the devices that it brings."""

import functools
import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import GgmlMismatchError, PluginError
from .library import BUILD, Build, Handle, Library, ffi, lib, open_library, registry, text


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    is_cpu: bool
    library: str
    """The file that drives it, which tells the CPU variant."""
    features: tuple[str, ...]
    handle: Handle = field(repr=False)
    backend: Handle = field(repr=False)

    def function(self, name: str) -> Handle:
        """A function that the backend hands out by name, or a false pointer."""
        return _function(self.backend, name)

    def repacking_buffer_types(self) -> list[Handle]:
        """Buffer types that lay weights out for this device's kernels, best first."""
        extra = self.function("ggml_backend_dev_get_extra_bufts")
        if not extra:
            return []
        types = extra(self.handle)
        return list(itertools.takewhile(bool, (types[i] for i in itertools.count())))


@functools.cache
def load_devices(folder: Path) -> tuple[Device, ...]:
    """Load the best of the ggml backend libraries in a `native` folder that can run here."""
    build = Build.read(folder)
    if build.ggml != BUILD.ggml:
        raise GgmlMismatchError(
            f"{folder} was compiled from ggml source {build.ggml[:12]}, but llamaloom-core from "
            f"{BUILD.ggml[:12]}. Install both again, from one checkout and with one "
            "LLAMALOOM_GGML_SOURCE."
        )
    candidates = [found for name, found in build.libraries.items() if name.startswith("ggml-")]
    best = best_variant(candidates)
    backend = registry.ggml_backend_load(os.fsencode(best.path)) if best else None
    if best is None or not backend:
        raise PluginError(
            f"No library in {folder} can run on this machine. Install the backend again here."
        )
    count = lib.ggml_backend_reg_dev_count(backend)
    return tuple(_describe(backend, index, best) for index in range(count))


def best_variant(libraries: list[Library]) -> Library | None:
    """ggml loads any variant that runs, so the choice of the best is ours."""
    scores = {library: _score(library) for library in libraries if _enabled(library)}
    return max(filter(scores.__getitem__, scores), key=scores.__getitem__, default=None)


def _score(library: Library) -> int:
    score = getattr(open_library(library.path), "ggml_backend_score", None)
    return int(score()) if score else 1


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


def _function(backend: Handle, name: str) -> Handle:
    return ffi.cast(f"{name}_t", lib.ggml_backend_reg_get_proc_address(backend, name.encode()))


def _describe(backend: Handle, index: int, library: Library) -> Device:
    device = lib.ggml_backend_reg_dev_get(backend, index)
    features: list[str] = []
    if get_features := _function(backend, "ggml_backend_get_features"):
        listed = get_features(backend)
        while name := listed[len(features)].name:
            features.append(text(name))
    return Device(
        name=text(lib.ggml_backend_dev_name(device)),
        description=text(lib.ggml_backend_dev_description(device)),
        is_cpu=lib.ggml_backend_dev_type(device) == lib.GGML_BACKEND_DEVICE_TYPE_CPU,
        library=library.path.name,
        features=tuple(features),
        handle=device,
        backend=backend,
    )
