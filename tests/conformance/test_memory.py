"""What sequences remember stays right on the devices, and the plan knows what they allocate."""

import numpy as np
import pytest

from llamaloom import Engine, State
from llamaloom.errors import ComputeError
from llamaloom.memory import Batch
from tests.checkpoints import relative_error
from tests.conformance.conftest import CPU
from tests.conformance.test_logits import LIMIT, SIZES, TEXT
from tests.introspection import allocated, operations
from tests.models import first_logits, loaded, random_tokens, rewritten, run
from tests.nan import check_nan_is_contained, poisoned

VARIANTS = {
    "flash": {},
    "masked": {"kv_rows": False},
    "plain": {"flash_attn": False},
    "some layers": {"n_gpu_layers": 3},
    "tensor": {"split_mode": "tensor"},
}


@pytest.fixture(params=VARIANTS)
def options(request, gpus):
    if request.param == "tensor" and len(gpus.names) != 2:
        pytest.skip("it needs two devices")
    return gpus.options | SIZES | VARIANTS[request.param]


def check_state_travels(file, options, tokens, folder):
    with Engine(file, **CPU) as cpu:
        expected = first_logits(cpu, tokens)
    for source, destination in (options, CPU), (CPU, options):
        with Engine(file, **source) as engine:
            engine.save_state(tokens).save(folder / "state")
        with Engine(file, **destination) as engine:
            engine.load_state(State.load(folder / "state"))
            assert engine.generate(tokens, max_tokens=1).usage.cached_tokens == len(tokens) - 1
            assert relative_error(first_logits(engine, tokens), expected) < LIMIT


def test_a_state_goes_to_the_cpu_and_back(small_file, options, tmp_path):
    check_state_travels(small_file, options, random_tokens(300), tmp_path)


def test_a_real_models_state_goes_to_the_cpu_and_back(real_file, gpus, tmp_path):
    with loaded(real_file, **CPU) as model:
        tokens = model.encode(TEXT)[:20]
    check_state_travels(real_file, gpus.options | SIZES, tokens, tmp_path)


def test_a_recurrent_state_goes_to_the_cpu_and_back(recurrent_file, gpus, tmp_path):
    check_state_travels(recurrent_file, gpus.options | SIZES, random_tokens(40), tmp_path)


def test_a_full_prefix_cache_stays_right_and_out_of_attentions_way(small_file, options):
    prompts = [random_tokens(150, seed=seed) for seed in range(6)]
    # These part from cached prompts within a page, after those have been moved away.
    prompts += [[*prompts[seed][:140], 7, 8, 9] for seed in (2, 4)]
    with Engine(small_file, **CPU) as cpu:
        expected = [first_logits(cpu, prompt) for prompt in prompts]
    with Engine(small_file, **options | {"n_ctx": 1024}) as engine:
        runner, shapes = engine._model.runner, []
        build = runner._compiler.step
        runner._compiler.step = lambda shape: shapes.append(shape) or build(shape)
        for prompt, wanted in zip(prompts, expected, strict=True):
            assert relative_error(first_logits(engine, prompt), wanted) < LIMIT
    assert shapes[-1].tokens == 3
    extents = [shape.extents[-1] for shape in shapes]
    assert {one.groups[0].length if one.groups else one.cells for one in extents} == {256}


def test_generation_keeps_one_graph(small_file, gpus):
    with Engine(small_file, **gpus.options, **SIZES) as engine:
        compiler, built = engine._model.runner._compiler, []
        build = compiler.step
        compiler.step = lambda shape: built.append(shape) or build(shape)
        for seed in 1, 2:
            engine.generate(random_tokens(9, seed=seed), max_tokens=20, ignore_eos=True)
    assert [shape.tokens for shape in built] == [9, 1]


@pytest.fixture
def tops(gpus, monkeypatch):
    """A worker is never asked for a shortlist, but the suite's own can make one."""
    if "rpc" in gpus.options:
        monkeypatch.setattr(
            "llamaloom.runtime.planning.plan_builder.PlanBuilder._supports_top_k", lambda *_: True
        )


def test_the_devices_shortlist_gives_the_answer_that_all_logits_give(small_file, gpus, tops):
    settings = {"max_tokens": 12, "seed": 3, "ignore_eos": True, "temperature": 2.0}
    with Engine(small_file, **gpus.options, **SIZES, cache_ram=0) as engine:
        runner, prompts = engine._model.runner, [random_tokens(5), random_tokens(7, seed=1)]
        short = engine.generate(prompts, **settings)
        assert any(
            ops["TOP_K"] for d, ops in operations(runner, single=False).items() if not d.is_cpu
        )
        whole = engine.generate(prompts, **settings, logprobs=0)
        assert not any(ops["TOP_K"] for ops in operations(runner, single=False).values())
    assert [answer.tokens for answer in short] == [answer.tokens for answer in whole]


def test_one_nan_among_the_logits_is_noticed_in_a_shortlist(small_file, gpus, tops, tmp_path):
    output = np.ones((512, 256), np.float16)
    output[77] = np.nan
    damaged = rewritten(small_file, tmp_path / "nan.gguf", tensors={"output.weight": output})
    with (
        Engine(damaged, **gpus.options, **SIZES) as engine,
        pytest.raises(ComputeError, match="NaN"),
    ):
        engine.generate([5, 6], max_tokens=2)


@pytest.mark.parametrize("flash", [True, False])
def test_one_requests_nan_reaches_no_other(small_file, gpus, flash, tmp_path):
    model = poisoned(small_file, tmp_path / "nan.gguf")
    with Engine(model, **gpus.options, n_ctx=1024, n_ubatch=32, flash_attn=flash) as engine:
        check_nan_is_contained(engine)


@pytest.mark.parametrize("layers", ["all", 3])
def test_planned_memory_is_what_is_allocated(file, gpus, layers):
    with loaded(file, **gpus.options | {"n_gpu_layers": layers}, n_ctx=2048, n_ubatch=32) as model:
        model.runner.run(Batch(random_tokens(32), range(32), [0] * 32, range(32)))
        run(model, [5])
        planned, taken = model.runner.plan.usage(), allocated(model.runner)
    assert planned.keys() == taken.keys()
    for device, used in taken.items():
        assert tuple(planned[device]) == pytest.approx(tuple(used), rel=0.1), device.name
