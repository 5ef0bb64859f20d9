"""Arithmetic, declared operations and recurrent steps, against numpy."""

import operator
import random
from contextlib import closing

import numpy as np
import pytest

from llamaloom import nn
from llamaloom.errors import LlamaloomError, PluginError
from llamaloom.ggml import buffers
from llamaloom.ggml.devices import load_devices
from llamaloom.ggml.executor import AbortFlag, Executor
from llamaloom.ggml.workspace import Work
from llamaloom.memory import Batch
from llamaloom.nn.functions import position_ids
from llamaloom.nn.ggml_shapes import SIGNATURES
from llamaloom.nn.vision import pixel_input
from llamaloom.runtime.graph.builder import GraphBuilder
from llamaloom.runtime.graph.expansion import ancestors
from llamaloom.runtime.graph.lowering import RULES, lower
from llamaloom_architectures import llama
from llamaloom_backend_cpu.backend import CpuBackend
from tests.models import loaded, random_tokens, run


@pytest.fixture(scope="module")
def evaluate():
    """Runs a function of tensors on arrays, whose first axes stand for tokens."""
    with closing(Executor(load_devices(CpuBackend.native), AbortFlag())) as executor:
        workspace = executor.workspace()

        def evaluate(function, *arrays):
            given = {pixel_input(array.shape): array.astype(np.float32) for array in arrays}
            result, g = function(*given), GraphBuilder(stored={})
            rules = RULES | {pixel_input: lambda g, x: g.constant(str(x.serial), given[x])}
            output = lower(g, ancestors([result]), rules)[result]
            size = g.count + 1  # ggml's scheduler also looks up a null tensor.
            work = Work(g, g.graph([], [output], size=size), size)
            workspace.allocate(work)
            g.fill_inputs(None)
            assert executor.compute(work, workspace, threads=1)
            buffers.read(output, found := np.empty(result.shape, np.float32))
            return found

        yield evaluate


def random_step(choose, rng, shape):
    """A function of (nn or numpy, x, other), and the array `other`. Values stay positive."""
    rank, number = len(shape), choose.choice([0.5, 1, 2, np.float32(1.5), 3.25])
    axis, keep = choose.randrange(1, rank), choose.random() < 0.5 or rank == 2
    sizes = [choose.choice([1, n if n > 1 else 3]) for n in shape[1:]]
    other = rng.uniform(0.5, 2, (shape[0], *sizes))
    fixed = other[0][(0,) * choose.randrange(rank - 1)]
    binary = choose.choice([operator.add, operator.mul, operator.truediv])
    power, start = choose.choice([-2, -1, -0.5, 0, 0.5, 1, 1.5, 3]), choose.randrange(shape[axis])
    part = slice(start - choose.choice([0, shape[axis]]), None, choose.randint(1, 3))
    index = (*[slice(None)] * axis, part if rank == 2 else choose.choice([part, start]))
    matrix = rng.uniform(0, 1, (shape[-1], choose.randint(1, 5)))

    def constant(m, array):
        return nn.constant(array) if m is nn else array

    steps = [
        lambda m, x, y: binary(x, y),
        lambda m, x, y: binary(y, x),
        lambda m, x, y: binary(x, number),
        lambda m, x, y: binary(number, x),
        lambda m, x, y: binary(constant(m, fixed), x),
        lambda m, x, y: (x - y) ** 2 + 1,
        lambda m, x, y: m.exp(-(x - number) * (x - number)) + (3 - y),
        lambda m, x, y: m.log(x + 2) * m.sqrt(x) + m.sin(y) + m.cos(x) + 1,
        lambda m, x, y: x**power,
        lambda m, x, y: x**y + 0.5**x,
        lambda m, x, y: m.sum(x, axis, keepdims=keep),
        lambda m, x, y: m.mean(x, axis - rank, keepdims=keep),
        lambda m, x, y: x[index],
        lambda m, x, y: x[..., -1:],
        lambda m, x, y: x.reshape(shape[0], -1),
        lambda m, x, y: x @ constant(m, matrix),
        *[lambda m, x, y: x[:, None]] * 2 * (rank < 4),
        *[lambda m, x, y: x @ x.mT, lambda m, x, y: x.mT] * (rank > 2),
    ]
    return choose.choice(steps), other


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_agree_with_numpy(evaluate, seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    for _ in range(100):
        x = expected = rng.uniform(
            0.5, 2, [choose.randint(1, 5) for _ in range(choose.randint(2, 4))]
        )
        steps, others = [], []
        while len(steps) < 4 and 0.01 < expected.min() <= expected.max() < 30:
            step, other = random_step(choose, rng, expected.shape)
            expected = step(np, expected.view(Array), other)
            steps.append(step)
            others.append(other)

        def chain(x, *others, steps=steps):
            for step, other in zip(steps, others, strict=True):
                x = step(nn, x, other)
            return x

        found = evaluate(chain, x, *others)
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=1e-4)


