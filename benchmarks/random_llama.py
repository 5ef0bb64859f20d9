"""Llama files of random weights, made with no network. Speed does not depend on their values."""

import functools
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaloom.convert.quants import QUANTS, choose_types
from llamaloom.ggml.types import TensorType, quantize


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


def write_random_llama(path: Path, sizes: Sizes, quant: str) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(sizes.layers)
    writer.add_context_length(sizes.context)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.hidden)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000)
    if sizes.experts:
        writer.add_expert_count(sizes.experts)
        writer.add_expert_used_count(2)
    _add_tokenizer(writer, sizes.vocabulary)

    shapes = _shapes(sizes)
    types = choose_types(QUANTS[quant], shapes)
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType(types[name].id)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), types[name].nbytes(shape), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.write_tensor_data(random.uniform(0.5, 1.5, shape).astype(np.float32))
        else:
            blocks = _blocks(types[name], sizes.gain / shape[-1] ** 0.5)
            count = types[name].nbytes(shape) // types[name].block_bytes
            writer.write_tensor_data(blocks[random.integers(len(blocks), size=count)])
    writer.close()


@functools.cache
def _blocks(kind: TensorType, deviation: float) -> NDArray[np.uint8]:
    """Blocks to draw from, which is much quicker than quantizing every weight."""
    values = np.random.default_rng(0).standard_normal((4096, kind.block), np.float32)
    return quantize((values - values.mean()) * np.float32(deviation), kind)


def _shapes(sizes: Sizes) -> dict[str, tuple[int, ...]]:
    width, hidden, shared = sizes.width, sizes.hidden, sizes.width // sizes.heads * sizes.kv_heads
    mlp = {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    experts = {f"{name}_exps": (sizes.experts, *shape) for name, shape in mlp.items()}
    layer = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (shared, width),
        "attn_v": (shared, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        **({"ffn_gate_inp": (sizes.experts, width), **experts} if sizes.experts else mlp),
    }
    return {
        "token_embd.weight": (sizes.vocabulary, width),
        **{f"blk.{n}.{name}.weight": layer[name] for n in range(sizes.layers) for name in layer},
        "output_norm.weight": (width,),
        "output.weight": (sizes.vocabulary, width),
    }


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
