"""Paged attention, against numpy on keys and values that the gguf package rounds."""

import gguf
import numpy as np
import pytest

from llamaloom import nn
from llamaloom.ggml.types import TYPES_BY_NAME
from llamaloom.hookspecs.kernels import Heads, Pages
from llamaloom.memory import Batch, PageTable, PreparedBatch
from llamaloom.runtime.attention.paged import PagedAttentionBackend
from llamaloom_backend_cpu.attention import CpuAttention
from tests.backend_cpu.driver import Node
from tests.reference import attention, hadamard

PAGES = 64


class Layer:
    """One layer with its memory."""

    def __init__(self, g, library, layer, types=("F16", "F16"), sinks=None):
        self.g, self.kernels, self.layer = g, CpuAttention(library), layer
        self.types = [TYPES_BY_NAME[name] for name in types]
        assert self.kernels.supports(layer, *self.types)
        size = PAGES * 16 * PagedAttentionBackend(self.kernels, *self.types).bytes_per_token(layer)
        self.pool = Node.of(np.zeros(size, np.uint8))
        self.table = PageTable(PAGES)
        self.sinks = None if sinks is None else Node.of(sinks)

    def step(self, owners, q, k, v, **rope):
        positions = [self.table.length(s) + owners[:row].count(s) for row, s in enumerate(owners)]
        step = PreparedBatch(Batch([0] * len(owners), positions, owners, []), self.table)
        size = 3 * len(owners) + sum(len(member.pages) for member in step.members)
        pages = Pages(
            pool=self.pool,
            key_type=self.types[0],
            value_type=self.types[1],
            table=Node.of(np.array(step.page_table(size), np.int32)),
            tokens=len(owners),
            longest=max(positions) + 1,
        )
        q, k = (Heads(node=Node.of(x), **rope) for x in (q, k))
        v = None if self.layer.latent else Node.of(v)
        stored = self.kernels.remember(self.g, self.layer, pages, k, v)
        return self.kernels.attend(self.g, self.layer, pages, q, self.sinks, stored).values


def inputs(layer, tokens, seed=0):
    random = np.random.default_rng(seed)
    counts = layer.heads, layer.kv_heads, layer.kv_heads
    return [1.5 * random.standard_normal((tokens, n, layer.head_size), np.float32) for n in counts]


def stored(x, name, run=None):
    kind = gguf.GGMLQuantizationType[name]
    turn = np.asarray if name == "F16" else lambda x: hadamard(x, run)
    return turn(gguf.dequantize(gguf.quantize(turn(x), kind), kind))


def assert_close(ours, expected):
    """Queries and weights have 16 bits, so no error may exceed that of rounding to F16."""
    assert np.abs(ours - expected).max() < 2**-11 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"),
    [(1, 1, 16), (9, 3, 64), (5, 1, 80), (8, 2, 128), (41, 1, 32), (14, 1, 512)],
)
@pytest.mark.parametrize("tokens", [1, 17, 150])
def test_heads_of_any_shape(g, library, heads, kv_heads, size, tokens):
    layer = nn.Attention(heads, kv_heads, size)
    q, k, v = inputs(layer, tokens)
    ours = Layer(g, library, layer).step([0] * tokens, q, k, v)
    assert_close(ours, attention(layer, q, stored(k, "F16"), stored(v, "F16")))


@pytest.mark.parametrize("outlier", [1, 4, 16])
@pytest.mark.parametrize("size", [64, 256])
def test_integer_products_are_as_exact_as_f16_products(g, library, size, outlier):
    """Those round queries, keys, values and weights. Some channels of real heads are outliers."""
    layer = nn.Attention(4, 1, size)
    q, k, v = inputs(layer, 600)
    q[..., :2] *= outlier**0.5
    k[..., :4] *= outlier
    exact = attention(layer, q, k, v)
    theirs = attention(layer, *(stored(x, "F16") for x in (q, k, v)), weight_type=np.float16)
    ours = Layer(g, library, layer).step([0] * 600, q, k, v)
    assert np.linalg.norm(ours - exact) < np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("size", [32, 576])
