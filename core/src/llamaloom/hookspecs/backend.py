"""The contract of backend plugins."""

from collections.abc import Collection, Mapping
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
    """When two backends offer one card, the higher priority gets it."""

    no_device: ClassVar[str] = "Check its driver."
    """What to tell a user when its library finds no device."""

    rough_sums: ClassVar[bool] = False
    """Whether its F16 accumulators lose too much. Unquantized weights then ask for F32."""

    clamps_attention: ClassVar[bool] = False
    """Whether its flash attention clamps the result, which hides a NaN. Core then undoes that."""

    missing_types: ClassVar[Collection[str]] = ()
    """The names of weight types that its library claims to run, but has no kernel for."""

    convolution_sizes: ClassVar[Collection[int] | None] = None
    """The sizes of `nn.Convolution` that it has kernels for, if its library claims more."""

    delta_head_sizes: ClassVar[Collection[int] | None] = None
    """The same for the heads of `nn.DeltaRule`."""

    flash_attention: ClassVar[bool] = True
    """Whether ggml's flash kernel is the faster of ggml's two here, for users who do not choose."""

    runs_on_workers: ClassVar[bool] = True
    """False if its library keeps state in `ggml_tensor.extra`, which ggml's RPC server loses."""

    worker_environment: ClassVar[Mapping[str, str]] = {}
    """The environment variables that its library needs under ggml's RPC server."""

    def lacks(self, layer: nn.Recurrent) -> bool:
        """Whether its library claims to run this layer, but has no kernel for its sizes."""
        if isinstance(layer, nn.Convolution) and self.convolution_sizes is not None:
            return layer.size not in self.convolution_sizes
        if isinstance(layer, nn.DeltaRule) and self.delta_head_sizes is not None:
            return layer.head_size not in self.delta_head_sizes
        return False

    def products(self, features: Collection[str]) -> Products | None:
        """Custom matmul kernels for one model, given the device's features as ggml names them."""
        return None

    def attention(self, features: Collection[str]) -> PagedAttention | None:
        """Custom paged attention kernels for one model."""
        return None

    def recoder(self, features: Collection[str]) -> Recoder | None:
        """Custom quantizer, for weights that are written to a file."""
        return None
