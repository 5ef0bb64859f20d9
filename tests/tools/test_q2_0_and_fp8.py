"""The types Q2_0 and F8_E4M3, against their definitions in numpy and against llama.cpp."""

import numpy as np
import pytest

from llamaloom import tools
from llamaloom.errors import ConversionError
from llamaloom.modelfile import ModelFile
from llamaloom.testing.peer import peer_rows
from tests.adapters import read_tensors
from tests.architectures.families import prepared
from tests.checkpoints import relative_error
from tests.cli import llamaloom
from tests.models import PATHS, logits_of, random_tokens, rewritten
from tests.reference import FP8_VALUES, rounded_to_fp8
from tests.runtime.test_scales import random_adapter, typical_error
from tests.tools import types_of

TOKENS, UP = random_tokens(12, below=280), "blk.0.ffn_up.weight"


def stored(path):
    """Each tensor's type, shape and bytes, and the file type."""
    with ModelFile(path) as file:
        tensors = {n: (t.type.name, t.shape, file.read(t)) for n, t in file.tensors.items()}
        return tensors, file.metadata["general.file_type"]


def fp8_values(path):
    """Each F8_E4M3 matrix, times its scale."""
    tensors, values = stored(path)[0], {}
    for name, (kind, shape, data) in tensors.items():
        if kind == "F8_E4M3":
            scale = tensors[name.replace(".weight", ".scale")][2].view(np.float32)
            scale = scale.reshape(*shape[:-2], 1, 1)
            values[name] = FP8_VALUES[data].reshape(shape) * scale
    return values


def test_q2_0_is_rounded_to_its_blocks_peak_and_runs_as_those_values(model, out):
    types = types_of(tools.quantize(model, out, "Q2_0"))
    assert (types["token_embd.weight"], types["output.weight"]) == ("Q4_K", "Q6_K")
    tools.quantize(model, out, "41", token_embedding_type="F16", output_tensor_type="F16")
    (tensors, file_type), exact, decoded = stored(out), read_tensors(model), {}
    for name, (kind, shape, data) in tensors.items():
        if kind == "Q2_0":
            blocks, wanted = data.reshape(-1, 18), exact[name].reshape(-1, 64)
            levels = (blocks[:, 2:, None] >> [0, 2, 4, 6] & 3).reshape(-1, 64) - 1
            peaks = blocks[:, :2].copy().view(np.float16).astype(np.float32)
            assert np.array_equal(peaks[:, 0], np.abs(wanted).max(1))
            assert (np.abs(levels * peaks - wanted) <= peaks / 2).all()
            decoded[name] = (levels * peaks).astype(np.float32).reshape(shape)
    assert (file_type, len(decoded)) == (41, 7)
    expected = logits_of(rewritten(model, out.with_name("plain.gguf"), tensors=decoded), TOKENS)
    for chunk in None, 1:  # Its products round their inputs to 8 bits.
        assert typical_error(logits_of(out, TOKENS, chunk=chunk), expected) < 0.05