class Array(np.ndarray):
    """numpy before 2.0 has no `mT`."""

    mT = property(lambda self: self.swapaxes(-1, -2))


def test_no_call_of_ggml_or_view_ends_the_process(evaluate):
    """Each is refused or runs, whatever its shapes."""
    choose, ran = random.Random(0), set()
    for _ in range(6000):
        name = choose.choice(
            [*SIGNATURES, *["view"] * 8, *["ssm_conv", "get_rows", "dsv4_hc_pre"] * 3]
        )
        kinds = SIGNATURES[name][0].rstrip("o") if name != "view" else "t"
        shapes = [[choose.randint(1, 2) for _ in range(choose.randint(1, 4))] for _ in range(7)]
        arrays = [np.ones(shape) for shape in shapes[: kinds.count("t")]]
        numbers = [choose.choice([-1, 0, 1, 2, 4, 0.5]) for _ in range(kinds.count("n"))]
        strides = tuple(choose.randint(-1, 4) for _ in shapes[6][choose.choice([0, 1, 1, 4]) :])
        place = tuple(shapes[6]), strides, choose.randint(-1, 3)

        def call(*given, name=name, numbers=numbers, place=place):
            return nn.view(*given, *place) if name == "view" else nn.ggml(name, *given, *numbers)

        try:
            evaluate(call, *arrays)
            ran.add(name)
        except PluginError:
            pass
    seldom_fit = {"ssm_scan", "gated_delta_net", "dsv4_hc_post", "dsv4_hc_comb"}
    seldom_fit |= {"rwkv_wkv6", "rwkv_wkv7"}
    assert ran >= {*SIGNATURES, "view"} - seldom_fit


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        *[(name, getattr(np, name)) for name in ("abs", "expm1", "floor")],
        ("cumsum", lambda x: x.cumsum(-1)),
        ("elu", lambda x: np.where(x > 0, x, np.expm1(x))),
        ("step", lambda x: x > 0),
    ],
)
def test_ggmls_other_functions_agree_with_numpy(evaluate, name, reference):
    x = np.random.default_rng(0).normal(size=(3, 2, 7))
    np.testing.assert_allclose(evaluate(lambda x: nn.ggml(name, x), x), reference(x), atol=1e-5)


@pytest.mark.parametrize(("low", "high"), [(-0.5, 0.25), (-np.inf, 0)])
def test_clamping_a_slice_leaves_its_input_as_it_was(evaluate, low, high):
    x = np.random.default_rng(0).normal(size=(3, 2, 7))
    found = evaluate(lambda x: nn.clamp(x[..., 2:], low, high) + x[..., 2:], x)
    np.testing.assert_allclose(found, x[..., 2:].clip(low, high) + x[..., 2:], atol=1e-5)


