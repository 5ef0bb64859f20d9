"""StableLM 2 and 3B. The largest has parallel blocks, and a norm for each head."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.LayerNormConfig):
    harmless_keys = ("use_parallel_residual",)  # Older files have it wrong. `ffn_norm` tells.
    hf_defaults: ClassVar = {"partial_rotary_factor": 0.25}


class Block(nn.ParallelBlock):
    def __init__(self, c: Config, mixer: nn.SelfAttention) -> None:
        super().__init__(c, mixer, nn.GatedMLP(c))
        self.ffn_norm = nn.optional(c.norm())

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        if not self.ffn_norm:
            return super().__call__(x, positions)
        x = x + self.mixer(self.attn_norm(x), positions)
        return x + self.mlp(self.ffn_norm(x))


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("StableLmForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.self_attn.",
            attn_q_norm="q_layernorm.norms.{expert}",  # Heads are stacked as experts are.
            attn_k_norm="k_layernorm.norms.{expert}",
        ),
    }

    def block(self, c: Config) -> Block:
        attention = nn.SelfAttention(c, self.rope_freqs)
        attention.attn_q_norm = nn.optional(nn.LayerNorm(c.head_size, c.epsilon, heads=c.heads))
        attention.attn_k_norm = nn.optional(nn.LayerNorm(c.head_size, c.epsilon, heads=c.kv_heads))
        return Block(c, attention)
