"""The scheduler on invented devices. The model has four blocks and the output: five layers."""

import dataclasses
import random
import re
from collections import Counter
from dataclasses import dataclass

import pytest

from llamaloom import nn
from llamaloom.config.options import LoadOptions
from llamaloom.config.validation import validate
from llamaloom.errors import ComputeError, InputError, UnsupportedError
from llamaloom.ggml.arena import operation_name
from llamaloom.ggml.devices import Device, DeviceMemory
from llamaloom.hookspecs import Backend
from llamaloom.modelfile import ModelFile
from llamaloom.plugins import installed_plugins
from llamaloom.plugins.backends import Started
from llamaloom.runtime.attention.masked import FlashAttention, PlainAttention
from llamaloom.runtime.definition import ModelDefinition
from llamaloom.runtime.loading.model_loader import bind_model
from llamaloom.runtime.planning.devices import choose_devices, open_machine
from llamaloom.runtime.planning.memory_estimate import Measurement
from llamaloom.runtime.planning.scheduler import check_fit, schedule
from tests.architectures.families import prepared

MIB = 1 << 20
BLOCK = 2 * 256 * (2 * 256 + 2 * 128 + 3 * 512) + 2 * 4 * 256
OUTPUT, EXPERTS, PER_TOKEN = 2 * 256 * 512 + 4 * 256, 8 * 3 * 2 * 256 * 512, 2 * 2 * 128
BUFFERS = MIB // 2


@dataclass(frozen=True, eq=False)
class Invented(Device):
    lacks: tuple[str, ...] = ()
    address: str = ""
    fetches: bool = False
    has_rows: bool = False
    largest: int = 1 << 60

    def runs(self, node):
        return operation_name(node) not in self.lacks and node.nb[3] <= self.largest

    def fetches_for(self, node):
        return self.fetches

    def bus_address(self):
        return self.address

    def row_buffer_type(self, shares):
        return self.has_rows and CPU.buffer_type()


CPU = open_machine(installed_plugins(), LoadOptions(device="none")).cpu


def invented_machine(free, traits=None, host=None):
    """`free` is each GPU's MiB."""
    machine = open_machine(installed_plugins(), LoadOptions(device="none"))
    gpus = {
        Invented(f"GPU{number}", "invented", "gpu", **traits or {}): DeviceMemory(
            *[int(size * MIB)] * 2
        )
        for number, size in enumerate(free)
    }
    backends = dict.fromkeys(gpus, Started("invented", Backend(), ())) | machine.backends
    facts = {"free": 1 << 34, "swap": 0, "cores": 8, "cpus": 64} | (host or {})
    return dataclasses.replace(machine, gpus=gpus, backends=backends, **facts)


def planned(path, free, *, traits=None, host=None, fallbacks=(), must_fit=False, **options):
    machine = invented_machine(free, traits, host)

    def measure(plan):
        lacking = [(plan.devices[0], name) for name in fallbacks]
        return Measurement(dict.fromkeys(plan.devices, BUFFERS), lacking)

    with ModelFile(path) as file:
        definition = ModelDefinition(bind_model(file, installed_plugins(), {}))
        plan = schedule(definition, file, machine, validate(LoadOptions, options), measure)
    if must_fit:
        check_fit(plan, machine)
    return plan


def homes(plan):
    return " ".join(home.name for home in plan.weights.layer_devices)


def places(plan, part):
    parts = plan.weights.parts
    weights = [*parts.tables, *(weight for layer in parts.layers for weight in layer.weights)]
    chosen = [plan.weights.placements[weight] for weight in weights if part in weight.name]
    return " ".join(p.device.name if p.device else "CPU" for p in chosen)


def test_a_model_that_fits_goes_to_the_gpu_whole_but_for_its_embeddings(small_file):
    plan = planned(small_file, [1000])
    assert homes(plan) == "GPU0 GPU0 GPU0 GPU0 GPU0"
    assert places(plan, "token_embd") == "CPU"
    assert (plan.context, plan.kv_cache.cells, plan.notes.warnings) == (8192, 32768, [])
    gpu = plan.usage()[plan.weights.layer_devices[0]]
    assert gpu == (4 * BLOCK + OUTPUT, 4 * PER_TOKEN * 32768, BUFFERS)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (0, "CPU CPU CPU CPU CPU"),
        (1, "CPU CPU CPU CPU GPU0"),
        ("3", "CPU CPU GPU0 GPU0 GPU0"),
        *((many, "GPU0 GPU0 GPU0 GPU0 GPU0") for many in (99, -1, "all")),
    ],
)
def test_layers_are_counted_from_the_output_as_in_llama_cpp(small_file, layers, expected):
    assert homes(planned(small_file, [1000], n_gpu_layers=layers)) == expected