def test_the_largest_sums_fit_in_32_bits(g, library, size, latent):
    """Each query is parallel to the keys, and all weights are equal."""
    layer = nn.Attention(1, 1, size, value_size=size - 16, latent=latent, scale=1 / size)
    for level in np.float32([*np.linspace(1, 2, 12), 1.999, 65504]):
        for head in np.full(size, level), level * (np.arange(size) < 4).astype(np.float32):
            x = np.tile(stored(head, "F16"), (140, 1, 1))
            x[0] *= -1
            q, v = x / level, x[..., :-16]
            ours = Layer(g, library, layer).step([0] * 140, q, x, v)
            assert_close(ours, attention(layer, q, x, v))


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("latent", [False, True])
def test_pages_go_to_ggmls_rows_and_back_unchanged(g, library, kind, latent):
    layer = nn.Attention(2, 2, 96, value_size=64, latent=latent)
    q, k, v = inputs(layer, 1024)
    k *= np.float32(2) ** np.random.default_rng(0).uniform(-26, 13, (1024, 2, 1)).astype(np.float32)
    # Norms so near a bound that rounding moves some across it.
    k[512:] *= 65500 / 4096 / np.linalg.norm(k[512:], axis=2, keepdims=True)
    own = Layer(g, library, layer, [kind] * 2)
    own.step([0] * 1024, q, k, v[..., :64])
    pages = own.pool.data.reshape(PAGES, -1)
    keys, values = own.kernels.to_rows(layer, *own.types, pages)
    assert np.array_equal(own.kernels.from_rows(layer, *own.types, keys, values), pages)
    ggml_type = gguf.GGMLQuantizationType[kind]
    if kind != "F16":
        assert keys.tobytes() == gguf.quantize(hadamard(k), ggml_type).tobytes()
    else:
        error = np.abs(keys.view(np.float16).reshape(k.shape) - stored(k, kind))
        assert (error <= 2**-14 * np.linalg.norm(stored(k, kind), axis=2, keepdims=True)).all()


