"""What fitting gives up, and in which order, for models whose slots take a GPU's memory."""

import functools
import random

import pytest

from benchmarks.random_models import write_random_model
from llamaloom import Engine
from llamaloom.cli import main
from llamaloom.config.engine import EngineOptions
from llamaloom.engine.planning import plan_model
from llamaloom.modelfile import ModelFile
from llamaloom.plugins import installed_plugins
from tests import shapes
from tests.posing import MIB, install_gpu
from tests.runtime.test_scheduler import planned

LEAN = {"n_parallel": 1, "cache_ram": 0}
MODELS = {
    "qwen": ("qwen35", shapes.QWEN35_9B, "Q4_K_M", {}),
    "gemma": (
        *("gemma4", shapes.GEMMA4_31B, "Q4_K_M"),
        {"tied": True, "optional": shapes.GEMMA4_31B_VALUES},
    ),
    "hybrid": ("qwen35", shapes.TINY_HYBRID, "F16", {}),
    "short": ("qwen35", shapes.TINY_HYBRID | {"context_length": 2048}, "F16", {}),
    "windowed": ("gemma4", shapes.TINY_WINDOWED, "F16", {}),
}


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    @functools.cache
    def make(name):
        *described, extra = MODELS[name]
        path = tmp_path_factory.mktemp("hollow") / f"{name}.gguf"
        write_random_model(path, *described, holes=True, **extra)
        return path

    return make


def plan_of(path, **options):
    with ModelFile(path) as file:
        return plan_model(file, installed_plugins(), EngineOptions(**options)).plan


def on_gpus(plan):
    return sum(not device.is_cpu for device in plan.weights.layer_devices)


def llama_cpp_fits_every_layer(path, card, *, cache):
    """Its fit leaves 1,024 MiB free. A batch's logits are nearly all of its compute buffer."""
    with ModelFile(path) as file:
        sizes = {name: tensor.nbytes for name, tensor in file.tensors.items()}
        logits = 4 * 512 * file.tensors["token_embd.weight"].shape[0]
    weights = sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)
    return weights + cache + logits <= (card - 1024) * MIB


def test_qwen35_9b_gets_every_layer_of_8_gib_as_in_llama_cpp(hollow, monkeypatch):
    path, gpu = hollow("qwen"), install_gpu(monkeypatch, 8192)
    state, per_token = 24 * 4 * (32 * 128 * 128 + 3 * 8192), 8 * 2 * 2 * 4 * 256
    assert llama_cpp_fits_every_layer(path, 8192, cache=state + 4096 * per_token)
    plan = plan_of(path)
    assert (on_gpus(plan), plan.max_sequences) == (33, 1)
    assert plan.context > 50_000
    assert plan.usage()[gpu].kv_cache == 3 * state + plan.kv_cache.cells * per_token
    assert plan.usage()[plan.cpu].kv_cache == 2048 * MIB // state * state


def test_gemma4_31b_gets_every_layer_of_24_gib_as_in_llama_cpp(hollow, monkeypatch):
    path, gpu = hollow("gemma"), install_gpu(monkeypatch, 24576)
    whole, windowed = 32768 * 10 * 2 * 2 * 4 * 512, 50 * 2 * 2 * 16 * 256
    assert llama_cpp_fits_every_layer(path, 24576, cache=whole + (1024 + 512) * windowed)
    plan = plan_of(path, n_ctx=32768)
    assert (on_gpus(plan), plan.context, plan.max_sequences) == (61, 32768, 2)
    assert plan.usage()[gpu].kv_cache == whole + 2816 * windowed
    assert plan.usage()[plan.cpu].kv_cache == pytest.approx(2048 * MIB, rel=0.01)


@pytest.mark.parametrize("seed", range(40))
def test_defaults_place_no_less_than_one_slot_with_no_prefix_cache(hollow, experts_file, seed):
    choose = random.Random(seed)
    path = choose.choice([*map(hollow, ["hybrid", "short", "windowed"]), experts_file])
    most = 60 if path is experts_file else 6
    free = [0.5 + most * choose.random() ** 3 for _ in range(choose.choice([1, 1, 2]))]
    options = choose.choice([{}, {}, {"n_ctx": 512}, {"n_ctx": 6000}, {"n_gpu_layers": 3}])
    plan, lean = planned(path, free, **options), planned(path, free, **options | LEAN)

    def weights(plan):
        return sum(used.weights for device, used in plan.usage().items() if not device.is_cpu)

    assert on_gpus(plan) >= on_gpus(lean)
    assert weights(plan) >= weights(lean)
    assert plan.context >= lean.context
    if "n_gpu_layers" not in options:
        for device, used in plan.usage().items():
            assert device.is_cpu or used.total <= 0.9 * free[int(device.name[3:])] * MIB + 1