@pytest.mark.parametrize("name", ["model", "experts_file"])
def test_fp8_is_the_nearest_value_under_its_scale_and_runs_as_that(request, name, out):
    base = request.getfixturevalue(name)
    types = types_of(tools.quantize(base, out, "F8_E4M3"))
    assert (types["token_embd.weight"], types["output.weight"]) == ("BF16", "BF16")
    tools.quantize(base, out, "F8_E4M3", token_embedding_type="F32", output_tensor_type="F32")
    exact, decoded = read_tensors(base), fp8_values(out)
    assert stored(out)[1] == 42
    assert {role.split(".")[2].removesuffix("_exps") for role in decoded} == {
        *("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    }
    for matrix, values in decoded.items():
        scale = np.abs(exact[matrix]).max((-2, -1), keepdims=True) / np.float32(448)
        np.testing.assert_array_equal(values, rounded_to_fp8(exact[matrix] / scale) * scale)
    expected = logits_of(rewritten(base, out.with_name("plain.gguf"), tensors=decoded), TOKENS)
    for options in {}, {"chunk": 1}, {"kernels": False}:
        assert typical_error(logits_of(out, TOKENS, **options), expected) < 0.01


def test_an_fp8_file_can_be_inspected_requantized_and_merged(model, out):
    tools.quantize(model, out, "F8_E4M3")
    assert "F8_E4M3" in llamaloom("inspect", out).stdout
    again, wider, merged = (out.with_name(f"{name}.gguf") for name in "abc")
    tools.quantize(out, again, "F8_E4M3")
    assert again.read_bytes() == out.read_bytes()
    tools.quantize(out, wider, "F32")
    assert relative_error(logits_of(wider, TOKENS), logits_of(out, TOKENS)) < 0.01
    tools.merge_lora(out, adapter := random_adapter(model), merged)
    assert stored(merged)[0][UP][0] == "F16"
    assert relative_error(logits_of(merged, TOKENS), logits_of(out, TOKENS, lora=adapter)) < 0.01


def test_scales_reach_the_shards_of_a_split_file(model, out):
    rewritten(model, out.with_name("split.gguf"), shard_tensors=5)
    written = tools.quantize(
        min(out.parent.iterdir()), out.with_name("parts.gguf"), "F8_E4M3", keep_split=True
    )
    tools.quantize(model, out, "F8_E4M3")
    assert len(written.files) > 1
    assert np.array_equal(logits_of(written.files[0], TOKENS), logits_of(out, TOKENS))


def test_fp8_takes_zeros_and_refuses_what_is_not_finite(model, out):
    values = np.zeros((256, 256), np.float32)
    tools.quantize(rewritten(model, out.with_name("a.gguf"), tensors={UP: values}), out, "F8_E4M3")
    assert not fp8_values(out)[UP].any()
    for values[3, 4] in np.nan, np.inf:
        damaged = rewritten(model, out.with_name("a.gguf"), tensors={UP: values})
        with pytest.raises(ConversionError, match=f"{UP} .* NaN or infinite"):
            tools.quantize(damaged, out, "F8_E4M3")


def distance_from_llama_cpp(path):
    """On ggml's kernels, which round their inputs as llama.cpp's do."""
    theirs = peer_rows(path, TOKENS, context=256, embeddings=False)
    return typical_error(logits_of(path, TOKENS, n_ctx=256, **PATHS["ggml plain"]), theirs)


@pytest.mark.peer
@pytest.mark.parametrize("name", ["llama", "qwen35moe", "mamba2", "deepseek v2"])
def test_llama_cpp_computes_the_same_from_our_files(name, tmp_path, out):
    _, base = prepared(name, tmp_path, tie_word_embeddings=False)
    # Products by Q2_0 round their inputs to 8 bits.
    for kind, pure, limit in (
        ("Q2_0", False, 0.05),
        ("F8_E4M3", False, 0.01),
        ("F8_E4M3", True, 0.01),
    ):
        assert kind in types_of(tools.quantize(base, out, kind, pure=pure)).values()
        assert distance_from_llama_cpp(out) < limit, (kind, pure)


@pytest.mark.peer
def test_llama_cpp_loads_an_fp8_file_with_a_layer_for_drafting(tmp_path, out):
    _, base = prepared("glm4", tmp_path, num_hidden_layers=2)
    weights = read_tensors(base)
    layer = {n.replace("blk.1.", "blk.2."): w for n, w in weights.items() if "blk.1." in n}
    norm = weights["output_norm.weight"]
    layer |= {f"blk.2.nextn.{name}.weight": norm for name in ("enorm", "hnorm")}
    layer["blk.2.nextn.eh_proj.weight"] = np.ones((len(norm), 2 * len(norm)), np.float32)
    keys = {"glm4.block_count": np.uint32(3), "glm4.nextn_predict_layers": np.uint32(1)}
    drafting = rewritten(base, tmp_path / "drafting.gguf", keys=keys, tensors=layer)
    assert distance_from_llama_cpp(drafting) < 0.01
    tools.quantize(drafting, out, "F8_E4M3")
    assert distance_from_llama_cpp(out) < 0.01
