"""What the published files and checkpoints of Llama's near relatives have, and their cases lack."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llamaloom.errors import ConversionError, UnsupportedError
from llamaloom_architectures import bitnet
from tests.adapters import read_tensors
from tests.architectures.families import CASES, prepared
from tests.architectures.test_keys import TOKENS, rows_of
from tests.checkpoints import reference_logits, relative_error
from tests.models import converted, rewritten


def edited(name, folder, *, settings=None, tensors=None):
    """A case's file, from a checkpoint with these changes."""
    CASES[name].save(folder)
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | (settings or {})))
    save_file(load_file(weights) | (tensors or {}), folder / "new")
    (folder / "new").replace(weights)
    return converted(folder, folder / "model.gguf")


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("ernie4_5-moe", {"moe_layer_end_index": 0}, "moe_layer_end_index"),
        ("ernie4_5-moe", {"moe_layer_interval": 2}, "moe_layer_interval"),
        ("hunyuan-moe", {"use_cla": True}, "use_cla"),
        ("minicpm", {"sparse_config": {"topk": 64}}, "sparse_config"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "prefix_lm"),
        ("dbrx", {"ffn_config": {"moe_normalize_expert_weights": 2}}, "moe_normalize"),
        ("granite_swa", {"layer_rope_theta": [0, 500.0, 1e4]}, "layer_rope_theta"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(name, settings, named, tmp_path):
    with pytest.raises(ConversionError, match=named):
        edited(name, tmp_path / "checkpoint", settings=settings)


def test_nomics_experts_convert_only_with_a_bias_of_zeros(tmp_path):
    name = "encoder.layers.1.mlp.experts.bias"
    edited("nomic-bert-moe", tmp_path / "zeros", tensors={name: np.zeros(128, np.float32)})
    with pytest.raises(UnsupportedError, match=name):
        edited("nomic-bert-moe", tmp_path / "ones", tensors={name: np.ones(128, np.float32)})


def test_ernies_mtp_layer_is_left_out(tmp_path):
    model, _ = prepared("ernie4_5-moe", tmp_path)
    tensors = {"model.mtp_emb_norm.0.weight": np.ones(128, np.float32)}
    path = edited("ernie4_5-moe", tmp_path / "other", tensors=tensors)
    assert relative_error(rows_of(path), reference_logits(model, TOKENS)) < 0.01


def test_minicpm_from_before_its_multipliers_were_keys(tmp_path):
    usual = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}
    path = edited("minicpm", tmp_path / "checkpoint", settings=usual)
    keys = {f"minicpm.{name}_scale": None for name in ("embedding", "residual", "logit")}
    old = rewritten(path, tmp_path / "old.gguf", keys=keys)
    assert relative_error(rows_of(old), rows_of(path)) < 0.001


def test_bitnet_2b4t_is_known_by_its_size_if_the_file_names_no_activation(tmp_path, monkeypatch):
    model, path = prepared("bitnet 2B4T", tmp_path)
    theirs = rewritten(path, tmp_path / "theirs.gguf", keys={"bitnet.hidden_activation": None})
    assert relative_error(rows_of(theirs), reference_logits(model, TOKENS)) > 0.1
    monkeypatch.setattr(bitnet, "_2B4T", (2, 128))
    assert relative_error(rows_of(theirs), reference_logits(model, TOKENS)) < 0.01


def test_jina_with_its_gate_apart(tmp_path):
    _, path = prepared("jina-bert-v2", tmp_path)
    own, changes = read_tensors(path), {}
    for layer in range(2):
        gate, up = (f"blk.{layer}.ffn_{part}.weight" for part in ("gate", "up"))
        changes[gate], changes[up] = np.split(own[up], 2)
    old = rewritten(path, tmp_path / "old.gguf", tensors=changes)
    assert relative_error(rows_of(old), rows_of(path)) < 0.001