@pytest.mark.parametrize("name", ["hybrid", "windowed"])
def test_slots_go_one_by_one_before_the_context_does(hollow, name):
    plans = [planned(hollow(name), [size / 4], fit_target=0) for size in range(40, 5, -1)]
    assert plans[0].max_sequences == 16
    assert len({plan.max_sequences for plan in plans}) > 3
    for plan in plans:
        cut = [reason for reason in plan.notes.reasons if "slots were cut from 16" in reason]
        assert len(cut) == (plan.max_sequences < 16)
    # The last step of the context, 256 tokens, may leave room for a slot.
    shortened = [plan.max_sequences for plan in plans if 4096 < plan.context < 8192]
    assert shortened and max(shortened) <= 2


def test_a_gpu_holds_states_for_draft_tokens_only_if_a_drafter_is_named(hollow, monkeypatch):
    install_gpu(monkeypatch, 8192)
    plans = (plan_of(hollow("hybrid"), n_parallel=1, lookup=on) for on in (None, True))
    assert [plan.kv_cache.running_states for plan in plans] == [2, 6]


def test_slots_stay_if_they_were_asked_for_or_cost_nothing(hollow, small_file):
    assert planned(hollow("hybrid"), [2]).max_sequences < 16
    assert planned(hollow("hybrid"), [2], n_parallel=16).max_sequences == 16
    assert planned(hollow("hybrid"), [2], offload_kqv=False).max_sequences == 16
    assert planned(small_file, [8]).max_sequences == 16


@pytest.mark.parametrize("name", ["hybrid", "windowed"])
def test_the_prefix_cache_takes_the_hosts_memory_and_not_the_gpus(hollow, name):
    none, usual = (planned(hollow(name), [900], cache_ram=size) for size in (0, 2048))
    scarce = planned(hollow(name), [900], host={"free": 4 * MIB})
    assert len({plan.usage()[plan.devices[0]] for plan in (none, usual, scarce)}) == 1
    assert 0 == none.kv_cache.swap_bytes < scarce.kv_cache.swap_bytes <= MIB
    assert usual.kv_cache.swap_bytes > 4 * MIB


def test_inspect_says_what_was_given_up(hollow, monkeypatch, capsys):
    install_gpu(monkeypatch, 24576)
    assert main(["inspect", str(hollow("gemma")), "--plan", "-c", "32768"]) == 0
    report = capsys.readouterr().out
    assert "The slots were cut from 16 to 2" in report
    assert "keeps its sliding windows in host memory, up to 2,045 MiB" in report


@pytest.mark.parametrize("options", [{}, {"n_ctx": 4096}])
def test_a_draft_model_gets_the_room_that_was_left_for_it(small_file, monkeypatch, options):
    gpu, options = install_gpu(monkeypatch, 44), options | {"n_ubatch": 32, "fit_target": 12}
    alone = plan_of(small_file, **options)
    drafts = []
    monkeypatch.setattr(
        "llamaloom.engine.speculative.draft_model.KVCacheManager",
        lambda runner: drafts.append(runner.plan),
    )
    with Engine(small_file, draft_model=small_file, **options) as engine:
        target, [draft] = engine._model.runner.plan, drafts
    assert on_gpus(target) == on_gpus(draft) == 5
    assert target.context <= draft.context
    assert target.kv_cache.cells < alone.kv_cache.cells or "n_ctx" in options
    assert target.usage()[gpu].total + draft.usage()[gpu].total <= 32 * MIB


def test_a_draft_model_never_takes_the_whole_gpu(small_file, experts_file, monkeypatch):
    install_gpu(monkeypatch, 20)
    assert on_gpus(plan_of(small_file, draft_model=experts_file, n_ubatch=32)) == 5


def test_the_vision_encoder_is_left_its_weights_and_its_largest_tile(seeing, monkeypatch, capsys):
    own, gpu = seeing("gemma3"), install_gpu(monkeypatch, 4096)
    options = {"n_ctx": 4096, "n_parallel": 1, "fit_target": 0}
    alone = plan_of(own.path, **options)
    encoder = plan_of(own.path, mmproj=own.mmproj, **options).companions["vision encoder"][gpu]
    with ModelFile(own.mmproj) as file:
        assert encoder.weights == pytest.approx(sum(t.nbytes for t in file.tensors.values()), 0.1)
    assert encoder.compute_buffers > 0

    install_gpu(monkeypatch, (alone.usage()[gpu].total + encoder.total - 1024) / MIB)
    assert on_gpus(plan_of(own.path, mmproj=own.mmproj, **options)) < on_gpus(alone)
    apart = plan_of(own.path, mmproj=own.mmproj, mmproj_offload=False, **options)
    assert (on_gpus(apart), apart.companions) == (on_gpus(alone), {})
    main(["inspect", str(own.path), "--plan", "--mmproj", str(own.mmproj), "-c", "256"])
    assert "for the vision encoder" in capsys.readouterr().out
