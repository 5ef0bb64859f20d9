"""Llama 1 to 3 and the many models of their shape: SmolLM, TinyLlama, Yi, Mixtral."""

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from llamaloom import nn


class Config(nn.DecoderConfig):
    experts: int = nn.key("expert_count", default=0, ge=0, le=4096)
    experts_used: int = nn.key("expert_used_count", default=0, ge=0)

    @model_validator(mode="after")
    def _check_experts(self) -> "Config":
        if self.experts and not 0 < self.experts_used <= self.experts:
            raise ValueError(f"{self.experts_used} of {self.experts} experts cannot be used")
        return self


class Block(nn.Module):
    def __init__(self, c: Config) -> None:
        self.head_size = c.head_size
        self.used = c.experts_used if c.experts else 0
        self.attn_norm = nn.RMSNorm(c.width, c.epsilon)
        self.attn_q = nn.Linear(c.width, c.heads * c.head_size)
        self.attn_k = nn.Linear(c.width, c.kv_heads * c.head_size)
        self.attn_v = nn.Linear(c.width, c.kv_heads * c.head_size)
        self.attention = nn.Attention(c.heads, c.kv_heads, c.head_size)
        self.attn_output = nn.Linear(c.heads * c.head_size, c.width)
        self.ffn_norm = nn.RMSNorm(c.width, c.epsilon)
        if c.experts:
            self.ffn_gate_inp = nn.Linear(c.width, c.experts)
            self.ffn_gate_exps = nn.Experts(c.experts, c.width, c.hidden_width)
            self.ffn_up_exps = nn.Experts(c.experts, c.width, c.hidden_width)
            self.ffn_down_exps = nn.Experts(c.experts, c.hidden_width, c.width)
        else:
            self.ffn_gate = nn.Linear(c.width, c.hidden_width)
            self.ffn_up = nn.Linear(c.width, c.hidden_width)
            self.ffn_down = nn.Linear(c.hidden_width, c.width)

    def __call__(self, x: nn.Tensor, rope: nn.Rope, positions: nn.Tensor) -> nn.Tensor:
        qkv = nn.project(self.attn_norm(x), self.attn_q, self.attn_k, self.attn_v)
        q, k, v = (part.split_heads(self.head_size) for part in qkv)
        x = x + self.attn_output(self.attention(rope(q, positions), rope(k, positions), v))
        if self.used:
            experts = self.ffn_gate_exps, self.ffn_up_exps, self.ffn_down_exps
            return x + nn.gated_experts(
                self.ffn_norm(x), self.ffn_gate_inp, *experts, used=self.used
            )
        return x + nn.gated_mlp(self.ffn_norm(x), self.ffn_gate, self.ffn_up, self.ffn_down)


class Model(nn.Model):
    config_type = Config
    hf_classes = ("LlamaForCausalLM",)

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.token_embd = nn.Embedding(c.vocab_size, c.width)
        self.rope_freqs = nn.Rope(c, interleaved=True)
        self.blk = [Block(c) for _ in range(c.layers)]
        self.output_norm = nn.RMSNorm(c.width, c.epsilon)
        self.output = nn.Linear(c.width, c.vocab_size, tied_to=self.token_embd)

    def __call__(self, batch: nn.Inputs) -> nn.Tensor:
        x = self.token_embd(batch.tokens)
        for block in self.blk:
            x = block(x, self.rope_freqs, batch.positions)
        return self.output(self.output_norm(x))

    def from_hf(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        # GGUF keeps Meta's order of the rotated pairs, which transformers' checkpoints undo.
        if ".attn_q." in name or ".attn_k." in name:
            return nn.interleave_halves(values, self.config.head_size)
        return values
