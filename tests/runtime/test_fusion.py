"""A decode step's graph on a GPU: what CUDA and Metal would fuse in it, and in llama.cpp's.

The graphs are built for an RPC worker, which counts as a GPU.
"""

import functools
import itertools
from collections import Counter

import numpy as np
import pytest

from llamaloom.memory import Batch
from llamaloom.runtime.graph.builder import GraphBuilder
from tests.architectures.families import prepared
from tests.checkpoints import relative_error
from tests.fusion import GATES, Cuda, Metal, our_step, their_step
from tests.models import loaded, random_tokens
from tests.scales import with_scales

KINDS = "qwen3", "qwen3moe", "gemma3", "qwen35"  # Dense, experts, windows, hybrid.
NORMS = {"RMS_NORM+MUL+ROPE": 2, "RMS_NORM+MUL+ROPE+SET_ROWS": 2, "RMS_NORM+MUL": 5}
MIXTURES = {"router": 2, "weighted sum": 2}
DELTAS = {"SSM_CONV+SILU": 2, "RMS_NORM+SCALE": 2}
FUSED = {
    ("qwen3", Cuda): NORMS | {"gate": 2, "MUL_MAT+ADD": 4},
    ("qwen3", Metal): {"RMS_NORM+MUL": 9, "MUL_MAT+ADD": 4},
    ("qwen3moe", Cuda): NORMS | MIXTURES | {"gate": 2, "MUL_MAT+ADD": 2},
    ("qwen3moe", Metal): MIXTURES | {"RMS_NORM+MUL": 9, "MUL_MAT+ADD": 2},
    ("gemma3", Cuda): {"RMS_NORM+MUL+ROPE": 6, "RMS_NORM+MUL+ROPE+SET_ROWS": 6}
    | {"RMS_NORM+MUL": 13, "RMS_NORM+MUL+ADD": 12, "gate": 6},
    ("gemma3", Metal): {"RMS_NORM+MUL": 25, "RMS_NORM+MUL+ADD": 12},
    ("qwen35", Cuda): DELTAS
    | {"RMS_NORM+MUL+ROPE": 1, "RMS_NORM+MUL+ROPE+SET_ROWS": 1, "RMS_NORM+MUL": 9}
    | {"gate": 3, "MUL_MAT+ADD": 8, "SOFTPLUS+MUL": 2, "SIGMOID+MUL": 1},
    ("qwen35", Metal): DELTAS | {"RMS_NORM+MUL": 11, "MUL_MAT+ADD": 6},
}
OTHERWISE = {
    "SILU+MUL": "one SWIGLU node",
    "RMS_NORM+SCALE": "fused, and once for queries and keys together",
    "GATED_DELTA_NET+CPY": "not fused: a new state goes to another row in each step",
}
"""What we have where llama.cpp has these, once in each delta-rule layer."""


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    return functools.cache(lambda name: prepared(name, tmp_path_factory.mktemp("fusion"))[1])


@pytest.fixture(scope="module")
def gpu(workers):
    return {"rpc": workers.split(",")[0], "n_gpu_layers": "all", "flash_attn": True}


@pytest.fixture(scope="module")
def ours(file_of, gpu):
    return functools.cache(lambda name, sequences=1: our_step(file_of(name), gpu, sequences)[0])


def fused(kernels):
    return Counter(name for name in kernels if "+" in name or name.islower())


def joints(kernels):
    """The fused pairs of nodes, so that a longer run counts for each shorter one within it."""
    pairs = (itertools.pairwise(name.split("+")) for name in kernels)
    named = [name for name in kernels if name.islower()]
    return Counter([*named, *map("+".join, itertools.chain(*pairs))])


@pytest.mark.parametrize(("family", "backend"), FUSED)
def test_what_a_decode_step_fuses(ours, family, backend):
    assert fused(backend(ours(family)).kernels()) == FUSED[family, backend]


