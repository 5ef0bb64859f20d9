"""Families with an indexer: shared selections, older files, and the types that quantizing keeps."""

import numpy as np
import pytest

from llamaloom import Engine
from llamaloom.convert.quantize.quant_rules import choose_types
from llamaloom.convert.quantize.quant_types import QUANTS
from llamaloom.errors import ModelFileError
from llamaloom.testing import peer
from llamaloom.testing.reference import row_errors, sample
from tests.adapters import read_tensors
from tests.architectures.families import prepared
from tests.architectures.mtp import with_mtp
from tests.engine.test_drafting import GREEDY, eager  # noqa: F401
from tests.models import loaded, logits_of, random_tokens, rewritten, run
from tests.posing import install_gpu

TYPES = "glm-dsa.attention.indexer.types"


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """A file whose last layer shares a selection, as in GLM-5.2, and transformers' results."""
    kinds = {"num_hidden_layers": 4, "indexer_types": ["full"] * 3 + ["shared"]}
    model, path = prepared("glm-dsa", tmp_path_factory.mktemp("glm"), **kinds)
    return path, sample(model, 50, seed=0)


@pytest.mark.usefixtures("own_products")
@pytest.mark.filterwarnings("ignore:GPU0 cannot hold")
@pytest.mark.parametrize("selects_on_gpu", [False, True])
def test_a_selection_goes_between_our_kernels_and_a_gpu(glm, monkeypatch, selects_on_gpu):
    path, expected = glm
    install_gpu(monkeypatch, 1024)
    if selects_on_gpu:
        refuses = "llamaloom.runtime.planning.placement.Placer.holds_cache"
        monkeypatch.setattr(
            refuses, lambda own, _, layer, **__: "blk.3" not in own._parts.paths[layer]
        )
    with loaded(path, n_ctx=256, n_gpu_layers=5 if selects_on_gpu else 2) as model:
        *_, indexer, last = model.runner.plan.kv_cache.devices.values()
        assert indexer.is_cpu != selects_on_gpu and last.is_cpu == selects_on_gpu
        assert row_errors(run(model, expected.tokens, chunk=17), expected.rows).max() < 0.01


def test_attending_to_every_token_gives_other_numbers(glm, tmp_path):
    path, expected = glm
    dense = rewritten(path, tmp_path / "dense.gguf", keys={"glm-dsa.attention.indexer.top_k": 50})
    errors = row_errors(logits_of(dense, expected.tokens, n_ctx=256), expected.rows)
    assert errors[:24].max() < 0.01 and np.median(errors[24:]) > 0.2


def test_an_early_file_of_glm_5_2_shares_selections_and_has_unused_indexers(glm, tmp_path):
    path, expected = glm
    own = {n: v for n, v in read_tensors(path).items() if n.startswith("blk.0.indexer")}
    unused = {name.replace("blk.0", "blk.3"): values for name, values in own.items()}
    keys = {TYPES: None, "glm-dsa.context_length": 1 << 20}
    early = rewritten(path, tmp_path / "early.gguf", keys=keys, tensors=unused)
    assert row_errors(logits_of(early, expected.tokens, n_ctx=256), expected.rows).max() < 0.01


@pytest.mark.parametrize("types", [[False, True, True, True], [True]])
def test_a_layer_with_no_selection_to_share_is_refused(glm, tmp_path, types):
    with pytest.raises(ModelFileError, match="the first to attend an indexer"):
        loaded(rewritten(glm[0], tmp_path / "bad.gguf", keys={TYPES: types}))


@pytest.mark.peer
def test_llama_cpp_selects_minimaxs_blocks_if_it_has_flash_attention(tmp_path, monkeypatch):
    api, (model, path) = pytest.importorskip("llama_cpp"), prepared("minimax-m3", tmp_path)
    monkeypatch.setattr(api, "LLAMA_FLASH_ATTN_TYPE_DISABLED", api.LLAMA_FLASH_ATTN_TYPE_ENABLED)
    expected = sample(model, 120, seed=0)
    theirs = peer._rows(path, expected.tokens, 256, embeddings=False, exact=False)
    assert row_errors(theirs, expected.rows).max() < 0.01


@pytest.mark.usefixtures("eager", "own_products")
def test_drafts_with_a_selection_of_their_own_change_no_answer(tmp_path):
    keys, options = (
        {"glm-dsa.attention.indexer.top_k": 8},
        GREEDY | {"max_tokens": 8, "logprobs": 1},
    )
    path = rewritten(with_mtp("glm-dsa", tmp_path), tmp_path / "sparse.gguf", keys=keys)
    with Engine(path, mtp=False, lookup=False) as plain, Engine(path, lookup=False) as engine:
        expected, found = (one.generate(random_tokens(40), **options) for one in (plain, engine))
    assert (found.tokens, found.logprobs) == (expected.tokens, expected.logprobs)
    assert found.usage.drafted_tokens


def test_glm5_next_keeps_its_small_matrices_precise():
    expected = {"hc_attn_fn": "F32", "indexer.attn_k": "F16", "attn_q_a": "Q8_0", "ffn_up": "Q4_K"}
    shapes = {f"blk.0.{name}.weight": (256, 256) for name in expected}
    types = choose_types(QUANTS["Q4_K_M"], shapes, {"general.architecture": "glm5-next"})
    assert [types[name].name for name in shapes] == list(expected.values())
