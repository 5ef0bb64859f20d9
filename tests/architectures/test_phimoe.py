"""SparseMixer's weights jump, so with many experts it is compared on an F32 KV cache."""

import numpy as np
import pytest

from llamaloom import nn
from llamaloom.testing import tiny_config
from llamaloom.testing.checkpoints import save_random_model
from llamaloom.testing.peer import peer_rows
from llamaloom.testing.reference import row_errors
from llamaloom_architectures import phimoe
from tests.architectures.cases import rope
from tests.architectures.test_their_files import TOKENS, exact_rows
from tests.checkpoints import reference_logits
from tests.models import converted

ROPE = rope(
    "longrope",
    short_factor=[1 + n / 8 for n in range(16)],
    long_factor=[1.0 + n for n in range(16)],
    original_max_position_embeddings=256,
    short_mscale=1.25**0.5,
    long_mscale=1.25**0.5,
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phimoe") / "checkpoint"
    config = tiny_config("phimoe", attention_bias=True, lm_head_bias=True, **ROPE)
    return save_random_model(config, folder, None), converted(folder, folder.parent / "model.gguf")


def test_it_gives_transformers_logits(tiny, monkeypatch):
    model, path = tiny
    expected = reference_logits(model, TOKENS)
    assert np.max(row_errors(exact_rows(path), expected)) < 0.001
    monkeypatch.setattr(phimoe, "_JITTER", 0.005)  # Some of these tokens' experts have rivals.
    assert np.max(row_errors(exact_rows(path), expected)) > 0.01


@pytest.mark.peer
def test_llama_cpp_differs_only_by_its_rms_norm_and_plain_routing(tiny, monkeypatch):
    monkeypatch.setattr(phimoe.Mixture, "route", nn.Mixture.route)
    monkeypatch.setattr("llamaloom.nn.layers.layer_norm", nn.rms_norm)
    theirs = peer_rows(tiny[1], TOKENS, context=256, embeddings=False, exact=True)
    assert np.max(row_errors(exact_rows(tiny[1]), theirs)) < 0.001
