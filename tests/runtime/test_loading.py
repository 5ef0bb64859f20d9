import ctypes
import re
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from llamaloom.errors import ComputeError, LlamaloomWarning, ModelFileError, PluginError
from llamaloom.ggml.library import BUILD
from llamaloom.ggml.types import dequantize
from tests.checkpoints import relative_error, save_checkpoint
from tests.models import TYPES_OF_GGUF, converted, loaded, logits_of, random_tokens, rewritten

TOKENS = random_tokens(24)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def wide_file(tmp_path_factory):
    """Wide enough for the types with blocks of 256."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    save_checkpoint(folder, **sizes, tie_word_embeddings=True)
    return converted(folder, folder / "wide.gguf")


def encoded(values, kind):
    """Through ggml itself, because some types need an importance matrix."""
    data = np.empty((len(values), kind.nbytes(values.shape[1:])), np.uint8)
    importance = np.ones(values.shape[1], np.float32)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (values, data, importance)]
    sizes = map(ctypes.c_int64, (0, *values.shape))
    library = ctypes.CDLL(str(BUILD.libraries["ggml-base"].path))
    library.ggml_quantize_chunk(kind.id, *pointers[:2], *sizes, pointers[2])
    return data


@pytest.mark.parametrize(
    "kind", [k for k in TYPES_OF_GGUF if k.holds_weights], ids=lambda k: k.name
)
def test_every_weight_type_runs_like_its_decoded_values(kind, wide_file, tmp_path):
    matrices = {t.name: t.data for t in gguf.GGUFReader(wide_file).tensors if t.data.ndim == 2}
    stored = {name: encoded(values, kind) for name, values in matrices.items()}
    gguf_type = gguf.GGMLQuantizationType(kind.id)
    try:
        decoded = {name: gguf.dequantize(data, gguf_type) for name, data in stored.items()}
    except NotImplementedError:
        decoded = {n: dequantize(data, kind).reshape(len(data), -1) for n, data in stored.items()}
    typed = {name: (data, gguf_type) for name, data in stored.items()}
    quantized = rewritten(wide_file, tmp_path / "quantized.gguf", tensors=typed)
    expected = logits_of(rewritten(wide_file, tmp_path / "decoded.gguf", tensors=decoded), TOKENS)
    # What is left is the rounding of activations to 8 bits.
    for options in ({}, {"chunk": 1}, {"repack": False}, {"kernels": False}):
        assert relative_error(logits_of(quantized, TOKENS, **options), expected) < 0.05


def test_without_our_kernels_ggml_repacks_the_weights(wide_file, tmp_path):
    with loaded(converted(wide_file.parent, tmp_path / "q4.gguf", "Q4_0"), kernels=False) as model:
        plan, network = model.runner.plan, model.runner.definition.model
    if not {"AVX2", "DOTPROD"} & set(plan.cpu.features):
        pytest.skip("ggml repacks nothing on this CPU")
    assert plan.weights.placements[network.blk[0].mlp.ffn_up.weight].buffer_type
    assert plan.weights.placements[network.token_embd.weight].mapped


def test_reading_gives_the_same_logits_as_mapping(tiny_file):
    assert np.array_equal(
        logits_of(tiny_file, TOKENS, use_mmap=False), logits_of(tiny_file, TOKENS)
    )


@linux_only
@pytest.mark.parametrize("use_mmap", [True, False])
def test_the_file_is_mapped_only_on_request_and_until_close(tiny_file, tmp_path, use_mmap):
    path = rewritten(tiny_file, tmp_path / "own.gguf")
    with loaded(path, use_mmap=use_mmap):
        assert (str(path) in Path("/proc/self/maps").read_text()) == use_mmap
    assert str(path) not in Path("/proc/self/maps").read_text()


@linux_only
def test_mlock_locks_the_weights_until_close(tiny_file):
    def locked():
        return 1024 * int(re.search(r"VmLck:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    with loaded(tiny_file, use_mlock=True) as model:
        assert locked() >= sum(tensor.nbytes for tensor in model.file.tensors.values())
    assert locked() == 0


@pytest.mark.parametrize("shard", ["00001", "00003"])
def test_a_split_model_runs_from_any_of_its_shards(tiny_file, tmp_path, shard):
    rewritten(tiny_file, tmp_path / "m.gguf", shard_tensors=8)
    path = tmp_path / f"m-{shard}-of-00003.gguf"
    assert np.array_equal(logits_of(path, TOKENS), logits_of(tiny_file, TOKENS))


@pytest.mark.parametrize("alignment", [8, 4096])
def test_a_file_with_its_own_alignment_runs(tiny_file, tmp_path, alignment):
    path = rewritten(tiny_file, tmp_path / "m.gguf", alignment=alignment)
    assert np.array_equal(logits_of(path, TOKENS), logits_of(tiny_file, TOKENS))


def test_a_norm_stored_in_f16_runs(tiny_file, tmp_path):
    norm = np.linspace(0.5, 2, 64).astype(np.float16)
    half = rewritten(tiny_file, tmp_path / "a.gguf", tensors={"output_norm.weight": norm})
    full = rewritten(
        tiny_file, tmp_path / "b.gguf", tensors={"output_norm.weight": np.float32(norm)}
    )
    assert np.array_equal(logits_of(half, TOKENS), logits_of(full, TOKENS))


def test_an_override_acts_like_the_same_key_in_the_file(tiny_file, tmp_path):
    key = {"llama.rope.freq_base": 77.0}
    edited = logits_of(rewritten(tiny_file, tmp_path / "m.gguf", keys=key), TOKENS)
    assert np.array_equal(logits_of(tiny_file, TOKENS, kv_overrides=key), edited)
    assert not np.allclose(logits_of(tiny_file, TOKENS), edited)


def test_every_wrong_tensor_is_reported_together(tiny_file, tmp_path):
    wrong = {
        "blk.0.attn_q.weight": np.zeros((128, 32), np.float32),
        "blk.1.ffn_up.weight": None,
        "blk.1.ffn_down.weight": np.zeros((64, 96), np.int32),
        "blk.1.stranger.weight": np.zeros(4, np.float32),
    }
    with pytest.raises(ModelFileError) as raised:
        loaded(rewritten(tiny_file, tmp_path / "wrong.gguf", tensors=wrong))
    for part in (
        "wrong.gguf",
        "blk.0.attn_q.weight has the shape (128, 32), not (128, 64)",
        "blk.1.ffn_up.weight is missing",
        "blk.1.ffn_down.weight has the type I32",
        "blk.1.stranger.weight is not part of it",
    ):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llama.attention.head_count", 0, "llama.attention.head_count is 0"),
        ("llama.attention.head_count_kv", 3, "4 heads cannot share 3"),
        ("llama.block_count", 2**30, "llama.block_count is 1073741824"),
        ("llama.embedding_length", None, "llama.embedding_length is missing"),
        ("llama.rope.dimension_count", 64, "64 of a head's 32 values"),
        ("llama.rope.freq_base", float("nan"), "llama.rope.freq_base is nan"),
        ("llama.rope.scaling.type", "longrope", "'longrope'"),
        ("llama.attention.layer_norm_rms_epsilon", -1.0, "epsilon is -1.0"),
        ("llama.expert_count", 8, "0 of 8 experts cannot be used"),
        ("tokenizer.ggml.tokens", ["a", "b"], r"token_embd.weight has the shape \(320, 64\)"),
        ("tokenizer.ggml.model", None, "tokenizer.ggml.model is missing"),
    ],
)
def test_an_impossible_setting_is_named(tiny_file, tmp_path, key, value, message):
    with pytest.raises(ModelFileError, match=message):
        loaded(rewritten(tiny_file, tmp_path / "m.gguf", keys={key: value}))


def test_an_unknown_tokenizer_is_refused_with_those_that_are_installed(tiny_file, tmp_path):
    with pytest.raises(PluginError, match=r"m\.gguf.*No installed plugin .*'zebra'.*llama"):
        loaded(rewritten(tiny_file, tmp_path / "m.gguf", keys={"tokenizer.ggml.model": "zebra"}))


def test_an_unknown_family_is_refused_with_the_nearest_and_the_tutorial(tiny_file, tmp_path):
    with pytest.raises(PluginError) as refusal:
        loaded(rewritten(tiny_file, tmp_path / "m.gguf", keys={"general.architecture": "smollm9"}))
    problem, nearest, tutorial = str(refusal.value).splitlines()
    assert "m.gguf" in problem and "'smollm9'" in problem
    assert "'smollm3'" in nearest and "new-model.md" in tutorial
    assert "gemma" not in str(refusal.value)


@linux_only
def test_a_context_that_cannot_be_allocated_is_an_error(tiny_file):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1 << 37, limits[1]))
    try:
        with pytest.raises(ComputeError, match="a KV cache of 1,073,741,824 tokens"):
            loaded(tiny_file, n_ctx=1 << 30)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"n_threads": 100_000}, "100000 threads were asked for"),
        ({"n_gpu_layers": -1}, "using CPU"),
    ],
)
def test_what_the_machine_cannot_give_is_said(tiny_file, option, message):
    with pytest.warns(LlamaloomWarning, match=message):
        logits = logits_of(tiny_file, TOKENS, **option)
    assert relative_error(logits, logits_of(tiny_file, TOKENS)) < 0.005
