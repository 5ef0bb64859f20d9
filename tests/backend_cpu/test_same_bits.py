"""A model's logits and its seeded answer are the same bits on every instruction set."""

import hashlib
import itertools

import gguf
import numpy as np
import pytest

from benchmarks.random_models import write_random_model
from llamaloom import Engine
from llamaloom.ggml.types import TYPES_BY_NAME
from llamaloom_backend_cpu import backend
from tests.backend_cpu.forwarding import ForwardingLibrary
from tests.backend_cpu.test_products import weights
from tests.models import logits_of, rewritten

pytestmark = pytest.mark.usefixtures("own_products")
SETTINGS = {"vocab_size": 320, "context_length": 256, "layers": 2, "width": 256, "epsilon": 1e-5}
SETTINGS |= {"hidden_width": 256, "heads": 4, "kv_heads": 2, "head_size": 64}
TOKENS = [3 + 37 * n % 317 for n in range(140)]
CASES = {
    "llama": ("f16", "Q6_K Q4_K Q4_0 Q8_0 Q5_K F16 Q5_0 IQ4_XS Q4_1 BF16 IQ4_NL Q5_1 MXFP4 F32"),
    "qwen3": ("q8_0", "Q4_K Q2_K Q3_K IQ3_S IQ2_XXS IQ1_S TQ2_0 NVFP4 IQ2_S IQ3_XXS TQ1_0 IQ1_M"),
}
"""The KV cache's type, and those that the matrices take in turn."""
DIGESTS = {"llama": "3e964afc9fb1f765", "qwen3": "19fe576d0c7444e0"}
"""From a real AVX2 CPU, with glibc."""


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder, (cache, names) = tmp_path_factory.mktemp("bits"), CASES[request.param]
    write_random_model(plain := folder / "plain.gguf", request.param, SETTINGS, "F32")
    random, kinds, matrices = np.random.default_rng(0), itertools.cycle(names.split()), {}
    for tensor in gguf.GGUFReader(plain).tensors:
        if tensor.data.ndim == 2:
            # Quantizing might round otherwise on another CPU, so the blocks are random bytes.
            kind = TYPES_BY_NAME[next(kinds)]
            data, _ = weights(random, kind, *tensor.data.shape)
            matrices[tensor.name] = data, gguf.GGMLQuantizationType(kind.id)
        else:  # Small enough that no softmax is all in one place.
            matrices[tensor.name] = tensor.data / 32
    options = {
        "cache_type_k": cache,
        "cache_type_v": cache,
        "n_threads": 1,
        "expand_weights": False,
    }
    return request.param, rewritten(plain, folder / "model.gguf", tensors=matrices), options


def digest(path, options):
    logits = logits_of(path, TOKENS, chunk=131, **options)
    with Engine(path, lookup=False, **options) as engine:
        answer = engine.generate(TOKENS[:5], max_tokens=12, seed=1, temperature=2, ignore_eos=True)
    assert np.isfinite(logits).all() and len(set(answer.tokens)) > 6
    return hashlib.sha256(logits.tobytes() + str(answer.tokens).encode()).hexdigest()[:16]


def test_each_build_gives_the_digest_of_the_installed_one(g, library_path, case, monkeypatch):
    _, path, options = case
    expected = digest(path, options)
    forwarding = ForwardingLibrary(library_path, g)
    monkeypatch.setattr(backend, "best_library", lambda *_: forwarding)
    assert digest(path, options) == expected
    assert {"multiply", "attend"} <= forwarding._callbacks.keys()


@pytest.mark.emulated
def test_this_cpu_gives_the_recorded_digest(case):
    name, path, options = case
    assert digest(path, options) == DIGESTS[name]
