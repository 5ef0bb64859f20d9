"""What a backend plugin provides."""

from collections.abc import Collection
from pathlib import Path
from typing import ClassVar

from .. import nn
from .kernels import PagedAttention, Products, Recoder


class Backend:
    """A compiled ggml backend. Raise `PluginError` from `__init__` if it cannot run here."""

    native: ClassVar[Path]
    """The folder that buildkit filled. Core checks its ggml source, then loads its best library."""

    has_gpus: ClassVar[bool] = False
    """If so, it is left unloaded for a model that is to run on the CPU alone."""

    priority: ClassVar[int] = 0
    """A card that two backends offer goes to the higher."""

    no_device: ClassVar[str] = "Check its driver."
    """What to tell a user when its library finds no device."""

    rough_sums: ClassVar[bool] = False
    """It sums products in F16 unless told not to, which it then is for unquantized weights."""

    missing_types: ClassVar[Collection[str]] = ()
    """The names of weight types that its library claims to run, but has no kernel for."""

    flash_attention: ClassVar[bool] = True
    """Whether ggml's flash kernel is the faster of ggml's two here, for users who do not choose."""

    def lacks(self, layer: nn.Recurrent) -> bool:
        """Whether its library claims to run this layer, but has no kernel for its sizes."""
        return False

    def products(self, features: Collection[str]) -> Products | None:
        """Its own matrix products for one model, given the device's features as ggml names them."""
        return None

    def attention(self, features: Collection[str]) -> PagedAttention | None:
        """Its own attention for one model."""
        return None

    def recoder(self, features: Collection[str]) -> Recoder | None:
        """Its quicker way to change the type of weights that are written to a file."""
        return None