def test_a_row_number_is_rounded_down_and_kept_within_the_rows(evaluate):
    x, rows = np.arange(24).reshape(2, 3, 4), np.array([[1.9, -5, np.inf], [0, 2, 1e9]])
    found = evaluate(lambda x, rows: nn.ggml("get_rows", x, rows), x, rows)
    assert np.array_equal(found, [x[0, [1, 0, 2]], x[1, [0, 2, 2]]])


def declared(lowering, shape=lambda x: x.shape, **traits):
    return nn.Operation("mine", shape, lowering, **traits)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + x[:, :2], r"add to \(3, 4, 4\) and \(3, 2, 4\)"),
        (lambda x: x[:, :3] * x[:, 0], "tokens on one axis"),
        (lambda x: x[0], "indexes the tokens"),
        (lambda x: x[None], "indexes the tokens"),
        (lambda x: x[:, 4], "the index"),
        (lambda x: x[:, [0, 1]], "the index"),
        (lambda x: x[:, 2:2], "the index"),
        (lambda x: x[:, ::-1], "negative step"),
        (lambda x: x[:, None, None], "1 to 4 axes"),
        (lambda x: x.reshape(6, 8), "the shape"),
        (lambda x: x[:, 0].mT, "along the tokens"),
        (lambda x: nn.sum(x, 0), "along the tokens"),
        (lambda x: nn.mean(x, 3), "along axis 3"),
        (lambda x: nn.softmax(x[:, 0, 0]), "along the tokens"),
        (lambda x: x[:, 0, :3] @ x[:, 0], "would mix tokens"),
        (lambda x: x @ x[:, :2], "a matrix product"),
        (lambda x: x / 0, "division by zero"),
        (lambda x: (-2) ** x, "not positive"),
        (lambda x: x + np.ones(4), "nn.constant"),
        (lambda x: nn.exp(2.0), "needs a tensor"),
        (lambda x: x * nn.Weight(4, 4), "declared exact"),
        (lambda x: position_ids(3) * 2, "no ids or positions"),
        (lambda x: nn.choose(x[:, 0], 2) + 1, "no ids or positions"),
        (lambda x: nn.ggml("add1", x, x), "has no 'add1'"),
        (lambda x: nn.ggml("scale", x), "ggml_scale"),
        (declared(lambda x: x[:, 0]), r"lowering of mine gave .*\(3, 4\).*\(3, 4, 4\)"),
        (declared(lambda x: nn.view(x, x.shape, (), 1)), "In mine: .* a view"),
        (declared(lambda x: x.nothing), "mine failed: AttributeError"),
        (declared(lambda x: nn.Linear(4, 4)(x[:, 0])[:, None] + x), "only a forward pass can"),
        (declared(None), "no lowering"),
        (declared(nn.exp, lambda x: (1, 4), row_wise=True), "keep the axis of tokens"),
        (declared(nn.exp, lambda x: (3, 2.0)), "1 to 4 axes"),
    ],
)
def test_a_mistake_is_named(evaluate, mistake, message):
    with pytest.raises(PluginError, match=message):
        evaluate(mistake, np.ones((3, 4, 4)))


def test_arguments_may_be_named(evaluate):
    x = np.random.default_rng(0).normal(size=(3, 8))
    found = evaluate(lambda x: nn.rms_norm(epsilon=0.5, x=x), x)
    np.testing.assert_allclose(found, x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5), rtol=1e-5)


def test_a_shape_rule_gets_the_lowerings_defaults():
    @nn.operation(lambda x, times: (x.shape[0], x.shape[1] * times))
    def repeated(x, times=2):
        return nn.ggml("concat", x, x, 0)

    assert repeated(nn.constant(np.ones((3, 4)))).shape == (3, 8)
    with pytest.raises(LlamaloomError, match="keyword-only"):
        nn.operation()(lambda x, *, eps: x)


def test_recur_refuses_a_number_that_it_would_not_pass_on():
    x = nn.constant(np.ones((3, 4)))
    with pytest.raises(LlamaloomError, match="Keep numbers on the layer"):
        nn.Recurrent().recur(x.shape, x, 0.5)


