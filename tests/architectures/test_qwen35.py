import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llamaloom.errors import LlamaloomWarning
from tests.checkpoints import reference_logits, relative_error, save_hybrid
from tests.models import PATHS, converted, logits_of, random_tokens, rewritten

TOKENS = random_tokens(300)


@pytest.mark.parametrize(
    "settings",
    [{}, {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2, "layer_types": None}],
    ids=["grouped heads", "every fourth layer"],
)
def test_a_tiny_random_model_gives_transformers_logits(tmp_path, settings):
    expected = reference_logits(save_hybrid(tmp_path, **settings), TOKENS)
    path = converted(tmp_path, tmp_path / "model.gguf")
    for options in [*PATHS.values(), {"chunk": 1}, {"chunk": 7}]:
        assert relative_error(logits_of(path, TOKENS, **options), expected) < 0.01


def test_the_language_model_of_a_checkpoint_that_sees_images_converts(tmp_path, hybrid_file):
    save_hybrid(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())
    outer = {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    weights = load_file(tmp_path / "model.safetensors")
    nested = {
        name.replace("language_model.", "").replace("model.", "model.language_model."): values
        for name, values in weights.items()
    }
    idle = dict.fromkeys(["model.visual.merger.weight", "mtp.fc.weight"], np.ones(3, np.float32))
    save_file(nested | idle, tmp_path / "model.safetensors")
    with pytest.warns(LlamaloomWarning, match="MTP layer is left out"):
        path = converted(tmp_path, tmp_path / "model.gguf")
    assert np.array_equal(logits_of(path, TOKENS), logits_of(hybrid_file, TOKENS))


def test_stacked_projections_and_draft_layers_change_nothing(tmp_path, hybrid_file):
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(hybrid_file).tensors}
    tensors = {"blk.4.nextn.enorm.weight": np.ones(64, np.float32)}
    stacks = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for whole, parts in stacks.items():
        names = [f"blk.2.{part}.weight" for part in parts]
        tensors[f"blk.2.{whole}.weight"] = np.concatenate([stored[name] for name in names])
        tensors |= dict.fromkeys(names)
    keys = {
        "qwen35.block_count": 5,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.full_attention_interval": 2,
        "qwen35.attention.recurrent_layers": None,
    }
    path = rewritten(hybrid_file, tmp_path / "model.gguf", keys=keys, tensors=tensors)
    assert relative_error(logits_of(path, TOKENS), logits_of(hybrid_file, TOKENS)) < 1e-3
