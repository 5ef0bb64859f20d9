import hashlib
import json
import os
import pickle
import random
import shutil
import struct

import gguf
import numpy as np
import pytest

from llamaloom import DiskCache, Engine, Llama, RAMCache, State
from llamaloom.errors import LlamaloomWarning, StateError
from tests.adapters import LORA_KEYS, write_tensors
from tests.checkpoints import relative_error
from tests.models import (
    PATHS,
    first_logits,
    logits_of,
    random_tokens,
    rewritten,
    with_one_weight_changed,
)
from tests.reference import hadamard

TOKENS = random_tokens(45)


@pytest.fixture
def state(tiny_file):
    with Engine(tiny_file) as engine:
        return engine.save_state(TOKENS)


def cached(engine, prompt):
    return engine.generate(prompt, max_tokens=1).usage.cached_tokens


@pytest.mark.parametrize("memory", ["f16", "q8_0", "q4_0"])
def test_a_file_gives_the_same_bits_in_another_engine(any_file, own_products, tmp_path, memory):
    options = {"cache_type_k": memory, "cache_type_v": memory}
    with Engine(any_file, **options) as engine:
        engine.save_state(TOKENS).save(tmp_path / "a.state")
    with Engine(any_file, n_ctx=100, **options) as engine:
        engine.generate([7] * 40, max_tokens=1)
        assert engine.load_state(tmp_path / "a.state") == TOKENS
        assert cached(engine, TOKENS) == 44
        assert np.array_equal(
            first_logits(engine, TOKENS), logits_of(any_file, TOKENS, **options)[-1]
        )
    assert os.listdir(tmp_path) == ["a.state"]


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        *((PATHS[name], {}) for name in ("ggml flash", "ggml plain")),
        *(({}, PATHS[name]) for name in ("ggml flash", "ggml plain")),
        ({"cache_type_k": "q8_0", "cache_type_v": "q8_0"}, {}),
        ({}, {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}),
    ],
)
def test_a_state_loads_under_other_kernels_and_types(any_file, saving, loading):
    with Engine(any_file, **saving) as first, Engine(any_file, **loading) as second:
        second.load_state(first.save_state(TOKENS))
        assert cached(second, TOKENS) == 44
        assert relative_error(first_logits(second, TOKENS), logits_of(any_file, TOKENS)[-1]) < 0.03


@pytest.mark.parametrize("memory", ["F16", "Q8_0", "Q4_0"])
def test_the_format_is_as_the_docs_describe_it(tiny_file, memory):
    """Read with the gguf package. The first layer's values are a projection of the embeddings."""
    with Engine(tiny_file, cache_type_v=memory.lower()) as engine:
        data = bytes(engine.save_state(TOKENS))
        values = engine.intermediates(TOKENS[:-1], "blk.0.attn_v")["blk.0.attn_v"]
    magic, version, size = struct.unpack_from("<8sII", data)
    header = json.loads(data[16 : 16 + size])
    assert (magic, version, data[-32:]) == (b"LLOOMSTA", 2, hashlib.sha256(data[:-32]).digest())
    assert (header["tokens"], header["length"], header["value_type"]) == (TOKENS, 44, memory)
    assert len(data) == 16 + size + sum(header["sizes"]) + 32
    stored = np.frombuffer(data, np.uint8, header["sizes"][1], 16 + size + header["sizes"][0])
    kind = gguf.GGMLQuantizationType[memory]
    values = values if memory == "F16" else hadamard(values.reshape(44, 2, 32)).reshape(44, 64)
    expected = gguf.dequantize(gguf.quantize(values, kind), kind)
    assert relative_error(gguf.dequantize(stored.reshape(44, -1), kind), expected) < 0.01


def test_a_models_identity_never_changes(tiny_file, tmp_path):
    """If it did, no saved state would load."""
    tensors = {
        tensor.name: np.resize(np.arange(7, dtype=np.float32), tensor.data.shape)
        for tensor in gguf.GGUFReader(tiny_file).tensors
    }
    with Engine(rewritten(tiny_file, tmp_path / "model.gguf", tensors=tensors)) as engine:
        identity = engine._model.identity(None)
    assert (identity.model[:16], identity.weights[:16]) == ("207ebaa41183ee06", "476c66128e5d19fc")


def test_size_follows_the_tokens(tiny_file):
    with Engine(tiny_file) as engine:
        sizes = [len(bytes(engine.save_state([5] * count))) for count in (0, 101, 201)]
    assert sizes[0] < 400
    assert sizes[2] - sizes[1] == pytest.approx(100 * 2 * 2 * 64 * 2, rel=0.01)


def test_any_damage_is_refused_and_the_next_call_works(tiny_file, state):
    choose, data = random.Random(0), bytes(state)
    broken = [b"", pickle.dumps(state), data + b"\n", *(data[:n] for n in (7, 20, 500, -1))]
    for at in [*range(16), *choose.sample(range(len(data)), 40), *choose.sample(range(400), 40)]:
        broken.append(data[:at] + bytes([data[at] ^ 1 << choose.randrange(8)]) + data[at + 1 :])
    with Engine(tiny_file) as engine:
        for data in broken:
            with pytest.raises(StateError, match=r"damaged|not a llamaloom state|format version"):
                engine.load_state(State(data))
        assert cached(engine, TOKENS) == 0