OPTIONS = [
    {},
    {"window": 1},
    {"window": 37},
    {"window": 2**31 - 1},
    {"causal": False},
    {"causal": False, "window": 20},
    {"soft_cap": 3.0, "scale": 0.4},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("sinks", [None, np.float32([-90, 0, 4, 9])], ids=["", "sinks"])
def test_masks_caps_and_sinks(g, library, options, sinks):
    layer = nn.Attention(4, 2, 32, **options)
    q, k, v = inputs(layer, 275)
    ours = Layer(g, library, layer, sinks=sinks).step([0] * 275, q, k, v)
    assert_close(ours, attention(layer, q, stored(k, "F16"), stored(v, "F16"), sinks))


@pytest.mark.parametrize("types", [("Q8_0", "Q8_0"), ("Q4_0", "Q4_0"), ("Q8_0", "F16")], ids=str)
@pytest.mark.parametrize("size", [96, 128])
def test_quantized_memory_rounds_as_ggml_does(g, library, types, size):
    layer = nn.Attention(4, 2, size)
    q, k, v = inputs(layer, 70)
    ours = Layer(g, library, layer, types).step([0] * 70, q, k, v)
    assert_close(ours, attention(layer, q, stored(k, types[0]), stored(v, types[1])))


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize(("size", "values", "run"), [(576, 512, 64), (128, 96, 32), (64, 64, 64)])
def test_latent_values_are_the_start_of_the_keys(g, library, kind, size, values, run):
    layer = nn.Attention(14, 2, size, value_size=values, latent=True)
    q, k, _ = inputs(layer, 150)
    ours = Layer(g, library, layer, (kind, "F16")).step([0] * 150, q, k, None)
    k = stored(k, kind, run)
    assert_close(ours, attention(layer, q, k, k[..., :values]))


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("where", [0, 63])
def test_a_latent_nan_reaches_exactly_the_tokens_that_see_it(g, library, kind, where):
    layer = nn.Attention(1, 1, 64, value_size=32, window=5, latent=True)
    q, k, _ = inputs(layer, 30)
    k[19, 0, where] = np.nan
    ours = Layer(g, library, layer, [kind] * 2).step([0] * 30, q, k, None)
    assert np.flatnonzero(np.isnan(ours).any(1)).tolist() == [19, 20, 21, 22, 23]


@pytest.mark.parametrize("interleaved", [False, True])
def test_queries_and_keys_are_rotated(g, library, interleaved):
    layer = nn.Attention(4, 2, 32)
    rope = nn.Rope.__new__(nn.Rope)
    rope.size, rope.interleaved = 22, interleaved
    q, k, v = inputs(layer, 20)
    angles = np.random.default_rng(1).uniform(0, 7, (20, 1, 11)).astype(np.float32)
    cos, sin = np.cos(angles), np.sin(angles)
    a, b = (
        (np.s_[..., 0:22:2], np.s_[..., 1:22:2])
        if interleaved
        else (np.s_[..., :11], np.s_[..., 11:22])
    )

    def rotated(x):
        y = x.copy()
        y[a], y[b] = x[a] * cos - x[b] * sin, x[a] * sin + x[b] * cos
        return y

    rotations = Node.of(np.concatenate([cos, sin], -1))
    ours = Layer(g, library, layer).step([0] * 20, q, k, v, rope=rope, rotations=rotations)
    assert_close(ours, attention(layer, rotated(q), stored(rotated(k), "F16"), stored(v, "F16")))


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("where", [1, 2], ids=["key", "value"])
def test_a_nan_reaches_exactly_the_tokens_that_see_it(g, library, kind, where):
    layer = nn.Attention(1, 1, 64, window=5)
    qkv = inputs(layer, 30)
    qkv[where][19, 0, 40] = np.nan
    ours = Layer(g, library, layer, [kind] * 2).step([0] * 30, *qkv)
    assert np.flatnonzero(np.isnan(ours).any(1)).tolist() == [19, 20, 21, 22, 23]


def test_scores_far_apart_overflow_nothing(g, library):
    layer = nn.Attention(2, 1, 16, scale=1.0)
    q, k, v = (np.round(x) for x in inputs(layer, 300))
    q, k, v = 2.0**20 * np.sign(q), 2.0**12 * k, 2.0**12 * v
    assert_close(Layer(g, library, layer).step([0] * 300, q, k, v), attention(layer, q, k, v))


@pytest.mark.parametrize("options", [{}, {"window": 45, "soft_cap": 5.0}], ids=str)
@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
def test_a_token_gets_the_same_bits_in_any_batch_on_any_threads(g, library, options, kind):
    """Pages are interleaved, and have been used before, by a sequence of NaNs and infinities."""
    layer, length, sinks = nn.Attention(6, 2, 32, **options), 290, np.arange(6, dtype=np.float32)
    texts = [inputs(layer, length, seed) for seed in range(3)]
    alone = [Layer(g, library, layer, [kind] * 2, sinks).step([0] * length, *x) for x in texts]

    random, mixed = np.random.default_rng(0), Layer(g, library, layer, [kind] * 2, sinks)
    bad = np.float32([np.nan, np.inf, -np.inf, 1e38])
    mixed.step([9] * 900, *(random.choice(bad, x.shape) for x in inputs(layer, 900)))
    mixed.table.truncate(9, 0)
    rest = random.permutation(np.repeat(range(3), length // 10)).repeat(10).tolist()
    while rest:
        count, g.threads = random.choice([1, 1, 2, 3, 24, 70]), int(random.integers(1, 6))
        owners, rest = rest[:count], rest[count:]
        at = [(s, mixed.table.length(s) + owners[:row].count(s)) for row, s in enumerate(owners)]
        ours = mixed.step(owners, *(np.array([texts[s][i][p] for s, p in at]) for i in range(3)))
        assert np.array_equal(ours, [alone[s][p] for s, p in at])
