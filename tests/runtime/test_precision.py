"""The precision that each matrix product asks a GPU for."""

import gguf
import pytest

from llamaloom import nn
from llamaloom.errors import ModelFileError, PluginError
from llamaloom.hookspecs import Backend
from tests.architectures.families import prepared
from tests.fusion import our_step, their_step
from tests.models import loaded, requantized, rewritten
from tests.scales import with_scales

F32, BF16, Q8 = 10, 15, 30  # enum ggml_prec
_ACCUMULATOR, _ACTIVATIONS = 0, 3  # Their places among a product's parameters.
NAMES, ALLOWED = "general.tensor_extra.name", "general.tensor_extra.prec_a4"
LISTED = {
    NAMES: ["blk.0.attn_q.weight", "blk.0.attn_k.weight", "blk.1.ffn_down_exps.weight", "other"],
    ALLOWED: [False, True, False, False],
}


def requests(nodes, index=_ACCUMULATOR):
    """By the name of its matrix, what each product asks for, if anything."""
    products = [node for node in nodes if node.op in ("MUL_MAT", "MUL_MAT_ID")]
    named = {node.src[0].name: node.parameter(index) for node in products}
    return {name: asked for name, asked in named.items() if asked and name.endswith(".weight")}


def matrices(path, *parts):
    tensors = gguf.GGUFReader(path).tensors
    return [t.name for t in tensors if t.name.endswith(tuple(f"{part}.weight" for part in parts))]


def in_nvfp4(path, output):
    return requantized(path, output, lambda name: "NVFP4" if "ffn_up" in name else "F32")


@pytest.fixture(scope="module")
def gpu(workers):
    return {"rpc": workers.split(",")[0], "n_gpu_layers": "all"}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return prepared("mixtral", tmp_path_factory.mktemp("precision"))[1]


@pytest.mark.parametrize("family", ["glm4", "glm4moe"])
def test_glm_sums_what_joins_the_residual_stream_with_the_range_of_f32(family, gpu, tmp_path):
    path = prepared(family, tmp_path)[1]
    wide = matrices(path, "attn_output", "ffn_down", "ffn_down_shexp")
    assert len(wide) == 4
    assert requests(our_step(path, gpu)[0]) == dict.fromkeys(wide, BF16)


def test_other_families_ask_for_nothing(mixtral, gpu):
    nodes, _ = our_step(mixtral, gpu)
    assert requests(nodes) == requests(nodes, _ACTIVATIONS) == {}
    assert {node.parameter(3) for node in nodes if node.op == "FLASH_ATTN_EXT"} == {F32}


def test_nvfp4_and_matrices_with_scales_get_the_range_of_f32(mixtral, gpu, tmp_path):
    path = in_nvfp4(mixtral, tmp_path / "nvfp4.gguf")
    assert requests(our_step(path, gpu)[0]) == dict.fromkeys(matrices(path, "ffn_up_exps"), BF16)
    scaled, _ = with_scales(mixtral)
    wide = matrices(scaled, "attn_q", "attn_k", "attn_v", "output", "exps")
    assert requests(our_step(scaled, gpu)[0]) == dict.fromkeys(wide, BF16)


def test_a_backend_with_rough_sums_gets_f32_for_unquantized_matrices(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "rough_sums", True)
    path = prepared("glm4", tmp_path)[1]
    path = requantized(path, tmp_path / "mixed.gguf", lambda n: "F16" if "attn" in n else "Q8_0")
    exact = dict.fromkeys(matrices(path, "attn_q", "attn_k", "attn_v", "attn_output"), F32)
    wide = dict.fromkeys(matrices(path, "ffn_down"), BF16)
    assert requests(our_step(path, gpu)[0]) == exact | wide


def test_a_file_may_forbid_four_bit_activations(mixtral, gpu, tmp_path):
    nodes, _ = our_step(rewritten(mixtral, tmp_path / "listed.gguf", keys=LISTED), gpu)
    assert requests(nodes, _ACTIVATIONS) == {LISTED[NAMES][0]: Q8, LISTED[NAMES][2]: Q8}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({ALLOWED: None}, "prec_a4 must be a list of bool"),
        ({ALLOWED: [1, 0, 1, 0]}, "prec_a4 must be a list of bool"),
        ({NAMES: "output.weight"}, "name must be a list of str"),
        ({ALLOWED: [True]}, "4 entries in .*name, and 1 in"),
    ],
)
def test_such_a_list_must_be_whole(mixtral, tmp_path, change, message):
    with pytest.raises(ModelFileError, match=message):
        loaded(rewritten(mixtral, tmp_path / "bad.gguf", keys=LISTED | change))


def test_a_stacked_matrix_takes_the_widest_accumulator_of_its_parts():
    parts = [nn.Linear(8, 8) for _ in range(3)]
    stacked = nn.Stacked(*parts)
    parts[0].accumulator, parts[1].accumulator = "bf16", "f32"
    stacked.found()
    assert stacked.accumulator == "f32"
    with pytest.raises(PluginError, match="not 'f64'"):
        stacked.accumulator = "f64"


@pytest.mark.peer
@pytest.mark.parametrize("family", ["glm4", "glm4moe", "mixtral"])
def test_each_product_asks_for_what_it_does_in_llama_cpp(family, gpu, tmp_path):
    path = in_nvfp4(prepared(family, tmp_path)[1], tmp_path / "nvfp4.gguf")
    path = rewritten(path, tmp_path / "listed.gguf", keys=LISTED)
    (ours, _), theirs = our_step(path, gpu), their_step(path)
    for index in _ACCUMULATOR, _ACTIVATIONS:
        assert requests(ours, index) == requests(theirs, index) != {}
