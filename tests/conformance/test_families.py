"""The operations that only some families have."""

import numpy as np
import pytest

from llamaloom import Engine
from tests.architectures.families import prepared
from tests.models import random_tokens

SPARSE = ["deepseek v3", "gpt-oss with yarn", "gemma4 with experts", "qwen3next"]
DENSE = ["gemma4", "mistral3", "phi3", "bloom", "mamba", "mamba2", "modern-bert", "t5"]
SPARSE += ["qwen4exp", "deepseek4"]
DENSE += ["gemma3n, shared KV"]
SIZES = {
    "published heads": ("gemma4", {"head_dim": 256, "global_head_dim": 512}),
    "published sinks": ("gpt-oss with yarn", {"head_dim": 64}),
    "published latents": (
        "deepseek v3",
        {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
        | {"num_attention_heads": 16, "num_key_value_heads": 16},
    ),
    "published states": ("mamba2", {"state_size": 128}),
    "published deltas": ("qwen3next", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    "odd deltas": ("qwen3next", {"linear_key_head_dim": 48, "linear_value_head_dim": 48}),
    "odd convolutions": ("mamba", {"conv_kernel": 2}),
}
"""GPUs have kernels for the sizes of published models, which a tiny one would not reach."""


def results(path, prompts, **options):
    """The rows of some prompts, and of some steps after each."""
    rows = []

    def keep(history, logits):
        rows.append(logits.copy())
        logits[3 + len(rows)] = 1e9
        return logits

    with Engine(path, n_ctx=256, **options) as engine:
        if "logits" not in engine.intermediate_names:
            return engine.intermediates(random_tokens(50), "embeddings")["embeddings"]
        for seed in range(prompts):
            tokens = random_tokens(50, seed=seed)
            engine.generate(tokens, max_tokens=8, temperature=0, logits_processor=keep)
    return np.array(rows)


@pytest.mark.parametrize("case", [*DENSE, *SPARSE, *SIZES])
def test_a_family_gives_the_cpus_numbers(case, target, kept, tmp_path):
    name, sizes = SIZES.get(case, (case, {}))
    if name in SPARSE and target.description.startswith("llvmpipe (LLVM 15"):
        pytest.skip("Mesa 22's llvmpipe crashes on ggml's products by experts")
    path = kept(case, lambda: prepared(name, tmp_path, **sizes)[1])
    # Rounding may swap the experts of a prompt's token, which changes every row after it.
    prompts = 5 if name in SPARSE else 1
    found, expected = (
        results(path, prompts, **own) for own in (target.options, {"device": "none"})
    )
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert (np.median(errors) if name in SPARSE else errors.max()) < 0.01
