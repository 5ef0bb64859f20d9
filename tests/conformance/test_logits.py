"""The devices give the CPU's logits, and it is they that compute them."""

import numpy as np
import pytest

from llamaloom import Engine
from llamaloom.memory import Batch
from tests.checkpoints import relative_error
from tests.conformance.conftest import CPU
from tests.introspection import operations
from tests.models import loaded, random_tokens, run

LIMIT = 0.01
SIZES = {"n_ctx": 512, "n_ubatch": 64}
ALL_EXPERTS = {"kv_overrides": {"llama.expert_used_count": 8}}
"""Among many tokens, one would have two experts so close that a rounding changes its choice."""
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather "
    "in his log. In winter the supply boat came only once a month, and he learned to make do."
)


def prompt_then_steps(model):
    tokens = model.encode(TEXT)[:38]
    return np.concatenate([run(model, tokens[:36]), run(model, tokens[36:], chunk=1)])


def compare(file, target, *, layers=None, **options):
    with loaded(file, **CPU, **SIZES, **shared(options)) as cpu:
        expected = prompt_then_steps(cpu)
    with loaded(file, **target.options | options, **SIZES) as model:
        assert relative_error(prompt_then_steps(model), expected) < LIMIT
        lists = options.get("flash_attn", True) and options.get("kv_rows", True)
        target.check_ran(model.runner, layers=layers, lists=lists)


def shared(options):
    return {name: value for name, value in options.items() if name == "kv_overrides"}


def test_all_layers(file, target):
    compare(file, target)


def test_some_layers_beside_the_cpus_own_kernels(file, gpus):
    compare(file, gpus, layers=2, n_gpu_layers=3)


def test_some_layers_beside_ggmls_kernels(small_file, gpus):
    compare(small_file, gpus, layers=2, n_gpu_layers=3, kernels=False)


def test_attention_without_flash(small_file, target):
    compare(small_file, target, flash_attn=False)


def test_flash_attention_without_row_lists(small_file, target):
    compare(small_file, target, kv_rows=False)


def test_experts(experts_file, target):
    compare(experts_file, target, **ALL_EXPERTS)


def test_the_choice_of_experts(experts_file, gpus):
    tokens = random_tokens(4)
    with loaded(experts_file, **CPU) as cpu, loaded(experts_file, **gpus.options, **SIZES) as model:
        assert relative_error(run(model, tokens, chunk=1), run(cpu, tokens)) < LIMIT


def test_recurrent_layers(recurrent_file, gpus):
    tokens = random_tokens(40)
    with loaded(recurrent_file, **CPU) as cpu, loaded(recurrent_file, **gpus.options) as model:
        assert relative_error(run(model, tokens, chunk=13), run(cpu, tokens)) < LIMIT
        counts = operations(model.runner, single=True)
        assert sum(counts[d]["SSM_CONV"] for d in counts if d.name in gpus.names) == 2


@pytest.mark.parametrize(
    ("options", "on_cpu"),
    [
        ({"offload_kqv": False}, "CUSTOM"),
        ({"offload_kqv": False, "kernels": False}, "FLASH_ATTN_EXT"),
        ({"cpu_moe": True, "repack": False}, "MUL_MAT_ID"),
        ({"n_cpu_moe": 2}, "CUSTOM"),
        ({"override_tensor": r"blk\.[12]\.attn_[qv]=CPU"}, "CUSTOM"),
    ],
)
def test_parts_of_layers_on_the_cpu(experts_file, gpus, library_path, options, on_cpu):
    with loaded(experts_file, **CPU, **ALL_EXPERTS) as cpu:
        expected = prompt_then_steps(cpu)
    with loaded(experts_file, **gpus.options, **SIZES, **ALL_EXPERTS, **options) as model:
        assert relative_error(prompt_then_steps(model), expected) < LIMIT
        counts = {d.name: ops for d, ops in operations(model.runner, single=False).items()}
    assert counts["CPU"][on_cpu]
    assert all(counts[name]["MUL_MAT"] for name in gpus.names)


def test_large_batches_for_weights_on_the_host(small_file, target):
    options = target.options | SIZES | {"n_gpu_layers": 0, "op_offload": True}
    if "rpc" in options:
        pytest.skip("sending weights to a worker for each batch would never pay")
    options.pop("tensor_split", None)
    with loaded(small_file, **CPU) as cpu, loaded(small_file, **options) as model:
        assert relative_error(prompt_then_steps(model), prompt_then_steps(cpu)) < LIMIT
        helper = model.runner.plan.weights.offload_device
        assert operations(model.runner, single=False)[helper]["MUL_MAT"] >= 21
        assert not operations(model.runner, single=True)[helper]["MUL_MAT"]


def test_several_sequences_in_one_batch(file, target):
    with loaded(file, **CPU) as cpu:
        tokens = cpu.encode(TEXT)
        texts = [tokens[:19], tokens[8:13], tokens[20:33]]
        expected = [run(cpu, text, sequence=number) for number, text in enumerate(texts)]
    with loaded(file, **target.options, **SIZES) as model:
        for start, stop in (0, -1), (-1, None):
            rows = [(n, p) for n, text in enumerate(texts) for p in range(len(text))[start:stop]]
            sequences, positions = zip(*rows, strict=True)
            batch = Batch([texts[n][p] for n, p in rows], positions, sequences, range(len(rows)))
            wanted = np.array([expected[n][p] for n, p in rows])
            assert relative_error(model.runner.run(batch), wanted) < LIMIT
            counts = {d.name: ops for d, ops in operations(model.runner, single=False).items()}
            assert start or all(counts[name]["MUL_MAT"] for name in target.names)


def test_graphs_that_take_turns(small_file, target):
    with loaded(small_file, **CPU) as cpu, loaded(small_file, **target.options, **SIZES) as model:
        for seed, length in enumerate([2, 2, 2, 5, 40, 1] * 4):
            tokens = random_tokens(length, seed=seed)
            assert relative_error(run(model, tokens), run(cpu, tokens)) < LIMIT


def test_an_encoder(encoder_file, target):
    texts = [TEXT, "A short one."]
    with Engine(encoder_file, **CPU) as cpu, Engine(encoder_file, **target.options) as engine:
        assert relative_error(engine.embed(texts), cpu.embed(texts)) < LIMIT
        counts = {d.name: ops for d, ops in operations(engine._model.runner, single=False).items()}
    assert all(counts[name]["MUL_MAT"] for name in target.names)


@pytest.mark.parametrize("mode", ["row", "tensor"])
def test_devices_that_share_each_layer(small_file, gpus, mode):
    if len(gpus.names) != 2 or (mode == "row" and not gpus.names[0].startswith("SYCL")):
        pytest.skip("it needs two devices, and for rows SYCL")
    tokens = random_tokens(300)
    with loaded(small_file, **CPU) as cpu:
        expected = run(cpu, tokens)
    with loaded(small_file, **gpus.options, **SIZES, split_mode=mode) as model:
        sizes = [used.weights for d, used in model.runner.plan.usage().items() if not d.is_cpu]
        assert max(sizes) < 1.2 * min(sizes)
        rows = [run(model, tokens[:250], chunk=60), run(model, tokens[250:260], chunk=1)]
        rows += [run(model, tokens[260:299]), run(model, tokens[299:])]
        assert not operations(model.runner, single=True)[model.runner.plan.cpu]["MUL_MAT"]
    assert relative_error(np.concatenate(rows), expected) < LIMIT
