"""What the cases of `mixtures.py` leave out: published configs, and refusals."""

from dataclasses import replace

import pytest

from llamaloom.errors import UnsupportedError
from llamaloom.testing.peer import peer_rows
from llamaloom.testing.reference import row_errors
from llamaloom_architectures import llama4, mellum, mimo2, step35
from tests.architectures.cases import mixtures
from tests.architectures.families import CASES
from tests.models import converted, logits_of, random_tokens


def without(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


def test_steps_published_config_means_what_transformers_makes_of_it():
    saved = CASES["step35"].config().text_config.to_dict()
    published = without(mixtures.STEP, "rope_parameters", "num_sliding_attention_heads")
    published = without(published | mixtures.PUBLISHED_STEP, "num_key_value_heads")
    for name in "layer_types", "rope_theta", "partial_rotary_factors", "swiglu_limits":
        published[name] = published[name] + published[name][1:2]  # A layer for MTP.
    assert step35.Config.from_hf(published).to_gguf() == step35.Config.from_hf(saved).to_gguf()


def test_mimos_published_config_means_what_transformers_makes_of_it():
    saved = CASES["mimo2"].config(sliding_window_size=16).to_dict()
    published = without(saved, "layer_types", "mlp_layer_types", "rope_parameters", "rms_norm_eps")
    published |= without(mixtures.PUBLISHED_MIMO, "rope_parameters")
    published |= {"moe_layer_freq": [1, 0, 1], "layernorm_epsilon": 1e-5, "sliding_window": 16}
    ours, theirs = mimo2.Config.from_hf(published), mimo2.Config.from_hf(saved)
    assert ours.to_gguf() == theirs.to_gguf()
    assert (ours.window, ours.dense_at) == (saved["sliding_window"], [1])


@pytest.mark.parametrize(
    ("name", "family", "change", "cause"),
    [
        ("llama4", llama4, {"use_qk_norm": False}, "use_qk_norm"),
        ("llama4", llama4, {"moe_layers": [0, 3]}, "moe_layers"),
        ("mellum", mellum, {"mlp_layer_types": ["sparse", "dense"] * 2}, "Dense layers"),
        ("mellum", mellum, {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "sliding"),
    ],
)
def test_a_setting_that_gguf_cannot_hold_is_refused(name, family, change, cause):
    with pytest.raises(UnsupportedError, match=cause):
        family.Config.from_hf(CASES[name].config().to_dict() | change)


@pytest.mark.peer
def test_smallthinkers_full_attention_layers_have_no_rope(tmp_path):
    """llama.cpp takes every window for one of 4,096 tokens, which is too long for a case."""
    case, tokens = CASES["smallthinker"], random_tokens(40)
    layout = {"sliding_window_size": 4096, "sliding_window_layout": [0, 1], "rope_layout": [0, 1]}
    replace(case, settings=case.settings | layout).save(tmp_path / "checkpoint")
    path = converted(tmp_path / "checkpoint", tmp_path / "model.gguf")
    expected = peer_rows(path, tokens, context=256, embeddings=False, exact=True)
    found = logits_of(
        path, tokens, n_ctx=256, kernels=False, cache_type_k="f32", cache_type_v="f32"
    )
    assert row_errors(found, expected).max() < 0.01
