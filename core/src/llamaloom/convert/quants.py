"""The quantizations on offer, and the type that each gives to each tensor, as llama.cpp does."""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf import LlamaFileType

from ..errors import InputError, did_you_mean
from ..ggml.types import F16, F32, TYPES_BY_NAME, TensorType


@dataclass(frozen=True)
class Quant:
    name: str
    bulk: str
    """The type of most matrices."""
    output: str
    """That of the matrix that gives the logits."""
    sensitive: str | None = None
    """That of the value and down projections in the layers where errors cost most."""

    @property
    def file_type(self) -> LlamaFileType:
        return LlamaFileType["ALL_F32" if self.name == "F32" else f"MOSTLY_{self.name}"]


QUANTS: Mapping[str, Quant] = {
    quant.name: quant
    for quant in (
        Quant("F32", bulk="F32", output="F32"),
        Quant("F16", bulk="F16", output="F16"),
        Quant("Q8_0", bulk="Q8_0", output="Q8_0"),
        Quant("Q4_0", bulk="Q4_0", output="Q6_K"),
        Quant("Q4_K_M", bulk="Q4_K", output="Q6_K", sensitive="Q6_K"),
    )
}

_KEPT_EXACT = ("_norm.weight", "ffn_gate_inp.weight")
# For rows that are not a multiple of the K types' 256 values: a type in blocks of 32.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def find_quant(name: str) -> Quant:
    if name.upper() not in QUANTS:
        raise InputError(
            f"A checkpoint cannot be converted to {name!r}.{did_you_mean(name.upper(), QUANTS)} "
            f"Choose one of {', '.join(QUANTS)}."
        )
    return QUANTS[name.upper()]


def choose_types(quant: Quant, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, TensorType]:
    """The type of each of a model's tensors, given all their names in GGUF."""
    wanted = dict.fromkeys(shapes, quant.bulk)
    wanted["output.weight" if "output.weight" in shapes else "token_embd.weight"] = quant.output
    layers = len({name.split(".")[1] for name in shapes if name.startswith("blk.")})
    if quant.bulk == "Q4_K" and _is_like_70b(layers, shapes):
        wanted |= {f"blk.{layer}.attn_v.weight": "Q5_K" for layer in range(layers)}
    if quant.sensitive:
        wanted |= {
            f"blk.{layer}.{projection}.weight": quant.sensitive
            for layer in range(layers)
            for projection in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps", "ffn_down_shexp")
            if _is_sensitive(layer, layers)
        }
    return {
        name: _fit(wanted[name], shape[-1]) if _is_matrix(name, shape) else F32
        for name, shape in shapes.items()
    }


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    has_rows = any(size > 1 for size in shape[:-1])
    return has_rows and name.endswith(".weight") and not name.endswith(_KEPT_EXACT)


def _is_sensitive(layer: int, layers: int) -> bool:
    """The first and last eighths, and every third layer between them."""
    first, last = layers // 8, 7 * layers // 8
    return not first <= layer < last or (layer - first) % 3 == 2


def _is_like_70b(layers: int, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Value projections that many heads share are small, so more bits for them cost little."""
    queries, values = (shapes.get(f"blk.0.attn_{part}.weight") for part in "qv")
    return layers == 80 and queries != values


def _fit(name: str, width: int) -> TensorType:
    for kind in (TYPES_BY_NAME[name], TYPES_BY_NAME[_FALLBACKS.get(name, name)]):
        if width % kind.block == 0:
            return kind
    return F16
