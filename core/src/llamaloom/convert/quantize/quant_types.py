"""The supported quantizations, under llama-quantize's names and numbers."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import InputError, did_you_mean
from ...ggml.types import F16, TYPES_BY_NAME, TensorType

# ggml could write these unguided, but the result would be useless.
TOO_COARSE = ("IQ1_M", "IQ2_S", "IQ3_XXS")


@dataclass(frozen=True)
class Quant:
    """A named quantization, such as Q4_K_M, and the type of most of its tensors."""

    name: str
    file_type: int
    """The value of general.file_type."""
    bulk: TensorType
    """The type of most matrices."""

    @property
    def needs_matrix(self) -> bool:
        """Whether its mix has types that are useless without an importance matrix."""
        return self.name.startswith(("IQ1", "IQ2", "IQ3_X", "Q2_K_S"))


# fmt: off
_FILE_TYPES = {
    "F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q6_K": 18, "Q5_K_M": 17, "Q5_K_S": 16, "Q5_1": 9,
    "Q5_0": 8, "Q4_K_M": 15, "Q4_K_S": 14, "Q4_1": 3, "Q4_0": 2, "IQ4_NL": 25, "IQ4_XS": 30,
    "MXFP4_MOE": 38, "Q3_K_M": 12, "Q3_K_L": 13, "Q3_K_S": 11, "IQ3_S": 26, "IQ3_M": 27,
    "IQ3_XS": 22, "IQ3_XXS": 23, "Q2_K": 10, "Q2_K_S": 21, "IQ2_M": 29, "IQ2_XS": 20, "IQ2_S": 28,
    "IQ2_XXS": 19, "TQ2_0": 37, "TQ1_0": 36, "IQ1_M": 31, "IQ1_S": 24, "Q1_0": 40, "Q2_0": 41,
    "F8_E4M3": 42,
}
# fmt: on
_BULKS = {"MXFP4_MOE": "MXFP4", "IQ3_M": "IQ3_S", "IQ3_XS": "IQ3_S"}
_BULKS |= {"IQ2_M": "IQ2_S", "IQ2_S": "IQ2_XS"}
_BULKS |= {name: name[:4] for name in _FILE_TYPES if "_K_" in name}

QUANTS: Mapping[str, Quant] = {
    name: Quant(name, number, TYPES_BY_NAME[_BULKS.get(name, name)])
    for name, number in _FILE_TYPES.items()
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
_ALIASES |= {str(quant.file_type): name for name, quant in QUANTS.items()}
_WRITABLE = {quant.bulk.name: quant.bulk for quant in QUANTS.values()}
_NARROWER = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def is_quant(name: str) -> bool:
    return name.upper() in QUANTS or name.upper() in _ALIASES


def find_quant(name: str) -> Quant:
    if not is_quant(name):
        raise InputError(
            f"{name!r} is not a quantization that can be written."
            f"{did_you_mean(name.upper(), QUANTS)} Choose one of {', '.join(QUANTS)}."
        )
    return QUANTS[_ALIASES.get(name.upper(), name.upper())]


def file_type_name(number: object) -> str:
    """The quantization that a value of general.file_type stands for, or nothing."""
    return next((name for name, quant in QUANTS.items() if quant.file_type == number), "")


def find_type(name: str) -> TensorType:
    if name.upper() not in _WRITABLE:
        raise InputError(
            f"{name!r} is not a type for one tensor.{did_you_mean(name.upper(), _WRITABLE)} "
            f"Choose one of {', '.join(_WRITABLE)}."
        )
    return _WRITABLE[name.upper()]


def fit(kind: TensorType, width: int) -> TensorType:
    """For rows that are not whole blocks of it: a type with blocks of 32 values, or else F16."""
    if width % kind.block == 0:
        return kind
    narrower = _NARROWER.get(kind.name, "IQ4_NL" if kind.name.startswith("IQ") else "Q4_0")
    return F16 if width % 32 else TYPES_BY_NAME[narrower]