@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize("family", KINDS)
def test_no_slice_is_copied_but_the_gate_of_attention(ours, family, sequences):
    copies = sum(node.op == "CONT" for node in ours(family, sequences))
    assert copies == (1 if family == "qwen35" else 0)


@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize(
    ("family", "on_metal"),
    [("qwen2moe", True), ("glm4moe", True), ("gpt-oss", True), ("deepseek v3", False)],
)
def test_each_kind_of_router_is_one_kernel(ours, family, on_metal, sequences):
    """Unnormalized; a sigmoid with a bias and a scale; biases; and groups, which Metal lacks."""
    nodes = ours(family, sequences)
    kernels = Counter(Cuda(nodes).kernels())
    assert kernels["router"] == kernels["weighted sum"] > 0
    assert not {"ARGSORT", "DIV", "SCALE", "SWIGLU", "SWIGLU_OAI"} & kernels.keys()
    assert ("ARGSORT" not in Metal(nodes).kernels()) == on_metal


def test_a_shared_expert_joins_the_routed_ones(ours):
    assert Cuda(ours("glm4moe")).kernels().count("gate with shared expert") == 1


def test_the_scales_of_nvfp4_experts_are_fused(gpu, tmp_path):
    path = prepared("qwen3moe", tmp_path, moe_intermediate_size=64)[1]
    kernels = Cuda(our_step(with_scales(path, "NVFP4")[0], gpu)[0]).kernels()
    assert not {"REPEAT", "MUL", "SWIGLU"} & set(kernels)


@pytest.mark.parametrize("family", KINDS)
def test_a_gate_does_not_overwrite_the_input_of_its_products(ours, family):
    gates = [n for n in ours(family) if n.op in GATES and n.src[1].op.startswith("MUL_MAT")]
    assert gates
    for gate in gates:
        result, x = gate.memory, gate.src[1].src[1].memory
        assert result.stop <= x.start or x.stop <= result.start


@pytest.mark.parametrize("family", ["qwen3next", "phi3", "deepseek v3", "mamba2", "lfm2"])
def test_reading_slices_in_place_gives_the_bits_of_copying_them(file_of, gpu, family, monkeypatch):
    def logits(options):
        rows = []
        with loaded(file_of(family), n_ctx=256, n_parallel=3, **options) as model:
            for seed, counts in enumerate([(5, 5, 2), (1, 1, 1), (3, 3, 3), (1,)]):
                sequences = [n for n, count in enumerate(counts) for _ in range(count)]
                starts = [model.runner.pages.length(n) for n in range(len(counts))]
                positions = [at + n for at, c in zip(starts, counts, strict=True) for n in range(c)]
                tokens = random_tokens(len(sequences), seed=seed)
                rows.append(
                    model.runner.run(Batch(tokens, positions, sequences, range(len(tokens))))
                )
        return np.concatenate(rows)

    cpu, device = logits({"device": "none"}), logits(gpu)
    assert relative_error(device, cpu) < 0.01
    never = property(lambda self: False, lambda self, value: None)
    monkeypatch.setattr(GraphBuilder, "reads_strides", never, raising=False)
    assert np.array_equal(logits({"device": "none"}), cpu)
    assert np.array_equal(logits(gpu), device)


@pytest.mark.peer
@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize("family", [*KINDS, "phi3", "qwen35moe", "glm4moe", "deepseek v3", "lfm2"])
def test_we_launch_no_more_than_llama_cpp_and_fuse_what_it_does(file_of, ours, family, sequences):
    mine, theirs = ours(family, sequences), their_step(file_of(family), sequences)
    assert sum(node.launches for node in mine) <= sum(node.launches for node in theirs)
    deltas = sum(node.op == "GATED_DELTA_NET" for node in theirs)
    for backend in Cuda, Metal:
        own, other = backend(mine).kernels(), backend(theirs).kernels()
        assert len(own) <= len(other)
        assert joints(other) - joints(own) <= Counter(dict.fromkeys(OTHERWISE, deltas))
