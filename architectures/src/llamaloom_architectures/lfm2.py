"""LFM2: a gated short convolution in most layers, and attention in the others."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from llamaloom import nn


class Config(nn.DecoderConfig):
    epsilon: float = nn.key("attention.layer_norm_rms_epsilon", hf="norm_eps", ge=0, le=1)
    taps: int = nn.key("shortconv.l_cache", hf="conv_L_cache", gt=1, le=256)
    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=0)
    output_width: int = nn.key("embedding_length_out", default=0, ge=0, le=1 << 24)
    """That of `dense_2`, which projects the embeddings of ColBERT's variant."""

    @model_validator(mode="after")
    def _check_causality(self) -> "Config":
        if not self.causal and not any(self.per_layer.get("kv_heads", [1])):
            raise ValueError("attention.causal cannot be false without a layer of attention")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        hidden = hf_config.get("block_ff_dim") or given["hidden_width"]
        if hf_config.get("block_auto_adjust_ff_dim", True):
            hidden, unit = 2 * hidden // 3, hf_config.get("block_multiple_of", 256)
            if (factor := hf_config.get("block_ffn_dim_multiplier", 1.0)) is not None:
                hidden = math.ceil(int(factor * hidden) / unit) * unit
        kinds = enumerate(hf_config.get("layer_types") or ())
        full = [n for n, kind in kinds if kind == "full_attention"] or hf_config["full_attn_idxs"]
        heads = [given["kv_heads"] * (layer in full) for layer in range(given["layers"])]
        return given | {"hidden_width": hidden, "kv_heads": heads}


class ShortConvolution(nn.Module):
    def __init__(self, c: Config) -> None:
        self.in_proj = nn.Linear(c.width, 3 * c.width)
        self.conv = (nn.Convolution if c.causal else nn.CenteredConvolution)(c.width, c.taps)
        self.out_proj = nn.Linear(c.width, c.width)


class Mixer(nn.Module):
    flat = True

    def __init__(self, c: Config) -> None:
        self.shortconv = ShortConvolution(c)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        own = self.shortconv
        before, after, x = own.in_proj(x).split(*[own.in_proj.inputs] * 3)
        return own.out_proj(own.conv(x * before) * after)


class Model(nn.Decoder):
    config_type = Config
    hf_classes: ClassVar[tuple[str, ...]] = ("Lfm2ForCausalLM", "LFM2ForCausalLM")
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.",
            attn_norm="operator_norm",
            attn_q_norm="self_attn.q_layernorm",
            attn_k_norm="self_attn.k_layernorm",
            attn_output="self_attn.out_proj",
            shortconv__in_proj="conv.in_proj",
            shortconv__conv="conv.conv",
            shortconv__out_proj="conv.out_proj",
            ffn_norm="ffn_norm",
            ffn_gate="feed_forward.w1",
            ffn_down="feed_forward.w2",
            ffn_up="feed_forward.w3",
        ),
        "token_embd_norm": "model.embedding_norm",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.token_embd_norm = self.output_norm  # That is its name in GGUF.
        del self.output_norm
        self.dense_2 = nn.Linear(c.width, c.output_width) if c.output_width else None

    def block(self, c: Config) -> nn.Block:
        mixer = nn.SelfAttention(c, self.rope_freqs, normed=True) if c.kv_heads else Mixer(c)
        return nn.Block(c, mixer, nn.GatedMLP(c))

    def finish(self, x: nn.Tensor) -> nn.Tensor | nn.Encoding:
        if self.dense_2:
            return nn.Encoding(self.dense_2(self.token_embd_norm(x)))
        return self.logits(x)

    def logits(self, x: nn.Tensor) -> nn.Tensor:
        return self.output(self.token_embd_norm(x))
