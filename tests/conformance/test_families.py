"""The operations that only some families have."""

import numpy as np
import pytest

from llamaloom import Engine
from tests.architectures.families import prepared
from tests.models import random_tokens

SPARSE = ["deepseek v3", "gpt-oss with yarn", "gemma4 with experts", "qwen3next"]
DENSE = ["gemma4", "mistral3", "phi3", "bloom", "mamba", "mamba2", "modern-bert", "t5"]


def results(path, **options):
    """The rows of a prompt, and of some steps after it."""
    tokens, rows = random_tokens(50), []

    def keep(history, logits):
        rows.append(logits.copy())
        logits[3 + len(rows)] = 1e9
        return logits

    with Engine(path, n_ctx=256, **options) as engine:
        if "logits" not in engine.intermediate_names:
            return engine.intermediates(tokens, "embeddings")["embeddings"]
        engine.generate(tokens, max_tokens=8, temperature=0, logits_processor=keep)
    return np.array(rows)


@pytest.mark.parametrize("name", DENSE + SPARSE)
def test_a_family_gives_the_cpus_numbers(name, target, tmp_path):
    if name in SPARSE and target.description.startswith("llvmpipe (LLVM 15"):
        pytest.skip("Mesa 22's llvmpipe crashes on ggml's products by experts")
    _, path = prepared(name, tmp_path)
    found, expected = results(path, **target.options), results(path, device="none")
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # Rounding may swap the experts of a token or two.
    assert (np.median(errors) if name in SPARSE else errors.max()) < 0.01
