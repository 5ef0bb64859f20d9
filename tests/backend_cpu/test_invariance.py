"""A token's logits are the same bits whatever else happens."""

import random

import numpy as np
import pytest

from llamaloom import Llama
from llamaloom.memory import Batch
from tests.checkpoints import relative_error, save_checkpoint
from tests.models import (
    converted,
    first_logits,
    loaded,
    logits_of,
    random_tokens,
    requantized,
)

pytestmark = pytest.mark.usefixtures("own_products")

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
MIXED = {"attn_q": "Q4_K", "attn_k": "Q5_1", "attn_v": "Q6_K", "gate_inp": "F32", "gate": "IQ4_XS"}
LOW = {"attn_q": "Q2_K", "attn_k": "IQ3_S", "attn_v": "NVFP4", "gate_inp": "F32", "down": "TQ1_0"}


def mixed_types(name):
    return next((kind for part, kind in MIXED.items() if part in name), "MXFP4")


def low_types(name):
    return next((kind for part, kind in LOW.items() if part in name), "Q3_K")


@pytest.fixture(scope="module", params=["llama with biases", "qwen3", "mixtral"])
def f32_file(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("invariance")
    settings = {
        "qwen3": {"tie_word_embeddings": True},
        "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 3},
    }.get(request.param, {"attention_bias": True, "mlp_bias": True})
    save_checkpoint(folder, request.param.split()[0], **WIDE, **settings)
    return converted(folder, folder / "model.gguf")


@pytest.mark.parametrize(
    ("types", "memory"),
    [
        (lambda _: "F16", "f16"),
        (lambda _: "Q4_K", "q8_0"),
        (mixed_types, "q4_0"),
        (low_types, "f16"),
    ],
    ids=["F16", "Q4_K", "mixed", "under four bits"],
)
def test_in_any_batch_with_any_outputs_on_any_threads(f32_file, tmp_path, types, memory):
    """Sequences grow and shrink at random, so their pages interleave and are reused."""
    path = requantized(f32_file, tmp_path / "model.gguf", types)
    options = {"cache_type_k": memory, "cache_type_v": memory}
    choose = random.Random(0)
    texts = [random_tokens(300, seed=sequence) for sequence in range(3)]
    alone = [logits_of(path, tokens, n_threads=1, **options) for tokens in texts]
    with loaded(path, n_threads=2, **options) as model:
        pages = model.runner.pages
        for _ in range(60):
            pages.truncate(choose.randrange(3), choose.randrange(100, 290))
            free = [s for s in range(3) for _ in range(300 - pages.length(s))]
            owners = choose.sample(free, min(len(free), choose.choice([1, 1, 2, 3, 7, 40, 130])))
            positions = [pages.length(s) + owners[:row].count(s) for row, s in enumerate(owners)]
            tokens = [texts[s][p] for s, p in zip(owners, positions, strict=True)]
            wanted = sorted(choose.sample(range(len(owners)), choose.randint(0, len(owners))))
            logits = model.runner.run(Batch(tokens, positions, owners, wanted))
            for ours, row in zip(logits, wanted, strict=True):
                assert np.array_equal(ours, alone[owners[row]][positions[row]])


def test_with_weights_expanded_or_not(f32_file, tmp_path):
    path, tokens = requantized(f32_file, tmp_path / "model.gguf", low_types), random_tokens(20)
    expanded, compact = (logits_of(path, tokens, expand_weights=on) for on in (True, False))
    assert np.array_equal(expanded, compact)
    # Not the worst token: another rounding may send one to another expert.
    errors = map(relative_error, expanded, logits_of(path, tokens, kernels=False))
    assert np.median(list(errors)) < 0.05


def test_a_real_model_with_any_chunks_and_a_reused_prefix(smollm_folder, tmp_path):
    path = converted(smollm_folder, tmp_path / "model.gguf", "Q4_K_M")
    tokens = random_tokens(140, below=40000)
    expected = logits_of(path, tokens)
    with Llama(path, n_ubatch=37, n_threads=2, verbose=False) as model:
        for length in (131, 132, 133, 140, 20):
            assert np.array_equal(first_logits(model, tokens[:length]), expected[length - 1])


def test_recurrent_layers_in_any_rectangles_on_any_threads(hybrid_file):
    choose = random.Random(0)
    texts = [random_tokens(100, seed=sequence) for sequence in range(4)]
    alone = [logits_of(hybrid_file, tokens, n_threads=1) for tokens in texts]
    with loaded(hybrid_file, n_threads=2) as model:
        pages = model.runner.pages
        while left := [s for s in range(4) if pages.length(s) < 100]:
            some = choose.sample(left, choose.randint(1, len(left)))
            rows = [
                (s, position)
                for s in some
                for position in range(pages.length(s), 100)[: choose.choice([1, 1, 2, 9])]
            ]
            owners, positions = zip(*rows, strict=True)
            batch = Batch([texts[s][p] for s, p in rows], positions, owners, range(len(rows)))
            assert np.array_equal(model.runner.run(batch), [alone[s][p] for s, p in rows])
