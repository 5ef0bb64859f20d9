"""InternLM 2 and 2.5: Llama whose checkpoints fuse the queries, keys and values."""

from typing import ClassVar

import numpy as np

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_ropes = ("default", "linear", "dynamic")  # The last acts only beyond the trained context.


def _part(which: int) -> nn.Source:
    fused = nn.grouped_qkv("attention.wqkv")

    def cut(values: nn.Values, c: Config) -> nn.Values:
        size = c.kv_heads * c.head_size
        return np.split(fused.change(values, c), [-2 * size, -size])[which]

    return nn.Source(fused.name, cut)


class Model(nn.Decoder):
    config_type = Config
    interleaved = True
    hf_classes = ("InternLM2ForCausalLM",)
    hf_names: ClassVar = {
        "token_embd": "model.tok_embeddings",
        **nn.by_layer(
            "model.layers.{}.",
            attn_norm="attention_norm",
            attn_q=_part(0),
            attn_k=_part(1),
            attn_v=_part(2),
            attn_output="attention.wo",
            ffn_norm="ffn_norm",
            ffn_gate="feed_forward.w1",
            ffn_down="feed_forward.w2",
            ffn_up="feed_forward.w3",
        ),
        "output_norm": "model.norm",
        "output": "output",
    }

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.GatedMLP(c))
