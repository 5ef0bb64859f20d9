"""ggml's CPU library and our kernels, each in the variant that suits this machine."""

from collections.abc import Collection
from pathlib import Path

from llamaloom.hookspecs import Backend

from .attention import CpuAttention
from .library import best_library
from .products import CpuProducts


class CpuBackend(Backend):
    native = Path(__file__).with_name("native")

    def products(self, features: Collection[str]) -> CpuProducts | None:
        library = best_library(self.native, features)
        # Our kernels use no matrix unit, and ggml's do.
        return CpuProducts(library) if library and "AMX_INT8" not in features else None

    def attention(self, features: Collection[str]) -> CpuAttention | None:
        library = best_library(self.native, features)
        return CpuAttention(library) if library else None
