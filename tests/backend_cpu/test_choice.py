"""Which kernels a CPU and a model get."""

import json
import shutil

import numpy as np
import pytest

from llamaloom.errors import PluginError
from llamaloom.hookspecs.kernels import PagedAttention
from llamaloom.runtime.attention.masked import FlashAttention
from llamaloom.runtime.attention.paged import PagedAttentionBackend
from llamaloom_backend_cpu import attention
from llamaloom_backend_cpu.backend import CpuBackend
from llamaloom_backend_cpu.products import CpuProducts
from tests.architectures.families import prepared
from tests.checkpoints import relative_error, save_checkpoint
from tests.models import converted, loaded, logits_of, random_tokens, requantized, run

NEEDS = {
    "amx": ["AVX2", "AVX512", "AVX512_VNNI", "AMX_INT8"],
    "avx2": ["AVX2"],
    "avx512": ["AVX2", "AVX512"],
    "avx512vnni": ["AVX2", "AVX512", "AVX512_VNNI"],
    "avxvnni": ["AVX2", "AVX_VNNI"],
}


@pytest.fixture
def release(library_path, tmp_path):
    """A backend that seems to have been built for every CPU."""
    built = {f"kernels-{n}": {"file": f"lib-{n}.so", "needs": NEEDS[n]} for n in NEEDS}
    for entry in built.values():
        shutil.copy(library_path, tmp_path / entry["file"])
    (tmp_path / "build.json").write_text(json.dumps({"libraries": built}))
    return type("Release", (CpuBackend,), {"native": tmp_path})()


@pytest.mark.parametrize(
    ("features", "name"),
    [
        ("SSE3 AVX", None),
        ("AVX2", "avx2"),
        ("AVX2 AVX512", "avx512"),
        ("AVX2 AVX_VNNI", "avxvnni"),
        ("AVX2 AVX_VNNI AVX512 AVX512_VNNI", "avx512vnni"),
        ("AVX2 AVX512 AVX512_VNNI AMX_INT8", "amx"),
    ],
)
def test_a_cpu_gets_the_best_that_it_can_run(release, features, name):
    chosen = release.products(features.split()), release.attention(features.split())
    assert [kernels and kernels.name for kernels in chosen] == [name, name]


def test_a_damaged_library_says_how_to_go_on(release):
    (release.native / "lib-avx2.so").write_text("not a library")
    with pytest.raises(PluginError, match=r"lib-avx2\.so.*--no-kernels"):
        release.products(["AVX2"])


def test_the_setting_turns_them_off(library_path, tiny_file):
    with loaded(tiny_file) as on, loaded(tiny_file, kernels=False) as off:
        assert isinstance(on.runner.plan.kv_cache.attention, PagedAttentionBackend)
        assert isinstance(off.runner.plan.kv_cache.attention, FlashAttention)
        assert not any(p.panel for p in off.runner.plan.weights.placements.values())


def test_kernels_that_know_no_chunks_are_given_none(library_path, tmp_path, monkeypatch):
    path, tokens = prepared("llama4 with short chunks", tmp_path)[1], random_tokens(40)
    with loaded(path) as model:
        assert isinstance(model.runner.plan.kv_cache.attention, PagedAttentionBackend)
        expected = run(model, tokens)
    monkeypatch.setattr(attention.CpuAttention, "chunked", PagedAttention.chunked)
    monkeypatch.setattr(attention, "_CHUNKED", 1)  # They would slide the window.
    assert relative_error(logits_of(path, tokens), expected) < 0.01


def test_what_has_no_kernel_falls_back_to_ggml(library_path, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuProducts, "packs", lambda _, kind: kind.name != "Q3_K")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 8}
    save_checkpoint(tmp_path, **sizes, num_hidden_layers=1)
    unusual = ("blk.0.attn_k.weight", "blk.0.ffn_up.weight")
    path = requantized(
        converted(tmp_path, tmp_path / "f32.gguf"),
        tmp_path / "mixed.gguf",
        lambda name: "Q3_K" if name in unusual else "F16",
    )
    tokens = random_tokens(30)
    with loaded(path) as mixed, loaded(path, kernels=False) as plain:
        assert isinstance(mixed.runner.plan.kv_cache.attention, FlashAttention)
        unpacked = {
            p.tensor.name for p in mixed.runner.plan.weights.placements.values() if not p.panel
        }
        assert unpacked >= set(unusual)
        assert relative_error(run(mixed, tokens), run(plain, tokens)) < 0.01


def test_our_products_and_ggmls_take_turns_on_one_thread(own_products, tmp_path):
    """On a CPU with AMX, ggml's own use of it would end the process."""
    save_checkpoint(tmp_path, hidden_size=256, intermediate_size=256, head_dim=64)
    exact = converted(tmp_path, tmp_path / "f32.gguf")
    path, tokens = requantized(exact, tmp_path / "q4.gguf", lambda _: "Q4_K"), random_tokens(50)
    turns = [logits_of(path, tokens, n_threads=1, kernels=bool(turn % 2)) for turn in range(4)]
    assert np.array_equal(turns[:2], turns[2:])
