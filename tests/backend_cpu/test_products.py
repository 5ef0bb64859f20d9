"""The products, against numpy on weights that the gguf package decodes."""

import dataclasses
import math

import gguf
import numpy as np
import pytest

from llamaloom.ggml.types import TYPES_BY_NAME, dequantize, quantize
from llamaloom.hookspecs.kernels import Activations, Choices
from llamaloom_backend_cpu.products import CpuProducts
from tests.backend_cpu.driver import Node

# The offsets of each block's F16 fields. All its other bytes may hold anything.
HALVES = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **dict.fromkeys(["Q1_0", "Q2_0", "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S"], (0,)),
    **dict.fromkeys(["IQ3_XXS", "IQ3_S"], (0,)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
    **dict.fromkeys(["MXFP4", "NVFP4", "IQ1_M"], ()),
}
QUANTIZED = [TYPES_BY_NAME[name] for name in HALVES]
KINDS = QUANTIZED + [TYPES_BY_NAME[name] for name in ("F32", "F16", "BF16", "F8_E4M3")]
EXPANDING = [kind for kind in QUANTIZED if kind.name.startswith(("IQ1", "IQ2", "IQ3", "TQ1"))]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)


@pytest.fixture
def products(library):
    return CpuProducts(library)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def weights(random, kind, *shape, fill=None):
    """Random bytes, or the byte of `fill` for each row, with moderate scales. And their values."""
    if kind.block == 1:
        data = quantize(random.standard_normal(shape, np.float32), kind)
    else:
        size = (*shape[:-1], shape[-1] // kind.block, kind.block_bytes)
        data = random.integers(256, size=size, dtype=np.uint8)
        if fill is not None:
            data[:] = np.reshape(fill, (-1, 1, 1))
        for offset in HALVES[kind.name]:
            scales = random.normal(scale=0.01, size=(*size[:-1], 1)).astype(np.float16)
            data[..., offset : offset + 2] = scales.view(np.uint8)
        if kind.name == "MXFP4":
            data[..., 0] = random.choice([0, 1, 120, 121, 125], size=size[:-1])
            data[..., 0, 0] = 122
        if kind.name == "IQ1_M":  # This is the top nibble of its scale.
            data[..., 55] = data[..., 55] & 0x8F | 0x20
        data = data.reshape(*shape[:-1], -1)
    if kind.name in ("Q1_0", "Q2_0", "F8_E4M3"):  # The package does not read these.
        return data, dequantize(data.reshape(-1), kind).reshape(shape).astype(np.float64)
    return data, gguf.dequantize(data, gguf.GGMLQuantizationType(kind.id)).astype(np.float64)


def exact_inputs(random, kind, rows, columns):
    """Values that rounding to bytes does not change, so that a test can be strict."""
    block = 32 if kind.block in (64, 128) else kind.block
    x = random.integers(-127, 128, size=(rows, columns // block, block))
    if kind.block > 1:
        x[..., 5] = random.choice([-127, 127], size=x.shape[:-1])
    return (x * 2.0 ** random.integers(-9, -5, size=(*x.shape[:-1], 1))).reshape(rows, columns)


def given(x, **norm):
    return Activations(node=Node.of(x.astype(np.float32)), rows=len(x), **norm)


def assert_product(ours, x, w):
    """To within the rounding of F32 sums."""
    assert (np.abs(ours - x @ w.T) <= 1e-6 * (np.abs(x) @ np.abs(w).T)).all()


def silu(x):
    return x * np.exp(-np.logaddexp(0, -x))


def width(kind):
    """More than one chunk, and a part of one where the type allows."""
    return {1: 301, 32: 352, 64: 320, 128: 384, 256: 512}[kind.block]


@every_kind
def test_packing_loses_nothing(g, products, random, kind):
    data, _ = weights(random, kind, 37, 4 * width(kind))
    numbers = random.permutation(37).astype(np.int32)
    rows = products.get_rows(g, g.pack(kind, data), Node.of(numbers), 37)
    assert np.array_equal(rows.data.reshape(37, -1), data[numbers])


@every_kind
@pytest.mark.parametrize(
    ("tokens", "rows"), [(1, 1), (1, 53), (2, 16), (3, 9), (15, 35), (48, 33), (251, 21)]
)
def test_a_product_is_numpys(g, products, random, kind, tokens, rows):
    columns = kind.block if rows in (1, 33) else width(kind)
    data, w = weights(random, kind, rows, columns)
    x = exact_inputs(random, kind, tokens, columns)
    assert_product(products.project(g, given(x), [g.pack(kind, data)])[0].values, x, w)


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_the_largest_products_overflow_no_sum(g, products, random, kind):
    """Among the 256 rows of one repeated byte are each type's largest and smallest weights."""
    data, w = weights(random, kind, 256, 512, fill=np.arange(256))
    signs = [[1], [-1], [1, -1], [1, 1, -1, -1], [-1, -1, 1, 1], [1] * 16 + [-1] * 16]
    x = 127.0 * np.array([np.resize(pattern, 512) for pattern in signs])
    matrix = g.pack(kind, data)
    for some in (x, x[:1], x[1:2], x[2:5], np.tile(x, (9, 1))):
        assert_product(products.project(g, given(some), [matrix])[0].values, some, w)


@every_kind
def test_a_token_gets_the_same_bits_in_any_batch_on_any_threads(g, products, random, kind):
    matrices = [g.pack(kind, weights(random, kind, 40, width(kind))[0]) for _ in range(2)]
    x = random.standard_normal((133, width(kind)))
    norm = {"norm": Node.of(random.random(width(kind), np.float32)), "epsilon": 1e-5}
    whole = products.gate(g, given(x, **norm), *matrices).values
    few = [(7, 1, 1), (132, 1, 4), (1, 2, 2), (9, 3, 1), (50, 11, 5)]
    for first, count, g.threads in [*few, (3, 16, 1), (20, 17, 2), (5, 63, 3)]:
        part = products.gate(g, given(x[first : first + count], **norm), *matrices).values
        assert np.array_equal(part, whole[first : first + count])


@every_kind
@pytest.mark.parametrize("rows", [1024, 1061])
def test_a_lone_token_that_reads_several_panels_at_once_gets_the_same_bits(
    g, products, random, kind, rows
):
    experts = g.pack(kind, weights(random, kind, 3, rows, width(kind))[0])
    matrices = [
        dataclasses.replace(
            g.pack(kind, weights(random, kind, rows, width(kind))[0]),
            bias=Node.of(random.standard_normal(rows, np.float32)),
        )
        for _ in range(2)
    ]
    x, residual = random.standard_normal((2, width(kind))), random.random((2, rows), np.float32)

    def first_rows(tokens):
        inputs = given(x[:tokens])
        choices = Choices(node=Node.of(np.array([[2, 0]] * tokens, np.int32)), count=2 * tokens)
        nodes = [
            *products.project(g, inputs, matrices),
            *products.project(g, inputs, matrices[:1], residual=Node.of(residual[:tokens])),
            products.gate(g, inputs, *matrices),
            *products.project(g, inputs, [experts], choices=choices),
        ]
        return np.concatenate([node.values[: len(node.values) // tokens] for node in nodes])

    assert np.array_equal(first_rows(1), first_rows(2))


def test_every_type_of_weights_has_kernels(products):
    assert {kind for kind in TYPES_BY_NAME.values() if products.packs(kind)} == set(KINDS)
    assert {kind for kind in TYPES_BY_NAME.values() if kind.holds_weights} == set(KINDS)
    assert [kind for kind in KINDS if products.expanded(kind)] == EXPANDING


@pytest.mark.parametrize("kind", EXPANDING, ids=lambda kind: kind.name)
def test_expanded_weights_give_the_same_bits(g, products, random, kind):
    data, _ = weights(random, kind, 1061, 768)
    matrices = g.pack(kind, data), g.pack(products.expanded(kind), data)
    for tokens in 1, 3, 50:
        x = given(random.standard_normal((tokens, 768)))
        compact, expanded = (products.project(g, x, [matrix])[0].values for matrix in matrices)
        assert np.array_equal(compact, expanded)


def test_every_byte_is_read_as_ggmls_float_of_eight_bits(g, products):
    kind, data = TYPES_BY_NAME["F8_E4M3"], np.arange(256, dtype=np.uint8)
    [ours] = products.project(g, given(np.ones((1, 1))), [g.pack(kind, data[:, None])])
    assert np.array_equal(ours.values[0], dequantize(data, kind), equal_nan=True)


@every_kind
@pytest.mark.parametrize("magnitude", [1e-20, 1, 1e25])
def test_any_input_is_rounded_to_eight_bits_at_worst(g, products, random, kind, magnitude):
    data, w = weights(random, kind, 64, width(kind))
    x = magnitude * random.standard_normal((5, width(kind)))
    x[4] = 0
    ours = products.project(g, given(x), [g.pack(kind, data)])[0].values
    assert np.linalg.norm(ours - x @ w.T) < 0.01 * np.linalg.norm(x @ w.T)
    assert not ours[4].any()


@every_kind
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(g, products, random, kind):
    data, w = weights(random, kind, 16, width(kind))
    x = exact_inputs(random, kind, 6, width(kind))
    x[0, 3], x[1, -1] = np.nan, np.inf
    ours = products.project(g, given(x), [g.pack(kind, data)])[0].values
    assert not np.isfinite(ours[:2]).any()
    assert_product(ours[2:], x[2:], w)


@pytest.mark.parametrize("tokens", [1, 7])
def test_matrices_of_mixed_types_share_an_input(g, products, random, tokens):
    names = ["Q4_K", "Q6_K", "Q5_K", "IQ4_XS", "IQ3_S", "Q2_K", "IQ2_XS", "Q8_0", "F16"]
    kinds = [TYPES_BY_NAME[name] for name in names]
    made = [weights(random, kind, 5 + 9 * i, 256) for i, kind in enumerate(kinds)]
    x = exact_inputs(random, kinds[0], tokens, 256)
    x[:, 5::32] = x[:, 5:6]
    matrices = [g.pack(kind, data) for kind, (data, _) in zip(kinds, made, strict=True)]
    for ours, (_, w) in zip(products.project(g, given(x), matrices), made, strict=True):
        assert_product(ours.values, x, w)


@pytest.mark.parametrize(("tokens", "columns"), [(1, 77), (9, 77), (1, 16384), (1, 16500)])
def test_the_fused_norm_gate_and_residual_are_numpys(g, products, random, tokens, columns):
    kind = TYPES_BY_NAME["F32"]
    (gate_data, gate), (up_data, up) = (weights(random, kind, 27, columns) for _ in range(2))
    matrices = g.pack(kind, gate_data), g.pack(kind, up_data)
    x, factors = random.standard_normal((tokens, columns)), random.random(columns, np.float32)
    residual = random.standard_normal((tokens, 27), np.float32)
    inputs = given(x, norm=Node.of(factors), epsilon=0.3)
    h = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.3) * factors

    [summed] = products.project(g, inputs, matrices[:1], residual=Node.of(residual))
    gated = products.gate(g, inputs, *matrices)
    for ours, expected in [(summed, h @ gate.T + residual), (gated, silu(h @ gate.T) * (h @ up.T))]:
        assert np.abs(ours.values - expected).max() < 3e-6 * np.abs(expected).max()


@every_kind
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("shared", [True, False], ids=["a row a token", "a row a choice"])
def test_each_choice_meets_its_own_expert(g, products, random, kind, tokens, shared):
    data, w = weights(random, kind, 5, 19, width(kind))
    chosen = np.array([[4, random.choice([0, 1, 3])] for _ in range(tokens)], np.int32)
    x = exact_inputs(random, kind, tokens if shared else 2 * tokens, width(kind))
    choices = Choices(node=Node.of(chosen), count=chosen.size)
    [ours] = products.project(g, given(x), [g.pack(kind, data)], choices=choices)
    for expert in range(5):
        rows = np.flatnonzero(chosen == expert)
        assert_product(ours.values[rows], x[rows // 2 if shared else rows], w[expert])


@pytest.mark.parametrize("tokens", [1, 9])
def test_fused_biases_and_gelu_are_numpys(g, products, random, tokens):
    kind, x = TYPES_BY_NAME["F32"], random.standard_normal((tokens, 40))
    matrices, expected = [], []
    for _ in range(3):
        (data, w), bias = weights(random, kind, 37, 40), 4 * random.standard_normal(37, np.float32)
        matrices.append(dataclasses.replace(g.pack(kind, data), bias=Node.of(bias)))
        expected.append(x @ w.T + bias)
    ours = [*products.project(g, given(x), matrices), products.gate(g, given(x), *matrices[:2])]
    ours.append(products.gelu(g, given(x), matrices[2]))
    first, second, third = expected
    expected += [silu(first) * second, third * (1 + np.vectorize(math.erf)(third / 2**0.5)) / 2]
    for node, values in zip(ours, expected, strict=True):
        assert np.abs(node.values - values).max() < 1e-6 * np.abs(values).max()


@pytest.mark.parametrize("shape", [(1, 1, 5), (7, 3, 70)])
def test_a_blend_is_the_weighted_sum_of_experts(g, products, random, shape):
    each, shares = random.standard_normal(shape, np.float32), random.random(shape[:2], np.float32)
    ours = products.blend(g, Node.of(each), Node.of(shares), shape[::2])
    assert np.array_equal(ours.values, (each * shares[..., None]).sum(1))
