"""The files that the benchmarks run. Each is made once, and kept in the cache."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llamaloom.hub import fetch_model
from llamaloom.system.host import cache_folder

from .random_models import Sizes, write_random_llama, write_random_model

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct:Q4_K_M"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"
RANDOM = "Random Llama 3 8B:Q4_K_M"
RANDOM_SMALL = "Random Llama 3.2 1B, 8 layers:Q4_K_M"
RANDOM_DEEP = "Random 3 layers:Q6_K"
RANDOM_LATENT = "Random GLM-4.7-Flash, 4 layers:Q4_K_M"
_LLAMAS = {
    RANDOM: Sizes(),
    RANDOM_SMALL: Sizes(layers=8, width=2048, hidden=8192),
    RANDOM_DEEP: Sizes(
        layers=3, width=2048, hidden=8192, heads=16, kv_heads=4, vocabulary=49152, context=65536
    ),
}
# The widths of published models. Some have fewer layers, as their names say.
# fmt: off
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "Random Qwen3 30B-A3B, 8 layers:Q4_K_M": ("qwen3moe", {
        "vocab_size": 151936, "layers": 8, "width": 2048, "hidden_width": 6144, "heads": 32,
        "kv_heads": 4, "head_size": 128, "experts": 128, "experts_used": 8, "expert_width": 768,
    }),
    "Random Gemma 3 4B, 12 layers:Q4_K_M": ("gemma3", {
        "vocab_size": 262144, "layers": 12, "width": 2560, "hidden_width": 10240, "heads": 8,
        "kv_heads": 4, "head_size": 256, "window": 1024,
    }),
    "Random Qwen3.5 2B:Q4_K_M": ("qwen35", {
        "vocab_size": 248320, "layers": 24, "width": 2048, "hidden_width": 6144, "heads": 8,
        "kv_heads": 2, "head_size": 256, "rope_size": 64, "rope_sections": [11, 11, 10, 0],
        "taps": 4, "delta_size": 128, "delta_heads": 16, "key_heads": 16, "delta_width": 2048,
    }),
    RANDOM_LATENT: ("deepseek2", {
        "vocab_size": 154880, "layers": 4, "width": 2048, "hidden_width": 10240, "heads": 20,
        "kv_heads": 1, "head_size": 576, "value_size": 512, "rope_size": 64, "query_rank": 768,
        "rank": 512, "full_head_size": 256, "full_value_size": 256, "dense_layers": 1,
        "experts": 64, "experts_used": 4, "expert_width": 1536, "shared_experts": 1, "gating": 1,
    }),
    "Random Nemotron 3 Nano 30B-A3B, 5 layers:Q4_K_M": ("nemotron_h_moe", {
        "vocab_size": 131072, "layers": 5, "width": 2688, "hidden_width": [0, 1856, 0, 0, 1856],
        "heads": 32, "kv_heads": [0, 0, 0, 2, 0], "head_size": 128, "taps": 4, "inner": 4096,
        "state_size": 128, "steps": 64, "state_groups": 8, "experts": 128, "experts_used": 6,
        "expert_width": 1856, "shared_width": 3712, "normalize": True, "routed_scale": 2.5,
    }),
    # Two layers are dense, to keep the file small. A token reads as many weights in either kind.
    "Random Kimi Linear 48B-A3B, 4 layers:Q4_K_M": ("kimi-linear", {
        "vocab_size": 163840, "layers": 4, "width": 2304, "hidden_width": 9216, "heads": 32,
        "kv_heads": [0, 0, 0, 1], "head_size": 576, "rope_size": 64, "rank": 512,
        "full_head_size": 192, "full_value_size": 128, "taps": 4, "delta_size": 128,
        "dense_layers": 2, "experts": 256, "experts_used": 8, "expert_width": 1024,
        "shared_experts": 1, "gating": 2, "routed_scale": 2.446,
    }),
    "Random GLM-5, 4 layers, 16 experts:Q4_K_M": ("glm-dsa", {
        "vocab_size": 154880, "layers": 4, "width": 6144, "hidden_width": 12288, "heads": 64,
        "kv_heads": 1, "head_size": 576, "value_size": 512, "rope_size": 64, "query_rank": 2048,
        "rank": 512, "full_head_size": 256, "full_value_size": 256, "dense_layers": 1,
        "experts": 16, "experts_used": 8, "expert_width": 2048, "shared_experts": 1, "gating": 2,
        "index_heads": 32, "index_size": 128, "top": 2048,
    }),
}
# fmt: on
_BIASES = {"nemotron_h_moe": "ssm_conv1d", "kimi-linear": "exp_probs_b"}
"""The optional bias that a published model has in its layers."""


def as_quant(model: str, quant: str) -> str:
    return f"{model.partition(':')[0]}:{quant}"


@functools.cache
def model_path(model: str) -> Path:
    """For a path, or `repo:quant`."""
    if Path(model).is_file():
        return Path(model).resolve()
    quant = model.partition(":")[2]
    if model in _LLAMAS:
        return cached(model, lambda path: write_random_llama(path, _LLAMAS[model], quant))
    if model in FAMILIES:
        architecture, sizes = FAMILIES[model]
        settings = sizes | {"context_length": 32768, "epsilon": 1e-6}
        biases = [f"blk.{n}.{_BIASES.get(architecture)}.bias" for n in range(sizes["layers"])]
        write = functools.partial(write_random_model, tied="experts" not in sizes, optional=biases)
        return cached(model, lambda path: write(path, architecture, settings, quant))
    return fetch_model(model, progress=True)


def label(model: str) -> str:
    return Path(model).name.replace("-Instruct", "").replace(":", " ")


def cached(model: str, write: Callable[[Path], None]) -> Path:
    path = cache_folder() / "benchmarks" / f"{label(model).replace(' ', '-')}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(partial := path.with_suffix(".partial"))
        os.replace(partial, path)
    return path
