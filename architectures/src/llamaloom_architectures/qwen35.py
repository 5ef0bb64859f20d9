"""Qwen3.5's dense text models: gated delta-rule layers, with gated attention in every fourth."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError


class Config(nn.DecoderConfig):
    taps: int = nn.key("ssm.conv_kernel", hf="linear_conv_kernel_dim", gt=1, le=256)
    delta_size: int = nn.key("ssm.state_size", hf="linear_key_head_dim", gt=0, le=4096)
    delta_heads: int = nn.key("ssm.time_step_rank", hf="linear_num_value_heads", gt=0, le=4096)
    key_heads: int = nn.key("ssm.group_count", hf="linear_num_key_heads", gt=0)
    delta_width: int = nn.key("ssm.inner_size")
    interval: int = nn.key("full_attention_interval", hf="full_attention_interval", default=4, gt=0)
    recurrent: list[bool] = nn.key("attention.recurrent_layers", default=[])
    draft_layers: int = nn.key("nextn_predict_layers", default=0, ge=0)
    # For the axes of an image. A text has one position on all of them, which makes it plain RoPE.
    rope_sections: list[int] = nn.key("rope.dimension_sections", default=[])

    @model_validator(mode="after")
    def _check(self) -> "Config":
        if self.delta_heads % self.key_heads:
            raise ValueError(f"{self.delta_heads} heads cannot share {self.key_heads} key heads")
        if self.delta_width != self.delta_heads * self.delta_size:
            raise ValueError("the delta rule's keys and values differ in size")
        if self.draft_layers >= self.layers or len(self.recurrent) not in (0, self.layers):
            raise ValueError(f"the kinds of layer do not add up to {self.layers}")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        kinds = hf_config.get("layer_types") or []
        if unknown := set(kinds) - {"linear_attention", "full_attention"}:
            raise UnsupportedError(f"Layers of the type {unknown.pop()!r} are not supported.")
        sections = (hf_config.get("rope_parameters") or {}).get("mrope_section", [11, 11, 10])
        return super().hf_settings({"partial_rotary_factor": 0.25, **hf_config}) | {
            "delta_width": hf_config["linear_num_value_heads"] * hf_config["linear_value_head_dim"],
            "recurrent": [kind == "linear_attention" for kind in kinds],
            "rope_sections": [*sections, 0][:4],
        }


class Block(nn.Module):
    def __init__(self, c: Config) -> None:
        self.attn_norm = nn.RMSNorm(c.width, c.epsilon)
        self.post_attention_norm = nn.RMSNorm(c.width, c.epsilon)
        self.ffn_gate = nn.Linear(c.width, c.hidden_width)
        self.ffn_up = nn.Linear(c.width, c.hidden_width)
        self.ffn_down = nn.Linear(c.hidden_width, c.width)

    def feed_forward(self, x: nn.Tensor) -> nn.Tensor:
        normed = self.post_attention_norm(x)
        return x + nn.gated_mlp(normed, self.ffn_gate, self.ffn_up, self.ffn_down)


class AttentionBlock(Block):
    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.size = c.head_size
        self.attn_q = nn.Linear(c.width, 2 * c.heads * c.head_size)
        self.attn_k = nn.Linear(c.width, c.kv_heads * c.head_size)
        self.attn_v = nn.Linear(c.width, c.kv_heads * c.head_size)
        self.attn_q_norm = nn.RMSNorm(c.head_size, c.epsilon)
        self.attn_k_norm = nn.RMSNorm(c.head_size, c.epsilon)
        self.attention = nn.Attention(c.heads, c.kv_heads, c.head_size)
        self.attn_output = nn.Linear(c.heads * c.head_size, c.width)

    def __call__(self, x: nn.Tensor, rope: nn.Rope, positions: nn.Tensor) -> nn.Tensor:
        q, k, v = nn.project(self.attn_norm(x), self.attn_q, self.attn_k, self.attn_v)
        q, gate = q.split_heads(2 * self.size).split(self.size, self.size)
        q = rope(self.attn_q_norm(q), positions)
        k = rope(self.attn_k_norm(k.split_heads(self.size)), positions)
        mixed = self.attention(q, k, v.split_heads(self.size)) * nn.sigmoid(gate.join_heads())
        return self.feed_forward(x + self.attn_output(mixed))


class DeltaBlock(Block):
    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.size, keys = c.delta_size, c.key_heads * c.delta_size
        self.widths = keys, keys, c.delta_width
        self.attn_qkv = nn.Linear(c.width, sum(self.widths))
        self.attn_gate = nn.Linear(c.width, c.delta_width)
        self.ssm_beta = nn.Linear(c.width, c.delta_heads)
        self.ssm_alpha = nn.Linear(c.width, c.delta_heads)
        self.attn_qkv_gate = nn.Stacked(self.attn_qkv, self.attn_gate)
        self.ssm_beta_alpha = nn.Stacked(self.ssm_beta, self.ssm_alpha)
        self.ssm_conv1d = nn.Convolution(sum(self.widths), c.taps)
        self.ssm_dt = nn.Bias(c.delta_heads)
        self.ssm_a = nn.Weight(c.delta_heads)
        self.delta = nn.DeltaRule(c.delta_heads, c.key_heads, c.delta_size)
        self.ssm_norm = nn.RMSNorm(c.delta_size, c.epsilon)
        self.ssm_out = nn.Linear(c.delta_width, c.width)

    def __call__(self, x: nn.Tensor, rope: nn.Rope, positions: nn.Tensor) -> nn.Tensor:
        layers = self.attn_qkv, self.attn_gate, self.ssm_beta, self.ssm_alpha
        qkv, gate, beta, alpha = nn.project(self.attn_norm(x), *layers)
        parts = nn.silu(self.ssm_conv1d(qkv)).split(*self.widths)
        q, k, v = (part.split_heads(self.size) for part in parts)
        q, k = nn.unit_length(q, 1e-6), nn.unit_length(k, 1e-6)
        decay = nn.softplus(self.ssm_dt(alpha)) * self.ssm_a
        mixed = self.ssm_norm(self.delta(q, k, v, decay=decay, rate=nn.sigmoid(beta)))
        return self.feed_forward(x + self.ssm_out(mixed.join_heads() * nn.silu(gate)))


_DELTA_NAMES = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


class Model(nn.Model):
    config_type = Config
    hf_classes = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    hf_names: ClassVar[Mapping[str, str]] = {
        **nn.DECODER_NAMES,
        "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
        **{"blk.{}." + a: "model.layers.{}.linear_attn." + b for a, b in _DELTA_NAMES.items()},
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        kinds = c.recurrent or [(layer + 1) % c.interval > 0 for layer in range(c.layers)]
        self.token_embd = nn.Embedding(c.vocab_size, c.width)
        self.rope_freqs = nn.Rope(c)
        self.blk: list[DeltaBlock | AttentionBlock] = [
            DeltaBlock(c) if recurrent else AttentionBlock(c)
            for recurrent in kinds[: c.layers - c.draft_layers]
        ]
        self.output_norm = nn.RMSNorm(c.width, c.epsilon)
        self.output = nn.Linear(c.width, c.vocab_size, tied_to=self.token_embd)
        self.spare = tuple(f"blk.{layer}." for layer in range(len(self.blk), c.layers))

    def __call__(self, batch: nn.Inputs) -> nn.Tensor:
        x = self.token_embd(batch.tokens)
        for block in self.blk:
            x = block(x, self.rope_freqs, batch.positions)
        return self.output(self.output_norm(x))

    def usual_hf_name(self, stored: str) -> str | None:
        idle = stored.startswith(("model.visual.", "mtp."))
        return None if idle else stored.replace("model.language_model.", "model.")

    def from_hf(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        c, part = self.config, name.split(".")[2 if name.startswith("blk.") else 0]
        if part.endswith("_norm"):
            return values if part == "ssm_norm" else values + 1
        if part not in _DELTA_NAMES and part != "ssm_dt":
            return values

        # A checkpoint has the heads of one key next to each other, and GGUF has them in turns.
        def in_turns(rows: NDArray[np.float32]) -> NDArray[np.float32]:
            grouped = rows.reshape(c.key_heads, c.delta_heads // c.key_heads, -1)
            return grouped.swapaxes(0, 1).reshape(rows.shape)

        if part in ("attn_qkv", "ssm_conv1d"):
            return np.concatenate([values[: -c.delta_width], in_turns(values[-c.delta_width :])])
        if part == "ssm_out":
            return in_turns(values.T).T
        return in_turns(-np.exp(values) if part == "ssm_a" else values)
