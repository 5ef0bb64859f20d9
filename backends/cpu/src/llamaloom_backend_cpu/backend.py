"""ggml's CPU library and our kernels, each in the variant that suits this machine."""

import functools
from collections.abc import Collection
from pathlib import Path

from llamaloom.hookspecs import Backend
from llamaloom.hookspecs.kernels import Recoder

from .attention import CpuAttention
from .library import best_library
from .products import CpuProducts
from .recoding import recode


class CpuBackend(Backend):
    native = Path(__file__).with_name("native")

    def products(self, features: Collection[str]) -> CpuProducts | None:
        library = best_library(self.native, features)
        return CpuProducts(library) if library else None

    def attention(self, features: Collection[str]) -> CpuAttention | None:
        library = best_library(self.native, features)
        return CpuAttention(library) if library else None

    def recoder(self, features: Collection[str]) -> Recoder | None:
        library = best_library(self.native, features)
        return functools.partial(recode, library) if library else None
