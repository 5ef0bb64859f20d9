"""A Q4_K_M file in the shape of Llama 3 8B. Speed does not depend on the weights' values."""

import functools
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaloom.convert.quants import QUANTS, choose_types
from llamaloom.ggml.types import TensorType, quantize
from llamaloom.modelfile import ModelFile

_LAYERS, _WIDTH, _HIDDEN, _HEADS, _KV_HEADS, _VOCABULARY = 32, 4096, 14336, 32, 8, 128256


def write_random_llama(path: Path, *, tokenizer: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(_LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_HIDDEN)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000)
    _add_tokenizer(writer, tokenizer)

    shapes = _shapes()
    types = choose_types(QUANTS["Q4_K_M"], shapes)
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType(types[name].id)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), types[name].nbytes(shape), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.write_tensor_data(np.ones(shape, np.float32))
        else:
            blocks = _blocks(types[name])
            count = types[name].nbytes(shape) // types[name].block_bytes
            writer.write_tensor_data(blocks[random.integers(len(blocks), size=count)])
    writer.close()


@functools.cache
def _blocks(kind: TensorType) -> NDArray[np.uint8]:
    """Blocks to draw from, which is much quicker than quantizing every weight."""
    values = np.random.default_rng(0).standard_normal((4096, kind.block), np.float32)
    return quantize(values * np.float32(0.01), kind)


def _shapes() -> dict[str, tuple[int, ...]]:
    shared = _WIDTH // _HEADS * _KV_HEADS
    layer = {
        "attn_norm": (_WIDTH,),
        "attn_q": (_WIDTH, _WIDTH),
        "attn_k": (shared, _WIDTH),
        "attn_v": (shared, _WIDTH),
        "attn_output": (_WIDTH, _WIDTH),
        "ffn_norm": (_WIDTH,),
        "ffn_gate": (_HIDDEN, _WIDTH),
        "ffn_up": (_HIDDEN, _WIDTH),
        "ffn_down": (_WIDTH, _HIDDEN),
    }
    return {
        "token_embd.weight": (_VOCABULARY, _WIDTH),
        **{f"blk.{n}.{name}.weight": layer[name] for n in range(_LAYERS) for name in layer},
        "output_norm.weight": (_WIDTH,),
        "output.weight": (_VOCABULARY, _WIDTH),
    }


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path) -> None:
    """A real model's, with more tokens."""
    with ModelFile(source) as file:
        keys = {key.removeprefix("tokenizer.ggml."): v for key, v in file.metadata.items()}
    more = range(len(keys["tokens"]), _VOCABULARY)
    writer.add_tokenizer_model(keys["model"])
    writer.add_tokenizer_pre(keys["pre"])
    writer.add_token_list([*keys["tokens"], *(f"word{number}" for number in more)])
    writer.add_token_types([*map(int, keys["token_type"]), *[1] * len(more)])
    writer.add_token_merges(keys["merges"])
    writer.add_bos_token_id(keys["bos_token_id"])
    writer.add_eos_token_id(keys["eos_token_id"])