def test_auto_gives_up_context_before_layers(small_file):
    plan = planned(small_file, [20], fit_target=2)
    spare = 18 * MIB - BUFFERS - 4 * BLOCK - OUTPUT
    assert "CPU" not in homes(plan)
    assert plan.kv_cache.cells == plan.context == spare // (4 * PER_TOKEN) // 256 * 256
    assert any("context was cut" in reason for reason in plan.notes.reasons)


def test_auto_keeps_a_context_that_was_asked_for(small_file):
    plan = planned(small_file, [20], n_ctx=12000)
    assert (homes(plan), plan.context) == ("CPU CPU GPU0 GPU0 GPU0", 12000)


def test_experts_leave_before_layers_do(experts_file):
    plan = planned(experts_file, [2 * EXPERTS / MIB + 4], n_ctx=256, fit_target=0)
    assert "CPU" not in homes(plan)
    assert places(plan, "ffn_up_exps") == "CPU CPU GPU0 GPU0"
    plan = planned(experts_file, [2], n_ctx=256, fit_target=0)
    assert homes(plan) == "CPU CPU GPU0 GPU0 GPU0"
    assert "GPU" not in places(plan, "exps")


@pytest.mark.parametrize("seed", range(25))
def test_auto_always_fits_and_leaves_no_room_for_another_layer(small_file, seed):
    choose = random.Random(seed)
    free = [choose.uniform(0.2, 9) for _ in range(choose.randint(1, 3))]
    context = choose.choice([256, 1024, 3072])
    plan = planned(small_file, free, n_ctx=context)
    used = {device.name: sizes.total for device, sizes in plan.usage().items()}
    for gpu, room in invented_machine(free).gpus.items():
        assert used.get(gpu.name, 0) <= room.free - room.total // 10
    names = [home.name for home in plan.weights.layer_devices]
    assert names == sorted(names)  # The CPU's first, and then runs in the devices' order.
    if len(free) == 1:
        room = 0.9 * free[0] * MIB - BUFFERS - OUTPUT
        fitting = min(5, 1 + room // (BLOCK + context * PER_TOKEN)) if room >= 0 else 0
        assert names.count("GPU0") == fitting


def test_layers_are_divided_by_free_memory_or_as_told(small_file):
    assert homes(planned(small_file, [100, 320], n_ctx=256)) == "GPU0 GPU1 GPU1 GPU1 GPU1"
    assert homes(planned(small_file, [900, 900], tensor_split="3/2")) == "GPU0 GPU0 GPU0 GPU1 GPU1"
    assert set(homes(planned(small_file, [900] * 3, tensor_split=[0, 1])).split()) == {"GPU1"}
    alone = planned(small_file, [900, 900], split_mode="none", main_gpu=1)
    assert set(homes(alone).split()) == {"GPU1"}


def test_overrides_and_cpu_moe_move_single_weights(experts_file):
    overrides = r"blk\.[0-1]{1,2}\.attn_q=CPU,attn_q=gpu1"
    plan = planned(
        experts_file, [900] * 2, tensor_split=[1], override_tensor=overrides, n_cpu_moe=3
    )
    assert places(plan, "attn_q") == "CPU CPU GPU1 GPU1"
    assert places(plan, "ffn_down_exps") == "CPU CPU CPU GPU0"
    assert places(plan, "ffn_gate_inp") == "GPU0 GPU0 GPU0 GPU0"


def test_without_kv_offload_the_context_takes_no_gpu_memory(small_file):
    plan = planned(small_file, [6], offload_kqv=False)
    assert "CPU" not in homes(plan)
    assert {device.name for device in plan.kv_cache.devices.values()} == {"CPU"}


def test_rows_are_shared_out_and_the_main_gpu_has_the_rest(small_file):
    options = {"split_mode": "row", "tensor_split": [1, 3], "main_gpu": 1, "n_ctx": 256}
    plan = planned(small_file, [90, 90], traits={"has_rows": True}, **options)
    first, second = (plan.usage()[gpu] for gpu in plan.weights.row_shares)
    assert second.weights == pytest.approx(3 * first.weights, rel=0.01)
    assert (first.kv_cache, second.kv_cache) == (0, 4 * 256 * PER_TOKEN)


def test_what_a_device_lacks_is_planned_around(small_file):
    assert isinstance(planned(small_file, [90]).kv_cache.attention, FlashAttention)
    plan = planned(small_file, [90], traits={"lacks": ("FLASH_ATTN_EXT", "TOP_K")})
    assert isinstance(plan.kv_cache.attention, PlainAttention)
    assert (plan.gpu_top_k, plan.notes.warnings) == (0, [])
    assert planned(small_file, [900], traits={"largest": 2 * MIB}).kv_cache.cells == 8192

    plan = planned(small_file, [90], traits={"lacks": ("SET_ROWS",)}, fallbacks=["ROPE"])
    assert {device.name for device in plan.kv_cache.devices.values()} == {"CPU"}
    assert [
        ("hold a KV cache" in w, "lacks the operation ROPE" in w) for w in plan.notes.warnings
    ] == [
        (True, False),
        (False, True),
    ]
    plan = planned(small_file, [90], traits={"lacks": ("MUL_MAT",)})
    assert places(plan, "ffn_up") == "CPU CPU CPU CPU"
    assert "cannot use F16 weights" in plan.notes.warnings[0]


def test_a_kv_cache_stays_where_its_pages_can_be_copied(small_file):
    plan = planned(small_file, [90], traits={"lacks": ("GET_ROWS",)})
    assert {device.name for device in plan.kv_cache.devices.values()} == {"CPU"}


@pytest.mark.parametrize("traits", [{"lacks": ("FLASH_ATTN_EXT",)}, {"remote": True}])
def test_a_context_stays_where_it_can_be_attended_to(small_file, traits):
    plan = planned(small_file, [90], traits=traits, cache_type_v="q8_0")
    assert {device.name for device in plan.kv_cache.devices.values()} == {"CPU"}
    plan = planned(small_file, [90], traits=traits, cache_type_k="q8_0")
    assert {device.name for device in plan.kv_cache.devices.values()} == {"GPU0"}
    assert isinstance(plan.kv_cache.attention, PlainAttention)


def test_a_type_that_a_backend_only_claims_stays_on_the_cpu(small_file, monkeypatch):
    monkeypatch.setattr(Backend, "missing_types", ("F16",))
    assert places(planned(small_file, [90]), "ffn_up") == "CPU CPU CPU CPU"


def test_a_recurrent_layer_that_a_backend_only_claims_stays_on_the_cpu(hybrid_file, monkeypatch):
    monkeypatch.setattr(Backend, "lacks", lambda _, layer: isinstance(layer, nn.DeltaRule))
    plan = planned(hybrid_file, [900])
    homes = {(type(layer).__name__, device.name) for layer, device in plan.kv_cache.devices.items()}
    assert homes == {("DeltaRule", "CPU"), ("Convolution", "GPU0"), ("Attention", "GPU0")}
    assert "recurrent state" in plan.notes.warnings[0]


def test_each_weight_on_the_cpu_gets_our_kernels_or_the_gpus_help(experts_file, own_products):
    def offloaded(cores, **options):
        traits, host = {"fetches": True}, {"cores": cores}
        plan = planned(experts_file, [900], traits=traits, host=host, n_gpu_layers=2, **options)
        for weight, p in plan.weights.placements.items():
            if weight in plan.weights.parts.products and not p.device and not weight.exact:
                assert bool(p.panel) != (weight in plan.weights.offloaded)
        return Counter("exps" in weight.name for weight in plan.weights.offloaded)

    assert offloaded(4)[True] == 9
    assert offloaded(32)[False] and not offloaded(32)[True]
    assert not offloaded(64)
    assert not offloaded(4, op_offload=False)
    assert offloaded(64, op_offload=True) == offloaded(4)


def test_what_cannot_fit_is_refused_with_the_figures(small_file):
    figures = r"GPU0 \(invented\) needs 37 MiB \(weights 4.8, KV cache 32, .* has 20 MiB free.*-ngl"
    with pytest.raises(ComputeError, match=figures):
        planned(small_file, [20], n_gpu_layers="all", n_ctx=16384, must_fit=True)
    with pytest.raises(ComputeError, match=r"need 5.0 MiB of the host's memory, and 1.0"):
        planned(small_file, [], host={"free": MIB}, use_mmap=False, must_fit=True)
    planned(small_file, [], host={"free": MIB}, repack=False, must_fit=True)


@pytest.mark.parametrize(
    ("free", "options", "message"),
    [
        ([0.1], {}, "No layer fits"),
        ([], {"n_gpu_layers": 5}, "none was found"),
        ([], {"tensor_split": [1, 1]}, "tensor_split=.* would need a GPU"),
        ([90], {"split_mode": "row"}, "no effect with one device"),
        ([90, 90], {"tensor_split": [1, 1], "split_mode": "none"}, "no effect with --split-mode"),
        ([90, 4], {"tensor_split": [1, 1]}, "More may fit without it"),
        ([], {"n_ctx": 1 << 24}, "A full KV cache would take 33,280 MiB"),
        ([90], {"cpu_moe": True}, "has no experts"),
        ([90], {"override_tensor": "nothing=CPU"}, "in no tensor's name"),
        ([90], {"n_gpu_layers": 2, "op_offload": True}, "--op-offload has no effect"),
    ],
)
def test_no_option_is_silently_ignored(small_file, free, options, message):
    [warning] = planned(small_file, free, **options).notes.warnings
    assert re.search(message, warning)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"main_gpu": 2}, InputError, "only GPU0, GPU1"),
        ({"tensor_split": "1,1,1"}, InputError, "3 shares"),
        ({"tensor_split": "1,x"}, InputError, "tensor_split"),
        ({"n_gpu_layers": "most"}, InputError, "'all' or 'auto'"),
        ({"override_tensor": "ffn=GPU2"}, InputError, "There are: CPU, GPU0, GPU1"),
        ({"override_tensor": "ffn"}, InputError, "PATTERN=DEVICE"),
        ({"override_tensor": "(=CPU"}, InputError, "no regular expression"),
        ({"split_mode": "row"}, UnsupportedError, "only among SYCL.*mode tensor"),
        ({"split_mode": "tensor", "n_gpu_layers": 2}, UnsupportedError, "part of the layers"),
        ({"split_mode": "tensor", "cache_type_k": "q8_0"}, UnsupportedError, "not F16"),
    ],
)
def test_bad_options_are_refused(small_file, options, error, message):
    with pytest.raises(error, match=message):
        planned(small_file, [90, 90], **options)


