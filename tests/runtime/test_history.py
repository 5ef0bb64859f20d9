"""Delays, block pooling and several residual streams, against numpy."""

import numpy as np
import pytest

from llamaloom import nn
from tests.adapters import read_tensors
from tests.models import loaded, random_tokens, run
from tests.runtime.test_operations import with_logits

TOKENS = random_tokens(45)


def results(monkeypatch, path, layer, function):
    """The function's result on the embeddings, which must not depend on the batch, and those."""
    table = read_tensors(path)["token_embd.weight"]

    def logits(model, x):
        y = function(x, nn.functions.position_ids(x.shape[0]))
        return y @ nn.constant(np.eye(y.shape[1], len(table)))

    with_logits(monkeypatch, layer, logits)
    with loaded(path, n_ctx=256) as model:
        whole = run(model, TOKENS)
        for chunk in 1, 7:
            assert np.array_equal(run(model, TOKENS, chunk=chunk, sequence=chunk), whole)
    return whole, table[TOKENS]


def test_a_delay_gives_the_input_of_an_earlier_token(monkeypatch, tiny_file):
    delay = nn.Delay(64, 3)
    found, x = results(monkeypatch, tiny_file, delay, lambda x, _: delay(x))
    assert not found[:3].any() and np.array_equal(found[3:, :64], x[:-3])


@pytest.mark.parametrize(("block", "overlap"), [(4, True), (4, False), (20, False)])
def test_a_blocks_last_token_gets_its_pooled_row(monkeypatch, tiny_file, block, overlap):
    width = 16 if overlap else 32
    pooling = nn.BlockPooling(width, block, overlap=overlap)
    found, x = results(
        monkeypatch, tiny_file, pooling, lambda x, at: pooling(x[:, :32], at, x[:, 32:] * 9)
    )
    values, shares, expected = x[:, :32], np.exp(9 * x[:, 32:]), np.zeros((len(x), width))
    for end in range(block, len(x) + 1, block):
        parts = [np.s_[end - block : end, -width:]]
        parts += [np.s_[max(0, end - 2 * block) : end - block, :width]] if overlap else []
        total = sum(shares[part].sum(0) for part in parts)
        expected[end - 1] = sum((shares * values)[part].sum(0) for part in parts) / total
    np.testing.assert_allclose(found[:, :width], expected, atol=1e-5)
