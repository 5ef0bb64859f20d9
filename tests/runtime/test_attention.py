"""Each way to attend, with each option of `nn.Attention` and each type of memory."""

import numpy as np
import pytest

from llamaloom import Llama, nn
from llamaloom.errors import UnsupportedError
from llamaloom_architectures import llama
from tests.checkpoints import relative_error, save_checkpoint
from tests.models import PATHS, converted, loaded, logits_of, random_tokens, rewritten
from tests.reference import attention

OPTIONS = [{"window": 19}, {"causal": False}, {"causal": False, "window": 9}, {"soft_cap": 0.7}, {}]


class Bare(nn.Model):
    """Its logits are the attention of three embeddings."""

    config_type = nn.DecoderConfig

    def __init__(self, config, options, sinks):
        super().__init__(config)
        self.q, self.k, self.v = (nn.Embedding(320, width) for width in (320, 64, 64))
        self.attention = nn.Attention(10, 2, 32, **options)
        self.sinks = nn.Sinks(10) if sinks else None

    def __call__(self, batch):
        qkv = (table(batch.tokens).split_heads(32) for table in (self.q, self.k, self.v))
        return self.attention(*qkv, sinks=self.sinks)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("sinks", [False, True], ids=["", "sinks"])
def test_each_path_is_numpys(tiny_file, tmp_path, monkeypatch, options, sinks):
    random = np.random.default_rng(0)
    shapes = {"q": (320, 320), "k": (320, 64), "v": (320, 64)} | ({"sinks": 10} if sinks else {})
    tables = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    with loaded(tiny_file) as model:
        tensors = dict.fromkeys(model.file.tensors) | {f"{n}.weight": tables[n] for n in tables}
    path = rewritten(tiny_file, tmp_path / "bare.gguf", tensors=tensors)
    monkeypatch.setattr(
        llama,
        "Model",
        type("Model", (Bare,), {"__init__": lambda s, c: Bare.__init__(s, c, options, sinks)}),
    )

    tokens, layer = random_tokens(270), nn.Attention(10, 2, 32, **options)
    qkv = (tables[name][tokens].reshape(270, -1, 32) for name in "qkv")
    expected = attention(layer, *qkv, tables.get("sinks"))
    for settings in PATHS.values():
        for chunk in (None, 1) if layer.causal else (None,):
            assert relative_error(logits_of(path, tokens, chunk=chunk, **settings), expected) < 0.01


@pytest.mark.parametrize("path", PATHS)
def test_eight_bit_memory_stays_close_and_is_smaller(tiny_file, path):
    tokens, plain = random_tokens(60), PATHS[path].get("flash_attn") is False
    options = {**PATHS[path], "cache_type_k": "q8_0", "cache_type_v": "f16" if plain else "q8_0"}
    error = relative_error(logits_of(tiny_file, tokens, **options), logits_of(tiny_file, tokens))
    assert 0.002 < error < 0.05
    with loaded(tiny_file, **options) as model:
        plan = model.runner.plan
    assert plan.kv_cache.attention.bytes_per_token(next(iter(plan.kv_cache.attentions))) == 68 + (
        128 if plain else 68
    )


def test_four_bit_memory_costs_no_more_here_than_on_ggmls_kernels(tiny_file):
    tokens, options = random_tokens(200), {"cache_type_k": "q4_0", "cache_type_v": "q4_0"}
    exact = logits_of(tiny_file, tokens)
    ours, ggmls = (
        np.linalg.norm(logits_of(tiny_file, tokens, kernels=kernels, **options) - exact)
        for kernels in (True, False)
    )
    assert 0.9 * ggmls < ours < 1.05 * ggmls


def test_memory_that_cannot_be_had_is_refused_by_name(tiny_file, tmp_path):
    with pytest.raises(UnsupportedError, match="Q8_0 values need flash attention"):
        Llama(tiny_file, type_v=8, flash_attn=False)
    with pytest.raises(UnsupportedError, match="type_k=12 is not supported"):
        Llama(tiny_file, type_k=12)
    save_checkpoint(tmp_path, head_dim=48)
    with pytest.raises(UnsupportedError, match=r"multiple of 32 values.* have 48"):
        Llama(converted(tmp_path, tmp_path / "model.gguf"), type_k=2)
