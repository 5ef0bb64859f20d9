"""Families with unusual attention, on each path, for two sequences that share their steps."""

import numpy as np
import pytest

from llamaloom.memory import Batch
from tests.architectures.families import prepared
from tests.checkpoints import reference_logits
from tests.models import PATHS, loaded, random_tokens

TEXTS = [random_tokens(45, seed=seed) for seed in range(2)]
STEPS = [(20, 3), (1, 30), (10, 10), (13, 0), (0, 1), (1, 1)]
LATENTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}


def errors(path, expected, **options):
    """Each token's relative error."""
    found = []
    with loaded(path, n_ctx=512, **options) as model:
        for counts in STEPS:
            starts = [model.runner.pages.length(sequence) for sequence in range(2)]
            rows = [(s, starts[s] + n) for s, count in enumerate(counts) for n in range(count)]
            sequences, positions = zip(*rows, strict=True)
            batch = Batch([TEXTS[s][p] for s, p in rows], positions, sequences, range(len(rows)))
            wanted = np.array([expected[s][p] for s, p in rows])
            differences = model.runner.run(batch) - wanted
            found += list(np.linalg.norm(differences, axis=1) / np.linalg.norm(wanted, axis=1))
    return found


@pytest.mark.parametrize("family", ["gemma3", "bloom", "gpt-oss", "llama4 with short chunks"])
def test_windows_chunks_alibi_and_sinks_give_transformers_logits(family, tmp_path):
    reference, path = prepared(family, tmp_path)
    expected = [reference_logits(reference, text) for text in TEXTS]
    for name in "ggml flash", "ggml masked", "ggml plain":
        assert max(errors(path, expected, **PATHS[name])) < 0.01, name


def test_latent_attention_of_the_published_size_gives_transformers_logits(tmp_path):
    reference, path = prepared("deepseek v3", tmp_path, first_k_dense_replace=3, **LATENTS)
    expected = [reference_logits(reference, text) for text in TEXTS]
    for name, options in PATHS.items():
        assert max(errors(path, expected, **options)) < 0.01, name
        assert np.mean(errors(path, expected, cache_type_k="q8_0", **options)) < 0.05, name