def test_calls_that_look_alike_keep_their_own_arguments(evaluate):
    scaled = nn.operation()(lambda x, factors: x * factors[0])
    x, y = np.random.default_rng(0).normal(size=(2, 3, 4))
    found = evaluate(lambda x, y: x * x + x * y + scaled(x, [2]) + scaled(x, [5]), x, y)
    np.testing.assert_allclose(found, x * x + x * y + 7 * x, atol=1e-5)


def test_a_lowering_may_be_of_any_size(evaluate):
    long = declared(lambda x: sum([x] * 5000))
    assert (evaluate(long, np.ones((2, 2))) == 5000).all()


class Average(nn.Recurrent):
    """Halves its state, and adds the token's input."""

    state_shape = (64,)

    def __call__(self, x):
        return self.recur(x.shape, x)

    def step(self, state, x):
        return state / 2 + x, state / 2 + x


def with_logits(monkeypatch, layer, logits):
    """Llama, whose logits are a function of the model and its embeddings."""
    begin = nn.Decoder.begin
    monkeypatch.setattr(llama.Model, "begin", lambda m, c: setattr(m, "own", layer) or begin(m, c))
    monkeypatch.setattr(llama.Model, "__call__", lambda m, batch: logits(m, m.embed(batch)))


def five_times(x):
    return (x[:, None] * nn.constant(np.ones((5, 1)))).join_heads()


def test_a_step_runs_on_uneven_sequences_and_chosen_rows(tiny_file, monkeypatch):
    texts = [random_tokens(40, seed=seed) for seed in range(3)]
    with_logits(monkeypatch, None, lambda _, x: five_times(x))
    with loaded(tiny_file) as model:
        inputs = np.array([run(model, text, sequence=n) for n, text in enumerate(texts)])
    expected = np.tril(0.5 ** np.subtract.outer(range(40), range(40))) @ inputs

    with_logits(monkeypatch, Average(), lambda model, x: 1 - five_times(model.own(x)))
    choose = random.Random(0)
    with loaded(tiny_file, n_parallel=3) as model:
        for _ in range(8):
            length = model.runner.pages.length
            rows = [(n, length(n) + i) for n in range(3) for i in range(choose.randint(1, 5))]
            wanted = sorted(choose.sample(range(len(rows)), choose.randint(1, 3)))
            owners, positions = zip(*rows, strict=True)
            found = model.runner.run(
                Batch([texts[n][i] for n, i in rows], positions, owners, wanted)
            )
            np.testing.assert_allclose(found, [1 - expected[rows[r]] for r in wanted], atol=1e-5)


@pytest.mark.parametrize(
    ("members", "uses", "message"),
    [
        ({"step": lambda _, state, x: (x, state[:, :3])}, 1, r"state, Faulty gave .* 3\)"),
        ({"step": lambda _, state, x: (x[:, :3], state)}, 1, "result, Faulty gave"),
        ({"advance": lambda _, state, x: x}, 1, "a result and a state"),
        ({"step": nn.Recurrent.step}, 1, "must define"),
        ({"state_shape": (0,)}, 1, "state_shape"),
        ({}, 2, "only once"),
    ],
)
def test_a_faulty_step_is_named(tiny_file, monkeypatch, members, uses, message):
    layer = type("Faulty", (Average,), members)()
    with_logits(monkeypatch, layer, lambda m, x: five_times(sum(m.own(x) for _ in range(uses))))
    with pytest.raises(LlamaloomError, match=message), loaded(tiny_file) as model:
        run(model, [1, 2, 3])


def test_a_layer_refuses_rows_that_are_not_the_tokens(tiny_file, monkeypatch):
    def logits(model, x):
        doubled = model.own(nn.ggml("concat", x, x, 1))
        return five_times(nn.view(doubled, x.shape))

    with_logits(monkeypatch, Average(), logits)
    with pytest.raises(LlamaloomError, match="a row for each"), loaded(tiny_file):
        pass