def test_another_models_state_is_refused(tiny_file, state, tmp_path):
    norm = {"blk.1.ffn_norm.weight": np.ones(64, np.float32)}
    tuned = rewritten(tiny_file, tmp_path / "tuned.gguf", tensors=norm)
    nudged = with_one_weight_changed(tiny_file, tmp_path / "nudged.gguf")
    for path, options in (tuned, {}), (nudged, {}), (tiny_file, {"rope_freq_base": 5}):
        with Engine(path, **options) as engine, pytest.raises(StateError, match="another model"):
            engine.load_state(state)
    with Engine(rewritten(tiny_file, tmp_path / "b.gguf", keys={"general.name": "b"})) as engine:
        assert engine.load_state(state) == TOKENS


def test_a_state_is_of_the_model_that_was_loaded_whatever_has_its_name(tiny_file, state, tmp_path):
    with Engine(with_one_weight_changed(tiny_file, path := tmp_path / "a.gguf")) as engine:
        shutil.copy(tiny_file, tmp_path / "b.gguf").replace(path)
        with pytest.raises(StateError, match="another model"):
            engine.load_state(state)


def test_any_byte_of_an_adapter_tells_states_apart(tiny_file, tmp_path):
    with Engine(tiny_file) as engine:
        rows, width = engine._model.file.tensors["blk.0.ffn_up.weight"].shape
    factors = {"lora_a": np.ones((16, width), "f"), "lora_b": np.ones((rows, 16), "f") / 999}
    tensors = {f"blk.0.ffn_up.weight.{name}": values for name, values in factors.items()}
    lora = write_tensors(tmp_path / "a.gguf", "llama", tensors, LORA_KEYS)
    with Engine(tiny_file, lora=lora) as engine:
        state = engine.save_state(TOKENS)
    other = with_one_weight_changed(lora, tmp_path / "b.gguf")
    with Engine(tiny_file, lora=other) as engine, pytest.raises(StateError, match="another model"):
        engine.load_state(state)


def test_a_state_replaces_only_a_state_and_keeps_its_mode(state, tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    with pytest.raises(StateError, match="not written over"):
        state.save(path)
    assert path.read_text() == "mine" and os.listdir(tmp_path) == ["notes"]
    path.write_text("")
    state.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o640)
    state.save(path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_sampling_goes_on_straight_after_loading(any_file):
    def go_on(model):
        tokens = []
        for _ in range(9):
            tokens.append(model.sample(temp=2))
            model.eval(tokens[-1:])
        return tokens

    with Llama(any_file, seed=3, verbose=False) as first, Llama(any_file, verbose=False) as second:
        first.eval(TOKENS)
        state = pickle.loads(pickle.dumps(first.save_state()))
        expected = go_on(first)
        for model in first, second:
            model.load_state(state)
            assert go_on(model) == expected


@pytest.fixture(params=["ram", "disk"])
def make_cache(request, tmp_path):
    return RAMCache if request.param == "ram" else lambda *size: DiskCache(tmp_path / "c", *size)


def test_a_cache_serves_another_engine(any_file, make_cache):
    cache = make_cache()
    with Engine(any_file, cache=cache) as engine:
        answer = engine.generate(TOKENS, max_tokens=30, ignore_eos=True)
    assert TOKENS in cache and [301] not in cache
    for prompt, known in (TOKENS, 44), (TOKENS + answer.tokens + [5], 74):
        with Engine(any_file, cache=cache) as engine:
            assert cached(engine, prompt) == known
            assert (
                relative_error(first_logits(engine, prompt), logits_of(any_file, prompt)[-1])
                < 0.005
            )


def test_a_cache_keeps_nearly_equal_models_apart(tiny_file, make_cache, tmp_path):
    cache, other = make_cache(), with_one_weight_changed(tiny_file, tmp_path / "other.gguf")
    for path, known in (tiny_file, 0), (other, 0), (tiny_file, 44), (other, 44):
        with Engine(path, cache=cache) as engine:
            assert cached(engine, TOKENS) == known


def test_a_cache_keeps_to_its_size_by_dropping_the_least_recent(tiny_file, make_cache):
    cache = make_cache(50_000)
    with Engine(tiny_file, cache=cache) as engine:
        engine.generate([[1] * 40, [2] * 40], max_tokens=1)
        assert cache[[1, 1, 9]].n_tokens == 40
        engine.generate([[3] * 40, [4] * 400], max_tokens=1)
    assert [[token] in cache for token in (1, 2, 3, 4)] == [True, False, True, False]
    assert 40_000 < cache.cache_size <= 50_000


@pytest.mark.parametrize("kept", [20, -9])
def test_a_damaged_file_in_a_cache_costs_only_time_and_others_files_stay(tiny_file, tmp_path, kept):
    with Engine(tiny_file) as engine:
        DiskCache(tmp_path)[TOKENS] = engine.save_state(TOKENS)
    [path] = tmp_path.iterdir()
    (tmp_path / "mine.state").write_bytes(path.read_bytes())
    path.write_bytes(path.read_bytes()[:kept])
    with Engine(tiny_file, cache=DiskCache(tmp_path, 0)) as engine:
        with pytest.warns(LlamaloomWarning, match="damaged"):
            assert cached(engine, TOKENS) == 0
        assert os.listdir(tmp_path) == ["mine.state"]
