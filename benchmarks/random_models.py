"""Files of random weights, made with no network. Speed does not depend on their values."""

import functools
import os
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaloom import nn
from llamaloom.convert.quantize.quant_rules import choose_types
from llamaloom.convert.quantize.quant_types import QUANTS
from llamaloom.ggml.types import F32, TensorType, quantize
from llamaloom.plugins import installed_plugins


@dataclass(frozen=True)
class Sizes:
    """By default, those of Llama 3 8B."""

    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    context: int = 8192
    experts: int = 0
    gain: float = 0.64
    """How much a matrix magnifies a vector."""


def write_random_llama(path: Path, sizes: Sizes, quant: str | TensorType) -> None:
    settings = {
        "vocab_size": sizes.vocabulary,
        "context_length": sizes.context,
        "layers": sizes.layers,
        "width": sizes.width,
        "hidden_width": sizes.hidden,
        "heads": sizes.heads,
        "kv_heads": sizes.kv_heads,
        "epsilon": 1e-5,
        "rope_base": 500000,
    }
    settings |= {"experts": sizes.experts, "experts_used": 2} if sizes.experts else {}
    write_random_model(path, "llama", settings, quant, gain=sizes.gain)


def write_random_model(
    path: Path,
    architecture: str,
    settings: dict[str, Any],
    quant: str | TensorType,
    *,
    gain: float = 0.64,
    tied: bool = False,
    optional: Container[str] = (),
    holes: bool = False,
    mtp: bool = False,
    add_tokenizer: Callable[[gguf.GGUFWriter, int], None] | None = None,
) -> None:
    """`settings` are the fields of its config, and `optional` names such weights that it has.

    `quant` names a mix of types, or is the type of every matrix. With `holes` the file is sparse
    and has no vocabulary, which is enough to plan it.
    """
    family = installed_plugins().architectures.load(architecture)
    model, writer = family(family.config_type(**settings)), gguf.GGUFWriter(path, architecture)
    for key, value in model.config.to_gguf().items():
        wide = isinstance(value, list) and isinstance(value[0], np.uint64)
        writer.add_key_value(
            f"{architecture}.{key}",
            value,
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value),
            gguf.GGUFValueType.UINT64 if wide else None,
        )
    if not holes:
        (add_tokenizer or _add_tokenizer)(writer, model.config.vocab_size)

    if mtp and isinstance(model, nn.Decoder):
        layer = len(model.blk)
        setattr(model, f"blk.{layer}", model.mtp(model.config.at(layer)))
    model.drop_absent(lambda name: name in optional)
    weights = {
        name: weight
        for name, weight in model.weights()
        if name in optional or not (weight.optional or (tied and weight.tied_to))
    }
    shapes = {name: weight.shape for name, weight in weights.items()}
    keys = {f"{architecture}.{key}": value for key, value in model.config.to_gguf().items()}
    if isinstance(quant, str):
        chosen = choose_types(QUANTS[quant], shapes, keys | {"general.architecture": architecture})
    else:
        chosen = {name: quant for name, shape in shapes.items() if len(shape) > 1}
    types = {name: F32 if w.exact else chosen.get(name, F32) for name, w in weights.items()}
    for name, shape in shapes.items():
        kind = cast(gguf.GGMLQuantizationType, types[name].id)  # It lacks ggml's newest types.
        writer.add_tensor_info(name, shape, np.dtype(np.float32), types[name].nbytes(shape), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    if holes:
        writer.close()
        sizes = [os.path.getsize(path), *(types[n].nbytes(shape) for n, shape in shapes.items())]
        os.truncate(path, sum(size + -size % writer.data_alignment for size in sizes))
        return
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1 or name.endswith("ssm_a"):
            sign = -1 if name.endswith("ssm_a") else 1  # A state must decay.
            writer.write_tensor_data(sign * random.uniform(0.5, 1.5, shape).astype(np.float32))
        else:
            blocks = _blocks(types[name], gain / shape[-1] ** 0.5)
            count = types[name].nbytes(shape) // types[name].block_bytes
            writer.write_tensor_data(blocks[random.integers(len(blocks), size=count)])
    writer.close()


@functools.cache
def _blocks(kind: TensorType, deviation: float) -> NDArray[np.uint8]:
    """Blocks to draw from, which is much quicker than quantizing every weight."""
    values = np.random.default_rng(0).standard_normal((4096, kind.block), np.float32)
    importance = np.ones(kind.block, np.float32) if kind.needs_importance else None
    return quantize((values - values.mean()) * np.float32(deviation), kind, importance)


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """SentencePiece's kind, with bytes and numbered words."""
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"\u2581word{number}": kinds.NORMAL for number in range(len(tokens), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * size)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
