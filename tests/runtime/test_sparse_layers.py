"""Indexers and sparse attention on each path, against numpy, for sequences that share steps."""

import gguf
import numpy as np
import pytest

from llamaloom import nn
from llamaloom.errors import LlamaloomError
from llamaloom.memory import Batch
from tests import sparse_reference
from tests.models import PATHS, loaded
from tests.runtime.test_operations import five_times, with_logits

TEXTS = [np.random.default_rng(seed).permutation(300)[:70].tolist() for seed in range(2)]
STEPS = [(33, 3), (1, 40), (10, 10), (25, 0), (0, 1), (1, 1)]
KINDS = {
    "tokens": lambda: (
        nn.Indexer(64, 32, top=9),
        nn.SparseAttention(2, 1, 64, value_size=32, latent=True),
    ),
    "pooled": lambda: (nn.Indexer(16, 32, top=3, block=4), nn.SparseAttention(2, 2, 32)),
    "by head": lambda: (
        nn.BlockIndexer(2, 32, top=3, block=8, local=1),
        nn.SparseAttention(4, 2, 32, value_size=16),
    ),
    "compressed": lambda: (
        nn.Indexer(16, 32, top=3, block=4),
        nn.CompressedAttention(2, 32, recent=6, block=4),
    ),
    "all compressed": lambda: (None, nn.CompressedAttention(2, 32, recent=6, block=20)),
}


class Mixer(nn.Module):
    """Its queries, keys, values and weights are fixed projections of the embeddings."""

    def __init__(self, indexer, attention):
        self.indexer, self.attention = indexer, attention

    def project(self, x, constant=np.asarray):
        def heads(count, size):
            matrix = random.normal(0, 1, (x.shape[1], count * size))
            return (x @ constant(matrix / 8)).reshape(x.shape[0], count, size)

        own, random = self.attention, np.random.default_rng(0)
        kv_heads = 1 if own.latent else own.kv_heads
        qkv = [heads(own.heads, own.head_size), heads(kv_heads, own.head_size)]
        if isinstance(own, nn.CompressedAttention) or not own.latent:
            qkv.append(heads(kv_heads, own.value_size))
        if not (indexer := self.indexer):
            return qkv, []
        weights = [] if isinstance(indexer, nn.BlockIndexer) else [heads(1, indexer.heads)[:, 0]]
        return qkv, [heads(indexer.heads, 32), heads(1, 32), *weights]

    def __call__(self, x):
        qkv, indexed = self.project(nn.rms_norm(x, 0), nn.constant)
        return self.attention(*qkv, among=self.indexer and self.indexer(*indexed))

    def expected(self, x):
        """The results, and how clearly each token's selection won."""
        qkv, indexed = self.project(x / np.sqrt(np.mean(x * x, 1, keepdims=True)))
        chosen, margins = None, np.ones(len(x))
        if self.indexer:
            chosen, margins = sparse_reference.selections(self.indexer, *indexed)
        size = (self.indexer or self.attention).block
        found = sparse_reference.attention(self.attention, chosen, size, *qkv[:2], qkv[-1])
        return found, margins


@pytest.mark.parametrize(
    ("kind", "cache", "tolerance"),
    [*((kind, "f16", 0.01) for kind in KINDS), ("compressed", "q8_0", 0.05)],
)
def test_each_path_gives_numpys_numbers(kind, cache, tolerance, tiny_file, monkeypatch):
    mixer = Mixer(*KINDS[kind]())
    with_logits(monkeypatch, mixer, lambda model, x: five_times(model.own(x)))
    [table] = [t.data for t in gguf.GGUFReader(tiny_file).tensors if t.name == "token_embd.weight"]
    expected = [mixer.expected(table[text]) for text in TEXTS]
    assert all(np.mean(margins > tolerance) > 0.7 for _, margins in expected)
    for path in "own kernels", "ggml flash", "ggml plain":
        with loaded(tiny_file, n_ctx=512, cache_type_k=cache, **PATHS[path]) as model:
            for counts in STEPS:
                length = model.runner.pages.length
                rows = [(s, length(s) + n) for s, count in enumerate(counts) for n in range(count)]
                owners, positions = zip(*rows, strict=True)
                batch = Batch([TEXTS[s][at] for s, at in rows], positions, owners, range(len(rows)))
                for (s, at), found in zip(rows, model.runner.run(batch), strict=True):
                    wanted, margin = (part[at] for part in expected[s])
                    assert margin < tolerance or np.abs(found[:64] - wanted).max() < tolerance, (
                        path,
                        s,
                        at,
                    )


@pytest.mark.parametrize(
    ("indexer", "attention", "message"),
    [
        (None, nn.SparseAttention(2, 2, 32), "without an indexer"),
        (nn.Indexer(2, 32, top=0), nn.SparseAttention(2, 2, 32), "top 0 blocks"),
        (nn.BlockIndexer(3, 32, top=2, block=4), nn.SparseAttention(2, 2, 32), "each KV head's"),
        (nn.Indexer(2, 32, top=2), nn.CompressedAttention(2, 32, recent=6, block=4), "blocks of 4"),
    ],
)
def test_a_selection_that_does_not_fit_is_refused(
    indexer, attention, message, tiny_file, monkeypatch
):
    with_logits(monkeypatch, Mixer(indexer, attention), lambda model, x: five_times(model.own(x)))
    with pytest.raises(LlamaloomError, match=message), loaded(tiny_file):
        pass
