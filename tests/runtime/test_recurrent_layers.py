"""Recurrent layers: our kernels beside ggml's, and rolling back to a snapshot."""

import functools
import random

import numpy as np
import pytest

from llamaloom.memory import Batch
from tests.architectures.families import prepared
from tests.checkpoints import relative_error
from tests.models import PATHS, loaded, logits_of, random_tokens

SIZES = {
    "qwen35": {"linear_key_head_dim": 48, "linear_value_head_dim": 48},
    "mamba2": {"num_heads": 4, "head_dim": 64, "state_size": 32, "n_groups": 2},
    "mamba": {},
    "lfm2": {},
}
"""The first two have states of more rows than a thread takes at once."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    make = tmp_path_factory.mktemp
    return functools.cache(lambda name: prepared(name, make(name), **SIZES[name])[1])


@pytest.mark.usefixtures("own_products")
@pytest.mark.parametrize("family", SIZES)
def test_our_kernels_agree_with_ggmls(files, family):
    tokens, plain = (
        random_tokens(70),
        {"flash_attn": False, "cache_type_k": "f32", "cache_type_v": "f32"},
    )
    ours = logits_of(files(family), tokens, chunk=30, n_threads=2, **plain)
    assert relative_error(ours, logits_of(files(family), tokens, kernels=False, **plain)) < 1e-4


@pytest.mark.parametrize("path", ["own kernels", "ggml plain"])
@pytest.mark.parametrize("family", SIZES)
def test_a_sequence_goes_on_from_any_of_its_draft_tokens(own_products, files, family, path):
    choose, texts = random.Random(0), [random_tokens(60, seed=sequence) for sequence in range(3)]
    alone = [logits_of(files(family), tokens, **PATHS[path]) for tokens in texts]
    with loaded(files(family), n_parallel=16, **PATHS[path]) as model:
        table = model.runner.pages
        for _ in range(12):
            rows, drafted = [], {}
            for sequence in choose.sample(range(3), choose.randint(1, 3)):
                start, count = table.length(sequence), choose.choice([1, 4, 4])
                right = choose.randint(1, count)
                tokens = texts[sequence][start : start + right] + [7] * (count - right)
                rows += [(token, at, sequence) for at, token in enumerate(tokens, start)]
                drafted |= {sequence: start + right} if count > 1 else {}
            batch = Batch(*zip(*rows, strict=True), range(len(rows)), drafted=drafted)
            for (_, at, sequence), found in zip(rows, model.runner.run(batch), strict=True):
                if at >= drafted.get(sequence, at + 1):
                    continue
                if path == "own kernels":
                    assert np.array_equal(found, alone[sequence][at])
                else:
                    assert relative_error(found, alone[sequence][at]) < 0.01
            for sequence, length in drafted.items():
                table.roll_back(sequence, length)
            assert table.states.used == 1 + len(table.sequences)
