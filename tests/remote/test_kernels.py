"""A worker's products on the CPU backend's kernels, beside those on ggml's."""

import gguf
import numpy as np
import pytest

from llamaloom.ggml import buffers
from llamaloom.ggml.rpc import PACKABLE
from tests.checkpoints import relative_error
from tests.models import loaded, logits_of, random_tokens, requantized, run
from tests.runtime.test_scales import typical_error
from tests.workers import worker

TOKENS = random_tokens(40)
OPTIONS = {"n_gpu_layers": "all", "n_ctx": 256}


@pytest.fixture(scope="module", autouse=True)
def need_kernels(small_file):
    with loaded(small_file, device="none") as model:
        if not model.runner.plan.weights.products:
            pytest.skip("ggml's products serve on this CPU")


@pytest.fixture(scope="module")
def plain():
    with worker("--device", "CPU", "--no-kernels") as started:
        yield started.address


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("name", ["small_file", "experts_file"])
def test_they_agree_with_ggmls(request, workers, plain, tmp_path, name, kind):
    path = requantized(request.getfixturevalue(name), tmp_path / "model.gguf", lambda _: kind)
    address, options = workers.split(",")[0], dict(OPTIONS)
    if name == "experts_file" and kind != "F16":  # Rounded activations would sway the routers.
        options["kv_overrides"] = {"llama.expert_used_count": 8}
    expected = logits_of(path, TOKENS, rpc=plain, **options)
    assert np.array_equal(logits_of(path, TOKENS, rpc=address, kernels=False, **options), expected)
    for chunk in None, 1:
        found = logits_of(path, TOKENS, chunk=chunk, rpc=address, **options)
        assert 0 < typical_error(found, expected) < (0.01 if kind == "F16" else 0.05)


def test_a_packed_weight_reads_as_the_file_has_it(experts_file, workers):
    stored = {one.name: one.data.tobytes() for one in gguf.GGUFReader(experts_file).tensors}
    with loaded(experts_file, rpc=workers, **OPTIONS) as model:
        before = run(model, TOKENS)
        [weights] = model.runner._weights
        packable = {w.name: t for w, t in weights.tensors.items() if t.flags & PACKABLE}
        assert "blk.0.ffn_up_exps.weight" in packable
        for name, tensor in packable.items():
            expected = np.frombuffer(stored[name], np.uint8)
            for start, stop in (0, len(expected)), (1001, 3003):
                buffers.read_part(tensor, found := np.empty(stop - start, np.uint8), start)
                assert np.array_equal(found, expected[start:stop]), name
        assert relative_error(run(model, TOKENS, sequence=1), before) < 0.01