def test_tensor_mode_refuses_what_ggml_would_abort_on(small_file, experts_file, hybrid_file):
    for path, gpus, cause in (small_file, 3, "2 key heads"), (experts_file, 2, "experts"):
        with pytest.raises(UnsupportedError, match=cause):
            planned(path, [90] * gpus, split_mode="tensor")
    with pytest.raises(UnsupportedError, match="recurrent"):
        planned(hybrid_file, [90, 90], split_mode="tensor")


def test_by_default_each_card_is_used_once_and_an_integrated_one_only_alone():
    cuda = Invented("CUDA0", "", "gpu", library="cuda", address="01:00.0")
    again = Invented("Vulkan0", "", "gpu", library="vulkan", address="01:00.0")
    other = Invented("Vulkan1", "", "gpu", library="vulkan", address="02:00.0")
    inside = Invented("Vulkan2", "", "integrated", library="vulkan")
    assert choose_devices([cuda, again, other, inside, CPU], []) == [cuda, other]
    assert choose_devices([inside, CPU], []) == [inside]
    assert choose_devices([cuda, again, inside], ["vulkan2", "Vulkan0"]) == [inside, again]
    with pytest.raises(InputError, match=r"no device 'CUDA1'.*'CUDA0'.*No driver"):
        choose_devices([cuda, CPU], ["CUDA1"], ["No driver."])


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mistral with a window", {"sliding_window": 4096}),
        ("gemma3", {"sliding_window": 4096}),
        ("qwen35", {"linear_value_head_dim": 128, "linear_key_head_dim": 128}),
    ],
)
def test_windows_and_states_count_against_the_hosts_free_memory(name, sizes, tmp_path):
    _, path = prepared(name, tmp_path, max_position_embeddings=1 << 18, **sizes)
    ample = planned(path, [])
    for free in 24 * MIB, 32 * MIB:
        plan = planned(path, [], host={"free": free})
        assert plan.usage()[plan.cpu].total <= free < ample.usage()[ample.cpu].total
        assert plan.context > 8192
    scarce = {"host": {"free": 16 * MIB}}
    assert planned(path, [], **scarce).max_sequences < ample.max_sequences == 16
    assert planned(path, [], **scarce, n_parallel=16).max_sequences == 16
