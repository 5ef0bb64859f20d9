"""A GPU that can wrap host memory, as Metal's can, computes on the mapped file itself."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from llamaloom import Engine
from llamaloom.errors import ModelFileError
from llamaloom.ggml.library import ffi, lib
from llamaloom.modelfile.write_guard import WriteGuard
from tests.introspection import allocated
from tests.models import loaded, logits_of, random_tokens, rewritten, run
from tests.posing import install_gpu
from tests.runtime.test_overwriting import GREEDY, overwrite

SIZES = {"n_ctx": 256, "n_ubatch": 32}


@pytest.fixture
def gpu(monkeypatch):
    return install_gpu(monkeypatch, 1024, wraps=True)


def on_gpu(model):
    [weights] = model.runner._weights
    return {placement: tensor for placement, tensor in weights._loaded.items() if placement.device}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_gpus_weights_are_the_files_own_pages(small_file, gpu):
    with loaded(small_file, **SIZES) as model:
        lines = Path("/proc/self/maps").read_text().splitlines()
        starts = [int(line.split("-")[0], 16) for line in lines if line.endswith(str(small_file))]
        weights = on_gpu(model)
        bases = {int(ffi.cast("uintptr_t", t.data)) - p.tensor.offset for p, t in weights.items()}
        assert len(weights) == 38
        assert len(bases) == 1 and bases <= set(starts)
        assert model.runner.plan.usage()[gpu].weights == allocated(model.runner)[gpu].weights


@pytest.mark.parametrize("layout", [{}, {"shard_tensors": 9}, {"alignment": 8}])
@pytest.mark.parametrize("options", [{}, {"n_gpu_layers": 3}, {"cpu_moe": True}])
def test_mapped_and_copied_weights_give_the_same_bits(experts_file, gpu, layout, options, tmp_path):
    rewritten(experts_file, tmp_path / "model.gguf", **layout)
    path, tokens, results = min(tmp_path.glob("*.gguf")), random_tokens(9), []
    for mapping in True, False:
        with loaded(path, use_mmap=mapping, **SIZES, **options) as model:
            for placement in on_gpu(model):
                assert placement.mapped == (mapping and placement.tensor.offset % 32 == 0)
            results.append(run(model, tokens))
    np.testing.assert_array_equal(*results)


def test_experts_on_the_cpu_are_left_out_of_what_the_gpu_pins(experts_file, gpu):
    with loaded(experts_file, cpu_moe=True, **SIZES) as model:
        buffers = {tensor.buffer for tensor in on_gpu(model).values()}
        pinned = sum(map(lib.ggml_backend_buffer_get_size, buffers))
        assert pinned == pytest.approx(model.runner.plan.usage()[gpu].weights, rel=0.05)


def test_a_weight_that_must_be_converted_is_copied(small_file, gpu, tmp_path):
    norm = {"output_norm.weight": np.linspace(0.5, 1.5, 256, dtype=np.float16)}
    path, tokens = rewritten(small_file, tmp_path / "model.gguf", tensors=norm), random_tokens(5)
    with loaded(path, **SIZES) as model:
        assert [p.tensor.name for p in on_gpu(model) if not p.mapped] == list(norm)
        found = run(model, tokens)
    np.testing.assert_array_equal(found, logits_of(path, tokens, use_mmap=False, **SIZES))


def test_a_gpu_that_cannot_wrap_host_memory_gets_a_copy(small_file, monkeypatch):
    install_gpu(monkeypatch, 1024)
    with loaded(small_file, **SIZES) as model:
        assert not any(placement.mapped for placement in on_gpu(model))


@pytest.mark.parametrize("leases", [True, False])
@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 0)])
def test_a_changed_file_is_refused(small_file, gpu, leases, change, monkeypatch, tmp_path):
    if not leases:  # As on macOS.
        monkeypatch.setattr(WriteGuard, "_lease", lambda _: False)
    with Engine(path := shutil.copy(small_file, tmp_path / "model.gguf"), **SIZES) as engine:
        assert all(placement.mapped for placement in on_gpu(engine._model))
        engine.generate([5, 6], **GREEDY)
        change(path)
        with pytest.raises(ModelFileError, match=r"model\.gguf has changed"):
            engine.generate([7, 8], **GREEDY)
