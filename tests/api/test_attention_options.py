"""`attention_type` and `swa_full`, against transformers."""

import numpy as np
import pytest
import torch

from llamaloom import Engine, Llama
from llamaloom.errors import StateError, UnsupportedError
from tests.architectures.families import prepared
from tests.checkpoints import reference_logits, relative_error, save_checkpoint
from tests.models import converted, first_logits, random_tokens


def test_a_language_model_can_embed_without_its_causal_mask(tmp_path):
    reference, tokens = save_checkpoint(tmp_path).model, random_tokens(40)
    with torch.no_grad():
        seeing_all = torch.zeros(1, 1, 40, 40)
        expected = reference(torch.tensor([tokens]), attention_mask=seeing_all)[0][0].numpy()
    path = converted(tmp_path, tmp_path / "model.gguf")
    with Llama(path, attention_type=1, pooling_type=0, n_batch=16, verbose=False) as model:
        ours = model.embed([tokens[:7], tokens], normalize=False)[1]
    assert relative_error(np.array(ours), expected) < 0.005


def test_an_encoder_decoder_refuses_the_option(tmp_path):
    _, path = prepared("t5", tmp_path)
    with pytest.raises(UnsupportedError, match="cannot be made causal"):
        Engine(path, attention="causal")


def test_swa_full_keeps_what_a_window_has_left_behind(tmp_path):
    windows = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    reference, tokens = save_checkpoint(tmp_path, "gemma3_text", **windows), random_tokens(600)
    path, other = converted(tmp_path, tmp_path / "model.gguf"), [*tokens[:200], 7]
    options = {"n_parallel": 1, "n_batch": 32}
    with Engine(path, swa_full=True, **options) as full, Engine(path, **options) as usual:
        for engine in full, usual:
            engine.generate(tokens, max_tokens=1)
        reused = [e.generate(other, max_tokens=1).usage.cached_tokens for e in (full, usual)]
        assert reused[0] == 200 > reused[1]
        expected = reference_logits(reference, other)[-1]
        assert relative_error(first_logits(full, other), expected) < 0.005
        with pytest.raises(StateError):
            usual.load_state(full.save_state(tokens))
